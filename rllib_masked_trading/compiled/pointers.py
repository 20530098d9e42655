"""Calling a function that is chosen only when a loop runs, and so compiled only if it is needed."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from rllib_masked_trading.compiled import inlined_for, linking

_uncompiled: dict[int, Callable[..., None]] = {}


def address_of(function: Callable[..., None], *examples: Any) -> int:
    """In this process, for arguments of exactly the types of `examples`. The function is of the
    kind that `shared` takes, and returns nothing."""
    if numba.config.DISABLE_JIT:
        _uncompiled[id(function)] = function
        return id(function)
    return linking.address(function, tuple(map(numba.typeof, examples)))


def call_at(address: int, arguments: tuple) -> None:
    _uncompiled[address](*arguments)


@inlined_for(call_at)
def _compiled(address: Any, arguments: Any) -> Any:
    return lambda address, arguments: _call(address, arguments)


@intrinsic
def _call(typing: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention, given = context.call_conv, tuple(arguments)
        kind = convention.get_function_type(numba.none, given).as_pointer()
        callee, each = builder.inttoptr(values[0], kind), cgutils.unpack_tuple(builder, values[1])
        status, value = convention.call_function(builder, callee, numba.none, given, each)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value

    return numba.none(address, arguments), generate
