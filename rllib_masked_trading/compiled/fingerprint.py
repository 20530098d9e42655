"""A hash of all that compiling a function would read: its code, what it calls, and its constants.

Numba notices edits only in a function's own file, and would keep running old code and old
constants from other files.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Set
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.typing.templates import builtin_registry

# Their code changes only with their versions, which the cache holds apart.
LIBRARIES = {"numba", "numpy", "llvmlite", "scipy", *sys.stdlib_module_names}


def fingerprint(*roots: Any) -> str:
    """Comments, annotations, line numbers and paths do not count."""
    digest, waiting, seen = hashlib.sha256(), list(roots), dict[int, tuple[int, Any]]()
    overloads = _overloads(len(builtin_registry.globals))
    while waiting:
        thing = waiting.pop()
        if callable(thing) and id(thing) in seen:
            digest.update(b"again %d" % seen[id(thing)][0])
            continue
        if callable(thing):
            seen[id(thing)] = len(seen), thing
        own, parts = _describe(thing)
        if parts and isinstance(thing, FunctionType):
            parts += overloads.get(id(thing), [])
        digest.update(f"{own} {len(parts)};".encode())
        waiting += parts
    return digest.hexdigest()[:16]


@lru_cache(1)
def _overloads(count: int) -> dict[int, list[Any]]:
    """By the id of the function that they stand for, among the first `count` that Numba knows."""
    overloads: dict[int, list[Any]] = {}
    for function, kind in builtin_registry.globals[:count]:
        for template in getattr(kind, "templates", ()):
            if hasattr(template, "_overload_func"):
                overloads.setdefault(id(function), []).append(template._overload_func)
    return overloads


@cache
def _of_code(code: CodeType) -> str:
    """Code never changes, unlike what it names, and is most of what a fingerprint reads."""
    return fingerprint(code.co_code.hex(), " ".join(code.co_names), code.co_consts)


def _describe(thing: Any) -> tuple[str, list[Any]]:
    """What it says of itself, and the things that it is made of."""
    if isinstance(thing, np.ndarray):
        return f"{thing.dtype}{thing.shape}{hashlib.sha256(thing.tobytes()).hexdigest()}", []
    if isinstance(thing, tuple | list):
        return str(getattr(thing, "_fields", "")), list(thing)
    if isinstance(thing, Mapping):
        return "", list(thing.items())
    if isinstance(thing, Set):
        return str(sorted(map(repr, thing))), []
    if isinstance(thing, CodeType):
        return _of_code(thing), []
    if isinstance(thing, ModuleType):
        return thing.__name__, []
    if not callable(thing):
        text = repr(thing)
        return (type(thing).__name__ if " at 0x" in text else text), []
    function = inspect.unwrap(thing)  # from Numba's decorators and the standard library's
    name = getattr(function, "__name__", None) or str(function).partition(" at 0x")[0]
    if (getattr(function, "__module__", None) or "numpy").partition(".")[0] in LIBRARIES:
        return name, []
    name = f"{function.__module__}.{name}"  # by which the cache's pickles find it
    if isinstance(function, FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return name, [function.__code__, function.__defaults__, *_named(function, cells)]
    if isinstance(function, type):
        members = [getattr(function, key) for key in vars(function) if key[:2] != "__"]
        return name, [getattr(function, "_fields", ()), vars(function).get("__init__"), *members]
    return name, []


def _named(function: FunctionType, cells: list[Any]) -> Iterator[Any]:
    """Its closure, and whatever it may name: globals, and the attributes of modules among them."""
    names, modules = names_in(function.__code__), set()
    found = [*cells, *(function.__globals__[n] for n in names if n in function.__globals__)]
    for thing in found:
        yield thing
        own = isinstance(thing, ModuleType) and thing.__name__.partition(".")[0] not in LIBRARIES
        if own and thing not in modules:
            modules.add(thing)
            found += [vars(thing)[name] for name in names if name in vars(thing)]


@cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """Of the globals and the attributes that it uses."""
    return tuple(sorted({name for each in codes_in(code) for name in each.co_names}))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """With those of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
