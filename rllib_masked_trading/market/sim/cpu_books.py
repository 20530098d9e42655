"""Books on the CPU: the compiled calls that training, the backtest and the server share."""

from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.rules.blocking import MASK_FUNCTION
from rllib_masked_trading.market.sim import book_observation, joint_mask, saved_state, timeline
from rllib_masked_trading.market.sim.account_step import MarketArrays, Step, draw_episode
from rllib_masked_trading.market.sim.timeline import Book, Universe, book_at, room_of

# As in cpu.py, these take plain tuples. Each array in or out has a row for each name of each book.


@compiled(allocates=False)
def _seat(market: tuple, universe: tuple, books: tuple, chosen: np.ndarray, anew: bool) -> None:
    arrays = MarketArrays(*market)
    for i in range(len(chosen)):
        book = book_at(Book(*books), i)
        if chosen[i] and anew:
            draw_episode(book.episode[0], arrays.spans, arrays.episode_length)
            timeline.start(book, arrays, Universe(*universe))
        elif chosen[i]:
            timeline.resume(book, arrays, Universe(*universe))


@compiled(allocates=False)
def _move(market: tuple, universe: tuple, books: tuple, chosen: np.ndarray) -> None:
    for i in range(len(chosen)):
        if chosen[i]:
            timeline.move(book_at(Book(*books), i), MarketArrays(*market), Universe(*universe))


@compiled(allocates=False)
def _mask(market: tuple, books: tuple, chosen: np.ndarray) -> None:
    for i in range(len(chosen)):
        if chosen[i]:
            joint_mask.write_own(book_at(Book(*books), i), MarketArrays(*market))


@compiled(allocates=False)
def _observe(
    market: tuple,
    universe: tuple,
    books: tuple,
    chosen: np.ndarray,
    observation: np.ndarray,
    label: np.ndarray,
) -> None:
    arrays, names = MarketArrays(*market), Universe(*universe)
    size = len(names.names)
    for i in range(len(chosen)):
        if chosen[i]:
            book, first = book_at(Book(*books), i), i * size
            book_observation.observe_book(book, arrays, names, observation[first : first + size])
            book_observation.write_labels(book, arrays, names, label[first : first + size])


@compiled(allocates=False)
def _outcomes(market: tuple, books: tuple, chosen: np.ndarray, out: tuple) -> None:
    for i in range(len(chosen)):
        if chosen[i]:
            book = book_at(Book(*books), i)
            book_observation.write_outcome(
                book, MarketArrays(*market), Step(*out), i * len(book.rows)
            )


@compiled(allocates=False)
def _line_up(
    market: tuple,
    universe: tuple,
    books: tuple,
    chosen: np.ndarray,
    wanted: np.ndarray,
    greedy: bool,
) -> None:
    for i in range(len(chosen)):
        if chosen[i]:
            book = book_at(Book(*books), i)
            room, size = room_of(book, Universe(*universe)), len(book.rows)
            joint_mask.line_up(
                book, MarketArrays(*market), room, wanted[i * size : (i + 1) * size], greedy
            )


@compiled(allocates=False)
def _take_turns(
    market: tuple,
    universe: tuple,
    books: tuple,
    wanted: np.ndarray,
    patience: int,
    actions: np.ndarray,
    as_drawn: bool,
) -> None:
    for i in range(len(books[0])):
        book = book_at(Book(*books), i)
        room, size = room_of(book, Universe(*universe)), len(book.rows)
        rows = slice(i * size, (i + 1) * size)
        joint_mask.take_turns(
            book, MarketArrays(*market), room, wanted[rows], patience, actions[rows]
        )
        joint_mask.give_way(book, MarketArrays(*market), room, actions[rows], as_drawn)


class Books:
    """`count` books. A method that takes `chosen` leaves the others as they are."""

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self.names, self.all = market, market.names, np.ones(count, bool)
        self.state = market.new_books(count, seed)
        self.arguments = tuple(market.arrays()), tuple(market.book_arrays()), tuple(self.state)

    def start(self, chosen: np.ndarray) -> None:
        """New episodes, flat."""
        _seat(*self.arguments, chosen, True)
        self._write_own(chosen)

    def resume(self) -> None:
        """Go on from the episodes, rows, accounts and targets that were written into `state`."""
        _seat(*self.arguments, self.all, False)
        self._write_own(self.all)

    def move(self, chosen: np.ndarray) -> None:
        """To the next close, with the orders that the names have chosen."""
        _move(*self.arguments, chosen)
        self._write_own(chosen)

    def observe(self, chosen: np.ndarray, observation: np.ndarray, label: np.ndarray) -> None:
        _observe(*self.arguments, chosen, observation, label)

    def write_outcomes(self, chosen: np.ndarray, out: Step) -> None:
        _outcomes(self.arguments[0], self.arguments[2], chosen, tuple(out))
        if function := self.market.reward_function:
            present = self._present(chosen)
            rows = present.ravel()
            out.reward[rows] = hooks.reshaped(function, out.reward[rows], self._closes(present))

    def line_up(self, chosen: np.ndarray, preference: np.ndarray, greedy: bool) -> None:
        _line_up(*self.arguments, chosen, preference, greedy)

    def take_turns(
        self, preference: np.ndarray, patience: int, actions: np.ndarray, as_drawn: bool = False
    ) -> None:
        _take_turns(*self.arguments, preference, patience, actions, as_drawn)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, as_drawn: bool = False
    ) -> None:
        """Write each name's action, given its float64 `preference [rows, A]` for each. What blocked
        the others at its turn is then in `state.blocked`."""
        self.line_up(self.all, preference, greedy)
        self.take_turns(preference, joint_mask.FREED_BY_OTHERS if greedy else 0, actions, as_drawn)

    def get_state(self) -> dict[str, Any]:
        return saved_state.store_books(self.state)

    def set_state(self, state: dict[str, Any]) -> None:
        saved_state.restore_books(state, self.state)
        self.resume()

    def _write_own(self, chosen: np.ndarray) -> None:
        market = self.market
        _mask(self.arguments[0], self.arguments[2], chosen)
        if market.mask_function and chosen.any():
            present = self._present(chosen)
            closes = self._closes(present)
            vetoes = hooks.vetoes(market.mask_function, closes, market.levels)
            self.state.own[present] |= MASK_FUNCTION * vetoes

    def _present(self, chosen: np.ndarray) -> np.ndarray:
        return chosen[:, None] & ~self.state.bars["absent"]

    def _closes(self, present: np.ndarray) -> hooks.Closes:
        return self.market.closes(self.state.accounts[present], self.state.rows[present])


class BookSimulator:
    """Books as a collector's source, in which each name is a row."""

    on_device = False

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.books, self.names = Books(market, count, seed), market.names
        self.get_state, self.set_state = self.books.get_state, self.books.set_state

    def reset(self, out: Step) -> None:
        self.books.start(self.books.all)
        self._show(self.books.all, out)

    def choose(
        self, preference: np.ndarray, greedy: bool, actions: np.ndarray, mask: np.ndarray
    ) -> None:
        """Also narrows `mask` to what it was at each name's turn."""
        self.books.choose(preference, greedy, actions, as_drawn=True)
        mask[:] = self.books.state.blocked.reshape(mask.shape) == 0

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        """With the actions that `choose` wrote."""
        books = self.books
        books.move(books.all)
        books.write_outcomes(books.all, out)
        self._show(books.all, out)
        if (ended := out.terminated | out.truncated).any():
            out.final_observation[ended] = out.observation[ended]
            out.final_mask[ended] = out.mask[ended]
            books.start(chosen := ended[:: self.names].copy())
            self._show(chosen, out)

    def _show(self, chosen: np.ndarray, out: Step) -> None:
        self.books.observe(chosen, out.observation, out.label)
        out.mask[:] = self.books.state.own.reshape(out.mask.shape) == 0
