"""Whether times are the bars' starts or their ends: by the table's layout, or by the sessions.

Stamps from 09:35 to 16:00 are those of a session from 09:30, and not of one that lasts to 16:05.
"""

from typing import Literal

import numpy as np

from rllib_masked_trading.data.bars import DAY, duration
from rllib_masked_trading.data.calendars import MarketCalendar
from rllib_masked_trading.data.clock import HOUR, MINUTE, SECOND, wall_clock
from rllib_masked_trading.data.reading.columns.headings import plain
from rllib_masked_trading.data.reading.columns.vendors import BAR_ENDS, BAR_STARTS
from rllib_masked_trading.data.reading.formats.cells import SAMPLE
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

MOST_BARS = 20_000  # of a symbol, that are looked at
FILLED = 0.75  # the share of the usual times at which a regular day has a bar

# Sessions that round numbers do not settle, in hours, with how their zone's name begins.
KNOWN = (
    ("Asia", ((9.5, 11.5), (13, 15))),  # Shanghai and Shenzhen
    ("Asia", ((9.5, 12), (13, 16))),  # Hong Kong
    ("Asia", ((8.75, 13.75),)),  # Taiwan's futures
    (("America", "US", "EST"), ((9.5, 16),)),  # New York
    ("Europe/London", ((8, 16.5),)),
    ("Europe", ((9, 17.5),)),  # Xetra and Euronext
)

Stamped = Literal["start", "end", "either", None]


def by_layout(
    table: Table, heading: str, times: np.ndarray, settings: DataSettings
) -> tuple[str, bool]:
    """What suggests that the times are the bars' ends, if anything, and whether that is sure."""
    some, vendor = times[:SAMPLE], table.vendor(settings.reader_version)
    if plain(heading) in BAR_ENDS:  # but a date may be the bar's last day
        timed = (wall_clock(some, settings.timezone) % DAY).any()
        return f"{heading} sounds like a bar's end", bool(timed) and len(some) > 1
    if _in_last_second(some):
        return "each time is in the last second of a minute, like a bar's end", len(some) > 1
    if vendor and vendor.stamps and len(np.unique(some % DAY)) > 2:  # two, with summer time
        return vendor.stamps, vendor.always_ends
    return "", plain(heading) in BAR_STARTS


def by_calendar(time: np.ndarray, calendar: MarketCalendar) -> Stamped:
    """Of one symbol's times, if they fit the sessions in only one of the two ways."""
    if len(time := np.unique(time)) < 2:
        return None
    step = _commonest_step(time)
    if step >= DAY and not (wall_clock(time, calendar.timezone) % DAY).any():
        return None
    # Once a session is few of its minutes, so it is sessions that are counted.
    often = max(len(np.unique(time // DAY)) / 10, 2)
    starts, ends = ((~calendar.hours(time - t, step).in_session).sum() <= often for t in (0, step))
    return None if starts == ends else "start" if starts else "end"


def by_sessions(time: np.ndarray, timezone: str, *, in_doubt: bool) -> Stamped:
    """Of one symbol's times. If its vendor writes either kind, a slighter sign will do."""
    time = np.unique(time[:MOST_BARS])
    if len(time) < 2 or (step := _commonest_step(time)) > 2 * HOUR:
        return None
    day, moment = np.divmod(wall_clock(time, timezone), DAY)
    days, (moments, counts) = len(np.unique(day)), np.unique(moment, return_counts=True)
    usual = moments[3 * counts >= days]
    for zone, hours in KNOWN:
        applies = timezone == "UTC" or timezone.startswith(zone)
        if applies and (found := _in_sessions(usual, step, np.array(hours) * HOUR)):
            return found
    firsts, lasts = (usual[~np.isin((usual + shift) % DAY, usual)] for shift in (-step, step))
    if days < 2 or step >= 30 * MINUTE or not len(firsts):
        return None
    if not _most_days_are_regular(day, moment, usual, np.union1d(firsts, lasts)):
        return None
    grid = (15 if step < 15 * MINUTE else 30) * MINUTE
    as_starts, as_ends = (
        np.mean(np.append(firsts - shift, lasts + step - shift) % grid == 0) for shift in (0, step)
    )
    if abs(as_ends - as_starts) < (0.25 if in_doubt else 0.5):
        return None
    if as_starts > as_ends:
        return "start"
    if not in_doubt and as_ends < 0.75:
        return None
    # Sessions also begin at a quarter past, as India's does, or are trimmed by a quarter hour.
    return "either" if step == 15 * MINUTE and not in_doubt else "end"


def _most_days_are_regular(
    day: np.ndarray, moment: np.ndarray, usual: np.ndarray, edges: np.ndarray
) -> bool:
    """Where a file begins or ends, or some bars are missing, a time may be round by chance. So
    most days must have the first and last bar of every session, and most of those between."""
    day = np.unique(day, return_inverse=True)[1]
    at_edges, inside = (np.bincount(day, np.isin(moment, times)) for times in (edges, usual))
    return bool(np.mean((at_edges >= len(edges)) & (inside >= FILLED * len(usual))) > 0.5)


def _in_sessions(moments: np.ndarray, step: int, sessions: np.ndarray) -> Stamped:
    starts = np.concatenate([np.arange(first, last, step) for first, last in sessions])
    ends = np.minimum(starts + step, sessions[np.searchsorted(sessions[:, 1], starts, "right"), 1])
    if np.array_equal(moments, starts):
        return "start"
    return "end" if np.array_equal(moments, ends) else None


def _in_last_second(times: np.ndarray) -> bool:
    return bool((times % MINUTE >= MINUTE - SECOND).all())


def _commonest_step(time: np.ndarray) -> int:
    steps, counts = np.unique(np.diff(time), return_counts=True)
    return int(steps[counts.argmax()])


def starts_of(
    file: str, ends: np.ndarray, symbol: np.ndarray, notes: list[str], sign: str
) -> np.ndarray:
    """A bar lasts its symbol's commonest step, or less if the one before ended since."""
    if _in_last_second(ends):  # 23:59:59.999 is midnight
        ends = ends - ends % MINUTE + MINUTE
    order, starts, lengths = np.argsort(symbol, kind="stable"), ends.copy(), []
    for rows in np.split(order, np.flatnonzero(np.diff(symbol[order])) + 1):
        own, which = np.unique(ends[rows], return_inverse=True)
        if len(own) > 1:
            lengths.append(step := _commonest_step(own))
            starts[rows] = np.maximum(own - step, np.append(own[0] - step, own[:-1]))[which]
    if not lengths:
        raise UserError(
            f"{file} has one bar of each symbol, which does not show how long a bar is. Join it "
            "with the next file, or set data.stamped to start"
        )
    starts[starts == ends] -= min(lengths)  # a symbol's only bar
    shown = " or ".join(map(duration, sorted(set(lengths))[:3]))
    why = f", since {sign}; data.stamped changes that" if sign else ""
    notes.append(f"{file}: times were moved back by {shown}, from each bar's end to its start{why}")
    return starts
