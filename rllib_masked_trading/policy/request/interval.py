"""Which bar interval a request's bars have, of those that the policy was trained on.

No single step proves anything: a weekend is a long one, and volume bars come in bursts. So a policy
records the longest runs of short and of long steps in its data, and only a run of over twice that
length is refused. Every window of the data itself therefore passes.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.data.bars import DAY, Bars, duration, symbol_intervals
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.settings import Section

SHORT, LONG = 0.75, 1.34  # of the interval; months and the days when clocks change lie between
MIN_LONG_RUN = 3  # a holiday next to a weekend makes two
SHOWN = 5  # intervals in a message


class Spacing(Section):
    """A bar interval, and the symbols that have it."""

    interval: int = Field(gt=0)  # microseconds
    odd_runs: tuple[int, int]  # the most steps in a row that were shorter than it, and longer
    symbols: tuple[str, ...] = ()


def find_spacings(bars: Bars) -> tuple[Spacing, ...]:
    """Finest first."""
    intervals, spacings = symbol_intervals(bars), []
    for interval in np.unique(intervals).tolist():
        symbols = np.flatnonzero(intervals == interval)
        runs = _longest_runs(bars.time, bars.offsets, symbols, interval)
        names = tuple(bars.symbols[symbol] for symbol in symbols)
        spacings.append(Spacing(interval=interval, odd_runs=runs, symbols=names))
    return tuple(spacings)


class Intervals:
    """Tells a request's interval. It has to be certain only if the rules `need_clock`."""

    def __init__(self, spacings: Sequence[Spacing], need_clock: bool) -> None:
        self._spacings, self._need_clock = spacings, need_clock
        self._of_symbol = {name: spacing for spacing in spacings for name in spacing.symbols}

    def of(self, time: np.ndarray, symbol: str | None, stated: int | None) -> int:
        """The `stated` interval, else that of the policy's own `symbol`, else the one that fits."""
        own = self._of_symbol.get(symbol or "")
        if stated:
            nearest = min(self._spacings, key=lambda s: abs(np.log(s.interval / stated)))
            if not (_fits(time, nearest) and _fits(time, nearest, stated)):
                raise InputError(
                    "interval_seconds",
                    f"{duration(stated)} fits neither these bars nor the policy's, which were "
                    f"{self._known} apart",
                )
            return stated
        if own and _fits(time, own):
            return own.interval
        fitting = [spacing.interval for spacing in self._spacings if _fits(time, spacing)]
        if not fitting:
            raise InputError(
                "bars.timestamp",
                f"these bars are {duration(_typical_step(time))} apart, but the policy's bar "
                f"interval is {self._known}",
            )
        if len(fitting) > 1 and self._need_clock:
            raise InputError(
                "interval_seconds",
                f"is needed: the policy knows bars {self._known} apart, these could be either, "
                "and its rules depend on when a bar ends. Or name one of its own symbols",
            )
        # Format 1 gave daily and intraday symbols one interval, under which no daily rule binds.
        if fitting[0] >= DAY and len(time) > 1 and (step := _typical_step(time)) <= DAY // 4:
            return step
        return fitting[0]

    @property
    def _known(self) -> str:
        return " or ".join(duration(spacing.interval) for spacing in self._spacings[:SHOWN])


def _typical_step(time: np.ndarray) -> int:
    return sorted((time[1:] - time[:-1]).tolist())[(len(time) - 2) // 2]


def _fits(time: np.ndarray, spacing: Spacing, interval: int = 0) -> bool:
    return not _wrong_interval(time, interval or spacing.interval, *spacing.odd_runs)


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
