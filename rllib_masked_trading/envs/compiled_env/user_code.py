"""Copies of a user's plain functions that Numba can compile, with all that they use."""

import builtins
import dis
import enum
import random
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from rllib_masked_trading.envs.compiled_env.errors import cannot_compile

LIBRARIES = {"numba", "numpy", "scipy", *sys.stdlib_module_names}  # Numba knows them, or never will


class UserCode:
    """The copies hold the globals as they are now, so a later edit of one makes other copies.

    Numba cannot look into a class or an object, so a module stands in for each, with the
    attributes that the function names.
    """

    def __init__(self, compiles: bool) -> None:
        self._compiles = compiles
        self.copies: dict[FunctionType, FunctionType] = {}

    def copy(self, function: Any) -> FunctionType:
        function = getattr(function, "py_func", function)
        if function in self.copies:
            return self.copies[function]
        code, given = function.__code__, _outer_values(function)
        _refuse_global_randomness(code, given)
        cells = {name: CellType() for name in code.co_freevars}
        space = {"__name__": function.__module__, "__builtins__": builtins}
        copy = FunctionType(code, space, None, function.__defaults__, tuple(cells.values()))
        self.copies[function] = copy  # before what it uses, which may use it
        names = sorted({name for each in _codes(code) for name in each.co_names})
        for name, value in given.items():
            if name in cells:
                cells[name].cell_contents = self._value(value, names)
            else:
                space[name] = self._value(value, names)
        return copy

    def _value(self, value: Any, names: list[str], within: tuple[int, ...] = ()) -> Any:
        if isinstance(value, Dispatcher) or (isinstance(value, FunctionType) and _is_users(value)):
            return self.copy(value)
        if type(value) is tuple or (type(value) is list and self._compiles):
            return tuple(self._value(each, names, within) for each in value)
        if not _holds_names(value) or id(value) in within:
            return value
        stand_in = ModuleType(getattr(value, "__name__", type(value).__name__))
        for name in names:
            if hasattr(value, name):
                part = self._value(getattr(value, name), names, (*within, id(value)))
                setattr(stand_in, name, part)
        return stand_in


def _is_users(code: Any) -> bool:
    module = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return str(module).partition(".")[0] not in LIBRARIES


def _holds_names(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_users(value)
    kind = value if isinstance(value, type) else type(value)
    return kind is SimpleNamespace or (_is_users(kind) and not issubclass(kind, tuple | enum.Enum))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With those of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, and the variables of the functions around it."""
    code, space = function.__code__, function.__globals__
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    around = (cell.cell_contents for cell in function.__closure__ or ())
    values = {name: space[name] for name in read if name in space}
    return values | dict(zip(code.co_freevars, around, strict=True))


def _refuse_global_randomness(code: CodeType, outer: dict[str, Any]) -> None:
    """Numba would compile it, with a generator that no seed or checkpoint reaches."""
    generators = random.Random, np.random.RandomState, np.random.Generator
    for each in _codes(code):
        value = None
        for step in dis.get_instructions(each):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is np:
                value = getattr(np, step.argval, None)
            else:
                reads = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
                value = outer.get(step.argval) if reads else None
            owner = getattr(value, "__self__", value)
            if value is random or value is np.random or isinstance(owner, generators):
                line = getattr(step.positions, "lineno", None) or each.co_firstlineno
                reason = "no seed or checkpoint reaches this generator; draw from `rng` instead"
                raise cannot_compile(each.co_filename, line, reason)
