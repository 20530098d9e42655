"""The fast case of a pooled `SetTower`: a block of whole sets goes through its three perceptrons.

Padding is left out as the block is gathered, so it costs no arithmetic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.networks.fused.passes import (
    ROWS,
    Fused,
    Passes,
    Workspace,
    backward_block,
    forward_inputs,
)

BLOCK_ITEMS = 144  # a block takes no more sets once it has so many items
_ZERO, _ONE, _NEVER = np.float32(0), np.float32(1), np.float32(np.nan)


class Block(NamedTuple):
    encoder: Passes  # a row for each item
    summary: Passes  # a row for each set
    scorer: Passes  # a row for each item; unused unless `per_item`
    starts: np.ndarray  # [ROWS + 1]: each set's first row of items
    items: np.ndarray  # each row's place in its set
    peaks: np.ndarray  # [ROWS, size]: each set's largest embeddings
    per_item: int
    tanh: bool


@inlined
def _block(parts: tuple, room: tuple) -> Block:
    starts, items, peaks, per_item, tanh = room
    encoder, summary, scorer = Passes(*parts[0]), Passes(*parts[1]), Passes(*parts[2])
    return Block(encoder, summary, scorer, starts, items, peaks, per_item, tanh)


@shared
def _gather(block: Block, x: np.ndarray, present: np.ndarray, rows: np.ndarray) -> int:
    """Give the encoder the items of the first `rows` that fit. Returns how many sets that is."""
    sets = count = 0
    while sets < min(len(rows), ROWS) and count < BLOCK_ITEMS:
        row = rows[sets]
        for item in range(x.shape[1]):  # a branch on the mask would be mispredicted
            block.items[count] = item
            count += present[row, item]
        for r in range(block.starts[sets], count):
            given, inputs = x[row, block.items[r]], block.encoder.inputs[r, 1:]
            for j in range(len(given)):
                inputs[j] = given[j]
        sets += 1
        block.starts[sets] = count
    return sets


@shared
def _pool(block: Block, s: int) -> None:
    first, last, peak = block.starts[s], block.starts[s + 1], block.peaks[s]
    size = len(peak)
    mean, top = block.summary.inputs[s, 1:], block.summary.inputs[s, 1 + size :]
    for j in range(size):
        mean[j], peak[j] = _ZERO, np.float32(-np.inf) if last > first else _ZERO
    for r in range(first, last):
        own = block.encoder.outputs[r]
        for j in range(size):
            mean[j] += own[j]
            peak[j] = own[j] if own[j] > peak[j] else peak[j]
    share = _ONE / np.float32(max(last - first, 1))
    for j in range(size):
        mean[j] *= share
        top[j] = peak[j]
    top[size] = math.log(1 + last - first) / 2 - 1


@shared
def _forward_sets(block: Block, sets: int) -> None:
    count, size = block.starts[sets], block.peaks.shape[1]
    forward_inputs(block.encoder, count)
    for s in range(sets):
        _pool(block, s)
    forward_inputs(block.summary, sets)
    if not block.per_item:
        return
    for s in range(sets):
        context = block.summary.outputs[s]
        for r in range(block.starts[s], block.starts[s + 1]):
            own, joined = block.encoder.outputs[r], block.scorer.inputs[r, 1:]
            for j in range(size * block.tanh):
                joined[j] = math.tanh(own[j] + context[j])
            for j in range(size * (not block.tanh)):
                joined[j] = _ZERO if own[j] + context[j] < 0 else own[j] + context[j]
    forward_inputs(block.scorer, count)


@shared
def _join_backward(block: Block, s: int) -> None:
    """Take the gradient of the scorer's inputs through their activation, and on to the context."""
    context, size = block.summary.outputs[s], block.peaks.shape[1]
    first, last = block.starts[s], block.starts[s + 1]
    for r in range(first, last):
        own, d = block.encoder.outputs[r], block.scorer.inputs[r, 1:]
        for j in range(size * block.tanh):
            d[j] *= _ONE - math.tanh(own[j] + context[j]) ** 2
        for j in range(size * (not block.tanh)):
            d[j] = _ZERO if own[j] + context[j] <= 0 else d[j]
    for j in range(size):
        context[j] = _ZERO
    for r in range(first, last):
        d = block.scorer.inputs[r, 1:]
        for j in range(size):
            context[j] += d[j]


@shared
def _pool_backward(block: Block, s: int) -> None:
    """Put the gradient of the embeddings in their place. Of equal peaks, the first takes it all."""
    first, last, peak = block.starts[s], block.starts[s + 1], block.peaks[s]
    size, share = len(peak), _ONE / np.float32(max(last - first, 1))
    d_mean, d_top = block.summary.inputs[s, 1:], block.summary.inputs[s, 1 + size :]
    for r in range(first, last):
        own, d = block.encoder.outputs[r], block.scorer.inputs[r * (block.per_item > 0), 1:]
        for j in range(size):
            top, extra = peak[j], d_top[j]
            peak[j] = _NEVER if own[j] == top else top
            own[j] = d_mean[j] * share + (extra if own[j] == top else _ZERO)
        for j in range(size * (block.per_item > 0)):
            own[j] += d[j]


@inlined
def _exchange(
    own: np.ndarray, first: int, table: np.ndarray, at: int, row: int, count: int, back: bool
) -> None:
    """`own[first:][:count]` to `table[at:][:count, row]`, or `back` from there."""
    for k in range(count):
        if back:
            own[first + k] = table[at + k, row]
        else:
            table[at + k, row] = own[first + k]


@compiled(allocates=False)
def _run(
    parts: tuple,
    room: tuple,
    x: np.ndarray,
    present: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    back: bool,
) -> None:
    """Write the outputs to `table`, or going `back`, read their gradient from it."""
    block = _block(parts, room)
    per_item, done = block.per_item, 0
    context, scores = block.peaks.shape[1] * (per_item > 0), x.shape[1] * per_item
    while done < len(rows):
        sets = _gather(block, x, present, rows[done:])
        _forward_sets(block, sets)
        for s in range(sets):
            row, others = rows[done + s], len(table) - scores
            _exchange(block.summary.outputs[s], context, table, scores, row, others, back)
            for r in range(block.starts[s], block.starts[s + 1] * (per_item > 0)):
                at = block.items[r] * per_item
                _exchange(block.scorer.outputs[r], 0, table, at, row, per_item, back)
        done += sets
        if not back:
            continue
        if per_item:
            backward_block(block.scorer, block.starts[sets])
            for s in range(sets):
                _join_backward(block, s)
        backward_block(block.summary, sets)
        for s in range(sets):
            _pool_backward(block, s)
        backward_block(block.encoder, block.starts[sets])


class FusedSet:
    """Of the encoder, the summary and any scorer, whose weights follow one another.

    `x` is `[B, items, features]`, and `present [B, items]` is false for padding.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        tanh: bool,
        weights: Sequence[np.ndarray],
        gradient: np.ndarray | None,
    ) -> None:
        self._sizes, self._tanh, self._weights, self._gradient = sizes, tanh, weights, gradient
        self._size, self._per_item = sizes[0][-1], sizes[2][-1] if len(sizes) > 2 else 0
        self._others = sizes[1][-1] - self._size * bool(self._per_item)
        self._split = Fused(sizes[0], tanh, weights[0], None).split
        self._spaces: dict[int, tuple[list[Workspace], np.ndarray]] = {}

    def forward(self, x: np.ndarray, present: np.ndarray) -> np.ndarray:
        """`[outputs, B]`."""
        output = np.zeros(self._shape(x, present), np.float32)
        self._split(
            np.arange(len(x)),
            lambda thread, rows: self._pass(thread, (x, present, rows, output), False),
            x.shape[1],
        )
        return output

    def backward(self, x: np.ndarray, present: np.ndarray, d_output: np.ndarray) -> None:
        total = self._gradient
        assert total is not None and d_output.shape == self._shape(x, present)

        def work(thread: int, rows: np.ndarray) -> np.ndarray:
            gradient, start = np.empty_like(total) if thread else total, 0
            spaces = self._pass(thread, (x, present, rows, d_output), True)
            for space, weights in zip(spaces, self._weights, strict=True):
                space.store(gradient[start:])
                start += len(weights)
            return gradient

        for gradient in self._split(np.arange(len(x)), work, x.shape[1])[1:]:
            total += gradient

    def _shape(self, x: np.ndarray, present: np.ndarray) -> tuple[int, int]:
        """Of the output. Compiled code checks no bounds, so this checks the inputs'."""
        if x.shape != (*present.shape, self._sizes[0][0]):
            raise ValueError(f"items of shape {x.shape} misfit the network, or {present.shape}")
        return x.shape[1] * self._per_item + self._others, len(x)

    def _pass(self, thread: int, arrays: tuple, back: bool) -> list[Workspace]:
        spaces, items = self._spaces_for(thread, BLOCK_ITEMS + arrays[0].shape[1])
        parts = [space.load(own, back) for space, own in zip(spaces, self._weights, strict=True)]
        starts, peaks = np.zeros(ROWS + 1, np.int64), np.empty((ROWS, self._size), np.float32)
        room = starts, items, peaks, self._per_item, self._tanh
        _run((parts[0], parts[1], parts[-1]), room, *arrays, back)
        return spaces

    def _spaces_for(self, thread: int, rows: int) -> tuple[list[Workspace], np.ndarray]:
        if thread not in self._spaces or len(self._spaces[thread][1]) < rows:
            spaces = [
                Workspace(sizes, self._tanh, ROWS if i == 1 else rows, to_inputs=i > 0)
                for i, sizes in enumerate(self._sizes)
            ]
            self._spaces[thread] = spaces, np.zeros(rows, np.int64)
        return self._spaces[thread]
