"""How far apart the bars of a policy's data were, and whether others are the same.

No single step proves anything: a weekend is a long one, and volume bars come in bursts. So a policy
records the longest runs of short and of long steps in its data, and only a run of over twice that
length is refused. Every window of the data itself therefore passes.
"""

import numpy as np
from pydantic import Field

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.data.bars import Bars, symbol_intervals
from rllib_masked_trading.settings import Section

SHORT, LONG = 0.75, 1.34  # of the interval; months and the days when clocks change lie between
MIN_LONG_RUN = 3  # a holiday next to a weekend makes two


class Spacing(Section):
    """A bar interval, and the symbols that have it."""

    interval: int = Field(gt=0)  # microseconds
    odd_runs: tuple[int, int]  # the most steps in a row that were shorter than it, and longer
    symbols: tuple[str, ...] = ()

    def fits(self, time: np.ndarray, interval: int = 0) -> bool:
        return not _wrong_interval(time, interval or self.interval, *self.odd_runs)


def find_spacings(bars: Bars) -> tuple[Spacing, ...]:
    """Finest first."""
    intervals, spacings = symbol_intervals(bars), []
    for interval in np.unique(intervals).tolist():
        symbols = np.flatnonzero(intervals == interval)
        runs = _longest_runs(bars.time, bars.offsets, symbols, interval)
        names = tuple(bars.symbols[symbol] for symbol in symbols)
        spacings.append(Spacing(interval=interval, odd_runs=runs, symbols=names))
    return tuple(spacings)


@inlined
def _runs(time: np.ndarray, interval: int) -> tuple[int, int]:
    short = long = most_short = most_long = 0
    for t in range(1, len(time)):
        step = time[t] - time[t - 1]
        short = short + 1 if step < SHORT * interval else 0
        long = long + 1 if step > LONG * interval else 0
        most_short, most_long = max(most_short, short), max(most_long, long)
    return most_short, most_long


@compiled
def _longest_runs(
    time: np.ndarray, offsets: np.ndarray, symbols: np.ndarray, interval: int
) -> tuple[int, int]:
    most_short = most_long = 0
    for symbol in symbols:
        short, long = _runs(time[offsets[symbol] : offsets[symbol + 1]], interval)
        most_short, most_long = max(most_short, short), max(most_long, long)
    return most_short, most_long


@compiled
def _wrong_interval(time: np.ndarray, interval: int, short_seen: int, long_seen: int) -> bool:
    """Whether one symbol's rising times are finer or coarser than the policy's bars."""
    steps = len(time) - 1
    short, long = _runs(time, interval)
    finer = short > 2 * short_seen and 2 * (np.diff(time) < SHORT * interval).sum() >= steps
    coarser = long > 2 * long_seen and long == steps >= MIN_LONG_RUN
    return finer or coarser
