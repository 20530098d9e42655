"""A perceptron on the CPU: a block of rows goes through all layers while it is in the first cache.

A `Workspace` holds all that the passes touch in one array, and each pass is a table of products
over it. So the compiled code is the same for any widths and depth, and is compiled once. A fused
loss is a loop of `forward_block`, its own work on `outputs`, and `backward_block`.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from rllib_masked_trading.compiled import compiled, copy, inlined, shared
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.networks.fused import lanes, products
from rllib_masked_trading.networks.fused.lanes import LINE_BYTES, aligned_zeros
from rllib_masked_trading.networks.fused.products import (
    BLOCK,
    TILE_ROWS,
    VECTORS,
    Product,
    multiply,
    skips_zeros,
)

ROWS = 48  # in a block
MIN_WORK = 2_000_000  # rows × weights for a thread; less is over before it has woken
MIN_PAIRED = 16  # terms of a sum. Fewer would not repay their rounding to bfloat16
_LINE = LINE_BYTES // 4  # floats
_AHEAD = 4 * _LINE  # of a longer row, the CPU fetches the rest by itself

Result = TypeVar("Result")


class Passes(NamedTuple):
    """What compiled code takes, as a plain tuple."""

    memory: np.ndarray
    forward: np.ndarray
    backward: np.ndarray
    inputs: np.ndarray  # [ROWS, 1 + features], of which the first column is 1
    outputs: np.ndarray  # [ROWS, at least outputs]. A loss puts its gradient in their place


@inlined
def forward_inputs(passes: Passes, count: int) -> None:
    """Fill `outputs` from the first `count` rows of `inputs`."""
    multiply(passes.memory, passes.forward, count)


@inlined
def give_row(passes: Passes, r: int, table: np.ndarray, row: int, width: int) -> None:
    """The inputs of the block's row `r` are the first `width` of that `row` of `table`."""
    start, place = row * table.shape[1], r * passes.inputs.shape[1] + 1
    for j in range(0, width, lanes.LANES):  # zeros follow them, where there is room for that
        values = lanes.load(table, start + j, width - j)
        lanes.store(passes.inputs, place + j, lanes.LANES, values)


@shared
def forward_block(passes: Passes, features: np.ndarray, rows: np.ndarray, first: int) -> int:
    """Fill `outputs` from `features[rows[first:][:ROWS]]`, and return how many rows that is."""
    count = ROWS if first + ROWS < len(rows) else len(rows) - first
    width = features.shape[1]
    for r in range(count):
        give_row(passes, r, features, rows[first + r], width)
    for r in range(first + ROWS, min(first + 2 * ROWS, len(rows))):  # for the next block
        for place in range(0, min(width, _AHEAD) + _LINE - 1, _LINE):
            prefetch(features[rows[r]], place)
    forward_inputs(passes, count)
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


@inlined
def _copy_runs(source: np.ndarray, target: np.ndarray, runs: np.ndarray) -> None:
    """Each run is the place in `source`, that in `target`, a length, and the step in `target`."""
    for run in range(len(runs)):
        start, place, length, step = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        if step == 1:
            for j in range(0, length, lanes.LANES):
                values = lanes.load(source, start + j, length - j)
                lanes.store(target, place + j, length - j, values)
        else:
            for i in range(length):
                copy(source, start + i, target, place + i * step, 1)


@compiled(allocates=False)
def _transfer(
    source: np.ndarray, target: np.ndarray, runs: np.ndarray, then: np.ndarray, zeroed: np.ndarray
) -> None:
    """Copy the runs, and `then` work out a table of products over the target."""
    _copy_runs(source, target, runs)
    multiply(target, then, 0)
    for i in range(len(zeroed)):
        zeroed[i] = 0


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _sparse(product: Product, has_zeros: bool, rows: int) -> Product:
    depth = rows if product.depth == BLOCK else product.depth
    sparse = has_zeros and skips_zeros(VECTORS, product.columns, depth)
    return product._replace(kind=products.SPARSE) if sparse else product


def _table(rows: list[Product]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, len(Product._fields))


class _Matrix(NamedTuple):
    start: int
    stride: int


def _pairing(kind: int, rows: int, columns: int, source: _Matrix, target: _Matrix) -> Product:
    return Product(rows, columns, 0, *source, 1, 0, 0, *target, 0, 0, products.KEEP, kind)


class Workspace:
    """For one thread. Each layer's weights are a matrix whose first row is the bias, and each
    activation has a 1 before it, so that one product gives the gradient of both.

    A block has up to `rows`. With `to_inputs`, the backward pass leaves the gradient of the inputs
    in their place. With `bfloat16`, a CPU that is faster at it rounds the factors of the products
    to that. All sums stay float32, as does all that a caller sees.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        tanh: bool,
        rows: int = ROWS,
        to_inputs: bool = False,
        bfloat16: bool = False,
    ) -> None:
        self._size, self._rows, layers = 0, rows, list(pairwise(sizes))
        zeros = self._matrix(1, max(sizes))
        weights = [self._matrix(1 + m, n) for m, n in layers]
        first = self._size
        gradients = [
            self._matrix(n, VECTORS.lanes + m) if n <= TILE_ROWS else self._matrix(1 + m, n)
            for m, n in layers
        ]
        last = self._size
        transposed = [self._matrix(n, m) for m, n in layers]
        values = [self._activation(size) for size in sizes]

        forward, backward = [], []
        load, turn, store, flat = [], [], [], 0
        for index, (m, n) in enumerate(layers):
            x, y, w, g = values[index], values[index + 1], weights[index], gradients[index]
            relu, hidden = not tanh, index < len(layers) - 1
            finish = (products.RELU if relu else products.TANH) if hidden else products.KEEP
            wide, below = _rounded(n, VECTORS.lanes), (w.start + w.stride, w.stride)
            product = Product(BLOCK, wide, m, *x, 1, *below, *y, w.start, 0, finish)
            forward.append(_sparse(product, relu and index > 0, rows))
            if index or to_inputs:  # in place of the activation, so after the product that reads it
                finish = products.TANH_GRADIENT if tanh else products.RELU_GRADIENT
                finish = finish if index else products.KEEP
                t, narrow = transposed[index], _rounded(m, VECTORS.lanes)
                product = Product(BLOCK, narrow, n, *y, 1, *t, *x, zeros.start, 0, finish)
                backward.append(_sparse(product, relu and hidden, rows))
                turn += [(flat + i * n, t.start + i, n, t.stride) for i in range(m)]
            # The flat vector has the bias last.
            rows_at = [(flat + i * n, row) for i, row in enumerate((*range(1, 1 + m), 0))]
            load += [(place, w.start + row * w.stride, n, 1) for place, row in rows_at]
            if n <= TILE_ROWS:  # so few would leave most of a vector idle, so it is transposed
                early, size = VECTORS.lanes, _rounded(m, VECTORS.lanes)
                factors = y.start, 1, y.stride, x.start - early, x.stride
                backward.append(Product(n, early + size, BLOCK, *factors, *g, *g, products.KEEP))
                for o in range(n):
                    start = g.start + o * g.stride + early
                    store += [(start, flat + o, m, n), (start - 1, flat + m * n + o, 1, 1)]
            else:
                ones_first = (x.start - 1, 1, x.stride)
                product = Product(1 + m, wide, BLOCK, *ones_first, *y, *g, *g, products.KEEP)
                backward.append(_sparse(product, relu and index > 0, rows))
                store += [(g.start + row * g.stride, place, n, 1) for place, row in rows_at]
            flat += (1 + m) * n

        backward.reverse()
        pairing: list[list[Product]] = [[], []]
        if bfloat16 and VECTORS.pairs:
            spare = [self._matrix(rows, 2 * _LINE + max(sizes)) for _ in range(2)]
            forward, pairing[0] = self._in_pairs(forward, *spare)
            backward, pairing[1] = self._in_pairs(backward, *spare)

        self._memory = memory = aligned_zeros(self._size + 2 * _LINE, np.float32)
        self._acting = np.array(load), _table(pairing[0]), memory[:0]
        self._learning = np.array(load + turn), _table(pairing[0] + pairing[1]), memory[first:last]
        self._storing = np.array(store), _table([]), memory[:0]
        for value in values[:-1]:
            self._view(value._replace(start=value.start - 1))[:, 0] = 1
        inputs = self._view(values[0]._replace(start=values[0].start - 1))
        tables = np.array(forward), np.array(backward)
        self.passes = tuple(Passes(memory, *tables, inputs, self._view(values[-1])))

    def load(self, weights: np.ndarray, learning: bool = False) -> tuple:
        """The passes, ready to compute with `weights`; if `learning`, from a gradient of 0."""
        _transfer(weights, self._memory, *(self._learning if learning else self._acting))
        return self.passes

    def store(self, gradient: np.ndarray) -> None:
        _transfer(self._memory, gradient, *self._storing)

    def _in_pairs(
        self, table: list[Product], left: _Matrix, right: _Matrix
    ) -> tuple[list[Product], list[Product]]:
        """The same products in bfloat16, and what rounds their weights after a load. Activations
        are rounded into `left` and `right`, just before they are read."""
        steps, loading = [], []
        for p in table:
            b = _Matrix(p.b, p.b_row)
            if (
                p.depth == BLOCK and p.rows > TILE_ROWS
            ):  # A is stored by columns, and begins one before a vector
                early = p.a % VECTORS.lanes
                a = _Matrix(p.a - early, p.a_column)
                steps.append(_pairing(products.PAIR_ROWS, BLOCK, early + p.rows, a, left))
                steps.append(_pairing(products.PAIR_ROWS, BLOCK, p.columns, b, b := right))
                p = p._replace(a=left.start + early, a_column=left.stride)
            elif p.depth >= MIN_PAIRED:
                a, paired = _Matrix(p.a, p.a_row), self._matrix(-(-p.depth // 2), p.columns)
                steps.append(_pairing(products.PAIR_COLUMNS, BLOCK, p.depth, a, left))
                loading.append(_pairing(products.PAIR_ROWS, p.depth, p.columns, b, b := paired))
                p = p._replace(a=left.start, a_row=left.stride)
            else:
                steps.append(p)
                continue
            steps.append(p._replace(b=b.start, b_row=b.stride, kind=products.PAIRED))
        return steps, loading

    def _matrix(self, rows: int, columns: int) -> _Matrix:
        # An odd count of lines, so that a column's lines spread over all the cache's sets.
        matrix = _Matrix(self._size, _rounded(columns, _LINE) | _LINE)
        self._size += _rounded(rows, TILE_ROWS) * matrix.stride
        return matrix

    def _activation(self, columns: int) -> _Matrix:
        width = VECTORS.lanes + _rounded(columns, VECTORS.lanes)
        start, stride = self._matrix(self._rows + 1, width)
        return _Matrix(start + VECTORS.lanes, stride)

    def _view(self, matrix: _Matrix) -> np.ndarray:
        return self._memory[matrix.start :][: self._rows * matrix.stride].reshape(self._rows, -1)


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
        count = min(threads, size // MIN_WORK, len(rows) // ROWS)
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
