"""What learners tell each other, so that together they make the update that one would."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.learning.rollout.batch import Column

Reduction = Literal["sum", "max"]
Work = Callable[..., None]


def nothing(*_: object) -> None:
    pass


class PeersLost(Exception):
    """An exchange did not end, because one of the learners is gone."""


class Peers:
    """The learners that take each gradient step together. This class is one all by itself.

    All must make the same exchanges in the same order, and all get the same answers to the bit.
    `rank` and `count` may change between updates.
    """

    rank, count = 0, 1

    def reduce(
        self, values: Column, how: Reduction, urgent: bool = True, meanwhile: Work = nothing
    ) -> None:
        """In place. Unless `urgent`, a device may do it later, in its turn. With an array, what is
        done `meanwhile` hides the wait for a slower learner, or for the network."""
        meanwhile()

    def confirm(self) -> None:
        """Once the device has finished: raise `PeersLost` if a sum left to it was cut short."""

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(values, "sum")

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(values, "max")

    def first(self, values: Tensor) -> Tensor:
        """Those of the first learner."""
        return self.sum(torch.zeros_like(values) if self.rank else values)

    def total(self, number: int) -> int:
        self.reduce(message := np.array([number]), "sum")
        return int(message[0])

    def share(self, rows: int) -> int:
        """This learner's part of so many rows, and at least one."""
        return max((rows + self.count - 1 - self.rank) // self.count, 1)

    def average(
        self, gradient: Column, rows: int | Tensor, scale: float = 1, meanwhile: Work = nothing
    ) -> None:
        """Turn the mean over this learner's `rows` into the mean over the rows of all, in place.

        If the rows' weights were divided by the largest of them, give that as `scale`, and they
        come out divided by the largest of all.
        """
        if self.count == 1:
            meanwhile()
        elif isinstance(gradient, np.ndarray):  # torch's calls would take longer than the exchange
            message: Column = np.empty(len(gradient) + 1 + self.count, np.float32)
            _pack(gradient, message, float(rows), float(scale), self.rank)
            self.reduce(message, "sum", False, meanwhile)
            _unpack(gradient, message)
        else:
            size = len(gradient)
            message = gradient.new_zeros(size + 1 + self.count)
            message[:size] = gradient * (rows * scale)
            message[size], message[size + 1 + self.rank] = rows, scale
            meanwhile()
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
