"""A scenario and its log, and what follows from those two alone."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.market.kernel.exits import RUIN
from rllib_masked_trading.market.rates import futures_held


class Closures(NamedTuple):
    """A row for each delisting. The log shows one only at its symbol's next bar, if it has one."""

    entry: np.ndarray  # of the log: the last before it
    time: np.ndarray  # when it was declared
    quantity: np.ndarray  # held until then
    price: np.ndarray
    loss: np.ndarray  # in cash
    resumed: np.ndarray  # whether the symbol has a later entry


@dataclass(frozen=True)
class Simulation:
    """Its arrays have a value for each entry of the log. Most are not kept, since they are long."""

    scenario: Scenario
    log: Log

    @property
    def owner(self) -> np.ndarray:
        """The index of the symbol in `Scenario.symbols`."""
        return np.cumsum(self.log.first) - 1

    @property
    def last(self) -> np.ndarray:
        """Whether it is its symbol's last entry."""
        return np.roll(self.log.first, -1)

    @property
    def close(self) -> np.ndarray:
        return self.scenario.tape["close"][self.log.row]

    @property
    def value(self) -> np.ndarray:
        """Of the position, at the close."""
        return self.log.account["quantity"] * self.close

    @property
    def paid_out(self) -> np.ndarray:
        """The cash that dividends and splits brought before the bar; or, for a future, what the
        ledger made good of its value."""
        return self.log.fills["dividend"] + self.log.fills["cash_in_lieu"]

    @property
    def futures_value(self) -> np.ndarray:
        """Of all the futures in the account or book, which `log.account` has taken out of cash."""
        scenario, log = self.scenario, self.log
        if log.book:
            return log.book.closes["futures"][scenario.steps(log.row)]
        terms = scenario.terms(1.0)
        return futures_held(log.account, scenario.tape, terms, scenario.rates, log.row)

    @cached_property
    def level_weights(self) -> np.ndarray:
        """The weight of level 1 in the order behind the position that follows."""
        log = self.log
        if not self.scenario.account.is_sized:
            return np.ones(len(log.row))
        filled = (log.target != log.account["level"]) & ~np.roll(log.fills["unfilled"], -1)
        ordered = np.maximum.accumulate(np.arange(len(filled)) * (filled | log.first))
        return self.scenario.term("level_weight", log.row[ordered])

    def opening_cash(self, entry: np.ndarray) -> np.ndarray:
        """Of an account of its own: after the bar's accruals, and before its fills."""
        accrued = self.log.fills["interest"][entry] - self.log.fills["borrow_cost"][entry]
        return self.log.account["cash"][entry - 1] + accrued + self.paid_out[entry]

    def opening_quantity(self, entry: np.ndarray) -> np.ndarray:
        """After any split, and before the bar's fills."""
        return self.log.account["quantity"][entry - 1] + self.log.fills["split_quantity"][entry]

    def still_held(self, entry: np.ndarray) -> np.ndarray:
        """The quantity, unless the ruin of its book closed that before the name's next bar."""
        absences = self.log.book.absences if self.log.book else None
        ruined = absences.entry[absences.fills["exit"] == RUIN] if absences else []
        return np.where(np.isin(entry, ruined), 0.0, self.log.account["quantity"][entry])

    @cached_property
    def entries(self) -> dict[str, slice]:
        """By symbol."""
        edges = pairwise([*np.flatnonzero(self.log.first), len(self.log.row)])
        return {name: slice(*own) for name, own in zip(self.scenario.symbols, edges, strict=True)}

    @cached_property
    def closures(self) -> Closures:
        row, time = self.scenario.delistings
        entry = np.searchsorted(self.log.row, row)
        quantity, close = self.still_held(entry), self.scenario.tape["close"][row]
        price = close * (1 - self.scenario.account.delist_loss)
        return Closures(entry, time, quantity, price, quantity * (close - price), ~self.last[entry])

    @cached_property
    def timeline(self) -> tuple[np.ndarray, np.ndarray]:
        """Every time at which a symbol has a bar, and each log entry's place among them."""
        times = self.scenario.bars.time[self.log.row]
        if len(self.scenario.symbols) == 1:
            return times, np.arange(len(times))
        return np.unique(times, return_inverse=True)

    def total(self, values: np.ndarray) -> np.ndarray:
        """A value of each log entry, summed over the symbols at each time.

        A symbol counts with its first value before its first bar, and its latest between bars.
        """
        if len(self.scenario.symbols) == 1:
            return values
        changes = np.where(self.log.first, 0, np.diff(values, prepend=0))
        return values[self.log.first].sum() + np.cumsum(np.bincount(self.timeline[1], changes))

    @cached_property
    def curve(self) -> Curve:
        (time, place), rate = self.timeline, self.scenario.interest_rate
        if self.log.book:
            return self.scenario.curve(time, self.log.book.closes["equity"].copy(), rate)
        equity, closed = self.total(self.log.equity), self.closures
        if closed.loss.any():  # each counts from when it is declared until the log shows it
            changes = np.zeros(len(time))
            np.add.at(changes, np.searchsorted(time, closed.time), -closed.loss)
            np.add.at(changes, place[closed.entry[closed.resumed] + 1], closed.loss[closed.resumed])
            equity = equity + np.cumsum(changes)
        return self.scenario.curve(time, equity, rate)

    def symbol_curves(self) -> dict[str, Curve]:
        """Each account's equity at its own closes, and at the delisting that ends it.

        For a name in a book, it is the book's starting cash plus that name's profit so far.
        """
        closed, times = self.closures, self.scenario.bars.time
        final = {closed.entry[i]: i for i in np.flatnonzero(~closed.resumed & (closed.loss != 0))}
        curves = {}
        rates = self.scenario.term("interest_rate", self.log.row[self.log.first])
        for (name, own), rate in zip(self.entries.items(), rates, strict=True):
            time, equity = times[self.log.row[own]], self.log.equity[own]
            if self.log.book:
                equity = self.scenario.account.cash + np.cumsum(self.log.book.profit[own])
            elif (i := final.get(own.stop - 1)) is not None:
                time = np.append(time, closed.time[i])
                equity = np.append(equity, equity[-1] - closed.loss[i])
            curves[name] = self.scenario.curve(time, equity, rate)
        return curves

    @cached_property
    def largest_leverage(self) -> float:
        """The most that any account held over its equity, at a close or just after an order.
        For a book, its largest gross weight at a close."""
        log, tape = self.log, self.scenario.tape
        if log.book:
            return float(log.book.closes["gross"].max())
        ordered = np.flatnonzero(log.fills["order_quantity"])
        before, fills = self.opening_quantity(ordered), log.fills[ordered]
        value = (before + fills["order_quantity"]) * tape["open"][log.row[ordered]]
        paid = fills["order_quantity"] * fills["order_price"] + fills["order_fee"]
        equity = np.append(log.equity, self.opening_cash(ordered) - paid + value)
        value = np.append(self.value, value)
        return float(np.max(np.abs(value[equity > 0]) / equity[equity > 0]))
