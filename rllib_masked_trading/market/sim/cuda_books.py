"""The same source as `books.py`, with a CUDA thread for each book, writing into torch tensors."""

from typing import Any

import numpy as np
from numba import cuda

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import book_observation, joint_mask, saved_state, timeline
from rllib_masked_trading.market.sim.account_step import MarketArrays, Step, draw_episode
from rllib_masked_trading.market.sim.cuda import CudaSimulator, launch, to_device
from rllib_masked_trading.market.sim.timeline import Book, Universe, book_at, room_of


@inlined
def choose_one(
    i: int,
    market: MarketArrays,
    universe: Universe,
    books: Book,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    mask: np.ndarray,
) -> None:
    book = book_at(books, i)
    room, first, stop = room_of(book, universe), i * len(book.rows), (i + 1) * len(book.rows)
    patience = joint_mask.FREED_BY_OTHERS if greedy else 0
    joint_mask.line_up(book, market, room, preference[first:stop], greedy)
    joint_mask.take_turns(book, market, room, preference[first:stop], patience, actions[first:stop])
    joint_mask.give_way(book, market, room, actions[first:stop], True)
    _write_mask(book.blocked, mask, first)


@inlined
def advance_one(
    i: int, market: MarketArrays, universe: Universe, books: Book, moves: bool, out: Step
) -> None:
    """Step, and restart if the episode ends. Unless it `moves`, only restart."""
    book = book_at(books, i)
    first, stop = i * len(book.rows), (i + 1) * len(book.rows)
    if moves:
        timeline.move(book, market, universe)
        book_observation.write_outcome(book, market, out, first)
        _show(book, market, universe, out, first)
        if not (out.terminated[first] or out.truncated[first]):
            return
        for row in range(first, stop):
            for column in range(out.observation.shape[1]):
                out.final_observation[row, column] = out.observation[row, column]
        _write_mask(book.own, out.final_mask, first)
    draw_episode(book.episode[0], market.spans, market.episode_length)
    timeline.start(book, market, universe)
    _show(book, market, universe, out, first)


@inlined
def _show(book: Book, market: MarketArrays, universe: Universe, out: Step, first: int) -> None:
    stop = first + len(book.rows)
    joint_mask.write_own(book, market)
    _write_mask(book.own, out.mask, first)
    book_observation.observe_book(book, market, universe, out.observation[first:stop])
    book_observation.write_labels(book, market, universe, out.label[first:stop])


@inlined
def _write_mask(blocked: np.ndarray, mask: np.ndarray, first: int) -> None:
    for k in range(blocked.shape[0]):
        for action in range(blocked.shape[1]):
            mask[first + k, action] = blocked[k, action] == 0


@cuda.jit(cache=False)
def _choose_all(
    market: MarketArrays,
    universe: Universe,
    books: Book,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    mask: np.ndarray,
) -> None:
    i = cuda.grid(1)
    if i < len(books.rows):
        choose_one(i, market, universe, books, preference, greedy, actions, mask)


@cuda.jit(cache=False)
def _advance_all(
    market: MarketArrays, universe: Universe, books: Book, moves: bool, out: Step
) -> None:
    i = cuda.grid(1)
    if i < len(books.rows):
        advance_one(i, market, universe, books, moves, out)


@cuda.jit(cache=False)
def _resume_all(market: MarketArrays, universe: Universe, books: Book) -> None:
    i = cuda.grid(1)
    if i < len(books.rows):
        timeline.resume(book_at(books, i), market, universe)
        joint_mask.write_own(book_at(books, i), market)


class CudaBooks:
    """`BookSimulator` on torch's stream."""

    on_device = True
    view = staticmethod(CudaSimulator.view)

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.names, self._count = market.names, count
        self._host = market.new_books(count, seed)
        self._arguments = [
            to_device(a) for a in (market.arrays(), market.book_arrays(), self._host)
        ]
        cuda.synchronize()

    def reset(self, out: Step) -> None:
        _advance_all[launch(self._count)](*self._arguments, False, out)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, mask: np.ndarray
    ) -> None:
        _choose_all[launch(self._count)](*self._arguments, preference, greedy, actions, mask)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        _advance_all[launch(self._count)](*self._arguments, True, out)

    def get_state(self) -> dict[str, Any]:
        cuda.synchronize()
        return saved_state.store_books(Book._make(a.copy_to_host() for a in self._arguments[-1]))

    def set_state(self, state: dict[str, Any]) -> None:
        saved_state.restore_books(state, self._host)
        for on_device, on_host in zip(self._arguments[-1], self._host, strict=True):
            on_device.copy_to_device(on_host)
        _resume_all[launch(self._count)](*self._arguments)
        cuda.synchronize()
