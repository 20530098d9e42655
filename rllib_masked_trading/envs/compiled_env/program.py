"""A definition's step, compiled once for each version of the user's code."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.envs.compiled_env import step
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.errors import compile_error, is_compile_error
from rllib_masked_trading.envs.compiled_env.user_code import UserCode
from rllib_masked_trading.envs.source import CompiledStep, Step

_programs: dict[str, "Program"] = {}


class Program:
    def __init__(self, definition: Definition, compiles: bool) -> None:
        self._user = UserCode(compiles, definition.functions[1].__module__)
        self._compiles = compiles
        self._functions = [self._user.copy(function) for function in definition.functions]
        self.codes = [function.__code__ for function in self._user.copies]
        about = definition.slot.descr, definition.reported
        text = repr((about, _described((*self._functions, *self._user.copies.values()))))
        self.key = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._definition = definition

    @cached_property
    def step(self) -> CompiledStep:
        for function in self._user.copies.values():
            function.__qualname__ += f"_{self.key}"
            step.checked(function)
        advance = step.build(self._definition, self._functions)
        # Numba's cache pickles the functions that a loop closes over. This one goes by its name.
        advance.__qualname__ = f"step_{self.key}"
        setattr(sys.modules[advance.__module__], advance.__qualname__, advance)
        return CompiledStep(advance)

    @cached_property
    def run(self) -> Callable[[tuple, np.ndarray, tuple], None]:
        """Steps all envs on the CPU."""
        advance = self.step.advance

        def run(arguments: tuple, actions: np.ndarray, out: tuple) -> None:
            for i in range(len(actions)):
                advance(arguments, i, actions, Step(*out))

        run.__qualname__ += f"_{self.key}"
        return compiled(allocates=False)(run) if self._compiles else run

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Around a first call."""
        try:
            yield
        except Exception as error:
            if not is_compile_error(error):
                raise
            raise compile_error(error, self.codes, self._functions[1].__code__) from None


def program_of(definition: Definition, compiles: bool = True) -> Program:
    program = Program(definition, compiles)
    if compiles:
        program = _programs.setdefault(program.key, program)
    return program


def _described(value: Any, inside: bool = False) -> Any:
    if isinstance(value, FunctionType) and not inside:
        around = [cell.cell_contents for cell in value.__closure__ or ()]
        used = {k: v for k, v in value.__globals__.items() if not k.startswith("__")}
        return _described((value.__code__, value.__defaults__, *around, *used.items()), True)
    if isinstance(value, FunctionType):
        return value.__module__, value.__qualname__, _described(value.__code__)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _described(value.co_consts)
    if isinstance(value, ModuleType) and value.__spec__ is None:
        return _described(tuple(vars(value).items()), True)
    if isinstance(value, np.ndarray):
        return value.dtype.descr, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return [_described(each, inside) for each in value]
    return repr(value)
