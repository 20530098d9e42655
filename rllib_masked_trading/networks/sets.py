"""`network: set`: a score for each item from shared weights, at any number of items.

    e[i] = encoder(x[i]), and then any layers of attention among them (Vaswani et al. 2017)
    context, others = summary(mean of e, maximum of e, their count)      (Zaheer et al. 2017)
    score[i] = scorer(activation(e[i] − mean of e + context))

The output is each item's scores, and then `others`: those of the actions that are no item, and
the state's value. Padding takes no part in any of it, and scores 0.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rllib_masked_trading.networks.fused.sets import FusedSet
from rllib_masked_trading.networks.perceptron import Perceptron, floats
from rllib_masked_trading.networks.settings import Architecture, SetOptions
from rllib_masked_trading.networks.tower import Inputs, Layer, Outputs, Tower

LOWEST = torch.finfo(torch.float32).min  # unlike -inf, it leaves no NaN in an empty set


class SetTower(Tower):
    fused: FusedSet | None

    def __init__(
        self,
        architecture: Architecture,
        features: int,
        per_item: int,
        others: int,
        output_gain: float,
        generator: torch.Generator,
    ) -> None:
        """It has `per_item` outputs for each item, of which a critic has none, and `others`."""
        super().__init__()
        self.options = options = SetOptions.parse(architecture.options)
        self.features, self._tanh, size = features, architecture.activation == "tanh", options.size
        self._context = size if per_item else 0

        def perceptron(*sizes: int, gain: float = 1) -> Perceptron:
            return Perceptron(sizes, self._tanh, gain, generator)

        parts = {"encoder": perceptron(features, *[size] * options.layers)}
        for layer in range(options.attention):  # each starts near doing nothing
            parts[f"attend_{layer}"] = perceptron(size, 3 * size)
            parts[f"merge_{layer}"] = perceptron(size, 2 * size, size, gain=0.1)
        parts["summary"] = summary = perceptron(2 * size + 1, size, self._context + others)
        summary.layers(summary.initial())[-1].weight[:, self._context :] *= output_gain
        if per_item:
            parts["scorer"] = perceptron(size, *architecture.hidden, per_item, gain=output_gain)
        self._parts, self.parts = parts, nn.ModuleDict(parts)
        self.count = sum(part.count for part in parts.values())
        self._recorded: tuple[Any, ...] = ()
        self.attach(torch.cat([part.initial() for part in parts.values()]))

    def initial(self) -> Tensor:
        return self._weights

    def attach(self, weights: Tensor, gradient: Tensor | None = None) -> None:
        self._weights, self._gradient, self.fused = weights.detach(), gradient, None
        parts, pieces = self._parts.values(), self._split(self._weights).values()
        for part, own in zip(parts, pieces, strict=True):
            part.attach(own)
        if all(part.fused for part in parts) and not self.options.attention:
            into = None if gradient is None else gradient.numpy()
            sizes, arrays = [part.sizes for part in parts], [own.numpy() for own in pieces]
            sees_illegal = self.options.padding == "zeros"
            self.fused = FusedSet(sizes, self._tanh, sees_illegal, arrays, into, self.rounds)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"fused": None}  # a copy's views would share no memory

    def fused_over(self, inputs: Inputs) -> FusedSet | None:
        items = inputs.features.shape[1] // self.features
        return self.fused and self.fused.over(self._mask(inputs).contiguous().numpy(), items)

    def forward(self, inputs: Inputs) -> Outputs:
        if fused := self.fused_over(inputs):
            return Outputs(torch.from_numpy(fused.forward(floats(inputs.features))))
        return Outputs(self.of(self._weights, inputs))

    def record(self, inputs: Inputs) -> Tensor:
        if self.fused:
            self._recorded = (inputs,)
            return self.forward(inputs).output
        with torch.enable_grad():
            leaf = self._weights.detach().requires_grad_()
            self._recorded = (self.of(leaf, inputs), leaf)
        return self._recorded[0].detach()

    def backward(self, d_output: Tensor) -> None:
        assert self._gradient is not None
        recorded, self._recorded = self._recorded, ()
        if self.fused and (fused := self.fused_over(recorded[0])):
            fused.backward(floats(recorded[0].features), floats(d_output))
        else:
            self._gradient.copy_(torch.autograd.grad(recorded[0], recorded[1], d_output)[0])

    def of(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """The output as a function of `weights` that autograd can follow."""
        items = inputs.features.shape[1] // self.features
        x = inputs.features.unflatten(1, (items, self.features))
        return self.of_items(weights, x, self._mask(inputs)[:, :items])

    def of_items(self, weights: Tensor, x: Tensor, legal: Tensor) -> Tensor:
        """The same from `x [B, items, features]` and `legal [B, items]`. ONNX follows this."""
        own = self._split(weights)

        def run(name: str, rows: Tensor) -> Tensor:
            output = self._parts[name].of(own[name], rows.flatten(0, -2)).T
            return output.reshape(*rows.shape[:-1], output.shape[1])

        present = legal | (x != 0).any(2) if self.options.padding == "zeros" else legal
        real = present.unsqueeze(2)
        e = run("encoder", torch.where(real, x, 0.0))
        for layer in range(self.options.attention):
            heard = _attend(run(f"attend_{layer}", _normed(e)), present, self.options.heads)
            e = e + run(f"merge_{layer}", _normed(e) + heard)
        pooled = _pooled(e, real)
        summary = run("summary", pooled)
        others = summary[:, self._context :]
        if not self._context:
            return others.T
        joined = e + (summary[:, : self._context] - pooled[:, : self._context]).unsqueeze(1)
        scores = run("scorer", joined.tanh() if self._tanh else joined.relu())
        return torch.cat([torch.where(real, scores, 0.0).flatten(1), others], 1).T

    def layers(self, flat: Tensor) -> list[Layer]:
        pieces = self._split(flat).items()
        return [layer for name, own in pieces for layer in self._parts[name].layers(own)]

    def input_weights(self) -> list[Tensor]:
        return self._parts["encoder"].input_weights()

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, part in self._parts.items()
            for key, tensor in part.tensors().items()
        }

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat[: self.count].split([part.count for part in self._parts.values()])
        return dict(zip(self._parts, pieces, strict=True))

    def _mask(self, inputs: Inputs) -> Tensor:
        """Without one, no item is padding."""
        if inputs.mask is None:
            return torch.ones_like(inputs.features, dtype=torch.bool)
        return inputs.mask


def _pooled(e: Tensor, real: Tensor) -> Tensor:
    """`[B, 2 × size + 1]`, from `e [B, items, size]` and `real [B, items, 1]`."""
    count = real.float().sum(1)
    mean = torch.where(real, e, 0.0).sum(1) / count.clamp(min=1)
    top = torch.where(count > 0, torch.where(real, e, LOWEST).amax(1), 0.0)
    return torch.cat([mean, top, (1 + count).log() / 2 - 1], 1)


def _normed(e: Tensor) -> Tensor:
    return nn.functional.layer_norm(e, e.shape[-1:])


def _attend(projected: Tensor, present: Tensor, heads: int) -> Tensor:
    """`[B, items, size]`, from each item's query, key and value side by side."""
    query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    logits = torch.where(present[:, None, None], query @ key.mT / math.sqrt(key.shape[3]), LOWEST)
    return (logits.softmax(3) @ value).transpose(1, 2).flatten(2)
