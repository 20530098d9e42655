"""What a backtest records."""

from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.arrays import Book, Universe
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.ledger import terms_of
from rllib_masked_trading.market.sim.timeline import level_of, names_in, profit
from rllib_masked_trading.policy.decide.step import HELD, Decisions

_SUMS = ("equity", "cash", "futures", "gross", "net", "borrowing", "funding", "interest")
CLOSE = np.dtype((np.record, [*((name, "f8") for name in _SUMS), ("names", "i8")]))


class Absences(NamedTuple):
    """What befell a book's names while they had no bar: a delisting, or the book's ruin.

    There is a row for each that could happen. Those that did not are 0, and come last.
    """

    entry: np.ndarray  # the name's latest
    step: np.ndarray
    fills: np.ndarray


class BookLog(NamedTuple):
    """What a name earns or pays while it has no bar counts at its next entry, or else its last."""

    closes: np.ndarray  # CLOSE [steps]; gross and net are weights, and the rest are in cash
    profit: np.ndarray  # [entries], in cash and after costs
    absences: Absences


class Log(NamedTuple):
    """An entry for each bar that is traded, grouped by symbol and oldest first."""

    row: np.ndarray  # of the bars
    first: np.ndarray  # whether it is its symbol's first entry
    fills: np.ndarray  # what the bar did to the account
    account: np.ndarray  # at the bar's close, as the decision saw it
    equity: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    target: np.ndarray  # its level
    preferred: np.ndarray  # the action that was wanted, had there been no mask
    wanted: np.ndarray  # its level
    blocked: np.ndarray  # the bits of the rules that block `preferred`
    gated: np.ndarray  # whether the confidence gate made the action a hold
    book: BookLog | None  # of names that share their cash


def new_log(scenario: Scenario, *, brief: bool = False) -> Log:
    """A `brief` one is for a curve, and takes a tenth of the memory. Beside `equity`, `action` and
    `target` its columns are empty, unless the curve or the levels' weights rest on them."""
    first, last = scenario.spans.T
    lengths = last - first + 1
    starts, count, book = np.cumsum(lengths) - lengths, int(lengths.sum()), None
    if scenario.universe:
        most = len(first) + len(scenario.delistings.row)
        entries, steps = np.zeros((2, most), np.int64)
        absences = Absences(entries, steps, np.zeros(most, records.FILLS))
        book = BookLog(np.zeros(len(scenario.universe.times), CLOSE), np.zeros(count), absences)
    needed = scenario.book or scenario.account.is_sized or len(scenario.delistings.row)
    full = count if needed or not brief else 0
    log = Log(
        row=np.arange(count) + np.repeat(first - starts, lengths),
        first=np.zeros(count, bool),
        fills=np.zeros(full, records.FILLS),
        account=np.zeros(full, records.ACCOUNT),
        equity=np.zeros(count),
        mask=np.zeros((full, len(scenario.levels) + scenario.spare_levels), bool),
        action=np.zeros(count, np.int64),
        target=np.zeros(count),
        preferred=np.zeros(full, np.int64),
        wanted=np.zeros(full),
        blocked=np.zeros(full, np.int64),
        gated=np.zeros(full, bool),
        book=book,
    )
    log.first[starts] = True
    return log


@inlined
def record(
    log: Log, book: Book, universe: Universe | None, to_entry: np.ndarray, made: Decisions
) -> None:
    """Write the book's present close. A name's entry is its row plus its `to_entry`."""
    if universe is not None:
        _record_whole(log, log.book, book, universe, to_entry)
    for k in range(names_in(book, universe)):
        if universe is not None and book.bars[k].absent:
            continue
        i, values, blocked = to_entry[k] + book.rows[k], made.values[k], book.blocked[k]
        log.equity[i], log.action[i] = book.equity[1], made.action[k]
        log.target[i] = level_of(book, k, made.action[k]).value
        if not len(log.fills):
            continue
        borrowed = book.fills[k].borrow_cost if universe is None else log.fills[i].borrow_cost
        log.fills[i], log.account[i] = book.fills[k], book.accounts[k]
        log.fills[i].borrow_cost = borrowed
        preferred = 0
        for action in range(len(values)):  # of equals, the first that is legal
            log.mask[i, action] = legal = blocked[action] == 0
            tied = values[action] == values[preferred] and legal and blocked[preferred] != 0
            if tied or values[action] > values[preferred]:
                preferred = action
        log.gated[i] = made.gate[k] == HELD
        log.preferred[i], log.blocked[i] = preferred, blocked[preferred]
        log.wanted[i] = level_of(book, k, preferred).value


@inlined
def _record_whole(
    log: Log, whole: Any, book: Book, universe: Universe, to_entry: np.ndarray
) -> None:
    """The book's sums, and what its names earn and pay whether or not they have a bar."""
    step, absences = book.episode[0].row, whole.absences
    close = whole.closes[step]
    close.equity, close.cash = book.equity[1], book.accounts[0].cash
    for k in range(len(book.rows)):
        account, bar, fills, row = book.accounts[k], book.bars[k], book.fills[k], book.rows[k]
        if account.quantity != 0:
            weight = account.quantity * bar.close / close.equity
            close.gross, close.net = close.gross + abs(weight), close.net + weight
            close.names += 1
            close.futures += account.quantity * bar.close * terms_of(book.terms, k).future
        close.borrowing += fills.borrow_cost
        close.funding += fills.funding
        close.interest += fills.interest
        i = to_entry[k] + min(row + bar.absent, universe.names[k].last)
        whole.profit[i] += profit(account, book.lasts[k], bar, fills)
        log.fills[i].borrow_cost += fills.borrow_cost
        if bar.absent and (fills.exit > 0 or fills.unfilled):
            for free in range(len(absences.step)):
                if not absences.step[free]:
                    absences.entry[free], absences.step[free] = to_entry[k] + row, step
                    absences.fills[free] = fills
                    break
    close.cash += close.futures
