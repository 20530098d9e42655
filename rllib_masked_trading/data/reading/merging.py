"""The rows of all of a source's tables, put together."""

import re
from itertools import pairwise

import numpy as np
import pyarrow as pa

from rllib_masked_trading.data.reading.cleaning import (
    clocks,
    renames,
    returns,
    selection,
    validation,
)
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import ALIAS, ID
from rllib_masked_trading.data.reading.extraction import table_rows
from rllib_masked_trading.data.reading.formats.opening import source_tables
from rllib_masked_trading.data.reading.formats.tables import check_size
from rllib_masked_trading.data.settings import DataSettings

ALIKE_NOTES = 3  # a folder of a thousand files would otherwise say the same a thousand times


def sorted_rows(settings: DataSettings, every_column: bool) -> tuple[Rows, dict[str, str]]:
    """One for each symbol and start, and the heading taken for each role in the first table."""
    rows, roles = gather(settings, every_column)
    validation.sort(rows)
    clocks.settle_stamps(rows, settings)
    validation.drop_duplicates(rows, settings)
    returns.settle(rows, settings)
    return rows, roles


def gather(settings: DataSettings, every_column: bool) -> tuple[Rows, dict[str, str]]:
    notes: list[str] = []
    parts: list[Rows] = []
    symbols: set[str] = set()
    roles: dict[str, str] = {}
    count, dates_only = 0, settings.model_copy(update={"symbols": None})
    for table, symbol in source_tables(settings, notes):
        found, described = table_rows(table, symbol, settings, every_column=every_column)
        notes += table.notes
        roles = roles or described
        if not found:
            notes.append(f"{table.name}: no bars")
        for part in found:
            symbols.update(part.symbols)
            renamed = ID in part.fields or settings.renames  # and so known only when all are read
            selection.select(part, dates_only if renamed else settings)
            count += len(part)
            check_size(settings.source_name, count)
            parts += [part] if len(part) else []
    pa.default_memory_pool().release_unused()  # the text, several times the size of its numbers
    if _share_a_heading(parts):
        for part in parts:
            part.symbols = [part.otherwise]
    symbols.update(filter(None, settings.renames.values()))
    selection.check_selection(settings, symbols, count, notes)
    rows = Rows.join(parts)
    rows.notes = notes
    if settings.renames or rows.fields.keys() & {ID, ALIAS}:
        renames.join(rows, settings)
        selection.select(rows, settings)
        selection.check_selection(settings, set(rows.symbols), len(rows))
    return rows, roles


def _share_a_heading(parts: list[Rows]) -> bool:
    """Files whose one column has the same name and other values are not pieces of that ticker."""
    if len(parts) < 2 or not all(p.otherwise and p.symbols == parts[0].symbols for p in parts):
        return False
    for one, other in pairwise(parts):
        _, i, j = np.intersect1d(one["time"], other["time"], return_indices=True)
        if 2 * np.count_nonzero(one["close"][i] != other["close"][j]) > len(i):
            return True
    return False


def brief(notes: list[str]) -> tuple[str, ...]:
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
