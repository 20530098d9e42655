"""When bars really open and close, by `data.calendar`. Times are in microseconds, UTC.

A bar holds the trading from its timestamp until one interval later. Of a day or longer, it holds
the sessions of its dates instead, if it is stamped at midnight or at a session's open.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, Bars
from rllib_masked_trading.data.clock import MONTHS, wall_clock, whole_step
from rllib_masked_trading.data.sessions import Sessions, known_name, sessions_around
from rllib_masked_trading.errors import UserError

OTHERS = "default"  # in a map by symbol, the key for all that it does not name

Setting = str | Mapping[str, str] | None


class Hours(NamedTuple):
    """Of bars. One that holds no trading is taken at its word."""

    opens: np.ndarray
    closes: np.ndarray
    in_session: np.ndarray


class MarketCalendar(NamedTuple):
    name: str
    timezone: str = "UTC"  # in which a date without a time was read
    among_others: bool = False  # so a daily bar is stamped at its open, which orders the markets

    def hours(self, time: np.ndarray, interval: int) -> Hours:
        table, end = sessions_around(self.name, time), time + interval
        first, last = table.ends.searchsorted(time, "right"), table.starts.searchsorted(end) - 1
        traded = first <= last
        opens = np.where(traded, np.maximum(table.starts[first], time), time)
        closes = np.where(traded, np.minimum(table.ends[last], end), end)
        if interval >= DAY:
            date, dated = self._dates(table, time)
            until = _later(date, interval)
            first, last = table.dates.searchsorted(date), table.dates.searchsorted(until) - 1
            held = first <= last
            first = np.where(held, table.dates[first], date) - table.first
            last = np.where(held, table.dates[last], until - 1) - table.first
            opens = np.where(dated, table.opens[first], opens)
            closes = np.where(dated, table.closes[last], closes)
            traded = np.where(dated, held, traded)
        return Hours(opens, closes, traded)

    def following(self, time: np.ndarray, interval: int) -> np.ndarray:
        """A timestamp for the bar after each. Bars that are counted from their session's open go on
        so after a pause, and others keep to the clock, as hourly ones do that begin at 09:00."""
        table, end = sessions_around(self.name, time), time + interval
        own, resumes = (table.starts[table.ends.searchsorted(t, "right")] for t in (time, end))
        early = np.where((time - own) % interval, (resumes - time) % interval, 0)
        stamps = np.where(resumes > end, resumes - early, end)
        if interval < DAY:
            return stamps
        date, dated = self._dates(table, time)
        date = _later(date, interval)
        if interval == DAY:
            date = table.dates[table.dates.searchsorted(date)]
        return np.where(dated, table.opens[date - table.first], stamps)

    def resumes(self, time: np.ndarray) -> np.ndarray:
        """The first moment of trading from each time on."""
        table = sessions_around(self.name, time)
        return np.maximum(table.starts[table.ends.searchsorted(time, "right")], time)

    def stamps(self, time: np.ndarray, interval: int) -> np.ndarray:
        """Dates cannot tell whose day ends first, so `among_others` they become the opens."""
        if not (self.among_others and interval == DAY and len(time)):
            return time
        table = sessions_around(self.name, time)
        date, dated = self._dates(table, time)
        return np.where(dated, table.opens[date - table.first], time)

    def trading_time(self, time: np.ndarray, interval: int) -> np.ndarray:
        """A clock that runs only while the market is open. For daily bars it counts sessions."""
        table = sessions_around(self.name, time)
        if interval >= DAY:
            return table.closes[table.dates - table.first].searchsorted(time, "right")
        lengths, at = table.ends - table.starts, table.ends.searchsorted(time, "right")
        return (np.cumsum(lengths) - lengths)[at] + np.maximum(time - table.starts[at], 0)

    def _dates(self, table: Sessions, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The date that each time names, and whether it names one."""
        row = table.opens.searchsorted(time)
        date, dated = row + table.first, table.opens[row] == time
        for zone in (table.timezone, "UTC", self.timezone):  # a later one overrules
            day, moment = np.divmod(wall_clock(time, zone), DAY)
            date, dated = np.where(moment, date, day), dated | (moment == 0)
        return date, dated


def _later(date: np.ndarray, interval: int) -> np.ndarray:
    if not (months := MONTHS.get(whole_step(interval))):
        return date + round(interval / DAY)
    month = date.view("M8[D]").astype("M8[M]")
    return date + ((month + months).astype("M8[D]") - month.astype("M8[D]")).view(np.int64)


def read_setting(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(symbol): known_name(name) for symbol, name in value.items()} or None
    return value if value is None else known_name(value)


def names_in(setting: Setting) -> set[str]:
    return {setting} if isinstance(setting, str) else set((setting or {}).values())


def calendars_of(
    setting: Setting, timezone: str, symbols: Iterable[str | None]
) -> tuple[MarketCalendar, ...]:
    """Each symbol's, by `data.calendar` and `data.timezone`; or none, without the former."""
    if not setting:
        return ()
    names = {OTHERS: setting} if isinstance(setting, str) else setting
    several, found = len(names_in(setting)) > 1, []
    for symbol in symbols:
        if not (name := names.get(symbol or "", names.get(OTHERS))):
            raise UserError(
                f"data.calendar has no calendar for {symbol!r:.60}; give it one, or give one to "
                f"`{OTHERS}`, which serves for all that are not named"
            )
        found.append(MarketCalendar(name, timezone, several))
    return tuple(found)


def by_calendar(
    bars: Bars, intervals: np.ndarray
) -> Iterator[tuple[MarketCalendar, int, np.ndarray]]:
    """Each calendar and interval of these bars, with a mask of its rows."""
    kinds = list(zip(bars.calendars, intervals.tolist(), strict=False))
    for kind in dict.fromkeys(kinds):
        rows = bars.by_row([own == kind for own in kinds])
        if rows.any():
            yield *kind, rows


def bar_hours(bars: Bars, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When each bar opens and closes, given each symbol's interval, with calendars or without."""
    closes = bars.time + bars.by_row(intervals)
    if not bars.calendars:
        return bars.time, closes
    opens = bars.time.copy()
    for calendar, interval, rows in by_calendar(bars, intervals):
        opens[rows], closes[rows], _ = calendar.hours(bars.time[rows], interval)
    return opens, closes


def step_closes(calendars: Collection[MarketCalendar], time: int, interval: int) -> int:
    """When a book's step is complete: every bar that has begun by its `time` has closed."""
    now = np.array([time])
    if _takes_turns(calendars, interval):
        return max(_sessions_at(calendar, time)[0] for calendar in set(calendars))
    each = [calendar.hours(now, interval) for calendar in set(calendars)]
    return max(int(own.closes[0]) for own in [own for own in each if own.in_session[0]] or each)


def next_step(calendars: Collection[MarketCalendar], time: int, interval: int) -> int:
    """A timestamp for a book's step after that of `time`."""
    if _takes_turns(calendars, interval):
        return min(_sessions_at(calendar, time)[1] for calendar in set(calendars))
    return min(int(own.following(np.array([time]), interval)[0]) for own in set(calendars))


def skips_a_step(
    calendars: Collection[MarketCalendar], last: int, time: int, interval: int
) -> bool:
    """Whether a market had a bar between these two."""
    if _takes_turns(calendars, interval):
        return next_step(calendars, last, interval) < time
    for calendar in set(calendars):
        pair = np.append(calendar.following(np.array([last]), interval), time)
        opens, closes, _ = calendar.hours(pair, interval)
        if closes[0] <= opens[1]:
            return True
    return False


def _takes_turns(calendars: Collection[MarketCalendar], interval: int) -> bool:
    return interval == DAY and len(set(calendars)) > 1


def _sessions_at(calendar: MarketCalendar, time: int) -> tuple[int, int]:
    """The close of the last session to have opened by `time`, and the open of the next."""
    table = sessions_around(calendar.name, np.array([time]))
    rows = table.dates - table.first
    at = table.opens[rows].searchsorted(time, "right")
    return int(table.closes[rows[at - 1]]), int(table.opens[rows[at]])
