"""Small matrix products at a core's peak, written in LLVM's vector types.

One tile of `C` stays in registers while a column of `A` is broadcast against a row of `B` (Goto and
van de Geijn 2008). A bias, an activation and its gradient are folded into the tile's loads and
stores. LLVM splits a vector that the CPU lacks, so the result is right on any of them.

ReLU leaves about half of `A` at zero. A sparse product skips those terms, with a tile of one long
row, and gets the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.polynomial import Polynomial

TILE_ROWS = 6
SPARSE_DEPTH, SPARSE_WIDTH = 64, 8  # a bit for each term; and vectors enough to keep the FMAs busy
BLOCK = -1  # as a size: the rows in the block at hand
KEEP, RELU, TANH, RELU_GRADIENT, TANH_GRADIENT = range(5)  # a gradient reads the activation in `C`

_INDEX, _INT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_TANH_LIMIT, _TANH_TERMS = 9.0, 16  # beyond the limit, tanh is 1 in float32


class Product(NamedTuple):
    """`C = finish(S + A B)`. Places and strides count floats, in one array.

    `C` is written in whole tiles: rows up to a multiple of `TILE_ROWS`, and whole vectors.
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
    sparse: bool = False  # see `skips_zeros`


class Vectors(NamedTuple):
    lanes: int  # floats in a register
    widths: tuple[int, ...]  # of tiles, in registers: the widest that fits the CPU's, down to 1


def vectors_of(triple: str, features: str) -> Vectors:
    has = features.split(",")
    if "+avx512f" in has:
        return Vectors(16, (4, 2, 1))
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


@intrinsic
def multiply(typing: Any, memory: Any, products: Any, block: Any) -> Any:
    """In compiled code: work out each of `products`, an int64 table with a row for each."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        floats, table = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1)
        )
        function = builder.module.globals.get("multiply") or define(builder.module, VECTORS)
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
    function.attributes.add("noinline")  # each copy would be compiled again
    _Writer(function, vectors).write()
    return function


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
        self._vector = vector = ir.VectorType(_FLOAT, vectors.lanes)
        self._fma = cgutils.get_or_insert_function(
            function.module,
            ir.FunctionType(vector, [vector] * 3),
            f"llvm.fmuladd.v{vectors.lanes}f32",
        )

    def write(self) -> None:
        code = self._code
        if skips_zeros(self._vectors, 0, 0):
            with code.if_then(code.trunc(self._product.sparse, ir.IntType(1))):
                self._sparse()
                code.ret_void()
        self._dense()
        code.ret_void()

    def _dense(self) -> None:
        code, product, first = self._code, self._product, _INDEX(0)
        for width in self._vectors.widths:  # narrower tiles take what the wider ones left
            step = width * self._vectors.lanes
            stop = code.and_(product.columns, _INDEX(-step))
            with self._loop(first, stop, step) as column:
                with self._loop(_INDEX(0), product.rows, TILE_ROWS) as row:
                    rows = [code.add(row, _INDEX(i)) for i in range(TILE_ROWS)]
                    self._tile(rows, column, width, self._loop(_INDEX(0), product.depth, 1))
                self._tanh_panel(column, width)
            first = stop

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
            self._tile([row], column, SPARSE_WIDTH, self._each_bit(bits))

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

    def _tile(self, rows: list[ir.Value], column: ir.Value, width: int, terms: Any) -> None:
        """`terms` is a loop over k."""
        code, p = self._code, self._product
        starts = [place for i in rows for place in self._row(p.s, p.s_row, i, column, width)]
        sums = [cgutils.alloca_once_value(code, self._load(place)) for place in starts]
        with terms as k:
            right = [self._load(place) for place in self._row(p.b, p.b_row, k, column, width)]
            for index, i in enumerate(rows):
                left = self._spread(code.load(self._at(p.a, p.a_row, i, code.mul(k, p.a_column))))
                for total, b in zip(sums[index * width :], right, strict=False):
                    code.store(code.call(self._fma, [left, b, code.load(total)]), total)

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
            total = self._code.call(self._fma, [total, x, coefficient])
        return total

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

    def _spread(self, value: ir.Value) -> ir.Value:
        one = self._code.insert_element(self._constant(0), value, _INT(0))
        return self._code.shuffle_vector(one, one, ir.VectorType(_INT, self._vector.count)(None))

    def _constant(self, value: float) -> ir.Constant:
        return self._vector([float(value)] * self._vector.count)


def _lambert() -> tuple[Polynomial, Polynomial]:
    """P and Q, where x P(x²) / Q(x²) is Lambert's tanh x = x / (1 + x² / (3 + x² / (5 + …)))."""
    above, below = Polynomial([0]), Polynomial([1])
    for term in range(2 * _TANH_TERMS - 1, 0, -2):
        above, below = below, term * below + Polynomial([0, 1]) * above
    return above / below.coef[0], below / below.coef[0]
