"""A perceptron on the CPU: a block of rows goes through all layers while it is in the first cache.

A fused loss is a loop of `forward_block`, its own work on `outputs`, and `backward_block`.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
import torch

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import LANES, LINE
from rllib_masked_trading.networks.fused.tiles import multiply
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes, Workspace

MIN_WORK = 2_000_000  # rows × weights for a thread; less is over before it has woken
MIN_ROWS = 48  # for a thread, which first loads all the weights
_AHEAD = 3 * LINE  # of a longer row, the CPU fetches the rest by itself

Result = TypeVar("Result")


@inlined
def forward_inputs(passes: Passes, count: int) -> None:
    """Fill `outputs` from the first `count` rows of `inputs`."""
    multiply(passes.memory, passes.forward, count)


@inlined
def give_row(passes: Passes, r: int, table: np.ndarray, row: int, width: int) -> None:
    """The inputs of the block's row `r` are the first `width` of that `row` of `table`."""
    start, place = row * table.shape[1], r * passes.inputs.shape[1] + 1
    if width < LANES:
        lanes.store(passes.inputs, place, LANES, lanes.load(table, start, width))
        return
    for j in range(0, width, LANES):  # the last overlaps, as part of a vector loads more slowly
        at = min(j, width - LANES)
        lanes.store(passes.inputs, place + at, LANES, lanes.load(table, start + at, LANES))


@shared
def forward_block(passes: Passes, features: np.ndarray, rows: np.ndarray, first: int) -> int:
    """Fill `outputs` from `features[rows[first:][:ROWS]]`, and return how many rows that is."""
    count = ROWS if first + ROWS < len(rows) else len(rows) - first
    width = features.shape[1]
    for r in range(count):
        give_row(passes, r, features, rows[first + r], width)
    # The next block's rows, a few after each product: a CPU cannot wait for so many at once.
    ahead, last = first + ROWS, min(width, _AHEAD) - 1
    share = -(-min(ROWS, len(rows) - ahead) // len(passes.forward))
    for i in range(len(passes.forward)):
        multiply(passes.memory, passes.forward[i : i + 1], count)
        for r in range(ahead + i * share, min(ahead + (i + 1) * share, len(rows))):
            for line in range(_AHEAD // LINE + 1):
                prefetch(features[rows[r]], min(line * LINE, last))
    return count


@inlined
def backward_block(passes: Passes, count: int) -> None:
    """Add to the gradient that of the `count` rows of the last `forward_block`."""
    multiply(passes.memory, passes.backward, count)


@compiled(allocates=False)
def _forward(given: tuple, features: np.ndarray, rows: np.ndarray, output: np.ndarray) -> None:
    passes = Passes(*given)
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, features, rows, first)
        for r in range(count):
            for o in range(len(output)):
                output[o, rows[first + r]] = passes.outputs[r, o]


@compiled(allocates=False)
def _backward(given: tuple, features: np.ndarray, rows: np.ndarray, d_output: np.ndarray) -> None:
    passes = Passes(*given)
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, features, rows, first)  # again, as nothing was stored
        for r in range(count):
            for o in range(len(d_output)):
                passes.outputs[r, o] = d_output[o, rows[first + r]]
        backward_block(passes, count)


def add_gradients(parts: list[tuple[Result, np.ndarray]], total: np.ndarray) -> list[Result]:
    """Each thread's result. The first wrote its gradient to `total`, and the others' join it."""
    for _, gradient in parts[1:]:
        total += gradient
    return [result for result, _ in parts]


class Fused:
    """The compiled passes of one perceptron. They split the rows over torch's count of threads,
    and for a given count their results repeat to the bit."""

    def __init__(
        self,
        sizes: Sequence[int],
        tanh: bool,
        weights: np.ndarray,
        gradient: np.ndarray | None,
        bfloat16: bool = False,
    ) -> None:
        self._sizes, self._tanh, self._weights, self._gradient = sizes, tanh, weights, gradient
        self._bfloat16 = bfloat16
        self._workspaces: dict[int, Workspace] = {}

    def passes(self, thread: int = 0) -> tuple:
        """For `forward_block`, with the weights as they are now."""
        return self._workspace(thread).load(self._weights)

    def rows_of(self, features: np.ndarray) -> np.ndarray:
        """The index of each. Compiled code checks no bounds, so this checks the width."""
        if features.shape[1:] != (self._sizes[0],):
            raise ValueError(f"the network reads {self._sizes[0]} values, not {features.shape[1:]}")
        return np.arange(len(features))

    def forward(self, features: np.ndarray) -> np.ndarray:
        """`[outputs, B]` from `features [B, D]`."""
        output = np.empty((self._sizes[-1], len(features)), np.float32)
        self.split(
            self.rows_of(features),
            lambda thread, rows: _forward(self.passes(thread), features, rows, output),
        )
        return output

    def backward(self, features: np.ndarray, d_output: np.ndarray) -> None:
        assert d_output.shape == (self._sizes[-1], len(features))
        self.differentiate(
            self.rows_of(features),
            lambda _, passes, rows: _backward(passes, features, rows, d_output),
        )

    def differentiate(
        self, rows: np.ndarray, loss: Callable[[int, tuple, np.ndarray], Result]
    ) -> list[Result]:
        """Write the gradient that `loss(thread, passes, rows)` adds up, and return its results."""
        total = self._gradient
        assert total is not None

        def work(thread: int, own: np.ndarray) -> tuple[Result, np.ndarray]:
            workspace = self._workspace(thread)
            result = loss(thread, workspace.load(self._weights, learning=True), own)
            workspace.store(gradient := np.empty_like(total) if thread else total)
            return result, gradient

        return add_gradients(self.split(rows, work), total)

    def split(
        self, rows: np.ndarray, work: Callable[[int, np.ndarray], Result], times: int = 1
    ) -> list[Result]:
        """`work(thread, its rows)` on as many threads as are worth it, in order. It takes each
        row through the network so many `times`."""
        threads, size = torch.get_num_threads(), times * len(rows) * len(self._weights)
        count = min(threads, size // MIN_WORK, len(rows) // MIN_ROWS)
        if count <= 1:
            return [work(0, rows)]
        mine, *others = np.array_split(rows, count)
        pool = _pool(threads - 1, os.getpid())
        waiting = [pool.submit(work, thread, part) for thread, part in enumerate(others, 1)]
        return [work(0, mine), *(future.result() for future in waiting)]

    def _workspace(self, thread: int) -> Workspace:
        if thread not in self._workspaces:
            self._workspaces[thread] = Workspace(self._sizes, self._tanh, bfloat16=self._bfloat16)
        return self._workspaces[thread]


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """By `process`, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "fused")
