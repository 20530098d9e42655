"""Which column has a bar's time, and whether that is its start or its end."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from rllib_masked_trading.data.bars import DAY, duration
from rllib_masked_trading.data.reading import headings
from rllib_masked_trading.data.reading.cells import SAMPLE, Column
from rllib_masked_trading.data.reading.tables import Table
from rllib_masked_trading.data.reading.times import SECOND, RoundedTimesError, read_times
from rllib_masked_trading.data.reading.vendors import BAR_ENDS, BAR_STARTS, Vendor
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

MINUTE = 60 * SECOND


def table_times(
    table: Table,
    names: dict[int, str],
    roles: dict[str, int],
    columns: Mapping[int, Column],
    settings: DataSettings,
    notes: list[str],
) -> np.ndarray:
    """The time of each row, from its `timestamp` and `time` roles. If another column has the
    bar's start, that becomes the `timestamp` of `roles`."""
    if "timestamp" not in settings.roles and columns[roles["timestamp"]].missing().all():
        spare = (i for i in headings.time_columns(names) if i != roles.get("time"))
        filled = (i for i in spare if not columns[i].missing().all())
        roles["timestamp"] = next(filled, roles["timestamp"])
    column = columns[roles["timestamp"]]
    clock = columns[roles["time"]] if "time" in roles else None
    if clock is not None and _is_whole_time(clock):
        only_day = headings.plain(column.name) == "date" and "timestamp" not in settings.roles
        column, clock = clock if only_day else column, None
    vendor = _vendor(table)
    order = vendor.date_order if vendor else None
    try:
        times, naive = read_times(column, clock, settings, order)
    except RoundedTimesError:
        others = [columns[i] for i in headings.time_columns(names) if columns[i] is not column]
        if not others:
            raise
        times, naive = read_times(others[0], clock, settings, order)
        notes.append(f"{table.name}: {column.name} was rounded, so times are from {others[0].name}")
    else:
        rivals = {*headings.time_columns(names), *headings.headed(names, BAR_ENDS)}
        rivals -= {roles["timestamp"], roles.get("time"), *headings.headed(names, ["day"])}
        if rivals and "timestamp" not in settings.roles:
            starts = [columns[i] for i in headings.headed(names, BAR_STARTS) if i in rivals]
            if start := _earlier_start(times, starts, settings, order):
                column, times, naive = start
                roles["timestamp"] = next(i for i in rivals if columns.get(i) is column)
            notes.append(
                f"{table.name}: of its several times, {column.name} was taken as the bar's start; "
                "data.roles.timestamp chooses another"
            )
    if naive and settings.timezone == "UTC" and (times % DAY).any():
        advice = f" ({vendor.zone})" if vendor and vendor.zone else ""
        notes.append(
            f"{table.name}: times have no zone and are read as UTC; "
            f"data.timezone changes that{advice}"
        )
    return times


def _is_whole_time(column: Column) -> bool:
    """A column headed `time` may hold the day too. Excel's day zero, 1899-12-30, is no day."""
    first = str(column.cells[0])
    return sum(map(str.isdigit, first.partition(":")[0])) >= 8 and not first.startswith(
        ("1899", "0.", "0,")
    )


def _vendor(table: Table) -> Vendor | None:
    return table.guessed or headings.vendor_of(table.header)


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


def doubts(table: Table, heading: str, times: np.ndarray) -> list[str]:
    """A warning, if the times look like the bars' ends."""
    vendor, some = _vendor(table), times[:SAMPLE]
    if headings.plain(heading) in BAR_ENDS:
        sign = f"{heading} sounds like a bar's end"
    elif (some % MINUTE >= MINUTE - SECOND).all():
        sign = "each time is in the last second of a minute, like a bar's end"
    elif vendor and vendor.stamps and len(np.unique(some % DAY)) > 2:  # two, with summer time
        sign = vendor.stamps
    else:
        return []
    return [
        f"{table.name}: warning: {sign}, but a time counts as the bar's start. Set data.stamped "
        "to end, or to start if that is right"
    ]


def starts_of(file: str, ends: np.ndarray, symbol: np.ndarray, notes: list[str]) -> np.ndarray:
    """A bar lasts its symbol's commonest step, or less if the one before ended since."""
    if (ends % MINUTE >= MINUTE - SECOND).all():  # 23:59:59.999 is midnight
        ends = ends - ends % MINUTE + MINUTE
    order, starts, lengths = np.argsort(symbol, kind="stable"), ends.copy(), []
    for rows in np.split(order, np.flatnonzero(np.diff(symbol[order])) + 1):
        own, which = np.unique(ends[rows], return_inverse=True)
        if len(own) > 1:
            steps, counts = np.unique(np.diff(own), return_counts=True)
            lengths.append(int(steps[counts.argmax()]))
            earliest = np.append(own[0] - lengths[-1], own[:-1])
            starts[rows] = np.maximum(own - lengths[-1], earliest)[which]
    if not lengths:
        raise UserError(
            f"{file} has one bar of each symbol, which does not show how long a bar is. Join it "
            "with the next file, or set data.stamped to start"
        )
    starts[starts == ends] -= min(lengths)  # a symbol's only bar
    shown = " or ".join(map(duration, sorted(set(lengths))[:3]))
    notes.append(f"{file}: times were moved back by {shown}, from each bar's end to its start")
    return starts
