"""A perceptron's passes as tables of products over one array, which holds all that they touch.

So the compiled code is the same for any widths and depth, and is compiled once.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, inlined
from rllib_masked_trading.networks.fused import lanes, products
from rllib_masked_trading.networks.fused.lanes import LINE, aligned_zeros
from rllib_masked_trading.networks.fused.products import (
    BLOCK,
    TILE_ROWS,
    VECTORS,
    Product,
    skips_zeros,
)
from rllib_masked_trading.networks.fused.tiles import multiply

ROWS = 96 if VECTORS.pairs else 48  # in a block. Pairs take half the room in the cache
MIN_PAIRED = 16  # terms of a sum. Fewer would not repay their rounding to bfloat16
_TWO_ONES = np.int32(0x3F80_3F80).view(np.float32)  # as a pair of bfloat16
_COLUMNS, _DEPTH, _B, _KIND = map(Product._fields.index, ("columns", "depth", "b", "kind"))

Run = tuple[int, int, int, int]  # see `_copy_runs`


class Passes(NamedTuple):
    """What compiled code takes, as a plain tuple."""

    memory: np.ndarray
    forward: np.ndarray
    backward: np.ndarray
    inputs: np.ndarray  # [ROWS, 1 + features], of which the first column is 1
    outputs: np.ndarray  # [ROWS, at least outputs]. A loss puts its gradient in their place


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


@compiled(allocates=False)
def _list_inputs(memory: np.ndarray, product: np.ndarray, terms: np.ndarray) -> None:
    """Leave out of a first layer's `product` the inputs that have no weight."""
    count, start, stride, width = 0, product[_B], product[_B + 1], product[_COLUMNS]
    for i in range(len(terms)):
        for j in range(width):
            if memory[start + i * stride + j] != 0:
                if count < i:
                    copy(memory, start + i * stride, memory, start + count * stride, width)
                terms[count], count = i, count + 1
                break
    product[_DEPTH], product[_KIND] = count, products.LISTED


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _table(rows: list[Product]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, len(Product._fields))


class _Matrix(NamedTuple):
    start: int
    stride: int


def _pairing(kind: int, rows: int, columns: int, source: _Matrix, target: _Matrix) -> Product:
    return Product(rows, columns, 0, *source, 1, 0, 0, *target, 0, 0, products.KEEP, kind)


class _Layer(NamedTuple):
    """`y = x w`, from `m` inputs to `n` outputs. The first row of `w` is the bias, and `x` has a 1
    before it, so that one product gives the gradient of both."""

    m: int
    n: int
    flat: int  # where it starts in the flat vector, which has the bias last
    x: _Matrix
    y: _Matrix
    w: _Matrix
    gradient: _Matrix
    transposed: _Matrix  # of `w`

    def forward(self, finish: int) -> Product:
        w, wide = self.w, _rounded(self.n, VECTORS.lanes)
        below = w.start + w.stride, w.stride
        return Product(BLOCK, wide, self.m, *self.x, 1, *below, *self.y, w.start, 0, finish)

    def to_inputs(self, finish: int, zeros: int) -> Product:
        """Their gradient, in their place."""
        factors, wide = (*self.y, 1, *self.transposed), _rounded(self.m, VECTORS.lanes)
        return Product(BLOCK, wide, self.n, *factors, *self.x, zeros, 0, finish)

    def to_weights(self) -> tuple[Product, list[Run]]:
        """What adds to their gradient, and what then copies that to the flat vector."""
        m, n, flat, x, y, _, g, _ = self
        if n > TILE_ROWS:
            factors, wide = (x.start - 1, 1, x.stride, *y), _rounded(n, VECTORS.lanes)
            runs = [(place, own, n, 1) for own, place, _, _ in self.loading(g)]
            return Product(1 + m, wide, BLOCK, *factors, *g, *g, products.KEEP), runs
        # So few outputs would leave most of a vector idle, so the gradient is transposed.
        early, runs = VECTORS.lanes, []
        for o in range(n):
            start = g.start + o * g.stride + early
            runs += [(start, flat + o, m, n), (start - 1, flat + m * n + o, 1, 1)]
        factors = y.start, 1, y.stride, x.start - early, x.stride
        return Product(n, early + _rounded(m, early), BLOCK, *factors, *g, *g, products.KEEP), runs

    def loading(self, target: _Matrix) -> list[Run]:
        n, rows = self.n, enumerate((*range(1, 1 + self.m), 0))
        return [(self.flat + i * n, target.start + row * target.stride, n, 1) for i, row in rows]

    def transposing(self) -> list[Run]:
        n, t = self.n, self.transposed
        return [(self.flat + i * n, t.start + i, n, t.stride) for i in range(self.m)]


class Workspace:
    """For one thread.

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
        self._size, self._rows, shapes = 0, rows, list(pairwise(sizes))
        zeros = self._matrix(1, max(sizes))
        weights = [self._matrix(1 + m, n) for m, n in shapes]
        first = self._size
        gradients = [
            self._matrix(n, VECTORS.lanes + m) if n <= TILE_ROWS else self._matrix(1 + m, n)
            for m, n in shapes
        ]
        last = self._size
        transposed = [self._matrix(n, m) for m, n in shapes]
        values = [self._activation(size) for size in sizes]

        def sparse(product: Product, reads_hidden: bool) -> Product:
            shape = (rows if size == BLOCK else size for size in product[:3])
            skips = reads_hidden and not tanh and skips_zeros(VECTORS, *shape)
            return product._replace(kind=products.SPARSE) if skips else product

        activation = products.TANH if tanh else products.RELU
        slope = products.TANH_GRADIENT if tanh else products.RELU_GRADIENT
        forward, backward, load, turn, store, flat = [], [], [], [], [], 0
        for i, (m, n) in enumerate(shapes):
            x, y = values[i : i + 2]
            layer = _Layer(m, n, flat, x, y, weights[i], gradients[i], transposed[i])
            hidden = i < len(shapes) - 1
            forward.append(sparse(layer.forward(activation if hidden else products.KEEP), i > 0))
            if i or to_inputs:  # in place of the activation, so after the product that reads it
                product = layer.to_inputs(slope if i else products.KEEP, zeros.start)
                backward.append(sparse(product, hidden))
                turn += layer.transposing()
            product, runs = layer.to_weights()
            backward.append(sparse(product, i > 0 and n > TILE_ROWS))
            load += layer.loading(layer.w)
            store += runs
            flat += (1 + m) * n
        backward.reverse()

        pairing: list[list[Product]] = [[], []]
        copies: dict[int, int] = {}
        if bfloat16 and VECTORS.pairs:
            if 2 * sizes[-1] <= VECTORS.lanes:
                forward[-1] = forward[-1]._replace(kind=products.NARROW)
            if not tanh:
                copies = {y.start: self._matrix(rows, y.stride).start for y in values[1:-1]}
            spare = [self._matrix(rows, 2 * LINE + max(sizes)) for _ in range(2)]
            forward, pairing[0] = self._in_pairs(forward, copies, *spare)
            backward, pairing[1] = self._in_pairs(backward, copies, *spare)

        terms = self._matrix(1, sizes[0]).start
        if not VECTORS.pairs:
            forward[0] = forward[0]._replace(d=terms)

        self._memory = memory = aligned_zeros(self._size + 2 * LINE, np.float32)
        self._acting = np.array(load), _table(pairing[0]), memory[:0]
        self._learning = np.array(load + turn), _table(pairing[0] + pairing[1]), memory[first:last]
        self._storing = np.array(store), _table([]), memory[:0]
        for value in values[:-1]:
            one = _TWO_ONES if value.start in copies else 1
            self._view(value._replace(start=value.start - 1))[:, 0] = one
        inputs = self._view(values[0]._replace(start=values[0].start - 1))
        tables = np.array(forward), np.array(backward)
        self.passes = tuple(Passes(memory, *tables, inputs, self._view(values[-1])))
        self._first, self._whole = tables[0][0], tables[0][0].copy()
        self._terms = memory[terms:][: sizes[0]].view(np.int32)

    def load(self, weights: np.ndarray, learning: bool = False) -> tuple:
        """The passes, ready to compute with `weights`; if `learning`, from a gradient of 0."""
        _transfer(weights, self._memory, *(self._learning if learning else self._acting))
        self._first[:] = self._whole
        # Not in a decision, where an input of NaN must show whatever its weight.
        if learning and not VECTORS.pairs:
            _list_inputs(self._memory, self._first, self._terms)
        return self.passes

    def store(self, gradient: np.ndarray) -> None:
        _transfer(self._memory, gradient, *self._storing)

    def _in_pairs(
        self, table: list[Product], copies: dict[int, int], left: _Matrix, right: _Matrix
    ) -> tuple[list[Product], list[Product]]:
        """The same products in bfloat16, and what rounds their weights after a load.

        The activations that have `copies` are rounded as they are made: see `pairs.store_rounded`.
        Any other is rounded into `left` or `right`, just before it is read.
        """
        steps, loading = [], []

        def rows_paired(factor: _Matrix, columns: int, spare: _Matrix) -> _Matrix:
            """It may begin up to a vector before an activation, to take in the 1."""
            if any(0 <= start - factor.start <= VECTORS.lanes for start in copies):
                return factor
            early = factor.start % VECTORS.lanes
            aligned = factor._replace(start=factor.start - early)
            steps.append(_pairing(products.PAIR_ROWS, BLOCK, early + columns, aligned, spare))
            return spare._replace(start=spare.start + early)

        for p in table:
            a, b = _Matrix(p.a, p.a_row), _Matrix(p.b, p.b_row)
            if p.depth == BLOCK:  # a gradient of weights, whose A is stored by columns
                a = rows_paired(_Matrix(p.a, p.a_column), p.rows, left)
                b, p = rows_paired(b, p.columns, right), p._replace(a=a.start, a_column=a.stride)
            elif p.depth < MIN_PAIRED and p.a not in copies:
                steps.append(p._replace(kind=products.DENSE, d=copies.get(p.c, 0)))
                continue
            else:
                if p.a not in copies:
                    steps.append(_pairing(products.PAIR_COLUMNS, BLOCK, p.depth, a, a := left))
                paired = self._matrix(-(-p.depth // 2), p.columns)
                loading.append(_pairing(products.PAIR_ROWS, p.depth, p.columns, b, b := paired))
                p = p._replace(a=copies.get(p.a, a.start), a_row=a.stride, d=copies.get(p.c, 0))
            steps.append(p._replace(b=b.start, b_row=b.stride, kind=p.kind or products.PAIRED))
        return steps, loading

    def _matrix(self, rows: int, columns: int) -> _Matrix:
        # An odd count of lines, so that a column's lines spread over all the cache's sets.
        matrix = _Matrix(self._size, _rounded(columns, LINE) | LINE)
        self._size += _rounded(rows, TILE_ROWS) * matrix.stride
        return matrix

    def _activation(self, columns: int) -> _Matrix:
        width = VECTORS.lanes + _rounded(columns, VECTORS.lanes)
        start, stride = self._matrix(self._rows + 1, width)
        return _Matrix(start + VECTORS.lanes, stride)

    def _view(self, matrix: _Matrix) -> np.ndarray:
        return self._memory[matrix.start :][: self._rows * matrix.stride].reshape(self._rows, -1)
