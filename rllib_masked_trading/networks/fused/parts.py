"""Perceptrons that are parts of a torch module, which lays their weights out in its own way."""

from collections.abc import Callable, Sequence

import numpy as np

from rllib_masked_trading.compiled import compiled, copy
from rllib_masked_trading.networks.fused.lanes import aligned_zeros
from rllib_masked_trading.networks.fused.passes import Fused, backward_block, forward_block
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes, Workspace


class Parts:
    """`order` has, for each, the places in `weights` of its own, as a `Perceptron` has them.

    The last is the head. Each but the first of several leaves the gradient of its inputs.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        tanh: bool,
        order: Sequence[np.ndarray],
        weights: np.ndarray,
        gradient: np.ndarray | None,
        bfloat16: bool,
    ) -> None:
        self.sizes, self._tanh, self._order, self._bfloat16 = sizes, tanh, order, bfloat16
        self._weights, self._gradient = weights, gradient
        self._split = Fused(sizes[0], tanh, weights, None).split
        self._spaces: dict[int, list[Workspace]] = {}
        self._seen, self._flat = b"", list[np.ndarray]()
        self._loaded: set[int] = set()  # the threads whose workspaces can act with `_flat`
        self._spare = np.zeros(0, np.float32)

    def run(self, work: Callable[[tuple, np.ndarray], None], rows: int, times: int = 1) -> None:
        """`work(the passes of each part, some rows)`, over threads as `Fused.split` has it."""
        self._gather()
        self._split(np.arange(rows), lambda thread, own: work(self._passes(thread), own), times)

    def differentiate(
        self, work: Callable[[tuple, np.ndarray], None], rows: int, times: int = 1
    ) -> None:
        """The same, and then write the parts' gradient that it has added up."""

        def share(thread: int, own: np.ndarray) -> list[np.ndarray]:
            work(self._passes(thread, learning=True), own)
            gradients = [np.empty(len(places), np.float32) for places in self._order]
            for space, gradient in zip(self._spaces[thread], gradients, strict=True):
                space.store(gradient)
            return gradients

        assert self._gradient is not None
        self._gather()
        shares = self._split(np.arange(rows), share, times)
        for places, first, *others in zip(self._order, *shares, strict=True):
            self._gradient[places] = sum(others, first)

    def spare(self, count: int) -> np.ndarray:
        """So many floats, until the next call. New memory would be faulted in at every step."""
        if len(self._spare) < count:
            self._spare = aligned_zeros(count, np.float32)
        return self._spare[:count]

    def _gather(self) -> None:
        """Only if the weights have changed, as they do not between the steps of a rollout."""
        if (now := self._weights.tobytes()) != self._seen:
            self._seen, self._loaded = now, set()
            self._flat = [self._weights.take(places) for places in self._order]

    def _passes(self, thread: int, learning: bool = False) -> tuple:
        if thread not in self._spaces:
            alone = len(self.sizes) == 1
            self._spaces[thread] = [
                Workspace(sizes, self._tanh, to_inputs=alone or i > 0, bfloat16=self._bfloat16)
                for i, sizes in enumerate(self.sizes)
            ]
        if learning or thread not in self._loaded:
            for space, weights in zip(self._spaces[thread], self._flat, strict=True):
                space.load(weights, learning)
            self._loaded.add(thread)
        if learning:  # which may have left inputs out
            self._loaded.remove(thread)
        return tuple(space.passes for space in self._spaces[thread])


@compiled(allocates=False)
def _head(
    parts: tuple, rows: np.ndarray, features: np.ndarray, output: np.ndarray, d_features: np.ndarray
) -> None:
    """Write `output [outputs, B]`; or if there are `d_features`, read its gradient from there."""
    head, width, back = Passes(*parts[0]), features.shape[1], len(d_features) > 0
    for first in range(0, len(rows), ROWS):
        count = forward_block(head, features, rows, first)
        for r in range(count):
            for o in range(len(output)):
                if back:
                    head.outputs[r, o] = output[o, rows[first + r]]
                else:
                    output[o, rows[first + r]] = head.outputs[r, o]
        if back:
            backward_block(head, count)
            for r in range(count):
                start = r * head.inputs.shape[1] + 1
                copy(head.inputs, start, d_features, rows[first + r] * width, width)


def head_forward(parts: Parts, features: np.ndarray) -> np.ndarray:
    """`[outputs, B]`, from the encoder's `features [B, D]`."""
    assert features.shape[1:] == (parts.sizes[0][0],)
    output = np.empty((parts.sizes[0][-1], len(features)), np.float32)
    parts.run(lambda own, rows: _head(own, rows, features, output, features[:0]), len(features))
    return output


def head_backward(parts: Parts, features: np.ndarray, d_output: np.ndarray) -> np.ndarray:
    """Returns the gradient of the `features`."""
    assert d_output.shape == (parts.sizes[0][-1], len(features))
    result = np.empty_like(features)
    parts.differentiate(lambda own, rows: _head(own, rows, features, d_output, result), len(result))
    return result
