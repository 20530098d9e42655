"""What learners tell each other, so that together they make the update that one would."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.networks import devices

Reduction = Literal["sum", "max"]


class PeersLost(Exception):
    """An exchange did not end, because one of the learners is gone."""


class Peers:
    """The learners that take each gradient step together. This class is one all by itself.

    All must make the same exchanges in the same order, and all get the same answers to the bit.
    `rank` and `count` may change between updates.
    """

    rank, count = 0, 1

    def reduce(self, values: Tensor | np.ndarray, how: Reduction, urgent: bool = True) -> None:
        """In place. Unless `urgent`, a device may do it later, in its turn."""

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(values, "sum")

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(values, "max")

    def first(self, values: Tensor) -> Tensor:
        """Those of the first learner."""
        return self.sum(torch.zeros_like(values) if self.rank else values)

    def total(self, number: int) -> int:
        return number if self.count == 1 else int(self.totals([number])[0])

    def totals(self, numbers: Sequence[float]) -> list[float]:
        self.reduce(message := np.array(numbers, float), "sum")
        return message.tolist()

    def share(self, rows: int) -> int:
        """This learner's part of so many rows, and at least one."""
        return max((rows + self.count - 1 - self.rank) // self.count, 1)

    def average(self, gradient: Tensor, rows: int | Tensor, scale: float = 1) -> None:
        """Turn the mean over this learner's `rows` into the mean over the rows of all, in place.

        If the rows' weights were divided by the largest of them, give that as `scale`, and they
        come out divided by the largest of all.
        """
        if self.count == 1:
            return
        size = gradient.numel()
        if devices.compiles(gradient):  # torch's calls would take longer than the exchange
            own, parts = gradient.numpy(), np.empty(size + 1 + self.count, np.float32)
            _pack(own, parts, float(rows), float(scale), self.rank)
            self.reduce(parts, "sum")
            _unpack(own, parts)
            return
        message = gradient.new_zeros(size + 1 + self.count)
        message[:size] = gradient * (rows * scale)
        message[size], message[size + 1 + self.rank] = rows, scale
        self.reduce(message, "sum", urgent=False)
        gradient[:] = message[:size] / (message[size].clamp(min=1) * message[size + 1 :].max())

    def _reduced(self, values: Tensor, how: Reduction) -> Tensor:
        if self.count > 1:
            values = values.clone(memory_format=torch.contiguous_format)
            self.reduce(values, how)
        return values


ALONE = Peers()


@compiled(allocates=False)
def _pack(gradient: np.ndarray, message: np.ndarray, rows: float, scale: float, rank: int) -> None:
    """The weighted gradient, the rows, and a place for each learner's scale."""
    size, weight = len(gradient), np.float32(rows * scale)
    for i in range(size):
        message[i] = gradient[i] * weight
    for i in range(size, len(message)):
        message[i] = 0
    message[size], message[size + 1 + rank] = rows, scale


@compiled(allocates=False)
def _unpack(gradient: np.ndarray, message: np.ndarray) -> None:
    size, scale = len(gradient), np.float32(0)
    for i in range(size + 1, len(message)):
        scale = max(scale, message[i])
    whole = max(message[size], np.float32(1)) * scale
    for i in range(size):
        gradient[i] = message[i] / whole
