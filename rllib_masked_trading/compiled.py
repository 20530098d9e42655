"""Compiling CPU loops with Numba, with a disk cache that cannot go stale."""

import ast
import hashlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def inlined(function: Function) -> Function:
    """It stays plain Python, and compiled loops, on the CPU or in CUDA, take it in whole."""
    return register_jitable(forceinline=True)(function)


@overload
def compiled(function: Function) -> Function: ...
@overload
def compiled(*, allocates: bool) -> Callable[[Function], Function]: ...
def compiled(function: Any = None, *, allocates: bool = True) -> Any:
    """`numba.njit`, cached.

    Numba notices edits only in a function's own file, and would keep running old code and old
    constants from other files. It files its cache by name, so the name carries a hash of every
    module of the package that the function's own imports, directly or not.

    A function that allocates no array can do without reference counts, which would otherwise
    cost more than the accounting.
    """
    if function is None:
        return partial(compiled, allocates=allocates)
    function.__qualname__ += f"_{_digest(function.__module__)}"
    return numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=allocates)(function)


@cache
def _digest(module: str) -> str:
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
