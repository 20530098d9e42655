"""The calendars that fit bars which were read with none."""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, Bars, iso_time, symbol_intervals
from rllib_masked_trading.data.calendars import MarketCalendar
from rllib_masked_trading.data.clock import from_wall_clock, weekday
from rllib_masked_trading.data.reading.cleaning.trading_hours import FEW, STRAY, few
from rllib_masked_trading.data.sessions import sessions_around

# What `init` tries, in this order. Paris stands for Euronext, and Bombay for India's exchanges.
PROPOSED = (
    *("24/7", "XNYS", "XLON", "XETR", "XPAR", "XTKS", "XHKG", "XSHG", "XBOM", "XTSE", "XASX"),
    *("XSWX", "XSTO", "XMIL", "XMAD", "XTAI", "XSES", "BVMF", "XJSE", "CMES", "24/5"),
)
LATEST = 3 * 365 * DAY  # of a symbol's bars, by which the calendars are told apart
MISSING = 0.1  # the share of the trading time that may then have no bar


class Proposal(NamedTuple):
    calendar: str | dict[str, str]
    timezone: str | None  # if times that carry none fit only as the exchange's


def propose(bars: Bars) -> Proposal | None:
    """If one fits every symbol."""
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
    weekends = (weekday(recent) == 5).mean() > 2 * STRAY
    for name in dict.fromkeys([*(name for name, _ in likely), *PROPOSED]):
        if weekends != (name == "24/7"):
            continue
        zones: list[str | None] = [None]
        if unnamed_zone == NO_ZONE and interval < DAY:
            zones.append(sessions_around(name, recent).timezone)
        for zone in zones:
            own = from_wall_clock(recent, zone) if zone else recent
            faults = _faults(MarketCalendar(name), own, interval, (name, zone) in likely)
            if faults and faults < least:
                whole = from_wall_clock(time, zone) if zone else time
                if few(~MarketCalendar(name).hours(whole, interval).in_session):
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
