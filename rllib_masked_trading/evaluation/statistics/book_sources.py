"""Where a book's return came from: holding the market, timing it, or picking names.

The market is the members at equal weights. Every series here is the whole book's, by time, so
names that move together count once. Names' own mean returns are never taken out: that would favour
a buyer of dips a little in each name, and the bias would add up over hundreds of them.
"""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.baselines.equal_weight import membership

STILL = 1e-6  # a market's variance, beside that of its names or of the book, that is only rounding


class Sources(NamedTuple):
    """`[T]` shares of equity from each close to the next. The three sum to the book's returns, less
    the interest on its cash."""

    market: np.ndarray
    timing: np.ndarray
    picking: np.ndarray  # and all that is not the market's, such as costs
    beta: float  # the book's mean


class _Moves(NamedTuple):
    """Each from a name's close to its next, or to its delisting."""

    entry: np.ndarray  # of the log, at that close
    start: np.ndarray  # steps of the book
    end: np.ndarray
    change: np.ndarray  # in price, as a share
    delisted: np.ndarray

    def summed(self, values: np.ndarray, steps: int) -> np.ndarray:
        """For each of the book's returns, the values of the moves that are then under way."""
        changes = np.bincount(self.start, values, steps) - np.bincount(self.end, values, steps)
        return np.cumsum(changes)[:-1]


def sources(backtest: Backtest) -> Sources:
    """With b the weights times their names' betas, and m the market's return, timing is
    (b - mean b) × (m - mean m), and picking is the book's return less b × m."""
    assert backtest.log.book
    moves, steps = _moves(backtest), len(backtest.curve.time)
    interest = backtest.log.book.closes["interest"][1:] / backtest.curve.divisor[:-1]
    returns = backtest.returns - interest
    member = membership(backtest.scenario)[backtest.log.row[moves.entry]].astype(float)
    market = np.bincount(moves.end, member * moves.change, steps)[1:]
    market = market / np.maximum(moves.summed(member, steps), 1)
    surprise = market - market.mean()
    if surprise.var() <= STILL * max(np.mean(moves.change**2), np.mean(returns**2)):
        surprise = np.zeros(len(market))  # nothing to measure a beta against, so each stays 1
    betas = _betas(moves, backtest.owner[moves.entry], surprise)
    chosen, actual = (moves.summed(w * betas, steps) for w in _weights(backtest, moves))
    timing = (chosen - chosen.mean()) * surprise
    picking = returns - actual * market
    # Betas change, and a book may hold names while theirs are high. What still moves with the
    # market goes to it, unless that would flatter the picks.
    left = float(picking @ surprise / (surprise @ surprise or 1))
    left *= left * market.mean() > 0
    picking -= left * market
    return Sources(returns - timing - picking, timing, picking, float(actual.mean() + left))


def _moves(backtest: Backtest) -> _Moves:
    scenario, log, (time, step) = backtest.scenario, backtest.log, backtest.timeline
    close, closed = scenario.bars.worth[log.row], backtest.closures
    # Funding is part of what a name gives its holder: being short to collect it is no pick.
    funding = scenario.term("funding", log.row) * np.roll(scenario.adjusted_open(log.row), -1)
    end, change = np.roll(step, -1), (np.roll(close, -1) - funding) / close - 1
    end[closed.entry] = np.searchsorted(time, closed.time)
    change[closed.entry] = -scenario.account.delist_loss
    delisted = scenario.tape["delisted"][log.row]
    entry = np.flatnonzero(delisted | ~backtest.last)
    return _Moves(entry, step[entry], end[entry], change[entry], delisted[entry])


def _betas(moves: _Moves, owner: np.ndarray, surprise: np.ndarray) -> np.ndarray:
    """[moves]: (Σ m r + v) / (Σ m² + v) over its name's moves r, where m is the market's centred
    move over the same steps, and v its variance a step.

    So each name starts with one bar's worth of a beta of 1, which is all that a new one has.
    """
    path, counts = np.append(0, np.cumsum(surprise)), ~moves.delisted

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values * counts)[owner]

    market = path[moves.end] - path[moves.start]
    market -= total(market) / np.maximum(total(np.ones(len(owner))), 1)
    prior = max(float(surprise.var()), 1e-18)
    return (total(market * moves.change) + prior) / (total(market**2) + prior)


def _weights(backtest: Backtest, moves: _Moves) -> tuple[np.ndarray, np.ndarray]:
    """Through each move: the level, and the weight that it has drifted to. Timing is of the first,
    since a drift that follows past prices would pass for skill."""
    log, entry = backtest.log, moves.entry
    solvent, before = log.equity[entry] > 0, log.account["level"][entry]
    filled = solvent & ~moves.delisted & ~np.roll(log.fills["unfilled"], -1)[entry]
    level = np.where(filled, log.target[entry], before)
    weight = level * backtest.level_weights[entry]
    drifted = backtest.value[entry] / np.where(solvent, log.equity[entry], 1)
    return weight, np.where(level != before, weight, drifted)
