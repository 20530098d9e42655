"""CUDA kernels, cached as the CPU's loops are."""

from collections.abc import Callable
from typing import Any

import numba_cuda
from numba import cuda
from numba.cuda.dispatcher import CUDACache, CUDADispatcher

from rllib_masked_trading.compiled.cache import Caching, Files


class _KernelFiles(Files, CUDACache):
    def _index_key(self, sig: Any, codegen: Any) -> tuple:
        return *super()._index_key(sig, codegen), numba_cuda.__version__

    def save_overload(self, sig: Any, kernel: Any) -> None:
        if not kernel.library._linking_files:  # as one that reshapes has, which Numba cannot store
            super().save_overload(sig, kernel)


class _CachedKernel(Caching, CUDADispatcher):
    files = _KernelFiles


def cached_kernel(function: Callable[..., None]) -> Any:
    return _CachedKernel(function, targetoptions=cuda.jit(function).targetoptions)
