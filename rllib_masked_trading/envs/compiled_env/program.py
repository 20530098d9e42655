"""A definition's step, compiled once for each version of the user's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from rllib_masked_trading.compiled import bounds_checked, compiled
from rllib_masked_trading.compiled.fingerprint import fingerprint
from rllib_masked_trading.envs.compiled_env import step
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.errors import compile_error, is_compile_error
from rllib_masked_trading.envs.compiled_env.user_code import UserCode, check_filled
from rllib_masked_trading.envs.source import CompiledStep, Step

_programs: dict[str, "Program"] = {}


class Program:
    def __init__(self, definition: Definition, compiles: bool) -> None:
        self._user = UserCode(compiles, definition.functions[1].__module__)
        self._compiles = compiles
        self._functions = [self._user.copy(function) for function in definition.functions]
        check_filled(self._functions[0], 0)  # the state
        check_filled(self._functions[2], 2, 3)  # the observation and the mask
        self.codes = [function.__code__ for function in self._user.copies.values()]
        self.key = fingerprint(self._functions, definition.slot, definition.reported)
        self._definition = definition

    @cached_property
    def step(self) -> CompiledStep:
        for function in self._user.copies.values() if self._compiles else ():
            function.__qualname__ += f"_{self.key}"  # which names its machine code
            bounds_checked(function)
        advance = step.build(self._definition, self._functions)
        advance.__name__ += f"_{self.key}"  # so that a loop's fingerprint holds the record too
        return CompiledStep(advance)

    @cached_property
    def run(self) -> Callable[[tuple, np.ndarray, tuple], None]:
        """Steps all envs on the CPU."""
        advance = self.step.advance

        def run(arguments: tuple, actions: np.ndarray, out: tuple) -> None:
            for i in range(len(actions)):
                advance(arguments, i, actions, Step(*out))

        return compiled(allocates=False)(run) if self._compiles else run

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Around any call, since the first compiles."""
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
