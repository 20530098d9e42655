"""What a loop can tell the CPU's compiler. In Python and in CUDA these do nothing."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from rllib_masked_trading.compiled import replaced_on_cpu


@intrinsic
def _rarely(typing: Any, condition: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bit = cgutils.bool_t
        expect = builder.module.declare_intrinsic(
            "llvm.expect", [bit], ir.FunctionType(bit, [bit] * 2)
        )
        return builder.call(expect, [values[0], cgutils.false_bit])

    return numba.boolean(numba.boolean), generate


@replaced_on_cpu(lambda condition: _rarely(condition))
def rarely(condition: bool) -> bool:
    """Keeps a branch a branch. LLVM would work out both sides, and wait for the slower."""
    return condition


@intrinsic
def _prefetch(typing: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(given.strides, 0))
        address = cgutils.pointer_add(builder, given.data, offset, cgutils.voidptr_t)
        options = [cgutils.int32_t(n) for n in (0, 3, 1)]  # to read, into every cache, as data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(fetch, [address, *options])
        return context.get_dummy_value()

    return numba.void(array, numba.int64), generate


@replaced_on_cpu(lambda array, row: _prefetch(array, row))
def prefetch(array: np.ndarray, row: int) -> None:
    """Start to bring `array[row]` into the cache. It need not exist."""
