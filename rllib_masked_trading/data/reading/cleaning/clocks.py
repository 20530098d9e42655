"""Series that are used together must be on one clock, or one of them shows the other's future."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, Bars, bar_interval
from rllib_masked_trading.data.calendars import calendars_of
from rllib_masked_trading.data.clock import HOUR, wall_clock, weekday
from rllib_masked_trading.data.reading.cleaning import selection
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.times import ends
from rllib_masked_trading.data.reading.times.stamps import DATES, KNOWN_ZONE, Clock
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

CLOSING_HOURS = (15 * HOUR, 22 * HOUR)  # of most exchanges, on their own clocks or in UTC
_SAY_WHICH = "Set data.stamped to end, or to start"


def settle_stamps(rows: Rows, settings: DataSettings) -> None:
    """Move back the times that the sessions show to be ends. `rows` are sorted."""
    if settings.reader_version > 1 and not all(clock.settled for clock in rows.clocks):
        _by_sessions(rows, settings)
    rows.notes += [
        f"{clock.file}: warning: {clock.doubt}, but a time counts as the bar's start. {_SAY_WHICH} "
        "if that is right"
        for clock in rows.clocks
        if clock.doubt
    ]


def _by_sessions(rows: Rows, settings: DataSettings) -> None:
    time, file, clocks = rows["time"], rows["file"], rows.clocks
    unsettled = np.array([not clock.settled for clock in clocks])
    doubted = np.array([bool(clock.doubt) for clock in clocks])
    symbols = [own for own in rows.by_symbol() if unsettled[file[own]].all()]
    found = [_stamped(rows, own, settings, bool(doubted[file[own]].all())) for own in symbols]
    for stamped in ("end", "start") if doubted.any() else ("end",):
        shown = np.zeros(len(rows), bool)
        for own, its in zip(symbols, found, strict=True):
            shown[own] = its == stamped
        if not shown.any():
            continue
        # A symbol with too few bars to show it follows those whose times of day it shares.
        moments = np.unique(time[shown] % DAY)
        for i, own in enumerate(symbols):
            if found[i] in (None, "either") and np.isin(time[own] % DAY, moments).all():
                found[i], shown[own] = stamped, True
        for i in np.unique(file[shown]).tolist():
            moved = clocks[i].moved or stamped == "end"
            clocks[i] = clocks[i]._replace(settled=True, doubt="", moved=moved)
        if stamped == "end":
            name, sign = rows.file_at(int(shown.argmax())), "they fit the sessions only as ends"
            time = rows.fields["time"] = time.copy()
            time[shown] = ends.starts_of(name, time[shown], rows["symbol"][shown], rows.notes, sign)
    for own, its in zip(symbols, found, strict=True):
        for i in np.unique(file[own]).tolist() if its == "either" else ():
            doubt = "its times fit the sessions as ends, and as starts too"
            clocks[i] = clocks[i]._replace(doubt=doubt)
    if "end" in found:
        selection.select(rows, settings)


def _stamped(rows: Rows, own: slice, settings: DataSettings, in_doubt: bool) -> str | None:
    # Times in the wrong zone could fit a calendar as ends by chance.
    if settings.calendar and rows.clocks[rows["file"][own.start]].zone == KNOWN_ZONE:
        calendars = calendars_of(settings.calendar, settings.timezone, [rows.symbol_at(own.start)])
        if stamped := ends.by_calendar(rows["time"][own], *calendars):
            return stamped
    return ends.by_sessions(rows["time"][own], settings.timezone, in_doubt=in_doubt)


def with_clocks(bars: Bars, clocks: Sequence[Clock], settings: DataSettings) -> Bars:
    """With what is left to settle if there are targets, or rules that go by the clock."""
    zones = (c.offset if c.zone in (KNOWN_ZONE, DATES) else NO_ZONE for c in clocks)
    named = settings.reader_version == 1 or "timezone" in settings.model_fields_set
    zone = "" if named else next(filter(None, zones), "")
    if zone != NO_ZONE and settings.exchange_timezone:
        zone = ""
    return replace(bars, moved_back=any(clock.moved for clock in clocks), unnamed_zone=zone)


def mismatch(clocks: Sequence[Clock], settings: DataSettings) -> str | None:
    """Why the files of one source cannot be put side by side."""
    if settings.reader_version == 1:
        return None
    sure = next((clock for clock in clocks if clock.settled and clock.zone != DATES), None)
    return zoneless(clocks, clocks) or (_doubted(clocks, sure.file) if sure else None)


def check_beside(
    name: str, step: int, own: Sequence[Clock], bars: Bars, clocks: Sequence[Clock], timezone: str
) -> None:
    """Of the `bars` and their `clocks`, beside a series that has its `own`. One whose ends are
    taken for starts is only seen late, and so is let through."""
    if problem := zoneless(clocks, own) or _doubted(clocks, name):
        raise UserError(problem)
    unsettled = not all(clock.settled for clock in clocks)
    if unsettled and step < DAY and _at_closing_time(bars, timezone):
        sign = "these daily bars are stamped at about the time that a market closes"
        raise UserError(_doubted([clocks[0]._replace(doubt=sign)], name))


def zoneless(clocks: Sequence[Clock], others: Sequence[Clock]) -> str | None:
    zones = {other.zone: other for other in others if other.zone != DATES}
    for clock in (clock for clock in clocks if clock.zone not in (KNOWN_ZONE, DATES)):
        if other := next((zones[zone] for zone in zones if zone != clock.zone), None):
            theirs = "have one" if other.zone == KNOWN_ZONE else "may be in another"
            return (
                f"the times of {clock.file} have no zone, and those of {other.file} {theirs}, so "
                "one could show the other's future. Set data.timezone to the zone that they are "
                f"in, even if that is UTC{f' ({clock.zone})' if clock.zone else ''}"
            )
    return None


def _doubted(clocks: Sequence[Clock], beside: str) -> str | None:
    if not (clock := next((clock for clock in clocks if clock.doubt), None)):
        return None
    return (
        f"{clock.file}: {clock.doubt}. If its times are ends and are taken for starts, {beside} "
        f"shows each bar's future. {_SAY_WHICH}"
    )


def _at_closing_time(bars: Bars, timezone: str) -> bool:
    """A week of days that do start so late in the day starts on Sunday."""
    if bar_interval(bars) < DAY:
        return False
    clock = wall_clock(bars.time, timezone)
    late = CLOSING_HOURS[0] <= np.median(clock % DAY) <= CLOSING_HOURS[1]
    return bool(late and weekday(clock).max() < 5)
