"""Writes LLVM's instructions for one `Product`, whose numbers are known only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rllib_masked_trading.networks.fused.products import BLOCK, Product, Vectors

INDEX, INT, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
ZERO = INDEX(0)


def call(code: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, kind, name), arguments)


def spread(code: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    one = code.insert_element(ir.VectorType(value.type, count)(None), value, INT(0))
    return code.shuffle_vector(one, one, ir.VectorType(INT, count)(None))


class Emitter:
    """For a `function(memory, product, block)`."""

    def __init__(self, function: ir.Function, vectors: Vectors) -> None:
        self.code = code = ir.IRBuilder(function.append_basic_block())
        self._memory, row, block = function.args
        fields = (code.load(code.gep(row, [INDEX(i)])) for i in range(len(Product._fields)))
        given = Product._make(fields)
        rows, depth = (
            code.select(self.equal(size, BLOCK), block, size) for size in (given.rows, given.depth)
        )
        self.product, self.vectors = given._replace(rows=rows, depth=depth), vectors
        self.lanes, self.vector = vectors.lanes, ir.VectorType(FLOAT, vectors.lanes)

    def equal(self, field: Any, number: int) -> ir.Value:
        return self.code.icmp_signed("==", field, INDEX(number))

    @contextmanager
    def loop(self, stop: Any, step: int = 1, first: Any = ZERO) -> Iterator[ir.Value]:
        """Never unrolled, since a tile's body is long and its loop is short."""
        with cgutils.for_range_slice(self.code, first, stop, INDEX(step)) as (index, _):
            yield index
            body = self.code.block
        module = self.code.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        own = ir.MDValue(module, [], str(len(module.metadata)))
        own.operands = own, hint  # LLVM knows a loop's hints by a node that holds itself
        body.terminator.set_metadata("llvm.loop", own)

    def rows_from(self, row: ir.Value, count: int) -> list[ir.Value]:
        return [self.code.add(row, INDEX(i)) for i in range(count)]

    def at(self, start: Any, stride: Any, row: ir.Value, column: ir.Value) -> ir.Value:
        code = self.code
        return code.gep(self._memory, [code.add(code.add(start, code.mul(row, stride)), column)])

    def apart(self, place: ir.Value) -> ir.Value:
        """The same pointer, in a register of its own. LLVM would reach each row of a tile from the
        one before, and that chain of additions takes longer than the rows' products."""
        return self.code.asm(ir.FunctionType(place.type, [place.type]), "", "=r,0", [place], False)

    def row(self, start: Any, stride: Any, row: Any, column: Any, width: int = 1) -> list[ir.Value]:
        """Pointers to `width` vectors, side by side."""
        return self._vectors(self.at(start, stride, row, column), width)

    def tile(self, start: Any, stride: Any, rows: list, column: Any, width: int = 1) -> list[list]:
        """The `row` of each of `rows`, which are neighbours."""
        code, first = self.code, self.apart(self.at(start, stride, rows[0], column))
        places = (code.gep(first, [code.mul(stride, INDEX(i))]) for i in range(len(rows)))
        return [self._vectors(place, width) for place in places]

    def _vectors(self, place: ir.Value, width: int) -> list[ir.Value]:
        first = self.code.bitcast(place, self.vector.as_pointer())
        return [self.code.gep(first, [INDEX(i)]) for i in range(width)]

    def load(self, place: ir.Value) -> ir.Value:
        return self.code.load(place, align=4)

    def store(self, value: ir.Value, place: ir.Value) -> None:
        self.code.store(self.code.bitcast(value, self.vector), place, align=4)

    def constant(self, value: float) -> ir.Constant:
        return self.vector([float(value)] * self.lanes)

    def relu(self, x: ir.Value) -> ir.Value:
        """A NaN passes through."""
        zero = self.constant(0)
        return self.code.select(self.code.fcmp_ordered(">", zero, x), zero, x)

    def fma(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return call(self.code, f"llvm.fmuladd.v{self.lanes}f32", self.vector, a, b, total)
