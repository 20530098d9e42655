"""Products in bfloat16, for CPUs that multiply two pairs of them in the time of one float32.

The sums are float32. A pair takes the place of a float, so a `PAIRED` product is the usual tile
over half the depth. It needs neighbouring columns of `A` in pairs, and neighbouring rows of `B`.
`PAIR_COLUMNS` and `PAIR_ROWS` are no products: they round `A`, of `rows` by `columns`, into `C`.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from llvmlite import ir
from numba.core import cgutils

from rllib_masked_trading.networks.fused.emitter import INDEX, INT, ZERO, Emitter, call, spread
from rllib_masked_trading.networks.fused.products import RELU, TILE_ROWS

_SHORT, _COUNT = ir.IntType(16), 32
_HALVES, _ORDER = ir.VectorType(_SHORT, _COUNT), ir.VectorType(INT, _COUNT)
_SIZE = 0x7FFF  # the bits of a bfloat16, less its sign

Values = list[ir.Value]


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
    code, tall = out.code, 2 * TILE_ROWS  # fewer sums would wait for each other
    whole = code.sub(out.product.rows, code.urem(out.product.rows, INDEX(tall)))
    _narrow_tiles(out, tall, ZERO, whole)
    _narrow_tiles(out, TILE_ROWS, whole, out.product.rows)


def _narrow_tiles(out: Emitter, height: int, top: ir.Value, bottom: ir.Value) -> None:
    code, p, lanes = out.code, out.product, out.lanes
    order, zero = ir.VectorType(INT, lanes), out.constant(0)
    with out.loop(bottom, height, top) as first:
        rows = out.rows_from(first, height)
        lefts = [out.apart(out.at(p.a, p.a_row, row, ZERO)) for row in rows]
        sums = [cgutils.alloca_once_value(code, zero) for _ in rows]
        with out.loop(half(out, p.depth), 2) as k:
            two = (out.load(*out.row(p.b, p.b_row, i, ZERO)) for i in out.rows_from(k, 2))
            b = code.shuffle_vector(*two, order([i // 2 + i % 2 * lanes for i in range(lanes)]))
            for left, total in zip(lefts, sums, strict=True):
                a = out.load(code.bitcast(code.gep(left, [k]), INDEX.as_pointer()))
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
    with code.if_else(out.equal(p.finish, RELU)) as branches:
        for branch, finish in zip(branches, (_activated, _where_active), strict=True):
            with branch:
                for i in range(0, len(rows), 2):
                    two = [[code.load(total) for total in row] for row in sums[i : i + 2]]
                    places = out.row(p.c, p.c_row, half(out, rows[i]), column, width)
                    by_rows, by_columns = finish(out, two, places, rows[i + 1])
                    for row in rows[i : i + 2]:
                        places += out.row(p.d, p.c_row, row, half(out, column), (width + 1) // 2)
                    for value, place in zip(by_rows + by_columns, places, strict=True):
                        out.store(value, place)


def _activated(
    out: Emitter, two: list[Values], _: Values, below: ir.Value
) -> tuple[Values, Values]:
    """The ReLU of `two` rows: with the rows in pairs, and then each with its columns in pairs."""
    code, two = out.code, [[out.relu(x) for x in row] for row in two]
    real = code.select(code.icmp_signed("<", below, out.product.rows), INT(-1), INT(0xFFFF))
    real = code.bitcast(spread(code, real, out.lanes), _HALVES)
    by_rows = [code.and_(_interleaved(out, *pair), real) for pair in zip(*two, strict=True)]
    return by_rows, [_rounded(out, *pair) for row in two for pair in _in_twos(row)]


def _where_active(
    out: Emitter, two: list[Values], places: Values, _: ir.Value
) -> tuple[Values, Values]:
    """The same for a gradient, which passes where the activation at these `places` is not 0."""
    code, by_rows = out.code, []
    for place, *pair in zip(places, *two, strict=True):
        held = code.and_(code.bitcast(out.load(place), _HALVES), _HALVES([_SIZE] * _COUNT))
        active = code.icmp_unsigned("!=", held, _HALVES(None))
        by_rows.append(code.select(active, _interleaved(out, *pair), _HALVES(None)))
    orders = (_ORDER(list(range(k, 2 * _COUNT, 2))) for k in (0, 1))
    return by_rows, [code.shuffle_vector(*pair, k) for k in orders for pair in _in_twos(by_rows)]


def _in_twos(values: Values) -> Iterator[tuple[ir.Value, ir.Value]]:
    return zip_longest(values[::2], values[1::2], fillvalue=values[0].type(None))
