"""Whether a column knows returns that came after the close at which its value first appeared.

A day's return, joined to that day's hourly bars, hardly correlates with the next bar, and gives
away the rest of the day. So each new value is set against the returns over the column's own span,
and over other stretches. Their lengths are fixed beforehand: the bars until an honest indicator
next changes are chosen by the returns themselves, and would make it look like a leak.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars, bar_interval, within_symbol

TARGETS = "target"  # the levels that are asked for, as `data.trusted_columns` names them
SUSPICIOUS = 0.35  # rank correlation; real predictors stay far below it
BEYOND_CHANCE, BEYOND_LIMIT = 4.5, 2.0  # standard errors from 0, and from the honest limit
SAMPLE = 5000  # new values, enough to measure a correlation to within 0.015
MIN_STRETCHES = 8  # that do not overlap
SPANS_AHEAD = 8  # a value may have been joined this many spans too early


class Stretch(NamedTuple):
    """The return from the close `after` bars later, over the next `length` bars."""

    after: int
    length: int


class Leak(NamedTuple):
    correlation: float  # absolute
    stretch: Stretch

    def __str__(self) -> str:
        after, length = self.stretch
        what = "the next return" if length == 1 else f"the return of the next {length:,} bars"
        if after:
            bars = (
                f"bar {after + 1:,}" if length == 1 else f"bars {after + 1:,} to {after + length:,}"
            )
            what = f"the return of {bars} ahead"
        return f"predicts {what} suspiciously well (rank correlation {self.correlation:.2f})"


class LeakTest:
    """Of columns on the same bars. `periods` is `[symbols, 2]`, first and last rows to look at."""

    def __init__(self, bars: Bars, periods: np.ndarray | None = None) -> None:
        if periods is None:
            periods = np.stack([bars.offsets[:-1], bars.offsets[1:] - 1], axis=1)
        self._bars, self._interval = bars, bar_interval(bars)
        self._first, self._last = periods[periods[:, 0] >= 0].T
        self._returns = np.diff(np.log(bars.close)) * within_symbol(bars.offsets)
        self._limits: dict[int, float] = {}

    def find(self, values: np.ndarray) -> Leak | None:
        """The strongest sign that `values` (float [bars], NaN if unknown) see the future."""
        changes = _changes(values, self._returns)
        leaks = (leak for rows in changes for leak in self._leaks(values, rows))
        return max(leaks, default=None)

    def _leaks(self, values: np.ndarray, changes: np.ndarray) -> Iterator[Leak]:
        rows, earlier = self._sample(changes)
        if len(rows) < MIN_STRETCHES:
            return
        close, room = self._bars.close, self._last[self._owner(rows)] - rows
        views = [_ranks(view) for view in _views(values, close, rows, earlier)]
        for stretch in _stretches(int(np.median(rows - earlier)), int(room.max())):
            fits = room >= stretch.after + stretch.length
            start = rows[fits] + stretch.after
            future = _ranks(close[start + stretch.length] / close[start])
            found = max(abs(_correlation(view[fits], future)) for view in views)
            if found > SUSPICIOUS and self._beyond_doubt(found, start, stretch.length):
                yield Leak(found, stretch)

    def _owner(self, rows: np.ndarray) -> np.ndarray:
        """The last period to start at or before each row, or -1."""
        return np.searchsorted(self._first, rows, "right") - 1

    def _sample(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some of the `rows` that lie in the periods, and the one before each."""
        owner = self._owner(rows)
        inside = (rows > self._first[owner]) & (rows < self._last[owner])
        rows, owner = rows[inside], owner[inside]
        pairs = np.flatnonzero(np.diff(owner) == 0)
        if len(pairs) > SAMPLE:  # at random: a stride could fall on one hour of the day
            pairs = np.sort(np.random.default_rng(0).choice(pairs, SAMPLE, replace=False))
        return rows[pairs + 1], rows[pairs]

    def _beyond_doubt(self, correlation: float, rows: np.ndarray, length: int) -> bool:
        # Stretches that overlap count once, and so do those of symbols that may move together.
        periods = self._bars.time[rows] // self._interval // length
        count = min(len(np.unique(rows // length)), len(np.unique(periods)))
        if count < MIN_STRETCHES:
            return False
        error = math.sqrt(1.06 / (count - 3))  # of Fisher's z, for a rank correlation
        found, limit = _fisher(correlation), _fisher(max(self._limit(1), self._limit(length)))
        return found > max(BEYOND_CHANCE * error, limit + BEYOND_LIMIT * error)

    def _limit(self, length: int) -> float:
        """The most that an honest column may correlate with returns over `length` bars.

        A real drift shows in the prices: one stretch's return correlates with the next by about
        the share of their variance that it explains. A leak leaves no such trace.
        """
        if length not in self._limits:
            ends = np.cumsum(np.maximum(self._last - self._first + 1 - 2 * length, 0))
            drawn = np.arange(ends[-1])
            if ends[-1] > SAMPLE:
                drawn = np.random.default_rng(0).integers(ends[-1], size=SAMPLE)
            owner = np.searchsorted(ends, drawn, "right")
            rows, close = self._last[owner] - length + 1 - (ends[owner] - drawn), self._bars.close
            past, future = close[rows] / close[rows - length], close[rows + length] / close[rows]
            explained = abs(_correlation(_ranks(past), _ranks(future)))
            self._limits[length] = math.sqrt(explained + (1 - explained) * SUSPICIOUS**2)
        return self._limits[length]


def _changes(values: np.ndarray, returns: np.ndarray) -> Iterator[np.ndarray]:
    """The rows at which a value first appears.

    A day's return over a running volatility, or the day's high over each close, changes with every
    bar, and yet has news once a day. So if a few steps make up most of the movement that the bar's
    own return does not explain, those rows follow by themselves.
    """
    with np.errstate(invalid="ignore"):
        moves = np.diff(values)
    rows = np.flatnonzero(np.isfinite(moves) & (moves != 0))
    yield rows + 1
    moves, returns = moves[rows], returns[rows]
    news = (moves - returns * (moves @ returns) / (returns @ returns or 1)) ** 2
    steps = news * len(news) > news.sum()
    if steps.sum() < len(news) / 8 and news[steps].sum() > 0.8 * news.sum():
        yield rows[steps] + 1


def _views(
    values: np.ndarray, close: np.ndarray, rows: np.ndarray, earlier: np.ndarray
) -> Iterator[np.ndarray]:
    """A return tells by its value, a price by its change or its distance from the close, and a
    moving average by the change in its slope."""
    change = values[rows] - values[rows - 1]
    yield values[rows]
    yield change
    yield change - (values[earlier] - values[earlier - 1])
    distance = values[rows] / close[rows] - 1
    if np.median(np.abs(distance)) < 0.5:
        yield distance


def _stretches(span: int, room: int) -> list[Stretch]:
    """The span, each power of two, and the spans that follow, as far as they fit in `room`."""
    lengths = sorted({span, *(2**power for power in range(room.bit_length()))})
    stretches = [Stretch(0, length) for length in lengths]
    stretches += [Stretch(span * ahead, span) for ahead in range(1, SPANS_AHEAD + 1)]
    return [stretch for stretch in stretches if sum(stretch) <= room]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    if len(a) < MIN_STRETCHES:
        return 0.0
    a, b = a - a.mean(), b - b.mean()
    spread = math.sqrt((a @ a) * (b @ b))
    return float(a @ b) / spread if spread else 0.0


def _fisher(correlation: float) -> float:
    return math.atanh(min(correlation, 0.999))
