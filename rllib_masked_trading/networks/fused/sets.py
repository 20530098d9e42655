"""The fast case of a pooled `SetTower`: a block of whole sets goes through its three perceptrons.

Padding is left out as the block is gathered, so it costs no arithmetic.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.networks.fused.passes import (
    Fused,
    Result,
    add_gradients,
    backward_block,
    forward_inputs,
)
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes, Workspace

BLOCK_ITEMS = 144  # a block takes no more sets once it has so many items
_ZERO, _ONE, _NEVER = np.float32(0), np.float32(1), np.float32(np.nan)


class SetPasses(NamedTuple):
    """What compiled code takes, as plain tuples."""

    encoder: Passes  # a row for each item
    summary: Passes  # a row for each set
    scorer: Passes  # a row for each item; unused unless `per_item`
    mask: np.ndarray  # [B, at least items], of all the rows
    outputs: np.ndarray  # [ROWS, outputs]. A loss puts its gradient in their place
    starts: np.ndarray  # [ROWS + 1]: each set's first row of items
    items: np.ndarray  # each row's place in its set
    peaks: np.ndarray  # [ROWS, size]: each set's largest embeddings
    shape: tuple[int, int]  # of a set: items, and features
    per_item: int
    tanh: bool
    sees_illegal: bool  # items, unless they are all zeros


@inlined
def set_passes(given: tuple) -> SetPasses:
    encoder, summary, scorer, rest = given
    return SetPasses(Passes(*encoder), Passes(*summary), Passes(*scorer), *rest)


@inlined
def _gather(block: SetPasses, features: np.ndarray, rows: np.ndarray) -> int:
    """Give the encoder the items of the first `rows` that fit. Returns how many sets that is."""
    (items, width), sets, count = block.shape, 0, 0
    while sets < min(len(rows), ROWS) and count < BLOCK_ITEMS:
        x, legal = features[rows[sets]], block.mask[rows[sets]]
        for item in range(items):  # a branch on the mask would be mispredicted
            present = legal[item]
            for j in range(width * block.sees_illegal):
                present |= x[item * width + j] != 0
            block.items[count] = item
            count += present
        for r in range(block.starts[sets], count):
            given, inputs = x[block.items[r] * width :], block.encoder.inputs[r, 1:]
            for j in range(width):
                inputs[j] = given[j]
        sets += 1
        block.starts[sets] = count
    return sets


@inlined
def _pool(block: SetPasses, s: int) -> None:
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


@inlined
def _pool_backward(block: SetPasses, s: int) -> None:
    """Put the gradient of the embeddings in their place. Of equal peaks, the first takes it all."""
    first, last, peak = block.starts[s], block.starts[s + 1], block.peaks[s]
    size, share = len(peak), _ONE / np.float32(max(last - first, 1))
    d_mean, d_top = block.summary.inputs[s, 1:], block.summary.inputs[s, 1 + size :]
    d_context = block.summary.outputs[s]
    for j in range(size * (block.per_item > 0)):
        d_mean[j] -= d_context[j]
    for r in range(first, last):
        own, d = block.encoder.outputs[r], block.scorer.inputs[r * (block.per_item > 0), 1:]
        for j in range(size):
            top, extra = peak[j], d_top[j]
            peak[j] = _NEVER if own[j] == top else top
            own[j] = d_mean[j] * share + (extra if own[j] == top else _ZERO)
        for j in range(size * (block.per_item > 0)):
            own[j] += d[j]


@inlined
def _join(block: SetPasses, s: int) -> None:
    context, size = block.summary.outputs[s], block.peaks.shape[1]
    mean = block.summary.inputs[s, 1:]
    for j in range(size):
        context[j] -= mean[j]
    for r in range(block.starts[s], block.starts[s + 1]):
        own, joined = block.encoder.outputs[r], block.scorer.inputs[r, 1:]
        for j in range(size * block.tanh):
            joined[j] = math.tanh(own[j] + context[j])
        for j in range(size * (not block.tanh)):
            joined[j] = _ZERO if own[j] + context[j] < 0 else own[j] + context[j]


@inlined
def _join_backward(block: SetPasses, s: int) -> None:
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


@inlined
def _exchange(block: SetPasses, s: int, back: bool) -> None:
    """From the scorer and the summary to the set's row of `outputs`, or `back` from there."""
    row, per_item = block.outputs[s], block.per_item
    for r in range(block.starts[s], block.starts[s + 1] * (per_item > 0)):
        _move(block.scorer.outputs[r], row[block.items[r] * per_item :][:per_item], back)
    others = block.summary.outputs[s, block.peaks.shape[1] * (per_item > 0) :]
    _move(others, row[block.shape[0] * per_item :], back)


@inlined
def _move(source: np.ndarray, target: np.ndarray, back: bool) -> None:
    for k in range(len(target)):
        source[k] = target[k] = target[k] if back else source[k]


@shared
def forward_sets(block: SetPasses, features: np.ndarray, rows: np.ndarray, first: int) -> int:
    """As `forward_block`, but a block may take fewer rows."""
    sets = _gather(block, features, rows[first:])
    forward_inputs(block.encoder, block.starts[sets])
    for s in range(sets):
        _pool(block, s)
    forward_inputs(block.summary, sets)
    if block.per_item:
        for s in range(sets):
            _join(block, s)
        forward_inputs(block.scorer, block.starts[sets])
    for s in range(sets):
        for o in range(block.outputs.shape[1]):
            block.outputs[s, o] = _ZERO
        _exchange(block, s, False)
    return sets


@shared
def backward_sets(block: SetPasses, sets: int) -> None:
    """As `backward_block`."""
    for s in range(sets):
        _exchange(block, s, True)
    if block.per_item:
        backward_block(block.scorer, block.starts[sets])
        for s in range(sets):
            _join_backward(block, s)
    backward_block(block.summary, sets)
    for s in range(sets):
        _pool_backward(block, s)
    backward_block(block.encoder, block.starts[sets])


@compiled(allocates=False)
def _run(
    given: tuple, features: np.ndarray, rows: np.ndarray, table: np.ndarray, back: bool
) -> None:
    """Write the outputs to `table [outputs, B]`, or going `back`, read their gradient from it."""
    block, first = set_passes(given), 0
    while first < len(rows):
        sets = forward_sets(block, features, rows, first)
        for s in range(sets):
            _move(block.outputs[s], table[:, rows[first + s]], back)
        if back:
            backward_sets(block, sets)
        first += sets


class FusedSet:
    """As `Fused`, of the encoder, the summary and any scorer, whose weights follow one another.
    It computes only once it is `over` some rows."""

    _mask: np.ndarray
    _shape: tuple[int, int]  # items, and features
    _outputs: int

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        tanh: bool,
        sees_illegal: bool,
        weights: Sequence[np.ndarray],
        gradient: np.ndarray | None,
        bfloat16: bool,
    ) -> None:
        self._sizes, self._weights, self._gradient = sizes, weights, gradient
        self._tanh, self._sees_illegal, self._bfloat16 = tanh, sees_illegal, bfloat16
        self._size, self._per_item = sizes[0][-1], sizes[2][-1] if len(sizes) > 2 else 0
        self._others = sizes[1][-1] - self._size * bool(self._per_item)
        self._split = Fused(sizes[0], tanh, weights[0], None).split
        self._workspaces: dict[int, tuple[int, list[Workspace]]] = {}

    def over(self, mask: np.ndarray, items: int) -> Self:
        """For the rows of `mask`, each a set of so many `items` with its padding."""
        bound = copy.copy(self)
        bound._mask, bound._shape = mask, (items, self._sizes[0][0])
        bound._outputs = items * self._per_item + self._others
        return bound

    def rows_of(self, features: np.ndarray) -> np.ndarray:
        """The index of each. Compiled code checks no bounds, so this checks the shapes."""
        (rows, flags), (items, width) = self._mask.shape, self._shape
        if features.shape != (rows, items * width) or flags < items:
            raise ValueError(
                f"{features.shape} values do not fit a mask of shape {self._mask.shape}"
            )
        return np.arange(rows)

    def forward(self, features: np.ndarray) -> np.ndarray:
        """`[outputs, B]` from `features [B, items × features]`."""
        output = np.empty((self._outputs, len(features)), np.float32)
        self._split(
            self.rows_of(features),
            lambda thread, rows: _run(self._passes(thread, False), features, rows, output, False),
            self._shape[0],
        )
        return output

    def backward(self, features: np.ndarray, d_output: np.ndarray) -> None:
        assert d_output.shape == (self._outputs, len(features))
        self.differentiate(
            self.rows_of(features),
            lambda _, passes, rows: _run(passes, features, rows, d_output, True),
        )

    def differentiate(
        self, rows: np.ndarray, loss: Callable[[int, tuple, np.ndarray], Result]
    ) -> list[Result]:
        total = self._gradient
        assert total is not None

        def work(thread: int, own: np.ndarray) -> tuple[Result, np.ndarray]:
            result = loss(thread, self._passes(thread, True), own)
            gradient, start = np.empty_like(total) if thread else total, 0
            for workspace, weights in zip(self._workspaces[thread][1], self._weights, strict=True):
                workspace.store(gradient[start:])
                start += len(weights)
            return result, gradient

        return add_gradients(self._split(rows, work, self._shape[0]), total)

    def _passes(self, thread: int, learning: bool) -> tuple:
        rows = BLOCK_ITEMS + self._shape[0]
        if thread not in self._workspaces or self._workspaces[thread][0] < rows:
            workspaces = [
                Workspace(sizes, self._tanh, ROWS if i == 1 else rows, i > 0, self._bfloat16)
                for i, sizes in enumerate(self._sizes)
            ]
            self._workspaces[thread] = rows, workspaces
        pairs = zip(self._workspaces[thread][1], self._weights, strict=True)
        parts = [workspace.load(weights, learning) for workspace, weights in pairs]
        outputs, peaks = (np.empty((ROWS, n), np.float32) for n in (self._outputs, self._size))
        room = outputs, np.zeros(ROWS + 1, np.int64), np.empty(rows, np.int64), peaks
        switches = self._shape, self._per_item, self._tanh, self._sees_illegal
        return parts[0], parts[1], parts[-1], (self._mask, *room, *switches)
