"""Copies of a user's plain functions that Numba can compile, with all that they use."""

import builtins
import dis
import enum
import itertools
import random
import sys
import sysconfig
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from rllib_masked_trading.compiled.fingerprint import codes_in, names_in
from rllib_masked_trading.envs.compiled_env.errors import cannot_compile

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_LOCALS = ("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF", "LOAD_CLOSURE")


class UserCode:
    """The copies hold the globals as they are now, so a later edit of one makes other copies.

    Numba cannot look into a class or an object, so a module stands in for each, with the
    attributes that the function names.
    """

    def __init__(self, compiles: bool, package: str) -> None:
        """The user's own `package` may be an installed one."""
        self._compiles, self._package = compiles, package.partition(".")[0]
        self.copies: dict[FunctionType, FunctionType] = {}

    def copy(self, function: Any) -> FunctionType:
        function = getattr(function, "py_func", function)
        if function in self.copies:
            return self.copies[function]
        (code, defaults), given = _positional(function), _outer_values(function)
        _check_names(code, given)
        cells = {name: CellType() for name in code.co_freevars}
        # Loading it from the cache imports its module, and a worker may not have the user's.
        space: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}
        copy = FunctionType(code, space, None, defaults, tuple(cells.values()))
        self.copies[function] = copy  # before what it uses, which may use it
        names = names_in(code)
        for name, value in given.items():
            if name in cells:
                cells[name].cell_contents = self._value(value, names)
            else:
                space[name] = self._value(value, names)
        return copy

    def _value(self, value: Any, names: tuple[str, ...], within: tuple[int, ...] = ()) -> Any:
        is_plain = isinstance(value, FunctionType) and self._is_users(value)
        if is_plain or isinstance(value, Dispatcher):
            return self.copy(value)
        if type(value) is tuple or (type(value) is list and self._compiles):
            return tuple(self._value(each, names, within) for each in value)
        if not self._holds_names(value) or id(value) in within:
            return value
        stand_in = ModuleType(f"user.{getattr(value, '__name__', type(value).__name__)}")
        for name in names:
            if hasattr(value, name):
                part = self._value(getattr(value, name), names, (*within, id(value)))
                setattr(stand_in, name, part)
        return stand_in

    def _is_users(self, code: Any) -> bool:
        """Numba knows a library's functions, or could not compile them anyway."""
        module = code.__name__ if isinstance(code, ModuleType) else code.__module__
        package = str(module).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_library = package in sys.stdlib_module_names or file.startswith(_INSTALLED)
        return package == self._package or not (is_library or package in ("numpy", "numba"))

    def _holds_names(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return self._is_users(value)
        kind = value if isinstance(value, type) else type(value)
        compiles = issubclass(kind, tuple | enum.Enum)
        return kind is SimpleNamespace or (self._is_users(kind) and not compiles)


def _positional(function: FunctionType) -> tuple[CodeType, tuple | None]:
    """Its code and its defaults. Numba knows no default of a parameter after a `*`."""
    code, named = function.__code__, function.__kwdefaults__
    if not named or len(named) < code.co_kwonlyargcount:
        return code, function.__defaults__
    code = code.replace(co_argcount=code.co_argcount + len(named), co_kwonlyargcount=0)
    return code, (*(function.__defaults__ or ()), *named.values())


def _outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, and the variables of the functions around it."""
    code, space = function.__code__, function.__globals__
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    around = (cell.cell_contents for cell in function.__closure__ or ())
    values = {name: space[name] for name in read if name in space}
    return values | dict(zip(code.co_freevars, around, strict=True))


def _check_names(code: CodeType, outer: dict[str, Any]) -> None:
    for each in codes_in(code):
        value = None
        for step in dis.get_instructions(each):
            name, line = step.argval, _line(step, each)
            if step.opname == "LOAD_GLOBAL" and name not in outer and not hasattr(builtins, name):
                raise cannot_compile(each.co_filename, line, f"`{name}` is not defined")
            if step.opname == "BEFORE_WITH":  # which Numba refuses without a line
                reason = "compiled code has no `with`, and opens no file; use self.constants"
                raise cannot_compile(each.co_filename, line, reason)
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is np:
                value = getattr(np, name, None)
            else:
                value = outer.get(name) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None
            if _draws(value):  # Numba would compile it
                reason = "no seed or checkpoint reaches this generator; draw from `rng` instead"
                raise cannot_compile(each.co_filename, line, reason)


def check_filled(function: FunctionType, *places: int) -> None:
    """Refuse a function that replaces one of these arguments, or returns a value in its place.
    The caller's would stay zeros, and training would go on blind."""
    code = function.__code__
    steps = list(dis.get_instructions(code))
    returned = [
        step
        for last, step in itertools.pairwise(steps)
        if step.opname == "RETURN_VALUE" and (last.opname, last.argval) != ("LOAD_CONST", None)
    ]
    for name in (code.co_varnames[place] for place in places):
        uses = [s for s in steps if s.opname.startswith(_LOCALS) and name in np.ravel(s.argval)]
        for first in (uses or returned)[:1]:
            if "LOAD" not in first.opname:
                reason = f"this leaves the given `{name}` as it was; write into that, by index"
                raise cannot_compile(code.co_filename, _line(first, code), reason)


def _line(step: dis.Instruction, code: CodeType) -> int:
    return getattr(step.positions, "lineno", 0) or code.co_firstlineno


def _draws(value: Any) -> bool:
    generators = random.Random, np.random.RandomState, np.random.Generator
    owner = getattr(value, "__self__", value)
    return value is random or value is np.random or isinstance(owner, generators)
