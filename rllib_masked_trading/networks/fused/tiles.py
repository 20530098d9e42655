"""Small matrix products at a core's peak, written in LLVM's vector types.

One tile of `C` stays in registers while a column of `A` is broadcast against a row of `B` (Goto and
van de Geijn 2008). A bias, an activation and its gradient are folded into the tile's loads and
stores. LLVM splits a vector that the CPU lacks, so the result is right on any of them.

ReLU leaves about half of `A` at zero. A sparse product skips those terms, with a tile of one long
row. A listed product skips the rows of `B` that the lasso has set to zero. Both get the same bits.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import Polynomial

from rllib_masked_trading.compiled import shared
from rllib_masked_trading.networks.fused import pairs, products
from rllib_masked_trading.networks.fused.emitter import FLOAT, INDEX, INT, ZERO, Emitter, spread
from rllib_masked_trading.networks.fused.marks import each_bit, mark_rows
from rllib_masked_trading.networks.fused.products import (
    SPARSE_WIDTH,
    TILE_ROWS,
    VECTORS,
    Product,
    Vectors,
    skips_zeros,
)

_TANH_LIMIT, _TANH_TERMS = 9.0, 16  # beyond the limit, tanh is 1 in float32
_SPARSE_PERCENT = 75  # of the terms. With more of them, the dense tiles are sooner
_TALL = 8  # rows in a tile one vector wide. More would not each have a register for their place
_LOW = 2  # rows in the tile of a product that has no more, such as the gradient of a critic's head


@shared
def multiply(memory: np.ndarray, products: np.ndarray, block: int) -> None:
    """In compiled code: work out each of `products`, an int64 table with a row for each."""
    _each(memory, products, block)


@intrinsic
def _each(typing: Any, memory: Any, products: Any, block: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        floats, table = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1)
        )
        function = define(builder.module, VECTORS)
        with cgutils.for_range(builder, builder.extract_value(table.shape, 0)) as loop:
            row = builder.gep(table.data, [builder.mul(loop.index, INDEX(len(Product._fields)))])
            builder.call(function, [floats.data, row, arguments[2]])
        return context.get_dummy_value()

    return types.void(memory, products, types.int64), generate


def define(module: ir.Module, vectors: Vectors) -> ir.Function:
    """`multiply(memory, product, block)`, for one product."""
    kind = ir.FunctionType(ir.VoidType(), [FLOAT.as_pointer(), INDEX.as_pointer(), INDEX])
    function = ir.Function(module, kind, "multiply")
    function.linkage = "internal"
    function.attributes.add("noinline")  # the tiles need every register
    out, kinds = Emitter(function, vectors), {}
    if skips_zeros(vectors, 0, 0, 0):
        with out.code.if_then(out.equal(out.product.kind, products.SPARSE)):
            _sparse(out)
    if vectors.pairs:
        kinds[products.NARROW] = pairs.narrow
        kinds[products.PAIR_COLUMNS] = pairs.pair_columns
        kinds[products.PAIR_ROWS] = pairs.pair_rows
    for case, write in kinds.items():
        with out.code.if_then(out.equal(out.product.kind, case)):
            write(out)
            out.code.ret_void()
    _dense(out)
    out.code.ret_void()
    return function


def _dense(out: Emitter) -> None:
    code, p, first = out.code, out.product, ZERO
    tall = code.icmp_signed(">", p.rows, INDEX(_LOW))
    spare = code.select(tall, code.add(p.rows, INDEX(TILE_ROWS - 1)), ZERO)
    for width in out.vectors.widths:  # narrower tiles take what the wider ones left
        stop = code.and_(p.columns, INDEX(-width * out.lanes))
        with out.loop(stop, width * out.lanes, first) as column:
            top = ZERO
            # One vector's few sums would wait for each other, so its tiles are taller.
            for height in (TILE_ROWS, _LOW) if width > 1 else (_TALL, TILE_ROWS, _LOW):
                whole = code.sub(spare, code.urem(spare, INDEX(math.lcm(height, TILE_ROWS))))
                bottom = p.rows if height == _LOW else whole
                with (
                    out.loop(bottom, height, top) as row,
                    _tile(out, out.rows_from(row, height), column, width) as add,
                ):
                    _each_term(out, add)
                top = bottom
            _tanh_panel(out, column, width)
        first = stop


def _each_term(out: Emitter, add: Callable[..., None]) -> None:
    code, p, paired = out.code, out.product, out.vectors.pairs
    is_special = out.equal(p.kind, products.PAIRED if paired else products.LISTED)
    with code.if_else(is_special) as (special, plain):
        with special, out.loop(pairs.half(out, p.depth) if paired else p.depth) as k:
            if paired:
                add(k, partial(pairs.dot, out))
            else:
                term = code.bitcast(out.at(p.d, ZERO, ZERO, k), INT.as_pointer())
                add(k, out.fma, code.zext(code.load(term), INDEX))
        with plain, out.loop(p.depth) as k:
            add(k, out.fma)


@contextmanager
def _tile(out: Emitter, rows: list[ir.Value], column: ir.Value, width: int) -> Iterator[Any]:
    """Gives `add(k, step)`, to call in a loop over k. A third argument is the term's place in a row
    of `A`, if that is not its k-th column."""
    code, p = out.code, out.product
    starts = (map(out.load, row) for row in out.tile(p.s, p.s_row, rows, column, width))
    sums = [[cgutils.alloca_once_value(code, value) for value in row] for row in starts]
    firsts = (row[0] for row in out.tile(p.a, p.a_row, rows, ZERO))
    lefts = [out.apart(code.bitcast(first, FLOAT.as_pointer())) for first in firsts]

    def add(k: ir.Value, step: Callable[..., ir.Value], place: Any = None) -> None:
        place = code.mul(k, p.a_column) if place is None else place
        right = list(map(out.load, out.row(p.b, p.b_row, k, column, width)))
        for first, own in zip(lefts, sums, strict=True):
            left = spread(code, code.load(code.gep(first, [place])), out.lanes)
            for total, b in zip(own, right, strict=True):
                code.store(step(left, b, code.load(total)), total)

    yield add
    if not out.vectors.pairs:
        _store(out, rows, column, sums)
        return
    with code.if_else(out.equal(p.d, 0)) as (whole, rounded):
        with whole:
            _store(out, rows, column, sums)
        with rounded:
            pairs.store_rounded(out, rows, column, sums)


def _store(out: Emitter, rows: list[ir.Value], column: ir.Value, sums: list[list[Any]]) -> None:
    """A finish is of a sum and of what `C` held. A NaN passes through."""
    code, p, zero, one = out.code, out.product, out.constant(0), out.constant(1)
    finishes = {
        products.RELU: lambda x, _: out.relu(x),
        products.RELU_GRADIENT: lambda x, y: code.select(code.fcmp_ordered("<=", y, zero), zero, x),
        products.TANH_GRADIENT: lambda x, y: code.fmul(x, code.fsub(one, code.fmul(y, y))),
    }
    cells = [
        cell
        for pair in zip(sums, out.tile(p.c, p.c_row, rows, column, len(sums[0])), strict=True)
        for cell in zip(*pair, strict=True)
    ]
    done = code.append_basic_block()
    switch = code.switch(p.finish, done)
    for case, finish in finishes.items():
        switch.add_case(case, block := code.append_basic_block())
        code.position_at_end(block)
        for total, place in cells:
            code.store(finish(code.load(total), out.load(place)), total)
        code.branch(done)
    code.position_at_end(done)
    for total, place in cells:
        out.store(code.load(total), place)


def _sparse(out: Emitter) -> None:
    """Returns from the function if it does the product, as it does when that is sooner."""
    code, p = out.code, out.product
    marks, count = mark_rows(out)  # beforehand, so that a row can begin while the last one ends
    most = code.udiv(code.mul(code.mul(p.rows, p.depth), INDEX(_SPARSE_PERCENT)), INDEX(100))
    with code.if_then(code.icmp_signed("<=", count, most)):
        with (
            out.loop(p.columns, SPARSE_WIDTH * out.lanes) as column,
            out.loop(p.rows) as row,
            _tile(out, [row], column, SPARSE_WIDTH) as add,
            each_bit(code, code.load(code.gep(marks, [row]))) as k,
        ):
            add(k, out.fma)
        code.ret_void()


def _tanh_panel(out: Emitter, column: ir.Value, width: int) -> None:
    """After the tiles, as it is too long to write out for each of their registers."""
    code, p = out.code, out.product
    with code.if_then(out.equal(p.finish, products.TANH)), out.loop(p.rows) as row:
        for place in out.row(p.c, p.c_row, row, column, width):
            x = out.load(place)
            for sign, limit in (("<", _TANH_LIMIT), (">", -_TANH_LIMIT)):
                bound = out.constant(limit)
                x = code.select(code.fcmp_ordered(sign, bound, x), bound, x)
            above, below = (_polynomial(out, part, code.fmul(x, x)) for part in _lambert())
            out.store(code.fdiv(code.fmul(x, above), below), place)


def _polynomial(out: Emitter, polynomial: Polynomial, x: ir.Value) -> ir.Value:
    total, *rest = map(out.constant, polynomial.coef[::-1])
    for coefficient in rest:
        total = out.fma(total, x, coefficient)
    return total


def _lambert() -> tuple[Polynomial, Polynomial]:
    """P and Q, where x P(x²) / Q(x²) is Lambert's tanh x = x / (1 + x² / (3 + x² / (5 + …)))."""
    above, below = Polynomial([0]), Polynomial([1])
    for term in range(2 * _TANH_TERMS - 1, 0, -2):
        above, below = below, term * below + Polynomial([0, 1]) * above
    return above / below.coef[0], below / below.coef[0]
