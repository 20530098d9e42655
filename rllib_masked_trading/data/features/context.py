"""Series that are observed and never traded, joined to bars as of when they were known."""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, Bars, Context, duration, iso_time, within_symbol
from rllib_masked_trading.data.calendars import bar_hours
from rllib_masked_trading.data.features.entries import FeatureError


class Join(NamedTuple):
    name: str
    context: Context
    bars: Bars
    closes: np.ndarray  # [bars]: when each ends
    rows: np.ndarray  # [bars]: the context's last row that was known by then, or -1

    def of(self, values: np.ndarray) -> np.ndarray:
        """A value for each of the context's rows becomes one for each bar."""
        return np.append(values, np.nan)[self.rows]

    def check_age(self, warm_up: int) -> None:
        """Of what each bar sees, after a symbol's first `warm_up`."""
        context, offsets = self.context, self.bars.offsets
        age = self.closes - context.bars.time[self.rows] - context.timing.wait
        stale = np.flatnonzero((self.rows >= 0) & (age > context.timing.max_age))
        stale = stale[stale - offsets[np.searchsorted(offsets, stale, "right") - 1] >= warm_up]
        if len(stale):
            t = stale[0]
            raise self._refusal(
                f"does not cover {self._bar(t)}: its latest known value, "
                f"{context.where(self.rows[t])}, is {duration(int(age[t]))} old, and its max_age "
                f"is {duration(context.timing.max_age) or 0}. Add later rows, or raise "
                f"data.context.{self.name}.max_age"
            )

    def check_start(self) -> None:
        context, t = self.context, int(self.bars.time.argmin())
        if context.bars.time[0] > self.closes[t] + context.timing.max_age:
            raise self._refusal(
                f"does not cover {self._bar(t)}: it starts with {context.where(0)}. Add earlier "
                "rows, or leave those bars out with data.start"
            )

    def check_short_bars(self) -> None:
        """A bar that the next one cuts short ends earlier than `closes` takes it to."""
        context, time = self.context, self.bars.time
        complete = context.bars.time + context.timing.wait - context.timing.delay
        np.minimum(complete[:-1], context.bars.time[1:], out=complete[:-1])
        early = complete[self.rows[:-1]] > time[1:]
        early &= within_symbol(self.bars.offsets) & (self.rows[:-1] >= 0)
        if early.any():
            t = int(early.argmax())
            short = (self.closes[:-1] - time[1:])[early].max()
            raise self._refusal(
                f"would be seen too soon: {self._bar(t)} lasts only "
                f"{duration(int(time[t + 1] - time[t]))}, and {context.where(self.rows[t])} is not "
                f"complete by then. Set data.context.{self.name}.delay to {duration(int(short))}"
            )

    def _bar(self, row: int) -> str:
        symbol = self.bars.symbol_at(row)
        return f"the bar {f'of {symbol} ' if symbol else ''}at {iso_time(self.bars.time[row])}"

    def _refusal(self, problem: str) -> FeatureError:
        return FeatureError(f"the context {self.name} {problem}", self.name)


def join(name: str, bars: Bars, step: int) -> Join:
    if name not in bars.context:
        raise FeatureError(f"the features need the context {name}; add it to data.context", name)
    context, closes = bars.context[name], bars.time + step
    if bars.calendars and context.timing.step < DAY:  # rows with dates say nothing of the hour
        closes = bar_hours(bars, np.full(len(bars.symbols), step))[1]
    rows = np.searchsorted(context.bars.time + context.timing.wait, closes, "right") - 1
    return Join(name, context, bars, closes, rows)
