"""From a source to checked bars."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.data.bars import PRICES, Bars
from rllib_masked_trading.data.reading import checks, headings, suspicions
from rllib_masked_trading.data.reading.rows import Rows, table_rows
from rllib_masked_trading.data.reading.sources import file_symbols, find_files
from rllib_masked_trading.data.reading.tables import (
    EmptyFileError,
    Table,
    check_size,
    frame_table,
    open_table,
)
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.synthetic import synthetic_bars
from rllib_masked_trading.errors import UserError

ALIKE_NOTES = 3  # a folder of a thousand files would otherwise say the same a thousand times


@dataclass(frozen=True)
class Reading:
    """Bars, and what `inspect` shows of how they were read."""

    bars: Bars
    roles: dict[str, str]  # the heading taken for each role in the first file
    closes: np.ndarray  # [symbols, 2]: the first and last close, before adjustment
    problem: str | None  # why these bars, though understood, must not be traded on


def read_bars(settings: DataSettings) -> Bars:
    """The bars of `settings.source`, with its feature columns and any `can_*` flags."""
    return _sound(read_source(settings, every_column=False))


def load_bars(
    source: str | os.PathLike[str] | pd.DataFrame, **data_settings: object
) -> pd.DataFrame:
    """Checked, adjusted bars, by symbol and oldest first. Keywords are `data.*` settings.

    The columns are `timestamp` (UTC), `symbol`, `open`, `high`, `low`, `close`, `volume` and the
    source's other numeric columns. `.attrs["notes"]` says what was done to the rows.
    """
    settings = DataSettings.parse({"source": source, **data_settings}, "data")
    bars = _sound(read_source(settings, every_column=True))
    owners = np.repeat(np.arange(len(bars.symbols)), np.diff(bars.offsets))
    columns = {
        "timestamp": pd.DatetimeIndex(bars.time.view("datetime64[us]"), tz="UTC"),
        "symbol": pd.array(bars.symbols, "str").take(owners),
        **{name: getattr(bars, name) for name in (*PRICES, "volume")},
    }
    frame = pd.DataFrame(columns | {k: v for k, v in bars.columns.items() if k not in columns})
    frame.attrs["notes"] = list(bars.notes)
    return frame


def _sound(reading: Reading) -> Bars:
    if reading.problem:
        raise UserError(reading.problem)
    return reading.bars


def read_source(settings: DataSettings, *, every_column: bool) -> Reading:
    if settings.source_name.startswith("synthetic:"):
        return _synthetic(settings)
    rows, roles = _gather(settings, every_column)
    checks.sort(rows)
    checks.drop_duplicates(rows, settings)
    checks.complete_prices(rows, settings)
    problem = checks.outside_range(rows, settings)
    checks.close_column_gaps(rows, settings)
    if not len(rows):
        raise UserError(f"{settings.source_name} has no bars left: {rows.notes[-1]}")
    checks.complete_volume(rows)
    closes = _end_closes(rows)
    factor = checks.adjust(rows)
    rows.notes += suspicions.unadjusted_splits(rows, factor)
    bars = _bars(rows, settings.trusted_columns)
    rows.notes += suspicions.look_ahead(bars, settings.source_name)
    rows.notes += suspicions.survivors(rows, settings.source_name)
    rows.notes += suspicions.pieces_as_symbols(rows, settings.source_name)
    rows.notes += suspicions.respelled_symbols(rows, settings.source_name)
    return Reading(replace(bars, notes=_brief(rows.notes)), roles, closes, problem)


def _gather(settings: DataSettings, every_column: bool) -> tuple[Rows, dict[str, str]]:
    notes: list[str] = []
    parts: list[Rows] = []
    symbols: set[str] = set()
    roles: dict[str, str] = {}
    count = 0
    for table, symbol in _tables(settings, notes):
        found, described = table_rows(table, symbol, settings, notes, every_column=every_column)
        roles = roles or described
        if not found:
            notes.append(f"{table.name}: no bars")
        for part in found:
            symbols.update(part.symbols)
            checks.select(part, settings)
            count += len(part)
            check_size(settings.source_name, count)
            parts += [part] if len(part) else []
    pa.default_memory_pool().release_unused()  # the text, several times the size of its numbers
    checks.check_selection(settings, symbols, count)
    rows = Rows.join(parts)
    rows.notes = notes
    return rows, roles


def _tables(settings: DataSettings, notes: list[str]) -> Iterator[tuple[Table, str]]:
    """Each table, with the symbol that its rows get if it names none."""
    if not isinstance(settings.source, str):
        yield frame_table(settings.source), settings.symbol or "bars"
        return
    files, passed_over = find_files(settings.source)
    notes += passed_over
    for file, symbol in zip(files, file_symbols(files), strict=True):
        try:
            yield open_table(file, settings), settings.symbol or symbol
        except EmptyFileError:
            if len(files) == 1:
                raise
            notes.append(f"{file.name}: passed over, being empty")


def _synthetic(settings: DataSettings) -> Reading:
    """Sound by construction, and its signal is meant to predict, so nothing is checked."""
    bars = synthetic_bars(settings.source)
    for name in settings.feature_columns:
        if name not in bars.columns:
            raise headings.no_column(settings.source, {0: "signal"}, name, "data.columns")
    fields = {name: getattr(bars, name) for name in ("time", *PRICES, "volume")}
    fields["symbol"] = np.repeat(np.arange(len(bars.symbols)), np.diff(bars.offsets))
    rows = Rows(fields, bars.columns, list(bars.symbols), [])
    checks.select(rows, settings)
    checks.check_selection(settings, set(bars.symbols), len(rows))
    selected = _bars(rows, [*bars.columns, *settings.trusted_columns])
    return Reading(replace(selected, loose_wicks=bars.loose_wicks), {}, _end_closes(rows), None)


def _end_closes(rows: Rows) -> np.ndarray:
    offsets = rows.offsets()
    return rows["close"][np.stack([offsets[:-1], offsets[1:] - 1], axis=1)]


def _bars(rows: Rows, trusted: list[str]) -> Bars:
    offsets = rows.offsets()
    return Bars(
        symbols=tuple(rows.symbols[code] for code in rows["symbol"][offsets[:-1]]),
        offsets=offsets,
        time=rows["time"],
        open=rows["open"],
        high=rows["high"],
        low=rows["low"],
        close=rows["close"],
        volume=rows["volume"],
        columns=rows.columns,
        trusted=tuple(trusted),
    )


def _brief(notes: list[str]) -> tuple[str, ...]:
    """Notes that differ only in file, symbol or figures are cut to the first few."""
    kinds: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        kind = re.sub(r"\S+ jumps|[-\d.,e+]*\d", "", note.partition(": ")[2])
        kinds.setdefault(kind, []).append(note)
    brief = []
    for alike in kinds.values():
        brief += alike[:ALIKE_NOTES]
        if len(alike) > ALIKE_NOTES:
            brief[-1] += f" ({len(alike) - ALIKE_NOTES:,} more like this)"
    return tuple(brief)
