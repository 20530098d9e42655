"""The same step as in `cpu.py`, with a CUDA thread for each book, writing into torch tensors."""

from typing import Any

import numpy as np
import torch
from numba import config, cuda

from rllib_masked_trading.envs.source import Source, Step, Windows
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import joint_mask, saved_state, step, timeline
from rllib_masked_trading.market.sim.timeline import Book, book_at, unpack

THREADS = 128  # a block


@cuda.jit(cache=False)
def _restart_all(arguments: tuple, count: int, out: Step) -> None:
    i = cuda.grid(1)
    if i < count:
        step.restart(arguments, i, out)


@cuda.jit(cache=False)
def _choose_all(
    arguments: tuple,
    count: int,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    mask: np.ndarray,
) -> None:
    i = cuda.grid(1)
    if i < count:
        step.choose(arguments, i, preference, greedy, actions, mask)


@cuda.jit(cache=False)
def _advance_all(arguments: tuple, count: int, actions: np.ndarray, out: Step) -> None:
    i = cuda.grid(1)
    if i < count:
        step.advance(arguments, i, actions, out, True)


@cuda.jit(cache=False)
def _locate_all(arguments: tuple, count: int, rows: np.ndarray) -> None:
    i = cuda.grid(1)
    if i < count:
        step.locate(arguments, i, rows)


@cuda.jit(cache=False)
def _resume_all(arguments: tuple, count: int) -> None:
    i = cuda.grid(1)
    if i < count:
        market, universe, books = unpack(arguments)
        timeline.resume(book_at(books, i), market, universe)
        joint_mask.write_own(book_at(books, i), market, universe)


class CudaBooks(Source):
    """Launches on torch's stream, so the policy and the kernel follow each other with no waiting.

    It cannot afford to check actions against the mask; the collector draws only legal ones.
    """

    on_device = True

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self.names, self.joint = market, market.names, bool(market.universe)
        self.guided, self.unused_inputs = market.guided, market.unused_inputs
        if not config.ENABLE_CUDASIM:  # Numba would take the first
            cuda.select_device(torch.cuda.current_device())
        self._count, self._host = count, market.new_books(count, seed)
        self.arguments = tuple(
            tuple(cuda.to_device(a) if isinstance(a, np.ndarray) else a for a in part)
            for part in market.arguments(self._host)
        )
        cuda.synchronize()

    def view(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy() if config.ENABLE_CUDASIM else cuda.as_cuda_array(tensor, sync=False)

    def reset(self, out: Step) -> None:
        self._launch(_restart_all, out)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, mask: np.ndarray
    ) -> None:
        self._launch(_choose_all, preference, greedy, actions, mask)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self._launch(_advance_all, actions, out)

    def windows(self) -> Windows | None:
        return self.market.windows()

    def locate(self, rows: np.ndarray) -> None:
        self._launch(_locate_all, rows)

    def get_state(self) -> dict[str, Any]:
        cuda.synchronize()
        books = Book._make(array.copy_to_host() for array in self.arguments[2])
        return saved_state.store_books(books, self.joint)

    def set_state(self, state: dict[str, Any]) -> None:
        saved_state.restore_books(state, self._host)
        for on_device, on_host in zip(self.arguments[2], self._host, strict=True):
            on_device.copy_to_device(on_host)
        self._launch(_resume_all)
        cuda.synchronize()

    def _launch(self, kernel: Any, *own: Any) -> None:
        shape: tuple = -(-self._count // THREADS), THREADS
        if not config.ENABLE_CUDASIM:  # ask each time: torch records a graph on another stream
            shape += (cuda.external_stream(torch.cuda.current_stream().cuda_stream),)
        kernel[shape](self.arguments, self._count, *own)
