"""Whether a column knows returns that came after the close at which its value first appeared.

A day's return, joined to that day's hourly bars, hardly correlates with the next bar, and gives
away the rest of the day. So each new value is set against the returns over the column's own span,
and over other stretches. Their lengths are fixed beforehand: the bars until an honest indicator
next changes are chosen by the returns themselves, and would make it look like a leak.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars, bar_interval, within_symbol

# As `data.trusted_columns` names the levels that are asked for, and what a symbol sees of the rest.
TARGETS, OTHERS = "target", "other_symbols"
SUSPICIOUS = 0.35  # rank correlation; real predictors stay far below it
BEYOND_CHANCE, BEYOND_LIMIT = 4.5, 2.0  # standard errors from 0, and from the honest limit
SAMPLE = 5000  # new values, enough to measure a correlation to within 0.015
MIN_STRETCHES = 8  # that do not overlap
SLOW = 4  # bars, from which momentum is the sign of a slow drift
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
        whole = np.stack([bars.offsets[:-1], bars.offsets[1:] - 1], axis=1)
        periods = whole if periods is None else periods
        self._bars, self._interval = bars, bar_interval(bars)
        self._first, self._last = periods[periods[:, 0] >= 0].T
        self._returns = np.diff(np.log(bars.close)) * within_symbol(bars.offsets)
        self._momentum = cache(partial(_momentum, bars, self._interval, self._first, self._last))
        self._momentum_of_all = cache(partial(_momentum, bars, self._interval, *whole.T))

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
        rarity = np.isfinite(values).sum() / len(changes)
        for stretch in _stretches(int(np.median(rows - earlier)), int(room.max())):
            fits = room >= stretch.after + stretch.length
            start = rows[fits] + stretch.after
            future = _ranks(close[start + stretch.length] / close[start])
            found = max(abs(_correlation(view[fits], future)) for view in views)
            if found > SUSPICIOUS and self._beyond_doubt(found, start, stretch.length, rarity):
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

    def _beyond_doubt(
        self, correlation: float, rows: np.ndarray, length: int, rarity: float
    ) -> bool:
        # Stretches that overlap count once, and so do those of symbols that may move together.
        periods = self._bars.time[rows] // self._interval // length
        count = min(len(np.unique(rows // length)), len(np.unique(periods)))
        if count < MIN_STRETCHES:
            return False
        error = math.sqrt(1.06 / (count - 3))  # of Fisher's z, for a rank correlation
        found, limit = _fisher(correlation), _fisher(self._limit(length, rarity))
        return found > max(BEYOND_CHANCE * error, limit + BEYOND_LIMIT * error)

    def _limit(self, length: int, rarity: float) -> float:
        """The most that an honest column may correlate with returns over `length` bars.

        A real drift shows in the prices: one stretch's return correlates with the next by about
        the share of their variance that it explains. A leak leaves no such trace.

        A value that changes at one bar in `rarity` can wait until a slow drift is at its strongest,
        where its square is about 2 ln(rarity) times the usual. Only a drift that is beyond chance
        is magnified so.
        """
        explained = max(abs(self._momentum(bars)[0]) for bars in (1, length))
        slow = [self._momentum_of_all(max(2 * length >> half, SLOW)) for half in range(5)]
        sure = max(0, *(found - BEYOND_LIMIT * error for found, error in slow))
        strongest = sure * 2 * math.log(rarity)
        explained = max(explained, strongest / (strongest + 1 - sure + 1e-12))
        return math.sqrt(explained + (1 - explained) * SUSPICIOUS**2)


def _momentum(
    bars: Bars, interval: int, first: np.ndarray, last: np.ndarray, length: int
) -> tuple[float, float]:
    """The correlation of successive returns over `length` bars, and its standard error."""
    ends = np.cumsum(np.maximum(last - first + 1 - 2 * length, 0))
    drawn = np.arange(ends[-1])
    if ends[-1] > SAMPLE:
        drawn = np.random.default_rng(0).integers(ends[-1], size=SAMPLE)
    owner = np.searchsorted(ends, drawn, "right")
    rows, close = last[owner] - length + 1 - (ends[owner] - drawn), bars.close
    past, future = (_ranks(close[end] / close[end - length]) for end in (rows, rows + length))
    found = _correlation(past, future)
    # Pairs of about the same time count as one.
    times, when = np.unique(bars.time[rows] // interval // (2 * length), return_inverse=True)
    if not found or len(times) < MIN_STRETCHES:
        return found, 1.0
    products = (past - past.mean()) * (future - future.mean()) / (past.std() * future.std())
    return found, float(np.linalg.norm(np.bincount(when, products - found))) / len(rows)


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
