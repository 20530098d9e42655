"""Keeping compiled loops from waiting for memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE_BYTES = 64


def aligned_zeros(size: int, dtype: type) -> np.ndarray:
    """They start at a cache line."""
    spare: np.ndarray = np.zeros(size + LINE_BYTES, dtype)
    return spare[-spare.ctypes.data % LINE_BYTES // spare.itemsize :]


@intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """In compiled code: ask for `array.flat[place]` from memory, and do not wait. Any place
    will do, even one past the end."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data
        return context.get_dummy_value()

    return types.void(array, types.int64), generate
