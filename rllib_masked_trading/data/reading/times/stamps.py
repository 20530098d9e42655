"""Which column has a bar's time, and whether that is its start or its end."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.clock import wall_clock
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.columns.vendors import BAR_ENDS, BAR_STARTS
from rllib_masked_trading.data.reading.formats.cells import SAMPLE, Column
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.reading.times import zones
from rllib_masked_trading.data.reading.times.parsing import RoundedTimesError, read_times
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

KNOWN_ZONE, DATES = "known", "dates"
_OFFSET = re.compile(r"\d:\d\d[^-+]*([-+]\d\d?(:?\d\d)?)\D*$")


class Clock(NamedTuple):
    """What is known of a table's times."""

    file: str
    zone: str = KNOWN_ZONE  # or DATES, with no time of day; or else what its vendor is known for
    settled: bool = True  # that they are the bars' starts, as they stand
    doubt: str = ""  # a sign that they may be ends
    moved: bool = False  # they were found to be ends
    offset: str = ""  # from UTC, if they were written with one, or their zone's name


def table_times(
    table: Table,
    names: dict[int, str],
    roles: dict[str, int],
    columns: Mapping[int, Column],
    settings: DataSettings,
) -> tuple[np.ndarray, Clock]:
    """The time of each row, from its `timestamp` and `time` roles. If another column has the
    bar's start, that becomes the `timestamp` of `roles`."""
    if "timestamp" not in settings.roles and columns[roles["timestamp"]].missing.all():
        spare = (i for i in headings.time_columns(names) if i != roles.get("time"))
        filled = (i for i in spare if not columns[i].missing.all())
        roles["timestamp"] = next(filled, roles["timestamp"])
    column = columns[roles["timestamp"]]
    clock = columns[roles["time"]] if "time" in roles else None
    if clock is not None and _is_whole_time(clock):
        only_day = headings.plain(column.name) == "date" and "timestamp" not in settings.roles
        column, clock = clock if only_day else column, None
    vendor = table.vendor(settings.reader_version)
    order = vendor.date_order if vendor else None
    try:
        times, naive = read_times(column, clock, settings, order)
    except RoundedTimesError:
        others = [columns[i] for i in headings.time_columns(names) if columns[i] is not column]
        if not others:
            raise
        times, naive = read_times(others[0], clock, settings, order)
        table.note(f"{column.name} was rounded, so times are from {others[0].name}")
    else:
        rivals = {*headings.time_columns(names), *headings.headed(names, BAR_ENDS)}
        rivals -= {roles["timestamp"], roles.get("time"), *headings.headed(names, ["day"])}
        if rivals and "timestamp" not in settings.roles:
            starts = [columns[i] for i in headings.headed(names, BAR_STARTS) if i in rivals]
            if start := _earlier_start(times, starts, settings, order):
                column, times, naive = start
                roles["timestamp"] = next(i for i in rivals if columns.get(i) is column)
            table.note(
                f"of its several times, {column.name} was taken as the bar's start; "
                "data.roles.timestamp chooses another"
            )
    if naive and settings.timezone == "UTC" and (times % DAY).any():
        advice = f" ({vendor.zone})" if vendor and vendor.zone else ""
        table.note(f"times have no zone and are read as UTC; data.timezone changes that{advice}")
    if naive and not (wall_clock(times[:SAMPLE], settings.timezone) % DAY).any():
        return times, Clock(table.name, DATES)
    says_utc = re.search(r"(?i)(?<![a-z])(utc|gmt)|(utc|gmt)$", column.name)
    if not naive or says_utc or "timezone" in settings.model_fields_set:
        return times, Clock(table.name, offset=_offset(column if clock is None else clock))
    return times, Clock(table.name, vendor.zone if vendor else "")


def _offset(column: Column) -> str:
    """London's is 0 in winter, so cells from all of the column are looked at."""
    if zone := getattr(column.cells.type, "tz", None):
        return "" if re.fullmatch(r"(?i)(etc/)?(utc|gmt)|z|[-+]00:?00", zone) else zone
    rows = range(0, len(column.cells), len(column.cells) // 50 + 1) if column.is_text else ()
    found = (_OFFSET.search(str(column.cells[row])) for row in rows)
    name = zones.split(str(column.cells[0]))[1] or zones.in_heading(column.name)
    return next((f"UTC{each[1]}" for each in found if each and each[1].strip("-+0:")), name)


def _is_whole_time(column: Column) -> bool:
    """A column headed `time` may hold the day too. Excel's day zero, 1899-12-30, is no day."""
    first = str(column.cells[0])
    digits = sum(map(str.isdigit, first.partition(":")[0]))
    return digits >= 8 and not first.startswith(("1899", "0.", "0,"))


def _earlier_start(
    times: np.ndarray, starts: list[Column], settings: DataSettings, order: str | None
) -> tuple[Column, np.ndarray, bool] | None:
    """The first of `starts` that has each bar's start. Some hold a session's, or a listing's."""
    for column in starts:
        with suppress(UserError):
            own, naive = read_times(column, None, settings, order)
            as_fine = ((np.diff(own) != 0) == (np.diff(times) != 0)).all()
            if as_fine and (own <= times).all() and (own < times).any():
                return column, own, naive
    return None
