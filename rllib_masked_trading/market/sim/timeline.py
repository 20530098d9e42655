"""A book on its timeline: which names have a bar now, and the step to the next. Scalar Python.

An account of its own is a book whose `universe` is None: one name, whose timeline is its rows of
the tape. Numba drops what only other books need, wherever it is an argument that is None.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from rllib_masked_trading.compiled import inlined, inlined_for
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.compiled.teams import leads, mine, part, wait
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.execution import advance_book
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.ledger import equity_at, pool, reset_account
from rllib_masked_trading.market.kernel.records import (
    Account,
    Bar,
    Episode,
    Fills,
    Level,
    Terms,
)
from rllib_masked_trading.market.kernel.sessions import NEVER
from rllib_masked_trading.market.rules.limits import MODULUS, Room


@inlined
def unpack(arguments: tuple) -> tuple[MarketArrays, Any, Book]:
    """`Market.arguments`, named again. Numba takes microseconds longer to recognise a named tuple
    than a plain one, on every call, and a CUDA kernel cannot be given None."""
    return MarketArrays(*arguments[0]), _universe(arguments[1]), Book(*arguments[2])


@inlined
def _universe(parts: tuple) -> Universe | None:
    if len(parts) == 0:
        return None
    return Universe(*parts)


@inlined
def book_at(books: Book, index: int) -> Book:
    i = np.uint64(index)  # which spares each array a test for a negative one
    return Book(
        books.episode[i], books.accounts[i], books.rows[i], books.targets[i], books.fills[i],
        books.sessions[i], books.bars[i], books.lasts[i], books.equity[i], books.own[i],
        books.blocked[i], books.turns[i], books.claims[i], books.tried[i], books.total[i],
        books.groups[i], books.past[i], books.moments[i], books.terms[i], books.levels[i],
    )  # fmt: skip


@inlined
def room_of(book: Book, universe: Universe) -> Room:
    return Room(
        universe.limits,
        universe.caps,
        book.claims,
        book.total,
        book.groups,
        book.sessions,
        universe.returns,
        book.past,
    )


@inlined
def names_in(book: Book, universe: Universe | None) -> int:
    """For a lone name the compiler knows it, and so it pays for no loop."""
    return 1 if universe is None else len(book.rows)


@inlined
def bar_of(book: Book, market: MarketArrays, universe: Universe | None, k: int) -> Bar:
    return market.tape[book.rows[0]] if universe is None else book.bars[k]


@inlined
def terms_in(book: Book, market: MarketArrays, k: int) -> Terms:
    return book.terms[k] if len(market.rates) else market.terms[0]


@inlined
def level_of(book: Book, k: int, action: int) -> Level:
    return book.levels[min(k, len(book.levels) - 1), action]


@inlined
def draw(episode: Episode) -> int:
    """From 1 to MODULUS - 1, by Lehmer's generator."""
    episode.random = episode.random * 48271 % MODULUS
    return episode.random


@inlined
def draw_episode(episode: Episode, spans: np.ndarray, length: int) -> None:
    """Start at a random row of a span, or at a span's first if `length` is 0."""
    low, high = 0, spans.shape[0] - 1
    start = draw(episode) % (spans[high].before + spans[high].last - spans[high].first)
    while low < high:
        middle = (low + high + 1) // 2
        if spans[middle].before <= start:
            low = middle
        else:
            high = middle - 1
    span = spans[low]
    episode.end = span.last
    episode.row = span.first + start - span.before if length > 0 else span.first
    episode.last = min(episode.row + length, span.last) if length > 0 else span.last


@inlined
def start(book: Book, market: MarketArrays, universe: Universe | None) -> None:
    """Flat, at the close of the episode's row."""
    for k in mine(names_in(book, universe)):
        book.rows[k], book.targets[k] = book.episode[0].row, 0.0
        reset_account(book.accounts[k], market.terms[0].cash)
    if universe is not None:
        _find_rows(book, market, universe)
        for k in part(len(book.rows), len(book.sessions)):
            book.sessions[k].ends = NEVER
    resume(book, market, universe)


@inlined
def _find_rows(book: Book, market: MarketArrays, universe: Universe) -> None:
    now = universe.times[book.episode[0].row]
    for k in mine(len(book.rows)):
        low, high = universe.names[k].first - 1, universe.names[k].last
        while low < high:
            middle = (low + high + 1) // 2
            if market.tape[middle].time <= now:
                low = middle
            else:
                high = middle - 1
        book.rows[k] = low


@inlined
def resume(book: Book, market: MarketArrays, universe: Universe | None) -> None:
    """Work out the bars and the equity from the episode, the rows and the accounts."""
    if universe is None:
        book.episode[0].row = book.rows[0]
    else:
        _gather(book, market, universe)
        pool(book.accounts, book.accounts[0].cash, book.bars, True)  # type: ignore[arg-type]
    _renew_terms(book, market, universe)
    if leads(names_in(book, universe)):
        close = bar_of(book, market, universe, 0).close
        book.equity[0] = book.equity[1] = equity_at(book.accounts[0], close)
    wait(names_in(book, universe))


def move(book: Book, market: MarketArrays, universe: Any) -> None:
    """To the close of the next time, with orders for `book.targets`."""
    (_move_alone if universe is None else _move_together)(book, market, universe)


@inlined_for(move)
def _compiled_move(book: Any, market: Any, universe: Any) -> Callable[..., None]:
    """Numba drops no branch for an argument that is not None, and would compile both."""
    return _move_alone if universe == types.none else _move_together


def _move_alone(book: Book, market: MarketArrays, universe: Any) -> None:
    account, row, terms = book.accounts[0], book.rows[0], terms_in(book, market, 0)
    last, bar = market.tape[row], market.tape[row + 1]
    target, fills = book.targets[0], book.fills[0]
    book.episode[0].row = book.rows[0] = row + 1
    _fetch(market, row + 2)
    book.equity[0] = equity_at(account, last.close)
    book.equity[1] = advance_book((account,), (last,), (bar,), (target,), (terms,), (fills,), None)
    book.targets[0] = account.level
    _renew_terms(book, market, universe)


def _move_together(book: Book, market: MarketArrays, universe: Any) -> None:
    if leads(len(book.rows)):
        book.episode[0].row += 1
    wait(len(book.rows))
    now, tape = universe.times[book.episode[0].row], market.tape
    for k in mine(len(book.rows)):
        row, name = book.rows[k], universe.names[k]
        book.lasts[k] = book.bars[k]
        declared = row >= name.first and now >= tape[row].time + universe.wait
        book.lasts[k].delisted = declared and tape[row].delisted
        if row < name.last and tape[row + 1].time == now:
            book.rows[k] += 1
            _fetch(market, row + 2)
    _gather(book, market, universe)
    accounts, lasts, bars, fills = book.accounts, book.lasts, book.bars, book.fills
    room, terms = room_of(book, universe), book.terms
    equity = advance_book(accounts, lasts, bars, book.targets, terms, fills, room)  # type: ignore[arg-type]
    if leads(len(book.rows)):
        book.equity[0], book.equity[1] = book.equity[1], equity
    wait(len(book.rows))
    _renew_terms(book, market, universe)
    for k in mine(len(book.rows)):
        if not bars[k].absent or lasts[k].delisted or equity <= 0:
            book.targets[k] = accounts[k].level


@inlined
def _fetch(market: MarketArrays, row: int) -> None:
    """For the next step. Hundreds of episodes are more streams than a CPU can foresee."""
    end = row + 1  # a row begins in the line of the one before it, which is there already
    prefetch(market.tape, end)
    prefetch(market.features, end)
    prefetch(market.outlook, end)


@inlined
def profit(account: Account, last: Bar, bar: Bar, fills: Fills) -> float:
    """What one name added to its book's equity over a step, in cash and after its costs.
    Interest on the cash is no name's."""
    gain = account.quantity * (bar.close - last.close)
    gain += fills.order_quantity * (last.close - fills.order_price)
    gain += fills.exit_quantity * (last.close - fills.exit_price)
    gain += fills.split_quantity * last.close + fills.cash_in_lieu + fills.dividend
    return gain - fills.order_fee - fills.exit_fee - fills.borrow_cost


@inlined
def _gather(book: Book, market: MarketArrays, universe: Universe) -> None:
    now, present = universe.times[book.episode[0].row], len(book.rows) - 1
    for k in mine(len(book.rows)):
        row = max(book.rows[k], universe.names[k].first)
        book.bars[k] = market.tape[row]
        book.claims[k].group = universe.group[row] if len(universe.group) else 0
    wait(len(book.rows))
    while present and book.bars[present].time != now:
        present -= 1
    wait(len(book.rows))
    for k in mine(len(book.rows)):
        if book.bars[k].time != now:
            stand_in(book.bars[k], book.bars[present])


@inlined
def _renew_terms(book: Book, market: MarketArrays, universe: Universe | None) -> None:
    if universe is not None:
        for k in mine(len(book.rows) * (universe.slots > 0)):
            book.claims[k].row = max(book.rows[k], universe.names[k].first)
    for k in mine(names_in(book, universe) * (len(market.rates) > 0)):
        row = book.rows[k] if universe is None else max(book.rows[k], universe.names[k].first)
        terms_at(market.terms, market.rates, row, book.terms, k)


@inlined
def stand_in(bar: Bar, present: Bar) -> None:
    """Turn a name's latest bar into a halted one at its close, at the time of a `present` one."""
    if bar.time > present.time:  # it is yet to list, and nothing of that bar is known
        bar.close, bar.volume = 1.0, 0.0
    bar.open = bar.high = bar.low = bar.close
    bar.time, bar.day, bar.ends_today = present.time, present.day, present.ends_today
    bar.can_trade = bar.can_order = bar.can_buy = bar.can_sell = bar.can_short = False
    bar.delisted = False
    bar.has_open = bar.has_high = bar.has_low = bar.absent = True
    bar.leave = 0
