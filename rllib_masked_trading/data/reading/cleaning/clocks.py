"""Series that are used together must be on one clock, or one of them shows the other's future."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import DAY, NO_ZONE, Bars, Context, bar_interval
from rllib_masked_trading.data.calendars import calendars_of
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK, wall_clock
from rllib_masked_trading.data.reading.cleaning import validation
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.cleaning.trading_hours import stamped_by_calendar
from rllib_masked_trading.data.reading.times.ends import HOUR, stamped_by_sessions
from rllib_masked_trading.data.reading.times.stamps import DATES, KNOWN_ZONE, Clock, starts_of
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
    unsettled = np.array([not clock.settled for clock in rows.clocks])
    doubted = np.array([bool(clock.doubt) for clock in rows.clocks])
    time, file, offsets = rows["time"], rows["file"], rows.offsets().tolist()
    found: dict[str | None, list[slice]] = {"start": [], "end": [], None: []}
    either: list[slice] = []
    for own in map(slice, offsets[:-1], offsets[1:]):
        if unsettled[file[own]].all():
            in_doubt = bool(doubted[file[own]].all())
            stamped: str | None = None
            # Times in the wrong zone could fit a calendar as ends by chance.
            if settings.calendar and rows.clocks[file[own.start]].zone == KNOWN_ZONE:
                symbols = [rows.symbols[rows["symbol"][own.start]]]
                (calendar,) = calendars_of(settings.calendar, settings.timezone, symbols)
                stamped = stamped_by_calendar(time[own], calendar)
            stamped = stamped or stamped_by_sessions(
                time[own], settings.timezone, in_doubt=in_doubt
            )
            found.get(stamped, found[None]).append(own)
            either += [own] * (stamped == "either")
    for stamped in ("end", "start"):
        if not found[stamped] or not (stamped == "end" or doubted.any()):
            continue
        shown = _mask(found[stamped], len(rows))
        # A symbol with too few bars to show it follows those whose times of day it shares.
        moments = np.unique(time[shown] % DAY)
        alike = [own for own in found[None] if np.isin(time[own] % DAY, moments).all()]
        found[None] = [own for own in found[None] if own not in alike]
        shown |= _mask(alike, len(rows))
        for i in np.unique(file[shown]).tolist():
            moved = rows.clocks[i].moved or stamped == "end"
            rows.clocks[i] = rows.clocks[i]._replace(settled=True, doubt="", moved=moved)
        if stamped == "end":
            name, sign = rows.files[file[shown.argmax()]], "they fit the sessions only as ends"
            time = time.copy()
            time[shown] = starts_of(name, time[shown], rows["symbol"][shown], rows.notes, sign)
    for own in either:
        for i in np.unique(file[own]).tolist() if own in found[None] else ():
            doubt = "its times fit the sessions as ends, and as starts too"
            rows.clocks[i] = rows.clocks[i]._replace(doubt=doubt)
    if found["end"]:
        rows.fields["time"] = time
        validation.select(rows, settings)


def _mask(parts: list[slice], length: int) -> np.ndarray:
    mask = np.zeros(length, bool)
    for part in parts:
        mask[part] = True
    return mask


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
    return _zoneless(clocks, clocks) or (_doubted(clocks, sure.file) if sure else None)


def check_context(
    name: str,
    context: Context,
    own: Sequence[Clock],
    bars: Bars,
    clocks: Sequence[Clock],
    settings: DataSettings,
) -> None:
    """`own` are the context's clocks, and `clocks` those of the bars. A context whose ends are
    taken for starts is only seen late, and so is let through."""
    if settings.reader_version == 1:
        return
    if problem := _zoneless(own, clocks):
        raise UserError(f"the context {name}: {settings.in_context_terms(name, problem)}")
    beside = f"the context {name}"
    if problem := _zoneless(clocks, own) or _doubted(clocks, beside):
        raise UserError(problem)
    unsettled = not all(clock.settled for clock in clocks)
    if unsettled and context.timing.step < DAY and _at_closing_time(bars, settings.timezone):
        sign = "these daily bars are stamped at about the time that a market closes"
        raise UserError(_doubted([clocks[0]._replace(doubt=sign)], beside))


def _zoneless(clocks: Sequence[Clock], others: Sequence[Clock]) -> str | None:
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
    return next(
        (
            f"{clock.file}: {clock.doubt}. If its times are ends and are taken for starts, "
            f"{beside} shows each bar's future. {_SAY_WHICH}"
            for clock in clocks
            if clock.doubt
        ),
        None,
    )


def _at_closing_time(bars: Bars, timezone: str) -> bool:
    """A week of days that do start so late in the day starts on Sunday."""
    if bar_interval(bars) < DAY:
        return False
    day, moment = np.divmod((wall_clock(bars.time, timezone) + TO_MONDAY) % WEEK, DAY)
    return bool(CLOSING_HOURS[0] <= np.median(moment) <= CLOSING_HOURS[1] and day.max() < 5)
