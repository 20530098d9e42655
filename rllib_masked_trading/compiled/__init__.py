"""Compiling with Numba: the decorators for loops, and for the functions that they call.

This package alone uses Numba's private parts, and is why its version is capped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import numba
from numba import extending
from numba.core import cgutils
from numba.extending import intrinsic

from rllib_masked_trading.compiled import ranges  # noqa: F401
from rllib_masked_trading.compiled.cache import Cached
from rllib_masked_trading.compiled.linking import OPTIONS, Inlining, by_address

Function = TypeVar("Function", bound=Callable[..., Any])


def inlined(function: Function) -> Function:
    """It stays plain Python, and compiled loops, on the CPU or in CUDA, take it in whole."""
    inlined_for(function)(lambda *_, **__: function)
    return function


def inlined_for(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that is given the types of a call to `function`, and returns its code."""
    return lambda pick: _on_cpu(function)(_anywhere(function, forceinline=True)(pick))


def shared(function: Function) -> Function:
    """As `inlined`, but compiled once for all CPU loops, which call it. That costs the copying
    of its arguments, so it suits a large function, or a rare one.

    It belongs to a module, allocates nothing, and is given every argument by position.
    """
    call = by_address(function)
    _anywhere(function)(lambda *_: function)
    _on_cpu(function)(lambda *_: call)
    return function


def replaced_on_cpu(code: Callable[..., Any]) -> Callable[[Function], Function]:
    """As `inlined`, but CPU loops take in `code` in its place."""

    def register(function: Function) -> Function:
        _anywhere(function, forceinline=True)(lambda *_: function)
        _on_cpu(function)(lambda *_: code)
        return function

    return register


def bounds_checked(function: Function) -> Function:
    """As `inlined`, for a user's code. On the CPU a bad index raises, and it may make arrays."""
    _anywhere(function, forceinline=True)(lambda *_, **__: function)
    _on_cpu(function, boundscheck=True, _nrt=True)(lambda *_, **__: function)
    return function


def _anywhere(function: Callable[..., Any], **options: Any) -> Any:
    return extending.overload(function, options, strict=False)


def _on_cpu(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"forceinline": True, "pipeline_class": Inlining}
    return extending.overload(function, options, strict=False, target="cpu")


@replaced_on_cpu(lambda source, at, target, place, count: _copy(source, at, target, place, count))
def copy(source: Any, start: int, target: Any, place: int, count: int) -> None:
    """Unchecked when compiled. A loop would be slower, and would take far longer to compile."""
    target.flat[place : place + count] = source.flat[start : start + count]


@intrinsic
def _copy(typing: Any, source: Any, start: Any, target: Any, place: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into, out_of = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, arguments[i]).data,
                [arguments[i + 1]],
            )
            for i in (2, 0)
        )
        size = context.get_abi_sizeof(context.get_data_type(source.dtype))
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], size)
        return context.get_dummy_value()

    fits = source.dtype == target.dtype and source.layout == target.layout == "C"
    whole = numba.int64
    return (numba.void(source, whole, target, whole, whole), generate) if fits else None


@overload
def compiled(function: Function) -> Function: ...
@overload
def compiled(*, allocates: bool, reorders: bool = False) -> Callable[[Function], Function]: ...
def compiled(function: Any = None, *, allocates: bool = True, reorders: bool = False) -> Any:
    """`numba.njit`, cached until anything that it calls or reads changes.

    A function that allocates no array can do without reference counts, which would otherwise
    cost more than the accounting. One that `reorders` its sums can add them up in vectors.
    """
    if function is None:
        return partial(compiled, allocates=allocates, reorders=reorders)
    if numba.config.DISABLE_JIT:
        return function
    options = {"nogil": True, "_nrt": allocates, "fastmath": reorders and {"reassoc"}}
    return Cached(function, targetoptions=OPTIONS | options)
