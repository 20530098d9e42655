"""The two ways in which one compiled function takes in another, neither of which repeats work.

Left to itself, Numba optimises each function and makes machine code of it, and does both again in
every function that calls it. A kernel that is ten calls deep is then compiled ten times.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic

from rllib_masked_trading.compiled.cache import Cached
from rllib_masked_trading.compiled.fingerprint import fingerprint

OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Unbuilt(JITCodeLibrary):
    """Code that waits for its caller to optimise it."""

    def _optimize_functions(self, module: Any) -> None:
        """Only as much as makes it small: Numba keeps each variable in memory."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        code = self._get_module_for_linking()
        # All that Numba asks of its machine code is a place for each function's environment.
        places = [str(v) for v in code.global_variables if v.name.startswith("_ZN08NumbaEnv")]
        self._final_module = llvm.parse_assembly("\n".join(places))
        super()._finalize_final_module()


_results: dict[tuple, Any] = {}


class Inlining(Compiler):
    """Makes no machine code, and translates a function once for all callers with like flags."""

    def compile_extra(self, func: Any) -> Any:
        state, flags = self.state, self.state.flags
        key = func, state.args, flags.nrt, flags.error_model, flags.boundscheck, str(flags.fastmath)
        if key not in _results:
            state.library = _Unbuilt(state.targetctx.codegen(), func.__qualname__)
            _results[key] = super().compile_extra(func)
        return _results[key]._replace(metadata={})  # where each dispatcher keeps its timers


def by_address(function: Callable[..., Any]) -> Callable[..., Any]:
    """What stands for `function` in compiled code: a call to the one copy of its machine code."""

    @intrinsic
    def call(typing: Any, arguments: Any) -> Any:
        given = tuple(arguments)
        symbol, returns = _load(function, given)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # So that a caller that comes from the cache loads it first.
            context.active_code_library._reload_init.add(partial(_load, function, given))
            convention, values = context.call_conv, cgutils.unpack_tuple(builder, values[0])
            kind = convention.get_function_type(returns, given)
            callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
            status, value = convention.call_function(builder, callee, returns, given, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        return returns(arguments), generate

    return lambda *arguments: call(arguments)


def address(function: Any, given: tuple) -> int:
    """Of that one copy, for arguments of those types."""
    return llvm.address_of_symbol(_load(function, given)[0])


@cache
def _load(function: Any, given: tuple) -> tuple[str, Any]:
    """Its symbol, which is the same in every process, and the type that it returns."""
    dispatcher = _native(function)
    dispatcher.compile(given)
    result = dispatcher.overloads[given]
    symbol = f"{function.__name__}_{fingerprint(function.__module__, function, str(given))}"
    llvm.add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
    return symbol, result.signature.return_type


@cache
def _native(function: Any) -> Cached:
    options = {"_nrt": False, "forceinline": False, "fastmath": False, "no_cpython_wrapper": True}
    return Cached(function, targetoptions=OPTIONS | options)
