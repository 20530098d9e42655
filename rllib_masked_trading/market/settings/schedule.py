"""The windows of `rules.flat_during`, on the exchange's wall clock and in microseconds."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, EPOCH, UNITS
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
ONCE = 2**62  # the period of a window with dates, which no clock lives to see again


class TimeRange(NamedTuple):
    """From `start` up to `end`, and again after every `period`."""

    start: int
    end: int
    period: int

    def next_start(self, clock: np.ndarray) -> np.ndarray:
        """Of its first occurrence that has not ended at each time."""
        return self.start + ((clock - self.end) // self.period + 1) * self.period

    def within(self, hours: Sequence[str] | None) -> "TimeRange":
        """If it starts outside the trading hours, the same from their last close."""
        if not hours:
            return self
        opens, closes = (minute_of_day(text) * UNITS["m"] for text in hours)
        shut_for = (self.start - closes) % DAY
        is_shut = shut_for <= (opens - closes) % DAY
        return self._replace(start=self.start - shut_for * is_shut)


def minute_of_day(clock: str) -> int:
    match = re.fullmatch(r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)", clock)
    if not match:
        raise ValueError(f"write a time of day as HH:MM, not {clock!r}")
    return int(match[1]) * 60 + int(match[2])


@lru_cache(4096)
def read_window(start: str, end: str) -> TimeRange:
    (first, period), (last, other) = _moment(start), _moment(end)
    if period != other:
        raise ValueError(f"give both {start!r} and {end!r} a weekday, or a date, or neither")
    if first == last or (period == ONCE and last < first):
        raise ValueError(f"the window from {start!r} to {end!r} must end after it starts")
    return TimeRange(first, first + ((last - first) % period or period), period)


def _moment(text: str) -> tuple[int, int]:
    """When it first comes, and how often."""
    day, _, clock = text.strip().rpartition(" ")
    time, day = minute_of_day(clock) * UNITS["m"], day.strip().lower()
    if not day:
        return time, DAY
    for number, name in enumerate(WEEKDAYS):
        if len(day) >= 3 and name.startswith(day):
            return number * DAY - TO_MONDAY + time, WEEK
    try:
        return (date.fromisoformat(day) - EPOCH.date()).days * DAY + time, ONCE
    except ValueError:
        raise ValueError(
            f"write a time as 20:00, Fri 20:00 or 2024-11-29 13:00, not {text!r:.60}"
        ) from None


def next_start(windows: Sequence[TimeRange], clock: np.ndarray) -> np.ndarray:
    """Of any window that has not ended at each time. Inside one, it is no later than that time."""
    result = windows[0].next_start(clock)
    for window in windows[1:]:
        np.minimum(result, window.next_start(clock), out=result)
    return result
