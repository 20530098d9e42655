"""Products in bfloat16, for CPUs that multiply two pairs of them in the time of one float32.

The sums are float32. A pair takes the place of a float, so a `PAIRED` product is the usual tile
over half the depth. It needs neighbouring columns of `A` in pairs, and neighbouring rows of `B`.
`PAIR_COLUMNS` and `PAIR_ROWS` are no products: they round `A`, of `rows` by `columns`, into `C`.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from rllib_masked_trading.networks.fused.emitter import INDEX, INT, ZERO, Emitter, call, spread
from rllib_masked_trading.networks.fused.products import RELU, TILE_ROWS

_SHORT, _COUNT = ir.IntType(16), 32
_HALVES, _ORDER = ir.VectorType(_SHORT, _COUNT), ir.VectorType(INT, _COUNT)
# As a whole number, a bfloat16 is above -inf's bits only if it is positive or a NaN.
_MINUS_INFINITY, _LEAST, _MOST = _SHORT(-128), _SHORT(-(2**15)), _SHORT(2**15 - 1)


def half(out: Emitter, index: ir.Value) -> ir.Value:
    """Rounded up: the pairs that so many numbers take."""
    return out.code.lshr(out.code.add(index, INDEX(1)), INDEX(1))


def dot(out: Emitter, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    pairs = (out.code.bitcast(x, ir.VectorType(INT, out.lanes)) for x in (a, b))
    return call(out.code, "llvm.x86.avx512bf16.dpbf16ps.512", out.vector, total, *pairs)


def _rounded(out: Emitter, first: ir.Value, second: ir.Value) -> ir.Value:
    """One vector of bfloat16, from two of float32."""
    return call(out.code, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)


def _interleaved(out: Emitter, above: ir.Value, below: ir.Value) -> ir.Value:
    both, order = _rounded(out, above, below), [i // 2 + i % 2 * out.lanes for i in range(_COUNT)]
    return out.code.shuffle_vector(both, both, _ORDER(order))


def pair_columns(out: Emitter) -> None:
    code, p = out.code, out.product
    with out.loop(p.columns, _COUNT) as column:
        left = spread(code, code.trunc(code.sub(p.columns, column), INT), _COUNT)
        within = code.icmp_signed("<", _ORDER(list(range(_COUNT))), left)
        with out.loop(p.rows) as row:
            both = _rounded(out, *map(out.load, out.row(p.a, p.a_row, row, column, 2)))
            both = code.select(within, both, _HALVES(None))
            out.store(both, *out.row(p.c, p.c_row, row, half(out, column)))


def pair_rows(out: Emitter) -> None:
    code, p = out.code, out.product
    with out.loop(p.columns, out.lanes) as column:

        def load(row: ir.Value) -> ir.Value:
            return out.load(*out.row(p.a, p.a_row, row, column))

        def store(row: ir.Value, below: ir.Value) -> None:
            both = _interleaved(out, load(row), below)
            out.store(both, *out.row(p.c, p.c_row, half(out, row), column))

        last = code.sub(p.rows, INDEX(1))
        with out.loop(last, 2) as row:
            store(row, load(code.add(row, INDEX(1))))
        with code.if_then(code.trunc(p.rows, ir.IntType(1))):
            store(last, out.constant(0))


def narrow(out: Emitter) -> None:
    """A `PAIRED` product with no finish, of at most half a vector's columns, as a head has. Each
    column takes two lanes, and so two pairs at a step."""
    code, p, lanes = out.code, out.product, out.lanes
    order, zero = ir.VectorType(INT, lanes), out.constant(0)
    with out.loop(p.rows, TILE_ROWS) as first:
        rows = out.rows_from(first, TILE_ROWS)
        sums = [cgutils.alloca_once_value(code, zero) for _ in rows]
        with out.loop(half(out, p.depth), 2) as k:
            two = (out.load(*out.row(p.b, p.b_row, i, ZERO)) for i in out.rows_from(k, 2))
            b = code.shuffle_vector(*two, order([i // 2 + i % 2 * lanes for i in range(lanes)]))
            for row, total in zip(rows, sums, strict=True):
                a = out.load(code.bitcast(out.at(p.a, p.a_row, row, k), INDEX.as_pointer()))
                code.store(dot(out, spread(code, a, lanes // 2), b, code.load(total)), total)
        for row, total in zip(rows, sums, strict=True):
            result = out.load(*out.row(p.s, p.s_row, row, ZERO))
            for lane in (0, 1):
                every_other = order(list(range(lane, 2 * lanes, 2)))
                result = code.fadd(result, code.shuffle_vector(code.load(total), zero, every_other))
            out.store(result, *out.row(p.c, p.c_row, row, ZERO))


def store_rounded(
    out: Emitter, rows: Sequence[ir.Value], column: ir.Value, sums: Sequence[Sequence[ir.Value]]
) -> None:
    """Finish a tile with a ReLU or its gradient, for a product that has a `d`. Only other products
    read the result, so it is stored as they need it: with rows in pairs in `C`, and with columns
    in pairs at `d`, by the same stride. A row past the last is zero."""
    code, p, width = out.code, out.product, len(sums[0])
    forward = out.equal(p.finish, RELU)
    floor = code.select(forward, _MINUS_INFINITY, _LEAST)
    least_held = spread(code, code.select(forward, _SHORT(0), _SHORT(1)), _COUNT)
    for i in range(0, len(rows), 2):
        below = code.select(code.icmp_signed("<", rows[i + 1], p.rows), floor, _MOST)
        floors = code.or_(code.zext(floor, INT), code.shl(code.zext(below, INT), INT(16)))
        floors, kept = code.bitcast(spread(code, floors, out.lanes), _HALVES), []
        for j, place in enumerate(out.row(p.c, p.c_row, half(out, rows[i]), column, width)):
            both = _interleaved(out, code.load(sums[i][j]), code.load(sums[i + 1][j]))
            active = code.icmp_unsigned(">=", code.bitcast(out.load(place), _HALVES), least_held)
            passes = code.and_(code.icmp_signed(">", both, floors), active)
            kept.append(code.select(passes, both, _HALVES(None)))
            out.store(kept[-1], place)
        kept.append(_HALVES(None))
        for k in (0, 1):
            order = _ORDER(list(range(k, 2 * _COUNT, 2)))
            places = out.row(p.d, p.c_row, rows[i + k], half(out, column), (width + 1) // 2)
            for j, place in enumerate(places):
                out.store(code.shuffle_vector(kept[2 * j], kept[2 * j + 1], order), place)
