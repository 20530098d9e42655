"""Holding bars to `data.calendar`, and finding the calendars that fit them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, PRICES, Bars, iso_time, symbol_intervals
from rllib_masked_trading.data.calendars import MarketCalendar, calendars_of, names_in
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK, wall_clock
from rllib_masked_trading.data.reading.cleaning.rows import Rows, and_more
from rllib_masked_trading.data.sessions import sessions_around
from rllib_masked_trading.data.settings import DataSettings

STRAY = 0.01  # the share of bars that may lie outside the sessions, since no record is perfect
FEW = 2  # that may in any case
# What `init` tries, in this order. Paris stands for Euronext, and Bombay for India's exchanges.
PROPOSED = (
    *("24/7", "XNYS", "XLON", "XETR", "XPAR", "XTKS", "XHKG", "XSHG", "XBOM", "XTSE", "XASX"),
    *("XSWX", "XSTO", "XMIL", "XMAD", "XTAI", "XSES", "BVMF", "XJSE", "CMES", "24/5"),
)
LATEST = 3 * 365 * DAY  # of a symbol's bars, by which the calendars are told apart
MISSING = 0.1  # the share of the trading time that may then have no bar


def _symbols(rows: Rows, settings: DataSettings) -> Iterator[tuple[slice, MarketCalendar, int]]:
    """Each one's rows, calendar and interval."""
    offsets, time = rows.offsets(), rows["time"]
    symbols = tuple(rows.symbols[code] for code in rows["symbol"][offsets[:-1]])
    unpriced: dict[str, Any] = dict.fromkeys((*PRICES, "volume"))
    intervals = symbol_intervals(Bars(symbols, offsets, time, **unpriced)).tolist()
    calendars = calendars_of(settings.calendar, settings.timezone, symbols)
    return zip(map(slice, offsets[:-1], offsets[1:]), calendars, intervals, strict=True)


def hold_to_calendars(rows: Rows, settings: DataSettings) -> str | None:
    """Of sorted rows. Returns why they do not fit, if they do not."""
    if not (settings.calendar and len(rows)):
        return None
    time, stray, problem = rows["time"].copy(), np.zeros(len(rows), bool), None
    for own, calendar, interval in _symbols(rows, settings):
        stray[own] = ~calendar.hours(time[own], interval).in_session
        if settings.off_calendar == "error" and not problem and not _few(stray[own]):
            where = rows.where(own.start + int(stray[own].argmax())) + and_more(stray[own])
            problem = f"{where}: {_misfit(time[own], stray[own], calendar, interval, settings)}"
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


def stamped_by_calendar(
    time: np.ndarray, calendar: MarketCalendar
) -> Literal["start", "end", None]:
    """Which end of its bar each of one symbol's times is, if only one of the two fits."""
    steps, counts = np.unique(np.diff(time := np.unique(time)), return_counts=True)
    if not len(steps):
        return None
    step = int(steps[counts.argmax()])
    starts, ends = (~calendar.hours(time - back, step).in_session for back in (0, step))
    if step >= DAY and not (wall_clock(time, calendar.timezone) % DAY).any():
        return None
    # Once a session is few of its minutes, so it is sessions that are counted.
    often = max(len(np.unique(time // DAY)) / 10, FEW)
    if (starts.sum() > often) == (ends.sum() > often):
        return None
    return "end" if starts.sum() > often else "start"


def _few(stray: np.ndarray) -> bool:
    return stray.sum() <= max(STRAY * len(stray), min(FEW, len(stray) // 2))


def _misfit(
    time: np.ndarray,
    stray: np.ndarray,
    calendar: MarketCalendar,
    interval: int,
    settings: DataSettings,
) -> str:
    problem = (
        f"{calendar.name} is closed at {iso_time(time[stray.argmax()])}, and for "
        f"{stray.mean():.0%} of this symbol's bars"
    )
    zone = sessions_around(calendar.name, time).timezone
    moved = _read_in(wall_clock(time, settings.timezone), zone)
    if interval < DAY and _few(~calendar.hours(moved, interval).in_session):
        return f"{problem}. They fit if their times are the exchange's: set data.timezone to {zone}"
    return (
        f"{problem}. Check data.calendar, data.timezone and data.stamped. For extended hours or "
        "filled-in holidays, set data.off_calendar to drop or keep"
    )


def _read_in(clock: np.ndarray, zone: str) -> np.ndarray:
    """Wall-clock times as instants, to within the hour in which the clocks change."""
    near = 2 * clock - wall_clock(clock, zone)
    return clock + near - wall_clock(near, zone)


class Proposal(NamedTuple):
    calendar: str | dict[str, str]
    timezone: str | None  # if times that carry none fit only as the exchange's


def propose(bars: Bars) -> Proposal | None:
    """For bars that were read with no calendar, if one fits every symbol."""
    found: dict[str, tuple[str, str | None]] = {}
    for i, interval in enumerate(symbol_intervals(bars).tolist()):
        # Those of the symbols before come first, so that a short history follows the others.
        likely = list(dict.fromkeys(found.values()))
        if not (best := _best(bars.time[bars.rows(i)], interval, bars.unnamed_zone, likely)):
            return None
        found[bars.symbols[i]] = best
    names, zones = (set(each) for each in zip(*found.values(), strict=True))
    if len(zones) > 1:
        return None
    by_symbol = {symbol: name for symbol, (name, _) in found.items()}
    return Proposal(by_symbol if len(names) > 1 else names.pop(), zones.pop())


def _best(
    time: np.ndarray, interval: int, unnamed_zone: str, likely: list[tuple[str, str | None]]
) -> tuple[str, str | None] | None:
    if interval > DAY or len(time) < 2 or iso_time(time[-1]) > "2200" or iso_time(time[0]) < "1800":
        return None
    best, least = None, (np.inf, np.inf)
    recent = time[time >= time[-1] - LATEST]
    weekends = ((recent + TO_MONDAY) % WEEK // DAY == 5).mean() > 2 * STRAY
    for name in dict.fromkeys([*(name for name, _ in likely), *PROPOSED]):
        if weekends != (name == "24/7"):
            continue
        zones: list[str | None] = [None]
        if unnamed_zone == NO_ZONE and interval < DAY:
            zones.append(sessions_around(name, recent).timezone)
        for zone in zones:
            own = _read_in(recent, zone) if zone else recent
            faults = _faults(MarketCalendar(name), own, interval, (name, zone) in likely)
            if faults and faults < least:
                whole = _read_in(time, zone) if zone else time
                if _few(~MarketCalendar(name).hours(whole, interval).in_session):
                    best, least = (name, zone), faults
            if least == (0, 0):
                return best
    return best


def _faults(
    calendar: MarketCalendar, time: np.ndarray, interval: int, likely: bool
) -> tuple[float, float] | None:
    """The shares of bars outside the sessions and of trading time with no bar; or None, if that is
    too much, or if the bars show nothing that is peculiar to this calendar."""
    opens, closes, traded = calendar.hours(time, interval)
    begun, ended = calendar.trading_time(np.stack([opens, closes]), interval)
    gaps = np.maximum(begun[1:] - ended[:-1], 0).sum()
    stray, missing = float((~traded).mean()), gaps / max(ended[-1] - begun[0], 1)
    if stray > STRAY or missing > MISSING:
        return None
    if interval < DAY:
        paused = closes[-1] - opens[0] > ended[-1] - begun[0] or calendar.name == "24/7"
        return (stray + missing, stray) if paused and time[-1] - time[0] > DAY else None
    weekdays = np.busday_count(*((time[[0, -1]] + DAY // 4) // DAY).astype("M8[D]")) + 1
    holidays = weekdays - (ended[-1] - begun[0])
    plain = calendar.name.startswith("24/") and len(time) > (250 if holidays == 0 else 14)
    shown = holidays >= FEW + 2 * (gaps + (~traded).sum()) or (plain and missing <= STRAY)
    return (stray + missing, stray) if shown or (likely and stray + missing <= STRAY) else None
