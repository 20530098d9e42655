"""Slower bars, built from a series' own, and seen only once they have closed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.clock import Interval


class Slower(NamedTuple):
    bars: Bars  # a symbol's first and last may be partial
    starts: np.ndarray  # [slower bars]: the first row of each
    seen: np.ndarray  # [rows]: the last slower bar that has closed with this row or before, or -1

    @property
    def most_rows(self) -> int:
        return int(np.diff(self.starts, append=len(self.seen)).max())


def slower_bars(bars: Bars, clock: np.ndarray, step: int, interval: Interval) -> Slower:
    """A bar counts where it begins on the `clock`, and lasts `step`.

    A slower bar closes with the bar that reaches its end. If none does, as when a market shuts
    before midnight, that is only known once the next has begun.
    """
    number = interval.number(clock)
    closes = interval.number(clock + step) != number
    # When clocks go back, an hour comes twice. What has been seen as closed must stay so.
    opens = np.append(True, closes[:-1] | (number[1:] != number[:-1]))
    opens[bars.offsets[:-1]] = True
    starts, own = np.flatnonzero(opens), np.cumsum(opens) - 1
    ends = np.append(starts[1:], len(bars)) - 1
    offsets = np.append(own[bars.offsets[:-1]], len(starts))
    seen = own - ~closes
    seen[seen < bars.by_row(offsets[:-1])] = -1
    slower = replace(
        bars,
        offsets=offsets,
        time=bars.time[starts],
        open=bars.open[starts],
        high=np.maximum.reduceat(bars.high, starts),
        low=np.minimum.reduceat(bars.low, starts),
        close=bars.close[ends],
        volume=np.bincount(own, bars.volume),
        columns={name: values[ends] for name, values in bars.columns.items()},
        held={"close": bars.contract_close[ends]},
    )
    return Slower(slower, starts, seen)
