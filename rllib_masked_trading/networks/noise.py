"""Noisy nets (Fortunato et al. 2018), with factorised noise on a tower's linear layers."""

import torch
from torch import Tensor

from rllib_masked_trading.networks.tower import Tower

NOISE_SCALE = 0.5  # σ₀


def initial_scales(tower: Tower) -> Tensor:
    scales = torch.zeros(tower.count)
    for weight, bias in tower.layers(scales):
        for part in (weight,) if bias is None else (weight, bias):
            part.fill_(NOISE_SCALE / len(weight) ** 0.5)
    return scales


class NoisyTower:
    """`tower` computes with one draw, mean + scale × noise. `flat` is means, then scales."""

    def __init__(self, tower: Tower, flat: Tensor, gradient: Tensor | None = None) -> None:
        self._mean, self._scale = flat.chunk(2)
        self._gradients = () if gradient is None else gradient.chunk(2)
        self.noise, self._drawn = torch.zeros_like(self._mean), torch.zeros_like(self._mean)
        self._layers = tower.layers(self.noise)
        self._widths = [width for layer in self._layers for width in layer.weight.shape]
        self.tower = tower.twin(self._drawn, *self._gradients[:1])

    def draw(self, generator: torch.Generator) -> Tower:
        """One draw for each input and each output, not for each weight."""
        draws = torch.randn(sum(self._widths), generator=generator, device=generator.device)
        parts = (draws.sign() * draws.abs().sqrt()).split(self._widths)
        for (weight, bias), rows, columns in zip(
            self._layers, parts[::2], parts[1::2], strict=True
        ):
            torch.outer(rows, columns, out=weight)
            if bias is not None:
                bias.copy_(columns)
        torch.addcmul(self._mean, self._scale, self.noise, out=self._drawn)
        return self.tower

    def backward(self) -> None:
        """After the tower's own, which gave the gradient of the means."""
        d_mean, d_scale = self._gradients
        torch.mul(d_mean, self.noise, out=d_scale)
