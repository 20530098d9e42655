"""A user's module is tried out before anything needs it, and refused by name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.tower import Inputs, ModuleTower

EXAMPLES = 5


@contextmanager
def blamed(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"the network {name} {problem}: {error!r:.500}") from error


def try_out(tower: ModuleTower, name: str, space: Box, outputs: int, actions: int = 0) -> None:
    """Refuse a module that cannot be trained or served, and give the tower its `input_names`:
    the weights of the linear layers that are seen to read the observation."""
    module, low, high = tower.module, torch.tensor(space.low), torch.tensor(space.high)
    noise = torch.randn(EXAMPLES, *space.shape, generator=torch.Generator().manual_seed(0))
    rows, mask = noise.clamp(low, high).flatten(1), torch.ones(EXAMPLES, actions, dtype=torch.bool)
    reads: dict[int, bool] = {}

    def note(layer: nn.Module, arguments: tuple) -> None:
        x = arguments[0] if arguments else torch.zeros(0)
        first_and_as_wide = not reads and x.shape == rows.shape  # perhaps after a normalisation
        reads.setdefault(id(layer.weight), first_and_as_wide or torch.equal(x, rows))

    linear = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(note) for layer in linear]
    module.eval()
    with torch.enable_grad():
        many = _output(tower, name, Inputs(rows, mask), outputs)
        one = _output(tower, name, Inputs(rows[:1], mask[:1]), outputs)
    for hook in hooks:
        hook.remove()
    trained = {id(weight): weight for weight in module.parameters() if weight.requires_grad}
    if not (many.requires_grad and trained):
        raise UserError(f"the network {name} has no weights that its output depends on")
    if any(weight.dtype != torch.float32 for weight in trained.values()):
        raise UserError(f"the network {name} must keep its weights in float32")
    if not torch.allclose(many[:1], one, rtol=1e-2, atol=1e-4):
        raise UserError(
            f"the network {name} gives one observation different outputs from call to call, even "
            "in eval mode. Each row must depend on that row alone; for memory, use gru or lstm"
        )
    readers = {id(weight) for weight in tower.trained() if reads.get(id(weight))}
    tower.input_names = [key for key, weight in module.named_parameters() if id(weight) in readers]


def _output(tower: ModuleTower, name: str, inputs: Inputs, outputs: int) -> Tensor:
    count = len(inputs.features)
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
