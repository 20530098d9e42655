"""The fast case of `Tower`: a multilayer perceptron with its backward pass written out.

At these sizes autograd costs nearly as much as the arithmetic. The tests hold this tower to a
`ModuleTower` of the same layers.
"""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from rllib_masked_trading.networks.tower import Inputs, Layer, Outputs, Tower


class Perceptron(Tower):
    def __init__(
        self, sizes: Sequence[int], tanh: bool, output_gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.sizes, self._tanh = tuple(sizes), tanh
        self.count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        self._activations: list[Tensor] = []  # each layer's input, at the last `record`
        self.attach(torch.zeros(self.count))
        for index, (weight, _) in enumerate(self._layers, 1):
            gain = output_gain if index == len(self._layers) else 1.0
            weight.normal_(0, gain / len(weight) ** 0.5, generator=generator)

    def initial(self) -> Tensor:
        return self._weights

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        self._weights, self._layers = weights.detach(), self._split(weights.detach())
        self._gradients = [] if gradient is None else self._split(gradient)

    def twin(self, weights: Tensor, gradient: Tensor | None = None) -> Self:
        twin = copy.copy(self)
        twin._activations = []
        twin.attach(weights, gradient)
        return twin

    def forward(self, inputs: Inputs) -> Outputs:
        return Outputs(self._run(self._layers, inputs.features, []))

    def of(self, weights: Tensor, features: Tensor) -> Tensor:
        """The output as a function of `weights` that autograd can follow."""
        return self._run(self._split(weights), features, [])

    def record(self, inputs: Inputs) -> Tensor:
        self._activations.clear()
        return self._run(self._layers, inputs.features, self._activations)

    def backward(self, d_output: Tensor) -> None:
        inputs, into = self._activations, self._gradients
        into[-1][0].copy_((d_output @ inputs[-1]).T)
        torch.sum(d_output, 1, out=into[-1][1])
        d = d_output.T
        for index in range(len(into) - 1, 0, -1):
            d = d @ self._layers[index][0].T.contiguous()
            if self._tanh:
                torch.ops.aten.tanh_backward.grad_input(d, inputs[index], grad_input=d)
            else:
                torch.ops.aten.threshold_backward.grad_input(d, inputs[index], 0, grad_input=d)
            torch.mm(inputs[index - 1].T, d, out=into[index - 1][0])
            torch.sum(d, 0, out=into[index - 1][1])
        inputs.clear()  # so that the next tower's activations reuse this memory, still in cache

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

    def _run(self, layers: list[tuple[Tensor, Tensor]], x: Tensor, seen: list[Tensor]) -> Tensor:
        seen.append(x)
        for weight, bias in layers[:-1]:
            x = torch.addmm(bias, x, weight)
            x = x.tanh_() if self._tanh else x.relu_()
            seen.append(x)
        weight, bias = layers[-1]
        return torch.addmm(bias.unsqueeze(1), weight.T.contiguous(), x.T)

    def _split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers, start = [], 0
        for inputs, outputs in pairwise(self.sizes):
            middle, stop = start + inputs * outputs, start + (inputs + 1) * outputs
            layers.append((flat[start:middle].view(inputs, outputs), flat[middle:stop]))
            start = stop
        return layers
