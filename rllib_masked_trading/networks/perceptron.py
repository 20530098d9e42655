"""A multilayer perceptron over one flat vector of weights, with its backward pass written out.

At these sizes autograd and per-tensor optimizers cost as much as the arithmetic. The tests hold
every gradient here to autograd's.

Inputs are `[B, features]`, and outputs `[outputs, B]`: with the batch last, a softmax over a few
actions runs along whole vector registers.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

Layers = list[tuple[Tensor, Tensor]]  # weight [inputs, outputs] and bias [outputs]


def count(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


def split(flat: Tensor, sizes: Sequence[int]) -> Layers:
    """Views of `flat`, which may hold weights or their gradients."""
    layers, start = [], 0
    for inputs, outputs in pairwise(sizes):
        middle, stop = start + inputs * outputs, start + (inputs + 1) * outputs
        layers.append((flat[start:middle].view(inputs, outputs), flat[middle:stop]))
        start = stop
    return layers


def initial(sizes: Sequence[int], output_gain: float, generator: torch.Generator) -> Tensor:
    flat = torch.zeros(count(sizes))
    layers = split(flat, sizes)
    for index, (weight, _) in enumerate(layers, 1):
        gain = output_gain if index == len(layers) else 1.0
        weight.normal_(0, gain / len(weight) ** 0.5, generator=generator)
    return flat


def forward(layers: Layers, x: Tensor, tanh: bool) -> tuple[Tensor, list[Tensor]]:
    """The output, and each layer's input for `backward`."""
    inputs = [x]
    for weight, bias in layers[:-1]:
        x = torch.addmm(bias, x, weight)
        x = x.tanh_() if tanh else x.relu_()
        inputs.append(x)
    weight, bias = layers[-1]
    return torch.addmm(bias.unsqueeze(1), weight.T.contiguous(), x.T), inputs


def backward(
    layers: Layers, inputs: list[Tensor], d_output: Tensor, tanh: bool, into: Layers
) -> None:
    """Write the gradient of each layer `into`, given that of the output `[outputs, B]`."""
    into[-1][0].copy_((d_output @ inputs[-1]).T)
    torch.sum(d_output, 1, out=into[-1][1])
    d = d_output.T
    for index in range(len(layers) - 1, 0, -1):
        d = d @ layers[index][0].T.contiguous()
        if tanh:
            torch.ops.aten.tanh_backward.grad_input(d, inputs[index], grad_input=d)
        else:
            torch.ops.aten.threshold_backward.grad_input(d, inputs[index], 0, grad_input=d)
        torch.mm(inputs[index - 1].T, d, out=into[index - 1][0])
        torch.sum(d, 0, out=into[index - 1][1])


def factorised_noise(sizes: Sequence[int], generator: torch.Generator, into: Layers) -> None:
    """Noisy nets' noise: one draw for each input and each output, not for each weight."""
    widths = [width for pair in pairwise(sizes) for width in pair]
    draws = torch.randn(sum(widths), generator=generator, device=generator.device)
    parts = (draws.sign() * draws.abs().sqrt()).split(widths)
    for (weight, bias), rows, columns in zip(into, parts[::2], parts[1::2], strict=True):
        torch.outer(rows, columns, out=weight)
        bias.copy_(columns)
