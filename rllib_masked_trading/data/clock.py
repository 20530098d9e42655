"""Lengths of time, and the exchange's wall clock."""

import re
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, UNITS, Bars, bar_interval
from rllib_masked_trading.errors import UserError

SECOND, MINUTE, HOUR, WEEK = UNITS["s"], UNITS["m"], UNITS["h"], 7 * DAY
LONGEST = 36_600 * DAY
MONTHS = {31 * DAY: 1, 92 * DAY: 3, 366 * DAY: 12}  # by their longest
TO_MONDAY = 3 * DAY  # 1970 began on a Thursday
_UNITS = UNITS | {"min": MINUTE, "w": WEEK, "H": HOUR, "D": DAY, "W": WEEK}
_PART = re.compile(rf"(\d{{1,9}}) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))}) ?")


def wall_clock(time: np.ndarray, timezone: str) -> np.ndarray:
    """Microseconds since 1970 as the clocks of that zone show them."""
    if timezone == "UTC":
        return time
    import pandas as pd  # here, so that settings are read without it

    instants = pd.DatetimeIndex(time.view("M8[us]"), tz="UTC")
    return instants.tz_convert(timezone).tz_localize(None).asi8


def from_wall_clock(clock: np.ndarray, timezone: str) -> np.ndarray:
    """The inverse, to within the hour in which the clocks change."""
    near = 2 * clock - wall_clock(clock, timezone)
    return clock + near - wall_clock(near, timezone)


def weekday(clock: np.ndarray) -> np.ndarray:
    """From 0 for Monday."""
    return (clock + TO_MONDAY) % WEEK // DAY


def check_zone(bars: Bars, timezone: str | None, *, by_hour: bool, by_day: bool) -> None:
    """Refuse rules that would run on another clock than the one in which the source was written.
    `timezone` is theirs, or None if nothing set it."""
    if not bars.unnamed_zone or (step := bar_interval(bars)) >= DAY:
        return
    if bars.unnamed_zone == NO_ZONE:
        if timezone not in (None, "UTC") and (by_hour or by_day):
            raise UserError(
                f"the rules keep the time of {timezone}, and the bars' times have no zone. Set "
                "data.timezone to the zone that they are in, even if that is UTC"
            )
        return
    cuts_a_session = (np.diff(bars.time) == step) & (np.diff(bars.time // DAY) == 1)
    if timezone is None and (by_hour or (by_day and cuts_a_session.any())):
        raise UserError(
            f"the bars' times are written in {bars.unnamed_zone}, and the rules' hours and days "
            "have no zone. Set rules.timezone, such as America/New_York, even if it is UTC"
        )


def read_duration(text: object) -> int:
    """`90m` or `1d 12h`, in microseconds."""
    if text in (0, "0") and text is not False:
        return 0
    if isinstance(text, str) and text and not _PART.sub("", text):
        length = sum(int(count) * _UNITS[unit] for count, unit in _PART.findall(text))
        if length <= LONGEST:
            return length
    raise ValueError(f"{text!r:.60} is not a length of time, written like 30m, 4h, 1d or 1w")


def whole_step(step: int) -> int:
    """Months, quarters and years differ in length, and count as their longest."""
    return next((length for length in MONTHS if 0.9 * length <= step <= length), step)


class Interval(NamedTuple):
    """Of slower bars. They begin at midnight, on Monday or on the first of a month."""

    length: int  # microseconds; for months, the longest
    months: int = 0

    @classmethod
    def read(cls, text: object) -> Self:
        if found := re.fullmatch(r"(1|2|3|4|6|12)mo", str(text)):
            return cls(int(found[1]) * 31 * DAY, int(found[1]))
        try:
            length = read_duration(text)
        except ValueError:
            length = 0
        if not length or (DAY % length and length % DAY):
            raise ValueError(
                f"{text!r:.60} is not an interval; give a length that divides a day (15m, 4h), "
                "or days, weeks or months (1d, 1w, 1mo)"
            )
        return cls(length)

    def number(self, clock: np.ndarray) -> np.ndarray:
        """Of the slower bar that each wall-clock time falls in."""
        if self.months:
            return clock.view("M8[us]").astype("M8[M]").view(np.int64) // self.months
        return (clock + TO_MONDAY) // self.length
