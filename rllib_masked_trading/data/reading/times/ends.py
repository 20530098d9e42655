"""Whether intraday times are the bars' starts or their ends, by the sessions that each would make.

Stamps from 09:35 to 16:00 are those of a session from 09:30, and not of one that lasts to 16:05.
"""

from typing import Literal

import numpy as np

from rllib_masked_trading.data.bars import DAY, UNITS
from rllib_masked_trading.data.clock import wall_clock

HOUR, MINUTE = UNITS["h"], UNITS["m"]
SAMPLE = 20_000  # bars of a symbol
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


def stamped_by_sessions(time: np.ndarray, timezone: str, *, in_doubt: bool) -> Stamped:
    """Of one symbol's times. If its vendor writes either kind, a slighter sign will do."""
    time = np.unique(time[:SAMPLE])
    steps, counts = np.unique(np.diff(time), return_counts=True)
    if not len(steps) or (step := int(steps[counts.argmax()])) > 2 * HOUR:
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
