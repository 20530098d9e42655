"""Zones that are given by name: `America/New_York`, `EST`, `Eastern Standard Time`."""

import re
import zoneinfo
from collections.abc import Collection

import numpy as np
import pandas as pd

from rllib_masked_trading.data.clock import HOUR, wall_clock
from rllib_masked_trading.data.reading.formats.cells import Column
from rllib_masked_trading.data.settings import DataSettings

NONE = np.iinfo(np.int64).min  # also NumPy's NaT

# Each zone's short names, with their hours from UTC unless they mean whichever is in force.
_SHORT = {
    "America/New_York": "ET Eastern EST-5 EDT-4",
    "America/Chicago": "CT Central CST-6 CDT-5",
    "America/Denver": "MT Mountain MST-7 MDT-6",
    "America/Los_Angeles": "PT Pacific PST-8 PDT-7",
    "America/Sao_Paulo": "BRT-3",
    "Europe/London": "BST+1",
    "Europe/Lisbon": "WET+0 WEST+1",
    "Europe/Berlin": "CET+1 CEST+2 MEZ+1 MESZ+2 MET+1",
    "Europe/Helsinki": "EET+2 EEST+3",
    "Europe/Moscow": "MSK",
    "Africa/Johannesburg": "SAST",
    "Asia/Hong_Kong": "HKT",
    "Asia/Singapore": "SGT",
    "Asia/Tokyo": "JST",
    "Asia/Seoul": "KST",
    "Asia/Kolkata": "IST",
    "Australia/Sydney": "AEST+10 AEDT+11",
    "Pacific/Auckland": "NZST+12 NZDT+13",
}
_KNOWN = {
    name: (zone, int(hours) * HOUR if hours else None)
    for zone, names in _SHORT.items()
    for name, hours in re.findall(r"([A-Za-z]+)([-+]\d+)?", names)
}
_NAME = re.compile(
    rf"[ \[(]+([A-Za-z]+/[A-Za-z][\w/+-]*|(?:[A-Z][a-z]+ )+Time|{'|'.join(_KNOWN)})[\])]?$"
)


def split(text: str) -> tuple[str, str]:
    """A time or a heading without the name of a zone at its end, and that name."""
    found = _NAME.search(text)
    return (text[: found.start()], found[1]) if found else (text, "")


def in_heading(heading: str) -> str:
    """`Time (ET)` names one, and `Trade Time` or `Bar Date/Time` do not."""
    name = split(heading)[1]
    is_zone = name in _KNOWN or ("/" in name and name in zoneinfo.available_timezones())
    return name if is_zone else ""


def from_named(
    column: Column, wall: np.ndarray, name: str, beside: Collection[str], settings: DataSettings
) -> np.ndarray:
    """Where the name leaves a doubt, `data.timezone` settles it."""
    short = "".join(word[0] for word in name.split()) if " " in name else name
    zone, offset = _KNOWN.get(short, (name, None))
    doubt, wrong = "names no one zone", np.ones(len(wall), bool)
    if short == "IST" or (short == "CST" and "CDT" not in beside):  # or Israel's, or China's
        pass
    elif offset is not None:  # many write EST all year, and mean New York's clock
        wrong = wall_clock(wall - offset, zone) != wall
        doubt = f"is of a day when {zone} was not on {name}"
        if not wrong.any():
            return wall - offset
    elif zone in zoneinfo.available_timezones():
        return localise(column, wall, zone)
    column.refuse(
        wrong & ("timezone" not in settings.model_fields_set),
        f"{doubt}. Set data.timezone, such as America/New_York, or Etc/GMT+5 for EST all year",
    )
    return localise(column, wall, settings.timezone)


def localise(column: Column, wall: np.ndarray, zone: str) -> np.ndarray:
    step = -1 if wall[0] > wall[-1] else 1  # a repeated hour is told apart by its order
    moments = pd.DatetimeIndex(wall[::step].view("datetime64[us]"))
    try:
        local = moments.tz_localize(zone, ambiguous="infer", nonexistent="NaT")
    except ValueError:
        local = moments.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    times = local.asi8[::step]
    column.refuse(
        times == NONE,
        f"is skipped or repeated when the clocks change in {zone}. If the file ignores summer "
        "time, set data.timezone to a fixed zone, such as Etc/GMT+5 for EST",
    )
    return times
