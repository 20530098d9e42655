"""When a series had rows in a policy's data, which tells a missing row from a closed market.

Nights and weekends repeat each week, and holidays each year. Every gap of the data itself passes.
"""

from collections import Counter
from datetime import date, timedelta
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import Field

from rllib_masked_trading.data.bars import (
    DAY,
    EPOCH,
    MEMBERSHIP,
    SAME_INTERVAL,
    Bars,
    within_symbol,
)
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK, wall_clock, whole_step
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.settings import Section

CLOCKS = ("UTC", "America/New_York", "Europe/London", "Australia/Sydney")  # by their summer times
SAMPLE = 100_003  # of the steps, from which the week's pattern is learned
MOST_BREAKS, MOST_GAPS = 100, 1000  # that are stored
IRREGULAR = 0.1  # with a larger share of steps outside the pattern, a gap proves little
YEAR, HOLIDAY_YEARS, LONGEST_HOLIDAY = 365 * DAY, 10, 10


class Timetable(Section):
    """Times are in microseconds, and are those at which rows begin."""

    step: int = Field(gt=0)
    span: tuple[int, int] = (0, 0)  # the data's first row and its last
    timezone: str = "UTC"  # whose clock the breaks keep to
    breaks: dict[int, int] = Field(default={})  # the usual wait after a row, by its time of week
    gaps: dict[int, int] = Field(default={})  # the next row, after those that waited longer
    slack: int = 0  # how much later than usual any row may be, where gaps were too many to list

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray, step: int) -> Self:
        """From the times on both sides of each step."""
        span = (int(before.min()), int(after.max())) if len(before) else (0, 0)
        long = np.flatnonzero(after - before > step)
        if not len(long):
            return cls(step=step, span=span)
        sample = np.random.default_rng(0).choice(len(before), min(len(before), SAMPLE), False)
        some = before[sample], after[sample]
        patterns = (
            cls(step=step, span=span, timezone=zone, breaks=_breaks(*some, step, zone))
            for zone in CLOCKS
        )
        table = min(patterns, key=lambda table: (some[1] > table.usual(some[0])).sum())
        late = after[long] - table.usual(before[long])
        if (late > 0).sum() > IRREGULAR * len(before):
            return table.model_copy(update={"slack": int(late.max())})
        odd = pd.DataFrame({"after": after[long], "late": late}, before[long])[late > 0]
        odd = odd.groupby(level=0).max().sort_values("late", ascending=False, kind="stable")
        slack = int(odd["late"].iloc[MOST_GAPS]) if len(odd) > MOST_GAPS else 0
        gaps = odd["after"][odd["late"] > slack].sort_index().to_dict()
        return table.model_copy(update={"gaps": gaps, "slack": slack})

    def usual(self, time: np.ndarray) -> np.ndarray:
        """When the row after each of these begins in an ordinary week."""
        if self.timezone == "UTC" and not self.breaks:
            return time + self.step
        clock = wall_clock(time, self.timezone)
        phases, at = np.unique((clock + TO_MONDAY) % WEEK, return_inverse=True)
        wait = np.array([self.breaks.get(p, self.step) for p in phases.tolist()], np.int64)[at]
        clocks_moved = wall_clock(time + wait, self.timezone) - (clock + wait)
        return time + wait - clocks_moved * ((wait > self.step) | (self.step >= DAY))

    def due(self, time: int, *, observed: bool = False) -> int:
        """The latest that the row after this one should begin; with `observed`, if a holiday that
        falls on a weekend also shuts the weekday beside it."""
        following = int(self.usual(np.array([time]))[0])
        if self.covers(time):
            return max(following + self.slack, self.gaps.get(time, following))
        for _ in range(LONGEST_HOLIDAY * bool(self.gaps)):
            day = self._date(following)
            if not self._holidays & (_recurrences(day) | (_stands_for(day) if observed else set())):
                break
            following = self._next_day(following)
        return following + self.slack

    def covers(self, time: int) -> bool:
        """Whether the data went on after this time, so that its gaps are known exactly."""
        return self.span[0] <= time < self.span[1]

    def may_be_closed(self, time: int, following: int) -> bool:
        """Whether this gap may be a holiday or a halt that the data could not foretell."""
        longest = max((after - before for before, after in self.gaps.items()), default=0)
        return not self.covers(time) and following - time <= longest + 2 * DAY * bool(longest)

    def _next_day(self, time: int) -> int:
        """The first usual row on a later date."""
        rows = time + self.step * np.arange(DAY // self.step + 1)
        following, today = self.usual(rows), wall_clock(rows[:1], self.timezone) // DAY
        return int(following[(wall_clock(following, self.timezone) // DAY > today).argmax()])

    def _date(self, time: int) -> date:
        clock = int(wall_clock(np.array([time]), self.timezone)[0])
        return (EPOCH + timedelta(microseconds=clock)).date()

    @cached_property
    def _holidays(self) -> set[tuple]:
        """The recurrences on which it was closed in most of the latest years."""
        since = max(self.span[0], self.span[1] - HOLIDAY_YEARS * YEAR)
        starts = np.array([time for time in self.gaps if time >= since], np.int64)
        closed = set()
        for start, missed in zip(starts.tolist(), self.usual(starts).tolist(), strict=True):
            first, reopened = self._date(missed), self._date(self.gaps[start])
            days = min(max((reopened - first).days, 1), LONGEST_HOLIDAY)
            closed |= {first + timedelta(day) for day in range(days)}
        counts = Counter(key for day in closed if day.weekday() < 5 for key in _recurrences(day))
        counts.update([key for day in closed for key in _stands_for(day) if key in counts])
        return {key for key, count in counts.items() if 2 * count > (self.span[1] - since) // YEAR}


class Listing(NamedTuple):
    """A book's name in the policy's data."""

    first: int  # its first bar as a member
    last: int | None  # and its last, if the others went on without it


class Timetables(Section):
    """What tells that a live request lacks something, or a market is shut. No decision reads it."""

    bars: Timetable | None = None  # unless the symbols' intervals differ
    context: dict[str, Timetable] = Field(default={})
    names: dict[str, Listing] = Field(default={})  # of a book
    with_volume: tuple[str, ...] = ()  # the symbols for which a bar with none may be a suspension


def find_timetables(dataset: Dataset, book: bool, one_interval: bool) -> Timetables:
    bars, step = dataset.bars, whole_step(dataset.interval)
    if book:  # it steps through every time at which a name has a bar
        times = np.unique(bars.time)
        steps = times[:-1], times[1:]
    else:
        same = within_symbol(bars.offsets)
        steps = bars.time[:-1][same], bars.time[1:][same]
    context = {
        name: Timetable.of(own.bars.time[:-1], own.bars.time[1:], own.timing.step)
        for name, own in bars.context.items()
        if name in dataset.spec.context
    }
    own = Timetable.of(*steps, step) if one_interval else None
    with_volume = tuple(s for i, s in enumerate(bars.symbols) if bars.volume[bars.rows(i)].any())
    names = _listings(bars, dataset.interval) if book else {}
    return Timetables(bars=own, context=context, names=names, with_volume=with_volume)


def _listings(bars: Bars, interval: int) -> dict[str, Listing]:
    listings, end = {}, bars.time.max()
    for i, symbol in enumerate(bars.symbols):
        time = bars.time[bars.rows(i)]
        if MEMBERSHIP in bars.columns:
            time = time[bars.columns[MEMBERSHIP][bars.rows(i)] != 0]
        if len(time):
            # A market that opens earlier in the day, or had a holiday, has not missed a bar.
            ended = time[-1] + interval / SAME_INTERVAL <= end
            if ended and bars.calendars and bars.calendars[i].among_others:
                ended = bars.calendars[i].following(time[-1:], interval)[0] <= end
            listings[symbol] = Listing(int(time[0]), int(time[-1]) if ended else None)
    return listings


def _breaks(before: np.ndarray, after: np.ndarray, step: int, timezone: str) -> dict[int, int]:
    clock = wall_clock(before, timezone)
    waits = pd.Series(wall_clock(after, timezone) - clock).groupby((clock + TO_MONDAY) % WEEK)
    usual = waits.quantile(0.5, interpolation="lower")
    breaks = usual[usual > step]
    return breaks.to_dict() if step < WEEK and len(breaks) <= MOST_BREAKS else {}


def _stands_for(day: date) -> set[tuple]:
    """A Monday may stand for the dates of its weekend, and a Friday for its Saturday's."""
    others = (day + timedelta(days) for days in {0: (-2, -1), 4: (1,)}.get(day.weekday(), ()))
    return {("date", other.month, other.day) for other in others}


def _recurrences(day: date) -> set[tuple]:
    """The ways in which a holiday comes again: on its date, on a weekday that is counted from the
    start or the end of its month, or with Easter."""
    stamp = pd.Timestamp(day)
    easter = pd.offsets.Easter().rollforward(pd.Timestamp(day.year, 1, 1))
    return {
        ("date", day.month, day.day),
        ("weekday", day.month, day.weekday(), (day.day - 1) // 7),
        ("weekday", day.month, day.weekday(), -1 - (stamp.days_in_month - day.day) // 7),
        ("easter", (stamp - easter).days),
    }
