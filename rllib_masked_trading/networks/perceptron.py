"""A multilayer perceptron: compiled on the CPU (`fused.py`), and by autograd on a GPU."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.fused.passes import Fused
from rllib_masked_trading.networks.tower import Inputs, Layer, Outputs, Tower

MAX_FUSED_WEIGHTS = 200_000  # more do not stay in the cache, and torch's own products are faster


class Perceptron(Tower):
    fused: Fused | None

    def __init__(
        self, sizes: Sequence[int], tanh: bool, output_gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.sizes, self._tanh = tuple(sizes), tanh
        self.count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        self._recorded: tuple[Tensor, ...] = ()
        self.attach(torch.zeros(self.count))
        for index, (weight, _) in enumerate(self._layers, 1):
            gain = output_gain if index == len(self._layers) else 1.0
            weight.normal_(0, gain / len(weight) ** 0.5, generator=generator)

    def initial(self) -> Tensor:
        return self._weights

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        self._weights, self._layers = weights.detach(), self._split(weights.detach())
        self._gradient, self.fused = gradient, None
        if devices.compiles(weights) and self.count <= MAX_FUSED_WEIGHTS:
            into = None if gradient is None else gradient.numpy()
            self.fused = Fused(self.sizes, self._tanh, self._weights.numpy(), into, self.rounds)

    def twin(self, weights: Tensor, gradient: Tensor | None = None) -> Self:
        twin = copy.copy(self)
        twin.attach(weights, gradient)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"fused": None}  # a copy's views would share no memory

    def fused_over(self, inputs: Inputs) -> Fused | None:
        return self.fused

    def forward(self, inputs: Inputs) -> Outputs:
        if self.fused:
            return Outputs(torch.from_numpy(self.fused.forward(floats(inputs.features))))
        return Outputs(self._run(self._layers, inputs.features))

    def of(self, weights: Tensor, features: Tensor) -> Tensor:
        """The output as a function of `weights` that autograd and ONNX can follow."""
        return self._run(self._split(weights), features)

    def record(self, inputs: Inputs) -> Tensor:
        if self.fused:
            self._recorded = (inputs.features,)
            return self.forward(inputs).output
        with torch.enable_grad():
            leaf = self._weights.detach().requires_grad_()
            self._recorded = (self.of(leaf, inputs.features), leaf)
        return self._recorded[0].detach()

    def backward(self, d_output: Tensor) -> None:
        assert self._gradient is not None
        recorded, self._recorded = self._recorded, ()
        if self.fused:
            self.fused.backward(floats(recorded[0]), floats(d_output))
        else:
            self._gradient.copy_(torch.autograd.grad(recorded[0], recorded[1], d_output)[0])

    def layers(self, flat: Tensor) -> list[Layer]:
        return [Layer(*pair) for pair in self._split(flat)]

    def input_weights(self) -> list[Tensor]:
        return [self._layers[0][0]]

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{part}": tensor
            for index, (weight, bias) in enumerate(self._layers)
            for part, tensor in (("weight", weight.T), ("bias", bias))
        }

    def _run(self, layers: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        for weight, bias in layers[:-1]:
            x = torch.addmm(bias, x, weight)
            x = x.tanh_() if self._tanh else x.relu_()
        weight, bias = layers[-1]
        return torch.addmm(bias.unsqueeze(1), weight.T.contiguous(), x.T)

    def _split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        shapes = list(pairwise(self.sizes))
        parts = flat[: self.count].split([size for m, n in shapes for size in (m * n, n)])
        return [(parts[2 * i].view(shape), parts[2 * i + 1]) for i, shape in enumerate(shapes)]


def floats(tensor: Tensor) -> np.ndarray:
    """The one type of array that the compiled code is built for."""
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)


def fused_of(tower: Tower | None) -> Fused | None:
    return tower.fused if isinstance(tower, Perceptron) else None
