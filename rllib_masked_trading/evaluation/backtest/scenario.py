"""What a backtest trades, and on what terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import MUST_EXIT, Bars
from rllib_masked_trading.data.years import bars_per_year
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.market.arrays import Universe
from rllib_masked_trading.market.kernel.terms import make_levels, make_terms
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rates import check_volume, contracts, make_rates, term
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.tape import (
    Delistings,
    check_tape,
    find_delistings,
    make_tape,
    suspended,
)
from rllib_masked_trading.market.universe import check_book, make_universe, mark_membership


@dataclass(frozen=True)
class Scenario:
    bars: Bars
    periods: np.ndarray  # int64 [symbols, 2]: each one's first and last row, or (-1, -1)
    account: AccountSettings
    rules: RuleSettings
    intervals: np.ndarray  # int64 [symbols], in microseconds
    book: BookSettings | None = None
    times_costs: float = 1  # what the account's costs are multiplied by
    spare_levels: int = 0  # beside the account's, for targets of any number: see `trader.offer`

    @cached_property
    def tape(self) -> np.ndarray:
        """Only its rows in the periods are to be read."""
        traded = self.account.traded_prices
        tape = make_tape(self.bars, self.rules, self.intervals, traded, self.spans)
        check_tape(self.bars, tape, self.rules, self.intervals)
        tape["delisted"][self.delistings.row] = True
        if self.book:
            mark_membership(tape, self.bars)
        return tape

    def varied(self, **changes: Any) -> "Scenario":
        """At other costs or rules, or over a part of its periods. It shares the tape, which is
        large, if that would be the same."""
        other = replace(self, **changes)
        inside = (other.periods[:, 0] < 0) | (
            (other.periods[:, 0] >= self.periods[:, 0])
            & (other.periods[:, 1] <= self.periods[:, 1])
        )
        if "tape" in vars(self) and inside.all() and other._taped() == self._taped():
            vars(other)["tape"] = self.tape
        return other

    def _taped(self) -> tuple:
        """All that the tape rests on, beside the bars' prices and times."""
        rules = self.rules
        hours = rules.timezone, rules.trading_hours, rules.flat_during and rules
        kinds = MUST_EXIT in self.bars.columns, self.account.traded_prices, self.book is None
        return hours, kinds, self.delistings.row.tolist()

    @cached_property
    def delistings(self) -> Delistings:
        return find_delistings(self.bars, self.intervals, self.periods, self.account)

    @cached_property
    def levels(self) -> np.ndarray:
        return make_levels(self.account, self.rules)

    @cached_property
    def symbols(self) -> list[str]:
        """Those with bars in the period. Outside a book they share the cash equally."""
        return [self.bars.symbols[i] for i in np.flatnonzero(self.periods[:, 0] >= 0)]

    @cached_property
    def spans(self) -> np.ndarray:
        """The `periods` of those symbols."""
        return self.periods[self.periods[:, 0] >= 0]

    @cached_property
    def universe(self) -> Universe | None:
        if not self.book:
            return None
        weights = () if self.spare_levels else self.account.fixed_weights
        check_book(self.bars, self.book, weights, in_turn=False)
        return make_universe(self.bars, self.periods, self.intervals, self.book, self.account)

    @property
    def times(self) -> np.ndarray:
        """Of the steps that an episode counts: a book's, or else the rows of the bars."""
        return self.universe.times if self.universe else self.bars.time

    def symbols_at(self, rows: np.ndarray) -> list[str]:
        return [self.bars.symbols[i] for i in np.searchsorted(self.bars.offsets, rows, "right") - 1]

    def steps(self, rows: np.ndarray) -> np.ndarray:
        """A book's step at each of those bars."""
        return np.searchsorted(self.times, self.bars.time[rows])

    def terms(self, volatility: float) -> np.ndarray:
        accounts = 1 if self.book else len(self.symbols)
        return make_terms(
            self.account, self.rules, volatility, symbols=accounts, times=self.times_costs
        )

    @cached_property
    def rates(self) -> np.ndarray:
        check_volume(self.bars, self.account)
        return make_rates(self.bars, self.account, self.terms(1.0), self.times_costs)

    @cached_property
    def interest_rate(self) -> float:
        """What the cash would earn if it were never traded."""
        return float(self.term("interest_rate", self.spans[:, 0]).mean())

    def curve(self, time: np.ndarray, equity: np.ndarray, interest_rate: float) -> Curve:
        """Its year is that of the bars' calendar, if they have just one."""
        calendars = set(self.bars.calendars)
        yearly = bars_per_year(time, *calendars) if len(calendars) == 1 else 0.0
        return Curve(time, equity, interest_rate, yearly)

    def term(self, name: str, rows: np.ndarray) -> np.ndarray:
        """That field of the terms, from the close of each row."""
        return term(name, self.terms(1.0), self.rates, rows)

    def contracts(self, units: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Quantities that were held at those closes, or traded in those bars, as users count."""
        return contracts(units, self.term("multiplier", rows))

    def adjusted_open(self, rows: np.ndarray) -> np.ndarray:
        """The tape's, on the scale of `bars.close`."""
        return self.tape["open"][rows] * (self.bars.close[rows] / self.tape["close"][rows])

    def restated_close(self, rows: np.ndarray) -> np.ndarray:
        """The tape's, in the shares of the next bar and less its dividend."""
        return (self.tape["close"][rows] - self.term("dividend", rows)) / self.term("split", rows)

    @cached_property
    def mask_function(self) -> hooks.Hook | None:
        path = self.rules.mask_function
        return import_function(path, "rules.mask_function") if path else None

    def standing(self, targets: np.ndarray) -> np.ndarray:
        """The levels that are asked for, where one that has to wait is asked for again: through a
        suspension, and under `max_turnover` for as long as it is to be flat."""
        rows, waits = np.arange(len(targets)), suspended(self.bars)
        if self.book and self.book.max_turnover:
            asks = ~np.isnan(targets)
            asks[self.bars.offsets[:-1]] = True
            latest = targets[np.maximum.accumulate(rows * asks)]
            waits |= ~asks & (latest == 0)
        return targets[np.maximum.accumulate(rows * ~(waits & np.isnan(targets)))]

    def market(self, features: np.ndarray, volatility: float, targets: bool = False) -> Market:
        """As a policy sees it that has these features, and was trained at this volatility; or as
        `targets` do, which may ask any symbol for any level."""
        terms, columns = self.terms(volatility), self.bars.columns
        if targets:
            terms["barred_low"] = terms["barred_high"] = 0
        levels = make_levels(self.account, self.rules, self.spare_levels * targets)
        arrays = self.tape, features, levels, terms
        return Market.of_book(*arrays, self.universe, self.mask_function, columns, self.rates)


def shortened(scenario: Scenario, most: int, book_steps: int) -> Scenario:
    """Its first dates, which hold about `most` bars; itself, if it has no more. A book also ends
    after `book_steps`, as all its names take their turns at each, with a bar or without."""
    time, periods = scenario.bars.time, scenario.periods.copy()
    traded = np.flatnonzero(periods[:, 0] >= 0)
    times = [time[first : last + 1] for first, last in periods[traded]]
    if scenario.book and len(steps := scenario.times) > book_steps:
        most = min(most, sum(int(np.searchsorted(own, steps[book_steps])) for own in times))
    if sum(map(len, times)) <= most:
        return scenario
    end = max(np.partition(np.concatenate(times), most)[most], min(own[1] for own in times))
    for symbol, own in zip(traded, times, strict=True):
        count = np.searchsorted(own, end, "right")
        periods[symbol] = periods[symbol, 0] + np.array([0, count - 1]) if count > 1 else -1
    return scenario.varied(periods=periods)
