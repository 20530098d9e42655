"""Any source's step on a GPU, with a thread or a team for each env, writing into torch tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import config, cuda

from rllib_masked_trading.compiled import teams
from rllib_masked_trading.envs.source import Source

# A block runs on one multiprocessor, so a few thousand books need small blocks to reach them all.
MIN_BLOCKS, MAX_THREADS = 1024, 128

if not hasattr(np, "row_stack"):  # gone from NumPy 2.5, and numba-cuda 0.30 still declares it
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)


@cache
def kernel_of(function: Callable[..., None]) -> Any:
    """Calls `function(arguments, i, *own)` in `team` threads, for each `i` below `count`."""

    def kernel(arguments: tuple, count: int, team: int, own: tuple) -> None:
        i = cuda.grid(1) // team
        if i < count:
            function(arguments, i, *own)

    def simulated(*given: Any) -> None:
        teams.thread.cuda = cuda  # for which the simulator has put its own
        kernel(*given)

    if config.ENABLE_CUDASIM:
        return cuda.jit(simulated)
    from rllib_masked_trading.compiled.kernels import cached_kernel  # the simulator lacks its parts

    return cached_kernel(kernel)


def to_device(value: Any) -> Any:
    """With each array on the device, however deep in tuples it lies."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(to_device, value))
    return cuda.to_device(value) if isinstance(value, np.ndarray) else value


class CudaSource(Source):
    """Launches on torch's stream, so the policy and the kernel follow each other with no waiting.

    It cannot afford to check actions against the mask; the collector draws only legal ones.
    """

    on_device = True

    def _upload(self, arguments: tuple, count: int) -> None:
        if not config.ENABLE_CUDASIM:  # Numba would take the first
            cuda.select_device(torch.cuda.current_device())
        self.arguments, self._count = to_device(arguments), count
        cuda.synchronize()

    def view(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy() if config.ENABLE_CUDASIM else cuda.as_cuda_array(tensor, sync=False)

    def compiled_step(self) -> None:
        return None

    def _launch(self, function: Callable[..., None], *own: Any, items: int = 1) -> None:
        """With more `items` than one, each env has a block of threads that share them out."""
        count, team, stream = self._count, min(items, MAX_THREADS), 0
        threads = team if team > 1 else min(max(count // MIN_BLOCKS, 1), MAX_THREADS)
        if not config.ENABLE_CUDASIM:  # ask each time: torch records a graph on another stream
            stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        shape = -(-count * team // threads), threads, stream, team * teams.BYTES_PER_THREAD
        kernel_of(function)[shape](self.arguments, count, team, own)
