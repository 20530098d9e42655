"""A user's module is tried out before anything needs it, and refused by name."""

import copy

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.tower import Inputs, ModuleTower, blamed

EXAMPLES = 5


def try_out(tower: ModuleTower, space: Box, outputs: int, actions: int = 0) -> None:
    """Refuse a module that cannot be trained or served, and give the tower its `input_names`."""
    module, name, inputs = tower.module, tower.name, examples(space, actions)
    module.eval()
    with torch.enable_grad():
        many = _output(tower, inputs, outputs)
        one = _output(tower, examples(space, actions, 1), outputs)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    if not (many.requires_grad and trained):
        raise UserError(f"the network {name} has no weights that its output depends on")
    if any(weight.dtype != torch.float32 for weight in trained):
        raise UserError(f"the network {name} must keep its weights in float32")
    if not torch.allclose(many[:1], one, rtol=1e-2, atol=1e-4):
        raise UserError(
            f"the network {name} gives one observation different outputs from call to call, even "
            "in eval mode. Each row must depend on that row alone; for memory, use gru or lstm"
        )
    with blamed(name, "must have only tensors that NumPy can hold in its state_dict"):
        state = copy.deepcopy(module.state_dict())
        for tensor in state.values():
            tensor.numpy()
    with torch.enable_grad(), blamed(name, "fails when learning"):
        module.train()
        torch.autograd.grad(tower.call(inputs)[0].sum(), trained, allow_unused=True)
    module.eval().load_state_dict(state)  # batch statistics have moved
    tower.input_names = _input_names(tower, inputs)


@torch.no_grad()
def check_restored(tower: ModuleTower, other: ModuleTower, space: Box) -> None:
    """A saved policy is a new instance with the old one's `state_dict`, as `other` becomes."""
    inputs = examples(space)
    with blamed(tower.name, "cannot load the state_dict of another of its instances"):
        other.module.load_state_dict(tower.module.state_dict())
    if not torch.allclose(tower.forward(inputs).output, other.forward(inputs).output, atol=1e-6):
        raise UserError(
            f"the network {tower.name} depends on random values outside its state_dict, which a "
            "saved policy would lose; keep them with register_buffer"
        )


def examples(space: Box, actions: int = 0, count: int = EXAMPLES) -> Inputs:
    """Rows that differ from each other, and lie inside the bounds and not on them."""
    noise = torch.randn(
        max(count, EXAMPLES), *space.shape, generator=torch.Generator().manual_seed(0)
    )
    low, high = torch.tensor(space.low), torch.tensor(space.high)
    inward = noise.sigmoid() * (high - low).clamp(max=1)
    rows = torch.where(noise <= low, low + inward, torch.where(noise >= high, high - inward, noise))
    rows = rows.flatten(1)
    return Inputs(rows[:count], torch.ones(count, actions, dtype=torch.bool))


@torch.no_grad()
def _input_names(tower: ModuleTower, inputs: Inputs) -> list[str]:
    """The weights of the linear layers that are seen to read the observation."""
    reads: dict[int, bool] = {}

    def note(layer: nn.Module, arguments: tuple) -> None:
        x, rows = arguments[0] if arguments else torch.zeros(0), inputs.features
        first_and_as_wide = not reads and x.shape == rows.shape  # perhaps after a normalisation
        reads.setdefault(id(layer.weight), first_and_as_wide or torch.equal(x, rows))

    linear = (layer for layer in tower.module.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(note) for layer in linear]
    tower.call(inputs)
    for hook in hooks:
        hook.remove()
    readers = {id(weight) for weight in tower.trained() if reads.get(id(weight))}
    return [key for key, weight in tower.module.named_parameters() if id(weight) in readers]


def _output(tower: ModuleTower, inputs: Inputs, outputs: int) -> Tensor:
    name, count = tower.name, len(inputs.features)
    with blamed(name, f"fails in forward(observations), given a batch of {count}"):
        result = tower.call(inputs)[0]
    wanted = f"a float32 tensor of shape [batch, outputs], here {[count, outputs]}"
    if not isinstance(result, Tensor):
        raise UserError(f"the network {name} returns a {type(result).__name__}, not {wanted}")
    if result.shape != (count, outputs) or result.dtype != torch.float32:
        found = f"{str(result.dtype).removeprefix('torch.')} of shape {list(result.shape)}"
        raise UserError(f"the network {name} returns {found}, not {wanted}")
    if not result.isfinite().all():
        raise UserError(f"the network {name} returns NaN or infinity for ordinary observations")
    return result
