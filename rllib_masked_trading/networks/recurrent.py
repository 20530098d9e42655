"""`gru` and `lstm`: compiled on the CPU, and by autograd on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.fused.recurrent import FusedRecurrent, Unrolled
from rllib_masked_trading.networks.perceptron import MAX_FUSED_WEIGHTS, floats
from rllib_masked_trading.networks.tower import Inputs, ModuleTower, Outputs


class RecurrentTower(ModuleTower):
    fused: FusedRecurrent | None = None
    _unrolled: tuple[Unrolled, Tensor | None] | None = None

    def call(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        encoder, head = self.module.children()
        encode = encoder if inputs.features.ndim == 3 else encoder.step
        encoded, state = encode(inputs.features, inputs.state)  # type: ignore[operator]
        rows, wanted = encoded.flatten(0, -2), inputs.positions
        return head(rows if wanted is None else rows.index_select(0, wanted)), state

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        super().attach(weights, gradient)
        self.fused = None
        if not (devices.compiles(weights) and self.count <= MAX_FUSED_WEIGHTS):
            return
        views = (view for _, view in self._views(torch.arange(self.count)))
        inward, onward, inward_bias, onward_bias, *head = views
        parts = [[inward, inward_bias], [onward, onward_bias], head]
        self.fused = FusedRecurrent(
            [(part[0].shape[1], *map(len, part[1::2])) for part in parts],
            any(isinstance(module, nn.Tanh) for module in self.module.modules()),
            [torch.cat([places.t().flatten() for places in part]).numpy() for part in parts],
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
        if not self.fused:
            return super().forward(inputs)
        output, unrolled = self._unroll(inputs)
        return Outputs(output, torch.from_numpy(unrolled.states[-1]))

    def record(self, inputs: Inputs) -> Tensor:
        if not self.fused:
            return super().record(inputs)
        output, unrolled = self._unroll(inputs)
        self._unrolled = unrolled, inputs.positions
        return output

    def backward(self, d_output: Tensor) -> None:
        if not (self.fused and self._unrolled):
            return super().backward(d_output)
        (unrolled, wanted), self._unrolled = self._unrolled, None
        if wanted is not None:
            length, count, _ = unrolled.features.shape
            whole = d_output.new_zeros(len(d_output), length * count)
            d_output = whole.index_add_(1, wanted, d_output)
        return self.fused.backward(unrolled, floats(d_output))

    def _unroll(self, inputs: Inputs) -> tuple[Tensor, Unrolled]:
        assert self.fused and inputs.state is not None
        features = inputs.features if inputs.features.ndim == 3 else inputs.features.unsqueeze(0)
        array, unrolled = self.fused.forward(floats(features), inputs.state.detach().numpy())
        output, wanted = torch.from_numpy(array), inputs.positions
        return output if wanted is None else output.index_select(1, wanted), unrolled
