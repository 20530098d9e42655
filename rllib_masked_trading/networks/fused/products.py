"""Small matrix products at a core's peak, written in LLVM's vector types.

One tile of `C` stays in registers while a column of `A` is broadcast against a row of `B` (Goto and
van de Geijn 2008). A bias, an activation and its gradient are folded into the tile's loads and
stores. LLVM splits a vector that the CPU lacks, so the result is right on any of them.

ReLU leaves about half of `A` at zero. A sparse product skips those terms, with a tile of one long
row, and gets the same bits.

Some CPUs multiply two pairs of bfloat16 in the time of one float32, and add in float32. A pair
takes the place of a float, so such a product is the same tile over half the depth.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.polynomial import Polynomial

from rllib_masked_trading.compiled import shared

TILE_ROWS = 6
SPARSE_DEPTH, SPARSE_WIDTH = 64, 8  # a bit for each term; and vectors enough to keep the FMAs busy
BLOCK = -1  # as a size: the rows in the block at hand
KEEP, RELU, TANH, RELU_GRADIENT, TANH_GRADIENT = range(5)  # a gradient reads the activation in `C`
DENSE, SPARSE, PAIRED, PAIR_COLUMNS, PAIR_ROWS = range(5)

_INDEX, _INT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_TANH_LIMIT, _TANH_TERMS = 9.0, 16  # beyond the limit, tanh is 1 in float32


class Product(NamedTuple):
    """`C = finish(S + A B)`. Places and strides count floats, in one array.

    `C` is written in whole tiles: rows up to a multiple of `TILE_ROWS`, and whole vectors.

    A `PAIRED` one reads bfloat16, in which each place holds two steps of the depth. The two kinds
    after it are no products: they round `A`, of `rows` by `columns`, into such pairs in `C`.
    """

    rows: int
    columns: int
    depth: int
    a: int
    a_row: int
    a_column: int
    b: int
    b_row: int
    c: int
    c_row: int
    s: int
    s_row: int  # 0 repeats one row, such as a bias
    finish: int
    kind: int = DENSE  # see `skips_zeros` and `Vectors.pairs` for where the others serve


class Vectors(NamedTuple):
    lanes: int  # floats in a register
    widths: tuple[int, ...]  # of tiles, in registers: the widest that fits the CPU's, down to 1
    pairs: bool = False  # whether products of bfloat16 are faster


def vectors_of(triple: str, features: str) -> Vectors:
    has = features.split(",")
    if "+avx512f" in has:
        # Only AMD has SSE4a. Intel's instruction for bfloat16 does half the work of its FMA.
        return Vectors(16, (4, 2, 1), "+avx512bf16" in has and "+sse4a" in has)
    if triple.startswith(("aarch64", "arm64")):
        return Vectors(4, (4, 2, 1))
    return Vectors(8 if "+avx" in has else 4, (2, 1))


def skips_zeros(vectors: Vectors, columns: int, depth: int) -> bool:
    """Whether a sparse product can serve. It loads a vector for each FMA, which has been seen to
    pay only with AVX2's."""
    return vectors.lanes == 8 and depth <= SPARSE_DEPTH and not columns % (SPARSE_WIDTH * 8)


# Numba files its cache under these same three, so no other CPU loads this code.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
VECTORS = vectors_of(_TRIPLE, _FEATURES)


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
            row = builder.gep(table.data, [builder.mul(loop.index, _INDEX(len(Product._fields)))])
            builder.call(function, [floats.data, row, arguments[2]])
        return context.get_dummy_value()

    return types.void(memory, products, types.int64), generate


def define(module: ir.Module, vectors: Vectors) -> ir.Function:
    """`multiply(memory, product, block)`, for one product."""
    kind = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer(), _INDEX.as_pointer(), _INDEX])
    function = ir.Function(module, kind, "multiply")
    function.linkage = "internal"
    function.attributes.add("noinline")  # the tiles need every register
    _Writer(function, vectors).write()
    return function


def call(code: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, kind, name), arguments)


def spread(code: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    one = code.insert_element(ir.VectorType(value.type, count)(None), value, _INT(0))
    return code.shuffle_vector(one, one, ir.VectorType(_INT, count)(None))


class _Writer:
    def __init__(self, function: ir.Function, vectors: Vectors) -> None:
        self._code = code = ir.IRBuilder(function.append_basic_block())
        self._memory, row, block = function.args
        fields = (code.load(code.gep(row, [_INDEX(i)])) for i in range(len(Product._fields)))
        given = Product._make(fields)
        rows, depth = (
            code.select(code.icmp_signed("==", size, _INDEX(BLOCK)), block, size)
            for size in (given.rows, given.depth)
        )
        self._product, self._vectors = given._replace(rows=rows, depth=depth), vectors
        self._vector = ir.VectorType(_FLOAT, vectors.lanes)

    def write(self) -> None:
        code, kinds = self._code, {}
        if skips_zeros(self._vectors, 0, 0):
            kinds[SPARSE] = self._sparse
        if self._vectors.pairs:
            kinds |= {PAIR_COLUMNS: self._pair_columns, PAIR_ROWS: self._pair_rows}
        for kind, write in kinds.items():
            with code.if_then(self._is(kind)):
                write()
                code.ret_void()
        self._dense()
        code.ret_void()

    def _dense(self) -> None:
        code, product, first = self._code, self._product, _INDEX(0)
        for width in self._vectors.widths:  # narrower tiles take what the wider ones left
            step = width * self._vectors.lanes
            stop = code.and_(product.columns, _INDEX(-step))
            with self._loop(first, stop, step) as column:
                top = _INDEX(0)
                # One vector's few sums would wait for each other, so its tiles are taller.
                for height in (TILE_ROWS,) if width > 1 else (2 * TILE_ROWS, TILE_ROWS):
                    spare = code.add(product.rows, _INDEX(TILE_ROWS - 1))
                    bottom = code.sub(spare, code.urem(spare, _INDEX(height)))
                    with self._loop(top, bottom, height) as row:
                        rows = [code.add(row, _INDEX(i)) for i in range(height)]
                        with self._tile(rows, column, width) as add:
                            self._each_term(add)
                    top = bottom
                self._tanh_panel(column, width)
            first = stop

    def _each_term(self, add: Callable[..., None]) -> None:
        code, depth = self._code, self._product.depth

        def loop(count: ir.Value, step: Callable[..., ir.Value]) -> None:
            with self._loop(_INDEX(0), count, 1) as k:
                add(k, step)

        if not self._vectors.pairs:
            loop(depth, self._fma)
            return
        with code.if_else(self._is(PAIRED)) as (paired, plain):
            with paired:
                loop(self._half(code.add(depth, _INDEX(1))), self._dot)
            with plain:
                loop(depth, self._fma)

    def _pair_columns(self) -> None:
        code, p, count = self._code, self._product, 2 * self._vectors.lanes
        with self._loop(_INDEX(0), p.columns, count) as column:
            left = spread(code, code.trunc(code.sub(p.columns, column), _INT), count)
            within = code.icmp_signed("<", left.type(list(range(count))), left)
            with self._loop(_INDEX(0), p.rows, 1) as row:
                both = self._rounded(*map(self._load, self._row(p.a, p.a_row, row, column, 2)))
                both = code.select(within, both, both.type(None))
                self._store_pairs(both, row, self._half(column))

    def _pair_rows(self) -> None:
        code, p, lanes = self._code, self._product, self._vectors.lanes
        order = ir.VectorType(_INT, 2 * lanes)([i // 2 + i % 2 * lanes for i in range(2 * lanes)])
        with self._loop(_INDEX(0), p.columns, lanes) as column:

            def load(row: ir.Value) -> ir.Value:
                return self._load(*self._row(p.a, p.a_row, row, column, 1))

            def store(row: ir.Value, below: ir.Value) -> None:
                both = self._rounded(load(row), below)
                self._store_pairs(code.shuffle_vector(both, both, order), self._half(row), column)

            last = code.sub(p.rows, _INDEX(1))
            with self._loop(_INDEX(0), last, 2) as row:
                store(row, load(code.add(row, _INDEX(1))))
            with code.if_then(code.trunc(p.rows, ir.IntType(1))):
                store(last, self._constant(0))

    def _store_pairs(self, halves: ir.Value, row: ir.Value, column: ir.Value) -> None:
        (place,) = self._row(self._product.c, self._product.c_row, row, column, 1)
        self._code.store(self._code.bitcast(halves, self._vector), place, align=4)

    def _sparse(self) -> None:
        code, p, lanes = self._code, self._product, self._vectors.lanes
        marks = cgutils.alloca_once(code, ir.VectorType(_INDEX, lanes))
        with (
            self._loop(_INDEX(0), p.columns, SPARSE_WIDTH * lanes) as column,
            self._loop(_INDEX(0), p.rows, 1) as row,
        ):
            bits = cgutils.alloca_once(code, _INDEX)
            with code.if_else(code.icmp_signed("==", p.a_column, _INDEX(1))) as (along, across):
                with along:
                    code.store(self._marks_of_row(row), bits)
                with across:
                    lane = code.and_(row, _INDEX(lanes - 1))
                    with code.if_then(cgutils.is_null(code, lane)):
                        code.store(self._marks_of_rows(row), marks)
                    each = code.bitcast(marks, _INDEX.as_pointer())
                    code.store(code.load(code.gep(each, [lane])), bits)
            with self._tile([row], column, SPARSE_WIDTH) as add, self._each_bit(bits) as k:
                add(k, self._fma)

    def _marks_of_row(self, row: ir.Value) -> ir.Value:
        """A bit for each k at which `A[row, k]` is not zero."""
        code, p = self._code, self._product
        marks = self._not_zero(self._at(p.a, p.a_row, row, _INDEX(0)), SPARSE_DEPTH)
        within = code.lshr(_INDEX(-1), code.sub(_INDEX(SPARSE_DEPTH), p.depth))
        return code.and_(code.bitcast(marks, _INDEX), within)

    def _marks_of_rows(self, row: ir.Value) -> ir.Value:
        """The same for a vector of rows, where `A` is stored by columns."""
        code, p, lanes = self._code, self._product, self._vectors.lanes
        kind = ir.VectorType(_INDEX, lanes)
        marks = cgutils.alloca_once_value(code, kind(None))
        with self._loop(_INDEX(0), p.depth, 1) as step:
            k = code.sub(code.sub(p.depth, _INDEX(1)), step)
            new = code.sext(self._not_zero(self._at(p.a, p.a_column, k, row), lanes), kind)
            code.store(code.sub(code.shl(code.load(marks), kind([1] * lanes)), new), marks)
        return code.load(marks)

    def _not_zero(self, place: ir.Value, count: int) -> ir.Value:
        kind = ir.VectorType(_FLOAT, count)
        values = self._load(self._code.bitcast(place, kind.as_pointer()))
        return self._code.fcmp_unordered("!=", values, kind(None))

    @contextmanager
    def _each_bit(self, bits: ir.Value) -> Iterator[ir.Value]:
        code = self._code
        test, body, done = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        left = code.load(bits)
        code.cbranch(cgutils.is_null(code, left), done, body)
        code.position_at_end(body)
        code.store(code.and_(left, code.sub(left, _INDEX(1))), bits)
        yield code.cttz(left, cgutils.true_bit)
        code.branch(test)
        code.position_at_end(done)

    @contextmanager
    def _tile(self, rows: list[ir.Value], column: ir.Value, width: int) -> Iterator[Any]:
        """Gives `add(k, step)`, to call in a loop over k."""
        code, p = self._code, self._product
        starts = [place for i in rows for place in self._row(p.s, p.s_row, i, column, width)]
        sums = [cgutils.alloca_once_value(code, self._load(place)) for place in starts]

        def add(k: ir.Value, step: Callable[..., ir.Value]) -> None:
            right = [self._load(place) for place in self._row(p.b, p.b_row, k, column, width)]
            for index, i in enumerate(rows):
                left = code.load(self._at(p.a, p.a_row, i, code.mul(k, p.a_column)))
                left = spread(code, left, self._vector.count)
                for total, b in zip(sums[index * width :], right, strict=False):
                    code.store(step(left, b, code.load(total)), total)

        yield add
        places = [place for i in rows for place in self._row(p.c, p.c_row, i, column, width)]
        done = code.append_basic_block()
        switch = code.switch(p.finish, done)
        for case, finish in self._finishes().items():
            switch.add_case(case, block := code.append_basic_block())
            code.position_at_end(block)
            for total, place in zip(sums, places, strict=True):
                code.store(finish(code.load(total), self._load(place)), total)
            code.branch(done)
        code.position_at_end(done)
        for total, place in zip(sums, places, strict=True):
            code.store(code.load(total), place, align=4)

    def _finishes(self) -> dict[int, Callable[[ir.Value, ir.Value], ir.Value]]:
        """Each is of a sum and of what `C` held. A NaN passes through."""
        code, zero, one = self._code, self._constant(0), self._constant(1)
        return {
            RELU: lambda x, _: code.select(code.fcmp_ordered(">", zero, x), zero, x),
            RELU_GRADIENT: lambda x, y: code.select(code.fcmp_ordered("<=", y, zero), zero, x),
            TANH_GRADIENT: lambda x, y: code.fmul(x, code.fsub(one, code.fmul(y, y))),
        }

    def _tanh_panel(self, column: ir.Value, width: int) -> None:
        """After the tiles, as it is too long to write out for each of their registers."""
        code, p = self._code, self._product
        with (
            code.if_then(code.icmp_signed("==", p.finish, _INDEX(TANH))),
            self._loop(_INDEX(0), p.rows, 1) as row,
        ):
            for place in self._row(p.c, p.c_row, row, column, width):
                x = self._load(place)
                for sign, limit in (("<", _TANH_LIMIT), (">", -_TANH_LIMIT)):
                    bound = self._constant(limit)
                    x = code.select(code.fcmp_ordered(sign, bound, x), bound, x)
                above, below = (self._polynomial(part, code.fmul(x, x)) for part in _lambert())
                code.store(code.fdiv(code.fmul(x, above), below), place, align=4)

    def _polynomial(self, polynomial: Polynomial, x: ir.Value) -> ir.Value:
        total, *rest = map(self._constant, polynomial.coef[::-1])
        for coefficient in rest:
            total = self._fma(total, x, coefficient)
        return total

    def _fma(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return call(self._code, f"llvm.fmuladd.v{self._vector.count}f32", self._vector, a, b, total)

    def _dot(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        pairs = (self._code.bitcast(x, ir.VectorType(_INT, self._vector.count)) for x in (a, b))
        return call(self._code, "llvm.x86.avx512bf16.dpbf16ps.512", self._vector, total, *pairs)

    def _rounded(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """One vector of bfloat16, from two of float32."""
        halves = ir.VectorType(ir.IntType(16), 2 * self._vector.count)
        return call(self._code, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, second, first)

    def _is(self, kind: int) -> ir.Value:
        return self._code.icmp_signed("==", self._product.kind, _INDEX(kind))

    def _half(self, index: ir.Value) -> ir.Value:
        return self._code.lshr(index, _INDEX(1))

    @contextmanager
    def _loop(self, first: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self._code, first, stop, _INDEX(step)) as (index, _):
            yield index

    def _at(self, start: Any, stride: Any, row: ir.Value, column: ir.Value) -> ir.Value:
        code = self._code
        return code.gep(self._memory, [code.add(code.add(start, code.mul(row, stride)), column)])

    def _row(self, start: Any, stride: Any, row: Any, column: Any, width: int) -> list[ir.Value]:
        """Pointers to `width` vectors, side by side."""
        first = self._code.bitcast(self._at(start, stride, row, column), self._vector.as_pointer())
        return [self._code.gep(first, [_INDEX(i)]) for i in range(width)]

    def _load(self, place: ir.Value) -> ir.Value:
        return self._code.load(place, align=4)

    def _constant(self, value: float) -> ir.Constant:
        return self._vector([float(value)] * self._vector.count)


def _lambert() -> tuple[Polynomial, Polynomial]:
    """P and Q, where x P(x²) / Q(x²) is Lambert's tanh x = x / (1 + x² / (3 + x² / (5 + …)))."""
    above, below = Polynomial([0]), Polynomial([1])
    for term in range(2 * _TANH_TERMS - 1, 0, -2):
        above, below = below, term * below + Polynomial([0, 1]) * above
    return above / below.coef[0], below / below.coef[0]
