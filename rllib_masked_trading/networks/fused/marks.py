"""Which terms of a product are not zero: a bit for each k, in one number for each row of `A`."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from rllib_masked_trading.networks.fused.emitter import FLOAT, INDEX, INT, ZERO, Emitter, call
from rllib_masked_trading.networks.fused.products import SPARSE_DEPTH, SPARSE_ROWS

_BYTE = ir.IntType(8)


def mark_rows(out: Emitter) -> tuple[ir.Value, ir.Value]:
    """A pointer to the marks of all the rows, and how many of their bits are set."""
    code, p = out.code, out.product
    marks = cgutils.alloca_once(code, INDEX, SPARSE_ROWS)
    with code.if_else(out.equal(p.a_column, 1)) as (along, across):
        with along, out.loop(p.rows) as row:
            each = code.bitcast(code.gep(marks, [row]), _BYTE.as_pointer())
            for i, place in enumerate(out.row(p.a, p.a_row, row, ZERO, SPARSE_DEPTH // out.lanes)):
                byte = code.bitcast(_not_zero(out, place, 8), _BYTE)
                code.store(byte, code.gep(each, [INDEX(i)]))
        with across, out.loop(p.rows, out.lanes) as row:
            some = _of_rows(out, row)
            code.store(some, code.bitcast(code.gep(marks, [row]), some.type.as_pointer()), align=8)
    count = cgutils.alloca_once_value(code, ZERO)
    within = code.lshr(INDEX(-1), code.sub(INDEX(SPARSE_DEPTH), p.depth))
    with out.loop(p.rows) as row:
        own = code.and_(code.load(place := code.gep(marks, [row])), within)
        code.store(own, place)
        code.store(code.add(code.load(count), code.ctpop(own)), count)
    return marks, code.load(count)


def _of_rows(out: Emitter, row: ir.Value) -> ir.Value:
    """For a vector of rows, where `A` is stored by columns. Each half of the bits is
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
def each_bit(code: ir.IRBuilder, marks: ir.Value) -> Iterator[ir.Value]:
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
