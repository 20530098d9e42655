"""What learners tell each other, so that together they make the update that one would."""

from typing import Any, Literal

import torch
from torch import Tensor

Reduction = Literal["sum", "max"]


class PeersLost(Exception):
    """An exchange did not end, because one of the learners is gone."""


class Peers:
    """The learners that take each gradient step together. This class is one all by itself.

    All must make the same exchanges in the same order, and all get the same answers to the bit.
    `rank` and `count` may change between updates.
    """

    rank, count = 0, 1
    device = torch.device("cpu")

    def reduce(self, values: Tensor, how: Reduction, urgent: bool = True) -> None:
        """In place. Unless `urgent`, a device may do it later, in its turn."""

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(values, "sum")

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(values, "max")

    def first(self, values: Tensor) -> Tensor:
        """Those of the first learner."""
        return self.sum(torch.zeros_like(values) if self.rank else values)

    def total(self, number: int) -> int:
        if self.count == 1:
            return number
        return int(self.sum(torch.tensor([number], device=self.device)))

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
        size = len(gradient)
        message = gradient.new_zeros(size + 1 + self.count)
        own: Any = gradient
        parts: Any = message
        if gradient.is_cpu:  # NumPy's calls cost a fraction of torch's
            own, parts, rows = gradient.numpy(), message.numpy(), int(rows)
        parts[:size] = own * (rows * scale)
        parts[size], parts[size + 1 + self.rank] = rows, scale
        self.reduce(message, "sum", urgent=False)
        own[:] = parts[:size] / ((parts[size] + (parts[size] == 0)) * parts[size + 1 :].max())

    def _reduced(self, values: Tensor, how: Reduction) -> Tensor:
        if self.count > 1:
            values = values.clone()
            self.reduce(values, how)
        return values


ALONE = Peers()
