"""Holding bars to `data.calendar`."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, Bars, iso_time, symbol_intervals
from rllib_masked_trading.data.calendars import MarketCalendar, calendars_of, names_in
from rllib_masked_trading.data.clock import from_wall_clock, wall_clock
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.formats.cells import and_more
from rllib_masked_trading.data.sessions import sessions_around
from rllib_masked_trading.data.settings import DataSettings

STRAY = 0.01  # the share of bars that may lie outside the sessions, since no record is perfect
FEW = 2  # that may in any case


def hold_to_calendars(rows: Rows, settings: DataSettings) -> str | None:
    """Of sorted rows. Returns why they do not fit, if they do not."""
    if not (settings.calendar and len(rows)):
        return None
    time, stray, problem = rows["time"].copy(), np.zeros(len(rows), bool), None
    bars = rows.bars()
    calendars = calendars_of(settings.calendar, settings.timezone, bars.symbols)
    intervals = symbol_intervals(bars).tolist()
    for own, calendar, interval in zip(rows.by_symbol(), calendars, intervals, strict=True):
        stray[own] = ~calendar.hours(time[own], interval).in_session
        if settings.off_calendar == "error" and not problem and not few(stray[own]):
            where = rows.where(own.start + int(stray[own].argmax())) + and_more(stray[own])
            problem = f"{where}: {_misfit(time[own], stray[own], calendar, interval)}"
        low, high = sessions_around(calendar.name, time[own]).known
        if time[own][0] < (low - 1) * DAY or time[own][-1] >= (high + 1) * DAY:
            rows.notes.append(
                f"data.calendar: warning: the holidays of {calendar.name} are on record from "
                f"{iso_time(low * DAY)[:10]} to {iso_time(high * DAY)[:10]}, and other dates are "
                "taken to have none. A later exchange_calendars may know more"
            )
        time[own] = calendar.stamps(time[own], interval)
    rows.note(time != rows["time"], "stamped at its session's open, which orders the markets")
    rows.fields["time"] = time
    if settings.off_calendar == "drop":
        rows.drop(stray, "being outside the sessions of data.calendar")
    elif not problem:
        rows.note(stray, "kept, though outside the sessions of data.calendar")
    return problem


def with_calendars(bars: Bars, settings: DataSettings) -> Bars:
    """One calendar names the rules' zone, and bars that fit it are in the right one."""
    calendars = calendars_of(settings.calendar, settings.timezone, bars.symbols)
    unchecked = bars.unnamed_zone == NO_ZONE and settings.off_calendar != "error"
    settled = len(names_in(settings.calendar)) == 1 and not unchecked
    return replace(bars, calendars=calendars, unnamed_zone="" if settled else bars.unnamed_zone)


def few(stray: np.ndarray) -> bool:
    return stray.sum() <= max(STRAY * len(stray), min(FEW, len(stray) // 2))


def _misfit(time: np.ndarray, stray: np.ndarray, calendar: MarketCalendar, interval: int) -> str:
    problem = (
        f"{calendar.name} is closed at {iso_time(time[stray.argmax()])}, and for "
        f"{stray.mean():.0%} of this symbol's bars"
    )
    zone = sessions_around(calendar.name, time).timezone
    moved = from_wall_clock(wall_clock(time, calendar.timezone), zone)
    if interval < DAY and few(~calendar.hours(moved, interval).in_session):
        return f"{problem}. They fit if their times are the exchange's: set data.timezone to {zone}"
    return (
        f"{problem}. Check data.calendar, data.timezone and data.stamped. For extended hours or "
        "filled-in holidays, set data.off_calendar to drop or keep"
    )
