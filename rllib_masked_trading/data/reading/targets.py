"""The user's own signals, as given to `backtest --targets`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import DAY, Bars, iso_time, symbol_intervals
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.extraction import read_symbols
from rllib_masked_trading.data.reading.formats.cells import Column, decimal_mark, numbers
from rllib_masked_trading.data.reading.formats.opening import only_table
from rllib_masked_trading.data.reading.formats.tables import Table, frame_table
from rllib_masked_trading.data.reading.records import read_records
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

TOLERANCE = 1e-4  # 0.3333 means a third

Targets: TypeAlias = str | os.PathLike[str] | pd.DataFrame | pd.Series


def read_targets(
    source: Targets, bars: Bars, positions: Sequence[float], settings: DataSettings, most: float
) -> np.ndarray:
    """[bars]: the level that the file asks for at each bar's close, or NaN. It may be any number
    up to `most` in size. If all are very near to `positions`, they mean those.

    A row without a symbol applies to every symbol that has a bar at its time.
    """
    if not isinstance(source, str | os.PathLike | pd.DataFrame | pd.Series):
        raise UserError(f"targets must be a file, a DataFrame or a Series, not {type(source)}")
    # Only what says how this user writes dates carries over; the rest describes the bars' file.
    dates = {"timezone": settings.timezone, "date_order": settings.date_order}
    own = DataSettings.parse({"source": source, **dates})
    try:
        framed = not isinstance(own.source, str)
        table = _pandas_table(source, bars) if framed else only_table(own, "--targets")
        of, times = read_records(table, own, ["target"], {}, "symbol")
        time, target, symbol = of["timestamp"], of["target"], of.get("symbol")
        levels = numbers(target, decimal_mark([target]))
    except UserError as error:
        raise UserError(_for_targets(str(error))) from None
    intervals = symbol_intervals(bars)
    if bars.moved_back and len(times) and np.isin(times, bars.time + bars.by_row(intervals)).all():
        raise UserError(
            f"the times of {settings.source_name} were moved back from each bar's end to its "
            "start, and those of the targets could be either. Give each target its bar's start, "
            "as load_bars does, and set data.stamped to end"
        )
    target.refuse(
        ~(np.abs(levels) <= most),
        f"is not a valid target, which is a multiple of equity, at most {most:g}",
    )
    grid, asked = np.sort(positions), np.full(len(bars), np.nan)
    nearest_levels = grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, levels)]
    wanted = nearest_levels if (np.abs(levels - nearest_levels) <= TOLERANCE).all() else levels
    matched = np.zeros(len(times), bool)
    daily = (intervals == DAY) & bool(bars.calendars)
    rows_of = _rows_of_symbols(symbol, bars, len(times))
    for owner, rows in enumerate(rows_of):
        span = bars.rows(owner)
        stamps = bars.calendars[owner].stamps(times[rows], DAY) if daily[owner] else times[rows]
        at = np.searchsorted(bars.time[span], stamps).clip(max=span.stop - span.start - 1)
        at += span.start
        found = bars.time[at] == stamps
        rows, at = rows[found], at[found]
        matched[rows] = True
        asked[at] = wanted[rows]
        if (differ := asked[at] != wanted[rows]).any():
            clash = rows[at == at[differ.argmax()]]
            target.refuse(
                np.arange(len(times)) == clash[-1],
                f"conflicts with row {target.rows[rows[differ.argmax()]]}, which has the same "
                "time; keep one, or add a symbol column",
            )
    if not matched.all():
        missed, owners = times[row := matched.argmin()], enumerate(rows_of)
        near = np.concatenate([bars.time[bars.rows(i)] for i, rows in owners if row in rows])
        nearest = near[np.abs(near - missed).argmin()]
        time.refuse(
            ~matched,
            f"matches no bar{'' if symbol is None else ' of its symbol'}: it is "
            f"{iso_time(missed)}, and the nearest is {iso_time(nearest)}. Use the bars' "
            "own times; those without a zone are in data.timezone",
        )
    return asked


def _pandas_table(given: pd.DataFrame | pd.Series, bars: Bars) -> Table:
    """With a file's columns. A Series that is named after a symbol is that symbol's alone."""
    symbols = {symbol.casefold() for symbol in bars.symbols}
    frame = pd.DataFrame(given)
    if len(twice := frame.columns[frame.columns.astype(str).duplicated()]):
        raise UserError(f"targets has two columns named {twice[0]!r:.60}; keep one")
    frame = frame.astype({name: float for name, kind in frame.dtypes.items() if kind.kind == "b"})
    names = {str(name).casefold() for name in frame}
    if frame.index.nlevels == 1 and names & symbols and "target" not in names:
        if frame.index.dtype.kind in "iu":  # its times are in a column
            frame = frame.set_index(frame.columns[0])
        frame = frame.rename(columns=str).rename_axis(columns="symbol").stack().to_frame("target")
    elif isinstance(given, pd.Series):
        if given.index.dtype.kind in "iu":
            raise UserError(
                "a Series of targets needs the bars' times as its index, as in "
                "targets.set_axis(bars['timestamp']); for several symbols, times and symbols"
            )
        frame = frame.set_axis(["target"], axis=1)
    if frame.index.nlevels == 2:
        kinds = [level.inferred_type for level in frame.index.levels]
        if sum(timed := [kind.startswith("date") for kind in kinds]) == 1:
            frame = frame.rename_axis(["timestamp" if one else "symbol" for one in timed])
    return replace(frame_table(frame), name="targets")


def _for_targets(message: str) -> str:
    """The shared reader suggests settings that describe the bars' file, and not this one."""
    ignored = ("encoding", "separator", "header", "roles", "decimal", "time_format")
    if any(f"data.{key}" in message for key in ignored):
        message += (
            ". For --targets only data.timezone and data.date_order apply: save the file as UTF-8 "
            "with the header timestamp,target and rows like 2024-01-31 09:30,0.5"
        )
    return message


def _rows_of_symbols(column: Column | None, bars: Bars, count: int) -> list[np.ndarray]:
    """For each of the bars' symbols, the rows of the file that apply to it."""
    if column is None:
        return [np.arange(count)] * len(bars.symbols)
    names, which = read_symbols(column)
    known = {symbol.casefold(): i for i, symbol in enumerate(bars.symbols)}
    known |= {symbol: i for i, symbol in enumerate(bars.symbols)}
    known = {old: known[new] for old, new in bars.aliases.items() if new in known} | known
    owners = np.array([known.get(name, known.get(name.casefold(), -1)) for name in names], int)
    owners = owners[which]
    column.refuse(
        owners < 0,
        f"is not among the source's symbols, {headings.listing(bars.symbols)}. Fix it, or name a "
        "file's one symbol with data.symbol",
    )
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.searchsorted(owners[order], np.arange(1, len(bars.symbols))))
