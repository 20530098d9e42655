"""The interface between a network and the algorithms, and its general case: any torch module.

A tower is one function of the observations: an actor, a critic, a Q network or a forecaster. Its
weights are a stretch of one flat vector, so that Adam, a target network, noise and an all-reduce
are each a few operations whatever the tower is.

Inputs are `[B, features]`, and outputs `[outputs, B]`: with the batch last, a softmax over a few
actions runs along whole vector registers.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError


class Layer(NamedTuple):
    """Views of a flat vector, where it holds one linear layer."""

    weight: Tensor  # [inputs, outputs]
    bias: Tensor | None  # [outputs]


class Inputs(NamedTuple):
    """What a tower reads: B rows, or for a recurrent one also L steps of B sequences."""

    features: Tensor  # [B, D] or [L, B, D]
    mask: Tensor | None = None  # [B, A]. Only a set network and an RLModule read it
    state: Tensor | None = None  # [B, S], before the first step
    positions: Tensor | None = None  # those of the L × B whose outputs are wanted, if not all


class Outputs(NamedTuple):
    output: Tensor  # [outputs, B], or [outputs, L × B] with the steps one after another
    state: Tensor | None = None  # [B, S], after the last step


@contextmanager
def blamed(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"the network {name} {problem}: {error!r:.500}") from error


class Tower(nn.Module, ABC):
    count: int  # of its weights
    state_size = 0
    rounds = False  # whether compiled products may be of bfloat16, from the next `attach` on

    @abstractmethod
    def initial(self) -> Tensor:
        """`[count]`: the weights to start from. Ask before `attach`."""

    @abstractmethod
    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        """From now on compute with `weights [count]`, and write `backward` to `gradient`."""

    @abstractmethod
    def forward(self, inputs: Inputs) -> Outputs:
        """As when acting."""

    @abstractmethod
    def record(self, inputs: Inputs) -> Tensor:
        """The output when learning, remembered for `backward`."""

    @abstractmethod
    def backward(self, d_output: Tensor) -> None:
        """Write the gradient of the weights, given that of the output of the last `record`."""

    @abstractmethod
    def layers(self, flat: Tensor) -> list[Layer]:
        """Where the linear layers lie in a vector that is laid out as the weights are."""

    @abstractmethod
    def input_weights(self) -> list[Tensor]:
        """`[inputs, outputs]` of each layer that reads the observation itself."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """What a saved policy holds, not copied."""

    def fused_over(self, inputs: Inputs) -> Any:
        """Its compiled passes over these rows, if it has any, for a compiled loss to take."""
        return None

    def twin(self, weights: Tensor, gradient: Tensor | None = None) -> Self:
        """The same function of other weights. Buffers, such as batch statistics, are shared."""
        kept: dict[int, object] = {}
        for module in self.modules():
            kept[id(module._buffers)] = module._buffers  # the dict, as a buffer may be replaced
            # An activation that a module holds on to cannot be copied, and need not be.
            held = (value for value in vars(module).values() if isinstance(value, Tensor))
            kept |= {id(tensor): tensor.detach() for tensor in held if not tensor.is_leaf}
        twin = copy.deepcopy(self, kept)
        twin.attach(weights, gradient)
        return twin


class ModuleTower(Tower):
    """A module from `[B, *shape]` to `[B, outputs]`, trained by autograd."""

    def __init__(self, module: nn.Module, shape: Sequence[int] = (-1,)) -> None:
        super().__init__()
        self.module, self._shape = module, tuple(shape)
        self.name = type(module).__name__  # for messages
        self.input_names: list[str] = []  # of the parameters behind `input_weights`
        self._recorded: Tensor | None = None
        self._gradient: Tensor | None = None

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        """Not before it is asked for: a lazy layer has no weights until it has been called."""
        return sum(parameter.numel() for parameter in self.trained())

    def call(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The module's own output `[rows, outputs]`, and its state."""
        rows = inputs.features.unflatten(1, self._shape)
        return self.module(rows.clone()), None  # it may write to its input

    def initial(self) -> Tensor:
        return torch.cat([torch.zeros(0), *(p.detach().flatten() for p in self.trained())])

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        for parameter, view in self._views(weights.detach()):
            parameter.data, parameter.grad = view, None
        for parameter, view in self._views(gradient) if gradient is not None else ():
            parameter.grad = view  # autograd adds to it in place
        self._gradient = gradient
        self._input_weights = [self.module.get_parameter(name).data.T for name in self.input_names]

    def forward(self, inputs: Inputs) -> Outputs:
        if self.module.training:
            self.module.eval()
        output, state = self.call(inputs)
        return Outputs(output.T.contiguous(), state)

    def record(self, inputs: Inputs) -> Tensor:
        if not self.module.training:
            self.module.train()
        with torch.enable_grad(), blamed(self.name, "fails when learning"):
            self._recorded = self.call(inputs)[0]
        return self._recorded.detach().T.contiguous()

    def backward(self, d_output: Tensor) -> None:
        assert self._recorded is not None and self._gradient is not None
        self._gradient.zero_()
        with blamed(self.name, "fails when learning"):
            self._recorded.backward(d_output.T)
        self._recorded = None

    def layers(self, flat: Tensor) -> list[Layer]:
        views = {id(parameter): view for parameter, view in self._views(flat)}
        return [
            Layer(views[id(linear.weight)].T, views.get(id(linear.bias)))
            for linear in self.module.modules()
            if isinstance(linear, nn.Linear) and id(linear.weight) in views
        ]

    def input_weights(self) -> list[Tensor]:
        return self._input_weights

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.module.state_dict())

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def _views(self, flat: Tensor) -> list[tuple[nn.Parameter, Tensor]]:
        trained = self.trained()
        parts = flat.split([parameter.numel() for parameter in trained]) if trained else ()
        return [(p, part.view(p.shape)) for p, part in zip(trained, parts, strict=True)]
