"""The same step as in `cpu.py`, on a GPU.

An account has a thread, and a book has a team with a thread for each name.
"""

from typing import Any

import numpy as np
from numba import cuda

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.envs.cuda import CudaSource
from rllib_masked_trading.envs.source import Step, Windows
from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import saved_state, step, timeline
from rllib_masked_trading.market.sim.own_mask import write_own
from rllib_masked_trading.market.sim.timeline import book_at, unpack


@inlined
def _resume(arguments: tuple, i: int) -> None:
    market, universe, books = unpack(arguments)
    timeline.resume(book_at(books, i), market, universe)
    write_own(book_at(books, i), market, universe)


class CudaBooks(CudaSource):
    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self.names, self.joint = market, market.names, bool(market.universe)
        self.guided, self.unused_inputs = market.guided, market.unused_inputs
        self._host = market.new_books(count, seed)
        self._upload(market.arguments(self._host), count)

    def reset(self, out: Step) -> None:
        self._launch(step.restart, out, items=self.names)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, mask: np.ndarray
    ) -> None:
        self._launch(step.choose, preference, greedy, actions, mask, items=self.names)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self._launch(step.advance, actions, out, items=self.names)

    def windows(self) -> Windows | None:
        return self.market.windows()

    def locate(self, rows: np.ndarray) -> None:
        self._launch(step.locate, rows)

    def get_state(self) -> dict[str, Any]:
        cuda.synchronize()
        books = Book._make(array.copy_to_host() for array in self.arguments[2])
        return saved_state.store_books(books, self.joint)

    def set_state(self, state: dict[str, Any]) -> None:
        saved_state.restore_books(state, self._host)
        for on_device, on_host in zip(self.arguments[2], self._host, strict=True):
            on_device.copy_to_device(on_host)
        self._launch(_resume, items=self.names)
        cuda.synchronize()
