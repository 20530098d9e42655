"""Unscaled features of one series: the traded bars, or a context's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import Field

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import MEMBERSHIP, Bars, iso_time
from rllib_masked_trading.data.clock import Interval, wall_clock
from rllib_masked_trading.data.features.entries import Feature, FeatureError
from rllib_masked_trading.data.features.functions import UsersFunction
from rllib_masked_trading.data.features.ranks import ranks
from rllib_masked_trading.data.features.registry import FEATURES
from rllib_masked_trading.data.features.slower import Slower, slower_bars
from rllib_masked_trading.settings import Section

BLOCK = 12_000  # rows at a time, so that a formula's intermediate arrays stay in the cache


class Calendar(Section):
    """What was measured of a series' times for training, and then holds everywhere."""

    step: int = Field(gt=0)  # how long a bar lasts, in microseconds
    timezone: str = "UTC"  # the exchange's
    most_rows: dict[str, int] = Field(default={})  # in one slower bar, by interval


def rows_behind(feature: Feature, calendar: Calendar | None) -> int:
    """Earlier bars of its series that one value may read."""
    if not feature.interval:
        return feature.history
    assert calendar
    # The last slower bar to have closed, its history, and the one under way.
    return (feature.history + 2) * calendar.most_rows[feature.interval]


class Series:
    """Keeps the clock and the slower bars that several features share."""

    def __init__(self, bars: Bars, calendar: Calendar | None, columns: Sequence[str] = ()) -> None:
        self.bars, self.calendar, self._columns = bars, calendar, columns
        self._slower: dict[str, tuple[Slower, Series]] = {}

    @cached_property
    def clock(self) -> np.ndarray:
        return wall_clock(self.bars.time, self.calendar.timezone if self.calendar else "UTC")

    def slower(self, interval: str) -> tuple[Slower, "Series"]:
        assert self.calendar
        if interval not in self._slower:
            slower = slower_bars(self.bars, self.clock, self.calendar.step, Interval.read(interval))
            self._slower[interval] = slower, Series(slower.bars, self.calendar, self._columns)
        return self._slower[interval]

    def function(self, feature: Feature) -> UsersFunction:
        series = self.slower(feature.interval)[1] if feature.interval else self
        return UsersFunction(feature, series.bars, self._columns)

    def values(self, feature: Feature) -> np.ndarray:
        """float64 [bars], NaN where too few bars came before."""
        if feature.is_function:
            values = self.function(feature).values()
        else:
            values = (self.slower(feature.interval)[1] if feature.interval else self)._of(feature)
        if feature.interval:
            values = self._once_closed(feature, values)
        else:
            _blank(values, self.bars.offsets, feature.history)
        if feature.rank:
            _blank(values, self.bars.offsets, rows_behind(feature, self.calendar))
            values = ranks(values, self.bars.time, self.bars.columns.get(MEMBERSHIP))
        return values

    def _of(self, feature: Feature) -> np.ndarray:
        formula, history, count = FEATURES[feature.name], feature.history, len(self.bars)
        inputs = [self.clock if n == "clock" else getattr(self.bars, n) for n in formula.inputs]
        size = max(BLOCK, 4 * history)
        if count <= size:
            return formula.compute(*inputs, **feature.parameters)
        values = np.empty(count)
        for start in range(0, count, size):
            rows = slice(max(start - history, 0), start + size)
            block = formula.compute(*(each[rows] for each in inputs), **feature.parameters)
            values[start : start + size] = block[start - rows.start :]
        return values

    def _once_closed(self, feature: Feature, values: np.ndarray) -> np.ndarray:
        assert feature.interval
        slower, bars = self.slower(feature.interval)[0], self.bars
        _blank(values, slower.bars.offsets, feature.history)
        allowed = rows_behind(feature, self.calendar)
        reach = np.arange(len(bars)) - slower.starts[np.maximum(slower.seen - feature.history, 0)]
        reach = reach.astype(np.float64)
        _blank(reach, bars.offsets, allowed)
        if (beyond := reach >= allowed).any():
            raise FeatureError(
                f"the feature {feature.label} needs more than its {allowed:,} earlier bars at "
                f"{iso_time(bars.time[beyond.argmax()])}: here {feature.interval} holds more bars "
                "than it did in training. Give bars of the same hours, or train on these",
                feature.of,
            )
        return np.append(values, np.nan)[slower.seen]


@compiled
def _blank(values: np.ndarray, offsets: np.ndarray, rows: int) -> None:
    """Each symbol's first rows."""
    for symbol in range(len(offsets) - 1):
        for t in range(offsets[symbol], min(offsets[symbol] + rows, offsets[symbol + 1])):
            values[t] = np.nan
