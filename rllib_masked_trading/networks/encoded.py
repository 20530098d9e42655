"""The towers of an encoder and a head. On the CPU the head is compiled, as is a recurrent cell."""

from typing import Any

import torch
from torch import Tensor, nn

from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.fused import recurrent
from rllib_masked_trading.networks.fused.parts import Parts, head_backward, head_forward
from rllib_masked_trading.networks.perceptron import MAX_FUSED_WEIGHTS, floats
from rllib_masked_trading.networks.tower import Inputs, ModuleTower, Outputs


class EncodedTower(ModuleTower):
    module: Any  # with an `encoder` and a `head`
    fused: Parts | None = None

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        super().attach(weights, gradient)
        self.fused = None
        if not (devices.compiles(weights) and self.count <= MAX_FUSED_WEIGHTS):
            return
        places = {id(weight): view for weight, view in self._views(torch.arange(self.count))}
        parts = [[places[id(weight)] for weight in part] for part in self._perceptrons()]
        self.fused = Parts(
            [(part[0].shape[1], *map(len, part[1::2])) for part in parts],
            any(isinstance(layer, nn.Tanh) for layer in self.module.head),
            [torch.cat([view.t().flatten() for view in part]).numpy() for part in parts],
            weights.detach().numpy(),
            None if gradient is None else gradient.numpy(),
            self.rounds,
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"fused": None}  # a copy's views would share no memory

    def by_torch(self, inputs: Inputs) -> Outputs:
        """`forward` in float32, as autograd can follow it."""
        return super().forward(inputs)

    def forward(self, inputs: Inputs) -> Outputs:
        return self._forward(self.fused, inputs) if self.fused else super().forward(inputs)

    def record(self, inputs: Inputs) -> Tensor:
        return self._record(self.fused, inputs) if self.fused else super().record(inputs)

    def backward(self, d_output: Tensor) -> None:
        return self._backward(self.fused, d_output) if self.fused else super().backward(d_output)

    def _perceptrons(self) -> list[list[Tensor]]:
        """The weights and biases of each that is compiled, layer by layer."""
        return [[*self.module.head.parameters()]]

    def _forward(self, fused: Parts, inputs: Inputs) -> Outputs:
        encoded = self.module.encoder(inputs.features)
        return Outputs(torch.from_numpy(head_forward(fused, floats(encoded))))

    def _record(self, fused: Parts, inputs: Inputs) -> Tensor:
        with torch.enable_grad():
            self._recorded = encoded = self.module.encoder(inputs.features)
        return torch.from_numpy(head_forward(fused, floats(encoded)))

    def _backward(self, fused: Parts, d_output: Tensor) -> None:
        encoded, self._recorded = self._recorded, None
        assert encoded is not None and self._gradient is not None
        self._gradient.zero_()
        encoded.backward(torch.from_numpy(head_backward(fused, floats(encoded), floats(d_output))))


class RecurrentTower(EncodedTower):
    _unrolled: tuple[recurrent.Unrolled, Tensor | None] | None = None

    def call(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        encoder, head = self.module.children()
        encode = encoder if inputs.features.ndim == 3 else encoder.step
        encoded, state = encode(inputs.features, inputs.state)
        rows, wanted = encoded.flatten(0, -2), inputs.positions
        return head(rows if wanted is None else rows.index_select(0, wanted)), state

    def _perceptrons(self) -> list[list[Tensor]]:
        inward, onward, inward_bias, onward_bias = self.module.encoder.parameters()
        return [[inward, inward_bias], [onward, onward_bias], *super()._perceptrons()]

    def _forward(self, fused: Parts, inputs: Inputs) -> Outputs:
        output, unrolled = _unroll(fused, inputs)
        self._unrolled = None  # it has been written over
        return Outputs(output, torch.from_numpy(unrolled.states[-1].copy()))

    def _record(self, fused: Parts, inputs: Inputs) -> Tensor:
        output, unrolled = _unroll(fused, inputs)
        self._unrolled = unrolled, inputs.positions
        return output

    def _backward(self, fused: Parts, d_output: Tensor) -> None:
        assert self._unrolled
        (unrolled, wanted), self._unrolled = self._unrolled, None
        if wanted is not None:
            whole = d_output.new_zeros(len(d_output), unrolled.features[..., 0].size)
            d_output = whole.scatter_add_(1, wanted.expand(d_output.shape), d_output)
        recurrent.backward(fused, unrolled, floats(d_output))


def _unroll(fused: Parts, inputs: Inputs) -> tuple[Tensor, recurrent.Unrolled]:
    assert inputs.state is not None
    features = inputs.features if inputs.features.ndim == 3 else inputs.features.unsqueeze(0)
    output, unrolled = recurrent.forward(fused, floats(features), inputs.state.detach().numpy())
    if inputs.positions is not None:
        output = output.take(inputs.positions.numpy(), 1)
    return torch.from_numpy(output), unrolled
