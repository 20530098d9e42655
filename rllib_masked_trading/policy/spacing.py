"""Telling bars of another interval from the gaps that the policy's own bars have.

No single step proves anything: a weekend is a long one, and volume bars come in bursts. So a policy
records the longest runs of short and of long steps in its data, and only a run of over twice that
length is refused. Every window of the data itself therefore passes.
"""

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import Bars

SHORT, LONG = 0.75, 1.34  # of the interval; months and the days when clocks change lie between
MIN_LONG_RUN = 3  # a holiday next to a weekend makes two


@register_jitable
def _runs(time: np.ndarray, interval: int) -> tuple[int, int]:
    short = long = most_short = most_long = 0
    for t in range(1, len(time)):
        step = time[t] - time[t - 1]
        short = short + 1 if step < SHORT * interval else 0
        long = long + 1 if step > LONG * interval else 0
        most_short, most_long = max(most_short, short), max(most_long, long)
    return most_short, most_long


@compiled
def _longest_runs(time: np.ndarray, offsets: np.ndarray, interval: int) -> tuple[int, int]:
    most_short = most_long = 0
    for symbol in range(len(offsets) - 1):
        short, long = _runs(time[offsets[symbol] : offsets[symbol + 1]], interval)
        most_short, most_long = max(most_short, short), max(most_long, long)
    return most_short, most_long


def odd_runs(bars: Bars, interval: int) -> tuple[int, int]:
    """The most steps in a row, of any symbol, that are shorter than `interval`, and longer."""
    return _longest_runs(bars.time, bars.offsets, interval)


@compiled
def wrong_interval(time: np.ndarray, interval: int, short_seen: int, long_seen: int) -> bool:
    """Whether one symbol's rising times are finer or coarser than the policy's bars."""
    steps = len(time) - 1
    short, long = _runs(time, interval)
    finer = short > 2 * short_seen and 2 * (np.diff(time) < SHORT * interval).sum() >= steps
    coarser = long > 2 * long_seen and long == steps >= MIN_LONG_RUN
    return finer or coarser
