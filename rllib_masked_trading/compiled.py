"""Compiling CPU loops with Numba, with a disk cache that cannot go stale."""

import ast
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def inlined(function: Function) -> Function:
    """It stays plain Python, and compiled loops, on the CPU or in CUDA, take it in whole."""
    return register_jitable(forceinline=True)(function)


def shared(function: Function) -> Function:
    """For compiled loops that allocate nothing to call. It is compiled once for all of them."""
    return register_jitable(error_model="numpy", _nrt=False)(function)


@intrinsic
def copy(typing: Any, source: Any, start: Any, target: Any, place: Any, count: Any) -> Any:
    """In compiled code: `target.flat[place:][:count] = source.flat[start:][:count]`, unchecked.

    A loop would be slower, and would take far longer to compile.
    """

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
    """`numba.njit`, cached.

    Numba notices edits only in a function's own file, and would keep running old code and old
    constants from other files. It files its cache by name, so the name carries a hash of every
    module of the package that the function's own imports, directly or not.

    A function that allocates no array can do without reference counts, which would otherwise
    cost more than the accounting. One that `reorders` its sums can add them up in vectors.
    """
    if function is None:
        return partial(compiled, allocates=allocates, reorders=reorders)
    function.__qualname__ += f"_{source_digest(function.__module__)}"
    options = {"_nrt": allocates, "fastmath": reorders and {"reassoc"}, "no_cfunc_wrapper": True}
    jit = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)
    except RuntimeError:  # Numba can write neither beside the source nor in the home folder
        folder, usual = _private_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder
    try:
        return jit(cache=bool(folder))
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _private_folder() -> str:
    """One among the temporary files that only this user can write to, or "" if there is none.

    The cache holds code, so a folder or a link that someone else has put there is never read.
    """
    try:
        folder = Path(tempfile.gettempdir(), f"masked-trading-compiled-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return ""
    own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    shut = not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return str(folder) if own and shut and os.access(folder, os.W_OK) else ""


@cache
def source_digest(module: str) -> str:
    """A hash of the module, and of all that it imports from its package."""
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in sources and name in sys.modules:
            sources[name], imported = _read(name)
            waiting += imported
    return hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()[:12]


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """Its source, and the names that it imports from its own package. Some are not modules."""
    source = Path(str(sys.modules[module].__file__)).read_bytes()
    package = module.partition(".")[0] + "."
    return source, [name for name in _imports(source) if name.startswith(package)]


def _imports(source: bytes) -> Iterator[str]:
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield str(statement.module)
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
