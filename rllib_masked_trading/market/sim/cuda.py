"""The same step as in `cpu.py`, on a GPU.

An account has a thread. A book has one for what its names must do in order: the ledger, since they
share cash, and their turns if they share limits. Each name has a thread of its own for all that it
shows, and for a choice that no limit ties to the others'.
"""

from typing import Any

import numpy as np
from numba import cuda

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.envs.cuda import CudaSource
from rllib_masked_trading.envs.source import Step, Windows
from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import joint_mask, saved_state, step, timeline
from rllib_masked_trading.market.sim.observation import sum_book
from rllib_masked_trading.market.sim.own_mask import write_legal, write_own
from rllib_masked_trading.market.sim.timeline import book_at, unpack

ALL, ENDED = 0, 1  # which books a kernel is for


@inlined
def _resume(arguments: tuple, i: int) -> None:
    market, universe, books = unpack(arguments)
    timeline.resume(book_at(books, i), market, universe)
    write_own(book_at(books, i), market, universe)


@inlined
def choose_name(
    arguments: tuple,
    row: int,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    mask: np.ndarray,
) -> None:
    _, universe, books = unpack(arguments)
    i, k = divmod(row, books.rows.shape[1])
    book, first = book_at(books, i), row - k
    joint_mask.choose_alone(book, universe, k, preference[first:], greedy, actions[first:])
    write_legal(book.blocked, k, mask, row)


@inlined
def move_book(arguments: tuple, i: int, out: Step) -> None:
    market, universe, books = unpack(arguments)
    book = book_at(books, i)
    timeline.move(book, market, universe)
    step.write_outcome(book, market, universe, out, i * len(book.rows))
    sum_book(book, market, universe)


@inlined
def start_book(arguments: tuple, i: int, which: int, out: Step) -> None:
    market, universe, books = unpack(arguments)
    book = book_at(books, i)
    if _is_among(which, out, i * len(book.rows)):
        timeline.draw_episode(book.episode[0], market.spans, market.episode_length)
        timeline.start(book, market, universe)
        sum_book(book, market, universe)


@inlined
def show_name(arguments: tuple, row: int, which: int, out: Step) -> None:
    market, universe, books = unpack(arguments)
    i, k = divmod(row, books.rows.shape[1])
    if _is_among(which, out, row):
        if which == ENDED:
            step.keep_as_final(out, row)
        step.show_names(book_at(books, i), market, universe, range(k, k + 1), out, row - k)


@inlined
def _is_among(which: int, out: Step, row: int) -> bool:
    return which == ALL or out.terminated[row] or out.truncated[row]


class CudaBooks(CudaSource):
    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self.names, self.joint = market, market.names, bool(market.universe)
        self.guided, self.unused_inputs = market.guided, market.unused_inputs
        self._host = market.new_books(count, seed)
        self._upload(market.arguments(self._host), count)

    def reset(self, out: Step) -> None:
        if self.joint:
            self._start(ALL, out)
        else:
            self._launch(step.restart, out)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, mask: np.ndarray
    ) -> None:
        if self.market.book_arrays().limits["has_limits"][0]:
            self._launch(step.choose, preference, greedy, actions, mask)
        else:
            self._launch(choose_name, preference, greedy, actions, mask, each=self.names)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        if self.joint:
            self._launch(move_book, out)
            self._launch(show_name, ALL, out, each=self.names)
            self._start(ENDED, out)
        else:
            self._launch(step.advance, actions, out)

    def _start(self, which: int, out: Step) -> None:
        self._launch(start_book, which, out)
        self._launch(show_name, which, out, each=self.names)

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
        self._launch(_resume)
        cuda.synchronize()
