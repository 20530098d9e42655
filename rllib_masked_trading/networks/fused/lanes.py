"""A vector register of float32, as a value in compiled code.

Left to the compiler, a short loop over a few arrays spends its time checking whether they overlap.
Here `+ - * /`, `< > ==` and `& |` act on all `LANES` at once, and a number stands for as many
copies of itself. Nothing checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.networks.fused.emitter import call, spread
from rllib_masked_trading.networks.fused.products import VECTORS

Vector = Any
LANES, LINE_BYTES = VECTORS.lanes, 64
LINE = LINE_BYTES // 4  # floats
_INT, _INDEX = ir.IntType(32), ir.IntType(64)
_FLOATS, _FLAGS, _INTS = (ir.VectorType(t, LANES) for t in (ir.FloatType(), ir.IntType(1), _INT))
_EXP_LIMIT = 60.0  # past -60, exp is 0, or gradients would be subnormal


class _Type(types.Type):
    """Its operators, by their names in `operator`, are LLVM's instructions and comparisons."""

    arithmetic = (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"))
    comparisons = (("lt", "<"), ("gt", ">"), ("eq", "=="))
    logic = ("and_", "or_")

    def __init__(self, flags: bool) -> None:
        self.flags = flags
        super().__init__(f"{LANES} lanes of {'flags' if flags else 'floats'}")


FLOATS, FLAGS, ROWS = _Type(False), _Type(True), types.UniTuple(types.int64, LANES)


@register_model(_Type)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Type) -> None:
        super().__init__(manager, kind, _FLAGS if kind.flags else _FLOATS)


def _widened(context: Any, code: Any, kinds: Any, values: Any) -> list[ir.Value]:
    return [
        value
        if isinstance(kind, _Type)
        else spread(code, context.cast(code, value, kind, types.float32), LANES)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(name: str, result: _Type, write: Callable[..., ir.Value]) -> None:
    function = getattr(operator, name)
    type_callable(function)(lambda _: lambda a, b: result if {a, b} & {FLOATS, FLAGS} else None)
    for kinds in ((_Type, _Type), (_Type, types.Number), (types.Number, _Type)):
        lower_builtin(function, *kinds)(
            lambda context, code, signature, values: write(
                code, *_widened(context, code, signature.args, values)
            )
        )


for _name, _instruction in _Type.arithmetic:
    _define(_name, FLOATS, getattr(ir.IRBuilder, _instruction))
    _define(f"i{_name}", FLOATS, getattr(ir.IRBuilder, _instruction))
for _name, _sign in _Type.comparisons:
    _define(_name, FLAGS, lambda code, a, b, sign=_sign: code.fcmp_ordered(sign, a, b))
for _name in _Type.logic:
    _define(_name, FLAGS, getattr(ir.IRBuilder, _name))


def _of_vectors(result: Any, kinds: tuple, write: Callable[..., ir.Value]) -> Any:
    """What an intrinsic returns, if its arguments are all vectors or numbers."""
    return result(*kinds), lambda context, code, _, values: write(
        code, *_widened(context, code, kinds, values)
    )


@intrinsic
def full(typing: Any, number: Any) -> Any:
    return _of_vectors(FLOATS, (number,), lambda code, x: x)


@intrinsic
def where(typing: Any, flags: Any, yes: Any, no: Any) -> Any:
    return _of_vectors(FLOATS, (flags, yes, no), ir.IRBuilder.select)


@inlined
def clip(x: Vector, low: float, high: float) -> Vector:
    """A NaN passes through."""
    return where(x < low, low, where(x > high, high, x))


@intrinsic
def log(typing: Any, x: Any) -> Any:
    return _of_vectors(
        FLOATS, (x,), lambda code, x: call(code, f"llvm.log.v{LANES}f32", _FLOATS, x)
    )


@inlined
def exp(x: Vector) -> Vector:
    return where(x < -_EXP_LIMIT, 0, _exp(clip(x, -_EXP_LIMIT, _EXP_LIMIT)))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + _exp(clip(0 - x, -_EXP_LIMIT, _EXP_LIMIT)))


@inlined
def tanh(x: Vector) -> Vector:
    return 2 * sigmoid(x + x) - 1


@intrinsic
def _exp(typing: Any, x: Any) -> Any:
    """2ⁿ × the Taylor series of what is left of x after n × log 2."""

    def write(code: Any, x: ir.Value) -> ir.Value:
        def fma(*terms: Any) -> ir.Value:
            given = (_FLOATS([t] * LANES) if isinstance(t, float) else t for t in terms)
            return call(code, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *given)

        shift = 2.0**23 + 127  # a sum this large is whole, and its last bits are 2ⁿ's exponent
        shifted = fma(x, 1 / math.log(2), shift)
        rest = fma(code.fsub(shifted, _FLOATS([shift] * LANES)), -math.log(2), x)
        series: Any = 1 / math.factorial(7)
        for k in range(6, -1, -1):
            series = fma(series, rest, 1 / math.factorial(k))
        power = code.shl(code.bitcast(shifted, _INTS), _INTS([23] * LANES))
        return code.fmul(series, code.bitcast(power, _FLOATS))

    return _of_vectors(FLOATS, (x,), write)


@intrinsic
def total(typing: Any, x: Any, count: Any) -> Any:
    """Of the first `count` lanes."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        kept = code.select(_first(code, values[1]), values[0], _FLOATS(None))
        zero = ir.FloatType()(0)
        result = call(code, f"llvm.vector.reduce.fadd.v{LANES}f32", zero.type, zero, kept)
        result.fastmath.add("reassoc")
        return result

    return types.float32(x, types.int64), generate


def _first(code: Any, count: ir.Value) -> ir.Value:
    counts = spread(code, code.trunc(count, _INT), LANES)
    return code.icmp_signed("<", _INTS(list(range(LANES))), counts)


def _place(context: Any, code: Any, kind: Any, array: Any, place: ir.Value) -> ir.Value:
    assert kind.dtype == types.float32 and kind.layout == "C"
    data = context.make_array(kind)(context, code, array).data
    return code.bitcast(code.gep(data, [place]), _FLOATS.as_pointer())


def _load(code: Any, place: ir.Value, within: ir.Value) -> ir.Value:
    given = place, _INT(4), within, _FLOATS(None)
    return call(code, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, *given)


@intrinsic
def load(typing: Any, array: Any, place: Any, count: Any) -> Any:
    """`array.flat[place:][:count]`, as far as the lanes go, and zeros after it."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        source, x = _place(context, code, array, *values[:2]), cgutils.alloca_once(code, _FLOATS)
        with code.if_else(code.icmp_signed("<", values[2], _INDEX(LANES))) as (part, whole):
            with part:
                code.store(_load(code, source, _first(code, values[2])), x)
            with whole:  # which some CPUs do sooner
                code.store(code.load(source, align=4), x)
        return code.load(x)

    return FLOATS(array, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, place: Any, count: Any, x: Any) -> Any:
    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        target, name = _place(context, code, array, *values[:2]), f"llvm.masked.store.v{LANES}f32"
        with code.if_else(code.icmp_signed("<", values[2], _INDEX(LANES))) as (part, whole):
            with part:
                given = values[3], target, _INT(4), _first(code, values[2])
                call(code, f"{name}.p0", ir.VoidType(), *given)
            with whole:  # which some CPUs do far sooner
                code.store(values[3], target, align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, FLOATS), generate


@intrinsic
def span(typing: Any, first: Any, stop: Any) -> Any:
    """A row for each lane, from `first`. Any lanes that would reach `stop` repeat the last row."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        last = code.sub(values[1], _INDEX(1))
        rows = (code.add(values[0], _INDEX(lane)) for lane in range(LANES))
        within = [code.select(code.icmp_signed("<", row, last), row, last) for row in rows]
        return context.make_tuple(code, ROWS, within)

    return ROWS(types.int64, types.int64), generate


def _items(context: Any, code: Any, kind: Any, array: Any, rows: Any, column: Any) -> list[Any]:
    """Pointers to `array[rows, column]`, or to `array[rows]` if it has no columns."""
    view, rest = context.make_array(kind)(context, code, array), [column] * (kind.ndim - 1)
    return [
        cgutils.get_item_pointer(context, code, kind, view, [row, *rest])
        for row in cgutils.unpack_tuple(code, rows)
    ]


@intrinsic
def pick(typing: Any, indices: Any, rows: Any) -> Any:
    """The rows `indices[rows]`."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        items = _items(context, code, indices, values[0], values[1], None)
        return context.make_tuple(code, ROWS, list(map(code.load, items)))

    assert indices.dtype == types.int64
    return ROWS(indices, ROWS), generate


@intrinsic
def take(typing: Any, array: Any, rows: Any, column: Any) -> Any:
    """`array[rows, column]`, of floats, whole numbers or flags, as floats."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        items = [code.load(item) for item in _items(context, code, array, *values)]
        x = ir.VectorType(items[0].type, LANES)(None)
        for lane, item in enumerate(items):
            x = code.insert_element(x, item, _INT(lane))
        return x if array.dtype == types.float32 else code.sitofp(x, _FLOATS)

    return FLOATS(array, ROWS, types.int64), generate


@inlined
def take_all(array: np.ndarray, rows: tuple, room: np.ndarray) -> None:
    """Keep `array[rows, column]` for each column that there is `room` for. Of floats alone, and
    far sooner than by `take`."""
    for first in range(0, len(room), LANES):
        if first + LANES <= array.shape[1]:  # whole vectors load sooner
            _transpose(array, rows, first, LANES, room)
        else:
            _transpose(array, rows, first, len(room) - first, room)


@intrinsic
def _transpose(typing: Any, array: Any, rows: Any, first: Any, count: Any, room: Any) -> Any:
    """A square from column `first`, by perfect shuffles."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        items, within = _items(context, code, array, *values[:3]), _first(code, values[3])
        square = [_load(code, code.bitcast(item, _FLOATS.as_pointer()), within) for item in items]
        order = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
        for _ in range(LANES.bit_length() - 1):
            square = [
                code.shuffle_vector(a, b, _INTS(half))
                for a, b in zip(square, square[LANES // 2 :], strict=False)
                for half in (order[:LANES], order[LANES:])
            ]
        start = _place(context, code, room, values[4], code.mul(values[2], _INDEX(LANES)))
        for i, column in enumerate(square):
            code.store(column, code.gep(start, [_INDEX(i)]), align=4)
        return context.get_dummy_value()

    assert array.dtype == types.float32 and array.layout == "C"
    return types.void(array, ROWS, types.int64, types.int64, room), generate


@intrinsic
def put(typing: Any, array: Any, rows: Any, column: Any, x: Any) -> Any:
    """`array[rows, column] = x`."""

    def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
        for lane, item in enumerate(_items(context, code, array, *values[:3])):
            value = code.extract_element(values[3], _INT(lane))
            code.store(context.cast(code, value, types.float32, array.dtype), item)
        return context.get_dummy_value()

    return types.void(array, ROWS, types.int64, FLOATS), generate


def aligned_zeros(size: int, dtype: type) -> np.ndarray:
    """They start at a cache line."""
    spare: np.ndarray = np.zeros(size + LINE_BYTES, dtype)
    return spare[-spare.ctypes.data % LINE_BYTES // spare.itemsize :]


def room(count: int) -> np.ndarray:
    """For so many vectors, which `kept` and `keep` reach by their index. `take_all` writes past
    the last."""
    return np.empty((count + LANES, LANES), np.float32)[:count]


@inlined
def kept(room: np.ndarray, index: int) -> Vector:
    return load(room, index * LANES, LANES)


@inlined
def keep(room: np.ndarray, index: int, x: Vector) -> None:
    store(room, index * LANES, LANES, x)
