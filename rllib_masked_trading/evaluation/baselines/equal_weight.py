"""Books of equal weights. Those are no levels of the account, so they skip the masks, and go
straight to the kernel as orders."""

from collections.abc import Callable

import numpy as np

from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.rules.blocking import UNIVERSE


def held(scenario: Scenario) -> Curve:
    """The first members, each bought at its first chance and never sold."""
    waiting = _first_members(scenario)
    weight = 1 / max(waiting.sum(), 1)

    def order(book: Book) -> None:
        if waiting.any():
            waiting[book.accounts["quantity"] != 0] = False
            book.targets[waiting] = weight

    return _trade(scenario, order)


def rebalanced(scenario: Scenario) -> Curve:
    """At every close, back to equal weights in the names that are then listed and members."""
    first, is_member = scenario.spans[:, 0], membership(scenario)

    def order(book: Book) -> None:
        delisted = book.bars["absent"] & book.lasts["delisted"]
        members = (book.rows >= first) & is_member[book.rows] & ~delisted
        book.targets[:], book.fills["rebalance"] = members / max(int(members.sum()), 1), members
        # What is a sale at this close may be a purchase by the open. The kernel would hold it to
        # being a sale, unless it is placed as by a name with no bar.
        book.bars["absent"] = True

    return _trade(scenario, order)


def membership(scenario: Scenario) -> np.ndarray:
    """For each bar, whether its name is in the universe."""
    return scenario.tape["leave"] & UNIVERSE == 0


def _first_members(scenario: Scenario) -> np.ndarray:
    """Those of the first bar that has any, on whatever calendar, and those that only missed it."""
    universe, bars, is_member = scenario.universe, scenario.bars, membership(scenario)
    assert universe
    rows = np.array([a + is_member[a : b + 1].argmax() for a, b in scenario.spans])
    if not is_member[rows].any():
        return is_member[rows]
    times, before = bars.time[rows], bars.time[rows - 1]
    end = times[is_member[rows]].min() + scenario.intervals[scenario.periods[:, 0] >= 0].max()
    halted = ~np.isin(rows, bars.offsets) & is_member[rows - 1] & (end - before < universe.wait)
    return is_member[rows] & ((times < end) | (halted & (before < end)))


def _trade(scenario: Scenario, order: Callable[[Book], None]) -> Curve:
    equity = []

    def place(book: Book) -> None:
        equity.append(book.equity[1])
        order(book)

    simulate(scenario, [Trader(place=place)])
    return scenario.curve(scenario.times, np.array(equity), scenario.interest_rate)
