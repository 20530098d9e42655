"""The loop of a book's backtest. It steps the `Books` of training, and decides as the server."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.log import Lapse, Log, note_decision
from rllib_masked_trading.evaluation.backtest.scenario import Scenario, Trader
from rllib_masked_trading.market.rules.limits import breaches, lot
from rllib_masked_trading.market.sim import joint_mask
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.timeline import (
    Book,
    MarketArrays,
    Universe,
    book_at,
    profit,
    room_of,
)
from rllib_masked_trading.policy.decide import book_step
from rllib_masked_trading.policy.decide.step import OPEN, Decisions, hold_action

EVERY_LIMIT = -1  # as bits


def new_books(scenario: Scenario, trader: Trader) -> Books:
    """One book, flat at the period's first close."""
    books = Books(scenario.market(trader), 1, np.random.SeedSequence(0))
    books.start(books.all)
    return books


def replay_book(scenario: Scenario, trader: Trader, log: Log, entries: np.ndarray) -> None:
    """Fill the log at the times of `entries`, carrying on from the step before them."""
    assert log.book
    if not len(entries):
        return
    books, universe, whole = new_books(scenario, trader), scenario.universe, log.book
    times = scenario.bars.time[log.row[entries]]
    first, last = np.searchsorted(universe.times, [times.min(), times.max()])
    if first:
        books.set_state(whole.carried)
    to_entry = np.flatnonzero(log.first) - universe.names["first"]  # from each name's row
    state = np.zeros((books.names, trader.scorer.state_size), np.float32)
    rng, columns = np.random.default_rng(trader.draws[:1].view(np.uint64)), tuple(log[:-1])
    for step in range(first, last + 1):
        if step:
            books.move(books.all)
        if trader.observation_size:
            made = book_step.decide(trader.scorer, books, trader.observation_size, state)
            if not np.isfinite(made.values).all():
                when = iso_time(universe.times[step])
                raise UserError(f"the policy's network gives NaN or infinity at the bar of {when}")
        else:
            made = _follow(books, trader, rng)
        arguments = (
            books.arguments[1:],
            to_entry,
            tuple(made),
            columns,
            whole.closes,
            whole.profit,
        )
        if _record(*arguments):
            book = book_at(books.state, 0)
            lapsed = book.bars["absent"] & ((book.fills["exit"] > 0) | book.fills["unfilled"])
            for k in np.flatnonzero(lapsed):
                whole.lapses.append(Lapse(book.rows[k] + to_entry[k], step, book.fills[k].copy()))
    whole.carried.update(books.get_state())


def _follow(books: Books, trader: Trader, rng: np.random.Generator) -> Decisions:
    """Decide without a network."""
    actions, values = np.empty(books.names, np.int64), np.zeros(books.state.own[0].shape)
    if len(trader.targets):
        _line_up_targets(*books.arguments, trader.targets, values)
        books.take_turns(values, EVERY_LIMIT, actions)
    else:
        values[:] = rng.random(values.shape) if len(trader.draws) else trader.preference
        books.choose(values, not len(trader.draws), actions)
    return Decisions(actions, np.full(books.names, OPEN), values, values)


@compiled(allocates=False)
def _line_up_targets(
    arrays: tuple, universe: tuple, books: tuple, targets: np.ndarray, preference: np.ndarray
) -> None:
    """Targets that fit together are all taken. Otherwise exits and holds stand, since no target
    asks to displace a position, and the names that would grow take turns by lot."""
    market, book = MarketArrays(*arrays), book_at(Book(*books), 0)
    room = room_of(book, Universe(*universe))
    for k in range(len(book.rows)):
        preference[k, joint_mask.flat_action(market.levels)] = 1
        preference[k, hold_action(market.levels, book.accounts[k])] = 2
        if not book.bars[k].absent and targets[book.rows[k]] >= 0:
            preference[k, targets[book.rows[k]]] = 3
        book.targets[k] = market.levels[joint_mask.best(preference[k], book.own[k])].value
        book.claims[k].rank, book.claims[k].lot = 0.0, lot(book.bars[k].close, book.bars[k].time)
    joint_mask.sort_turns(book)
    joint_mask.reserve(book, market, room)
    if breaches(room):
        for k in range(len(book.rows)):
            if book.claims[k].grows:
                joint_mask.take(book, market, room, k, book.accounts[k].level)


@compiled(allocates=False)
def _record(
    arguments: tuple,
    to_entry: np.ndarray,
    decisions: tuple,
    columns: tuple,
    closes: np.ndarray,
    profits: np.ndarray,
) -> bool:
    """Write the book's present step. Says whether a name with no bar has a `Lapse`."""
    names, book = Universe(*arguments[0]).names, book_at(Book(*arguments[1]), 0)
    log, made, lapsed = Log(*columns), Decisions(*decisions), False
    close = closes[book.episode[0].row]
    close.equity, close.cash = book.equity[1], book.accounts[0].cash
    for k in range(len(book.rows)):
        account, bar, fills, row = book.accounts[k], book.bars[k], book.fills[k], book.rows[k]
        if account.quantity != 0:
            weight = account.quantity * bar.close / close.equity
            close.gross, close.net = close.gross + abs(weight), close.net + weight
            close.names += 1
        close.borrowing += fills.borrow_cost
        close.funding, close.interest = (
            close.funding + fills.funding,
            close.interest + fills.interest,
        )
        i = to_entry[k] + min(row + bar.absent, names[k].last)
        profits[i] += profit(account, book.lasts[k], bar, fills)
        borrowed = log.fills[i].borrow_cost + fills.borrow_cost
        if bar.absent:
            lapsed |= fills.exit > 0 or fills.unfilled
        else:
            log.fills[i], log.account[i], log.equity[i] = fills, account, close.equity
            for action in range(log.mask.shape[1]):
                log.mask[i, action] = book.blocked[k, action] == 0
            note_decision(log, i, made.action[k], made.gate[k], made.values[k], book.blocked[k])
        log.fills[i].borrow_cost = borrowed
    return lapsed
