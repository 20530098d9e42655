"""Small matrix products at a core's peak, written in LLVM's vector types.

One tile of `C` stays in registers while a column of `A` is broadcast against a row of `B` (Goto and
van de Geijn 2008). A bias, an activation and its gradient are folded into the tile's loads and
stores. LLVM splits a vector that the CPU lacks, so the result is right on any of them.

ReLU leaves about half of `A` at zero. A sparse product skips those terms, with a tile of one long
row, and gets the same bits.
"""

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
from rllib_masked_trading.networks.fused.emitter import FLOAT, INDEX, INT, ZERO, Emitter, call, spread
from rllib_masked_trading.networks.fused.products import (
    SPARSE_DEPTH,
    SPARSE_WIDTH,
    TILE_ROWS,
    VECTORS,
    Product,
    Vectors,
    skips_zeros,
)

_TANH_LIMIT, _TANH_TERMS = 9.0, 16  # beyond the limit, tanh is 1 in float32
_MARKED = 128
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
    if skips_zeros(vectors, 0, 0):
        kinds[products.SPARSE] = _sparse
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
            for height in (TILE_ROWS, _LOW) if width > 1 else (2 * TILE_ROWS, TILE_ROWS, _LOW):
                whole = code.sub(spare, code.urem(spare, INDEX(height)))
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
    def loop(count: Any, step: Callable[..., ir.Value]) -> None:
        with out.loop(count) as k:
            add(k, step)

    if not out.vectors.pairs:
        loop(out.product.depth, out.fma)
        return
    with out.code.if_else(out.equal(out.product.kind, products.PAIRED)) as (paired, plain):
        with paired:
            loop(pairs.half(out, out.product.depth), partial(pairs.dot, out))
        with plain:
            loop(out.product.depth, out.fma)


@contextmanager
def _tile(out: Emitter, rows: list[ir.Value], column: ir.Value, width: int) -> Iterator[Any]:
    """Gives `add(k, step)`, to call in a loop over k."""
    code, p = out.code, out.product
    starts = (map(out.load, out.row(p.s, p.s_row, i, column, width)) for i in rows)
    sums = [[cgutils.alloca_once_value(code, value) for value in row] for row in starts]
    lefts = [out.apart(out.at(p.a, p.a_row, i, ZERO)) for i in rows]

    def add(k: ir.Value, step: Callable[..., ir.Value]) -> None:
        right = [out.load(place) for place in out.row(p.b, p.b_row, k, column, width)]
        for first, own in zip(lefts, sums, strict=True):
            left = spread(code, code.load(code.gep(first, [code.mul(k, p.a_column)])), out.lanes)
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
        for i, own in zip(rows, sums, strict=True)
        for cell in zip(own, out.row(p.c, p.c_row, i, column, len(own)), strict=True)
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
    """The marks of many rows come first, so that a row can begin while the one before it ends."""
    code, p = out.code, out.product
    marks = cgutils.alloca_once(code, INDEX, _MARKED)
    with out.loop(p.rows, _MARKED) as first:
        count = call(code, "llvm.smin.i64", INDEX, code.sub(p.rows, first), INDEX(_MARKED))
        with code.if_else(out.equal(p.a_column, 1)) as (along, across):
            with along, out.loop(count) as i:
                code.store(_marks_of_row(out, code.add(first, i)), code.gep(marks, [i]))
            with across, out.loop(count, out.lanes) as i:
                some = _marks_of_rows(out, code.add(first, i))
                code.store(some, code.bitcast(code.gep(marks, [i]), some.type.as_pointer()), 8)
        with (
            out.loop(p.columns, SPARSE_WIDTH * out.lanes) as column,
            out.loop(count) as i,
            _tile(out, [code.add(first, i)], column, SPARSE_WIDTH) as add,
            _each_bit(code, code.load(code.gep(marks, [i]))) as k,
        ):
            add(k, out.fma)


def _marks_of_row(out: Emitter, row: ir.Value) -> ir.Value:
    """A bit for each k at which `A[row, k]` is not zero."""
    code, p = out.code, out.product
    marks = _not_zero(out, out.at(p.a, p.a_row, row, ZERO), SPARSE_DEPTH)
    within = code.lshr(INDEX(-1), code.sub(INDEX(SPARSE_DEPTH), p.depth))
    return code.and_(code.bitcast(marks, INDEX), within)


def _marks_of_rows(out: Emitter, row: ir.Value) -> ir.Value:
    """The same for a vector of rows, where `A` is stored by columns. Each half of the bits is
    gathered in lanes as wide as the floats'."""
    code, p, lanes = out.code, out.product, out.lanes
    kind, halves = ir.VectorType(INT, lanes), []
    for first in (0, 32):
        marks = cgutils.alloca_once_value(code, kind(None))
        last = code.sub(call(code, "llvm.smin.i64", INDEX, p.depth, INDEX(first + 32)), INDEX(1))
        with out.loop(code.sub(last, INDEX(first - 1))) as step:
            place = out.at(p.a, p.a_column, code.sub(last, step), row)
            new = code.sext(_not_zero(out, place, lanes), kind)
            code.store(code.sub(code.shl(code.load(marks), kind([1] * lanes)), new), marks)
        halves.append(code.load(marks))
    order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
    return code.shuffle_vector(*halves, ir.VectorType(INT, 2 * lanes)(order))


def _not_zero(out: Emitter, place: ir.Value, count: int) -> ir.Value:
    kind = ir.VectorType(FLOAT, count)
    values = out.load(out.code.bitcast(place, kind.as_pointer()))
    return out.code.fcmp_unordered("!=", values, kind(None))


@contextmanager
def _each_bit(code: ir.IRBuilder, marks: ir.Value) -> Iterator[ir.Value]:
    bits = cgutils.alloca_once_value(code, marks)
    test, body, done = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    left = code.load(bits)
    code.cbranch(cgutils.is_null(code, left), done, body)
    code.position_at_end(body)
    code.store(code.and_(left, code.sub(left, INDEX(1))), bits)
    yield code.cttz(left, cgutils.true_bit)
    code.branch(test)
    code.position_at_end(done)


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
