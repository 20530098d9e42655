"""A book on its timeline: which names have a bar now, and the step to the next. Scalar Python."""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.execution import advance_book
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.ledger import equity_at, pool, reset_account
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills
from rllib_masked_trading.market.kernel.sessions import NEVER
from rllib_masked_trading.market.rules.limits import Room
from rllib_masked_trading.market.sim.account_step import MarketArrays


class Universe(NamedTuple):
    """What a book's kernel reads, beside the `MarketArrays`."""

    times: np.ndarray  # int64 [T]: each at which a name has a bar
    names: np.ndarray  # SPAN [K]: each name's rows of the tape
    group: np.ndarray  # uint8 [bars], indexing `caps`; empty without groups
    caps: np.ndarray  # [G]
    limits: np.ndarray  # LIMITS [1]
    wait: int  # from the start of a name's last bar until it is delisted
    session: int = 0  # how long a bar lasts, if one can be open while another's order fills


class Book(NamedTuple):
    """What that kernel changes. For many books, each array has one more axis, in front."""

    episode: np.ndarray  # EPISODE [1], whose rows are those of `Universe.times`
    accounts: np.ndarray  # ACCOUNT [K]
    rows: np.ndarray  # [K]: each name's latest bar, or the row before its first
    targets: np.ndarray  # [K]: the level that each last chose, which stands until its next bar
    fills: np.ndarray  # FILLS [K]
    sessions: np.ndarray  # SESSION [K]; or [1], where no bars overlap
    # The rest follows from those.
    bars: np.ndarray  # BAR [K], with a stand-in for each name that has none now
    lasts: np.ndarray  # BAR [K], of the step before
    equity: np.ndarray  # [2]: at the last close, and at this one
    own: np.ndarray  # [K, A]: the bits of a name's own rules that block each action
    blocked: np.ndarray  # [K, A]: those, and the limits as they stood at its turn
    turns: np.ndarray  # [K]: the names, in the order of their ranks
    claims: np.ndarray  # CLAIM [K]
    total: np.ndarray  # TOTAL [1]
    groups: np.ndarray  # [G, 2]
    moments: np.ndarray  # [width, 2]: sums over the names of each feature, and of its square
    terms: np.ndarray  # TERMS [K], as of each name's latest bar; or [1], where they never vary


@inlined
def book_at(books: Book, i: int) -> Book:
    return Book(
        books.episode[i], books.accounts[i], books.rows[i], books.targets[i], books.fills[i],
        books.sessions[i], books.bars[i], books.lasts[i], books.equity[i], books.own[i],
        books.blocked[i], books.turns[i], books.claims[i], books.total[i], books.groups[i],
        books.moments[i], books.terms[i],
    )  # fmt: skip


@inlined
def room_of(book: Book, universe: Universe) -> Room:
    return Room(universe.limits, universe.caps, book.claims, book.total, book.groups, book.sessions)


@inlined
def start(book: Book, market: MarketArrays, universe: Universe) -> None:
    """Flat, at the close of the episode's row."""
    now = universe.times[book.episode[0].row]
    for k in range(len(book.rows)):
        low, high = universe.names[k].first - 1, universe.names[k].last
        while low < high:
            middle = (low + high + 1) // 2
            if market.tape[middle].time <= now:
                low = middle
            else:
                high = middle - 1
        book.rows[k], book.targets[k] = low, 0.0
        reset_account(book.accounts[k], market.terms[0].cash)
    for k in range(len(book.sessions)):
        book.sessions[k].ends = NEVER
    resume(book, market, universe)


@inlined
def resume(book: Book, market: MarketArrays, universe: Universe) -> None:
    """Work out the bars and the equity from the episode, the rows and the accounts."""
    _gather(book, market, universe)
    _renew_terms(book, market, universe)
    pool(book.accounts, book.accounts[0].cash, book.bars, True)  # type: ignore[arg-type]
    book.equity[0] = book.equity[1] = equity_at(book.accounts[0], book.bars[0].close)


@inlined
def move(book: Book, market: MarketArrays, universe: Universe) -> None:
    """To the close of the next time, with orders for `book.targets`."""
    book.episode[0].row += 1
    now, tape = universe.times[book.episode[0].row], market.tape
    for k in range(len(book.rows)):
        row, name = book.rows[k], universe.names[k]
        book.lasts[k] = book.bars[k]
        declared = row >= name.first and now >= tape[row].time + universe.wait
        book.lasts[k].delisted = declared and tape[row].delisted
        if row < name.last and tape[row + 1].time == now:
            book.rows[k] += 1
    _gather(book, market, universe)
    accounts, lasts, bars, fills = book.accounts, book.lasts, book.bars, book.fills
    room, terms = room_of(book, universe), book.terms
    equity = advance_book(accounts, lasts, bars, book.targets, terms, fills, room)  # type: ignore[arg-type]
    book.equity[0], book.equity[1] = book.equity[1], equity
    _renew_terms(book, market, universe)
    for k in range(len(book.rows)):
        if not bars[k].absent or lasts[k].delisted or equity <= 0:
            book.targets[k] = accounts[k].level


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
    now, present = universe.times[book.episode[0].row], 0
    for k in range(len(book.rows)):
        row = max(book.rows[k], universe.names[k].first)
        book.bars[k] = market.tape[row]
        book.claims[k].group = universe.group[row] if len(universe.group) else 0
        if book.bars[k].time == now:
            present = k
    for k in range(len(book.rows)):
        if book.bars[k].time != now:
            stand_in(book.bars[k], book.bars[present])


@inlined
def _renew_terms(book: Book, market: MarketArrays, universe: Universe) -> None:
    for k in range(len(book.terms)):
        row = max(book.rows[k], universe.names[k].first)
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
