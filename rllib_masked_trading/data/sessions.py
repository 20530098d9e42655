"""An exchange's sessions as arrays, from `exchange_calendars`. Times are in microseconds, UTC."""

import difflib
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.clock import from_wall_clock, weekday
from rllib_masked_trading.errors import UserError

YEARS = (1800, 2200)  # within what the library's nanoseconds can hold
_HOURS = ["open", "break_start", "break_end", "close"]


class Sessions(NamedTuple):
    """A date is a number of days since 1970."""

    timezone: str
    known: tuple[int, int]  # the dates whose holidays are on record. Others have plain weeks
    first: int  # the date of row 0 of the next two, in which a holiday has the usual hours
    opens: np.ndarray
    closes: np.ndarray
    dates: np.ndarray  # of the sessions
    starts: np.ndarray  # of each stretch of trading, which a night or a lunch break ends
    ends: np.ndarray


def known_name(name: object) -> str:
    """As `exchange_calendars` spells it."""
    import exchange_calendars  # here and below, so that it costs nothing without a calendar

    names = {known.upper(): known for known in exchange_calendars.get_calendar_names()}
    if (text := str(name).strip().upper()) in names:
        return exchange_calendars.resolve_alias(names[text])
    near = [names[each] for each in difflib.get_close_matches(text, names)]
    raise ValueError(
        f"unknown calendar {name!r:.60}; use a name from exchange_calendars, such as "
        + ", ".join(near or ["XNYS", "XLON", "XTKS", "CMES", "24/7"])
    )


def zone_of(name: str) -> str:
    return sessions_around(name, np.array([date.today()], "M8[us]").view(np.int64)).timezone


def sessions_around(name: str, time: np.ndarray) -> Sessions:
    """For these times and some years beyond. By whole decades, since each table takes a while."""
    first, last = (int(t) // (365.2425 * DAY) + 1970 for t in (time.min(), time.max()))
    if first < YEARS[0] or last > YEARS[1]:
        raise UserError(f"data.calendar serves the years {YEARS[0]} to {YEARS[1]} only")
    return _sessions(name, int(first - 2) // 10 * 10, int(last + 5) // 10 * 10 + 10)


@lru_cache(128)
def _sessions(name: str, first_year: int, last_year: int) -> Sessions:
    import pandas as pd

    days = pd.date_range(str(first_year), str(last_year), unit="us")
    calendar = _calendar(name, days[0], days[-1])
    zone, dates = str(calendar.tz), days.asi8 // DAY
    schedule = calendar.schedule
    recorded = schedule.index.as_unit("us").asi8 // DAY
    hours = np.stack([pd.DatetimeIndex(schedule[key]).as_unit("us").asi8 for key in _HOURS], 1)
    hours[:, 1:3] = np.where(schedule[_HOURS[1:3]].isna(), hours[:, 3:], hours[:, 1:3])

    # Any other date keeps, on the wall clock, the hours of the last ordinary session before it.
    usual = np.flatnonzero(~schedule.index.isin(calendar.early_closes.union(calendar.late_opens)))
    like = usual[np.maximum(recorded[usual].searchsorted(dates) - 1, 0)]
    noon, its_noon = (from_wall_clock(d * DAY + DAY // 2, zone) for d in (dates, recorded[like]))
    table = hours[like] + (noon - its_noon)[:, None]
    inside = (recorded >= dates[0]) & (recorded <= dates[-1])
    table[recorded[inside] - dates[0]] = hours[inside]

    bounds = ((calendar.bound_min(), dates[0]), (calendar.bound_max(), dates[-1]))
    low, high = (int(own if bound is None else bound.value // 1000 // DAY) for bound, own in bounds)
    weekly = np.isin(weekday(dates * DAY), weekday(recorded[-30:] * DAY))
    is_session = np.isin(dates, recorded) | (weekly & ((dates < low) | (dates > high)))
    starts, ends = table[is_session].reshape(-1, 2).T
    starts, ends = starts[starts < ends], ends[starts < ends]
    paused = starts[1:] > ends[:-1]
    return Sessions(
        *(zone, (low, high), int(dates[0]), table[:, 0].copy(), table[:, 3].copy()),
        *(dates[is_session], starts[np.append(True, paused)], ends[np.append(paused, True)]),
    )


def _calendar(name: str, start: Any, end: Any) -> Any:
    """Between those dates, or as near to them as its records go."""
    import exchange_calendars
    import pandas as pd

    try:
        return exchange_calendars.get_calendar(name, start=start, end=end)
    except ValueError:
        plain, year = exchange_calendars.get_calendar(name), pd.DateOffset(years=1)
    low, high = plain.bound_min() or start - year, plain.bound_max() or end + year
    start, end = max(min(start, high - year), low), min(max(end, low + year), high)
    return exchange_calendars.get_calendar(name, start=start, end=end)
