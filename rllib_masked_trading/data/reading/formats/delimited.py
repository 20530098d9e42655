"""Delimited text, however untidy."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rllib_masked_trading.data.reading.formats import tables
from rllib_masked_trading.data.reading.formats.cells import Cells
from rllib_masked_trading.data.reading.formats.fast_delimited import regular_body
from rllib_masked_trading.data.reading.formats.header import HEAD, find_header, is_header
from rllib_masked_trading.data.reading.formats.tables import EmptyFileError, Table, check_size
from rllib_masked_trading.data.reading.sources import File, not_text
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

SEPARATORS = "\t;|, "  # the comma is late because it is also a decimal mark
CHUNK_CELLS = 1_000_000


class _Head(NamedTuple):
    """The first lines of a text file, split into cells."""

    separator: str
    rows: list[list[str]]
    starts: list[int]  # the line at which each row starts, and the last one ends


def text_table(file: File, settings: DataSettings) -> Table:
    skipped = settings.skip_rows or 0
    with file.open_text(settings.encoding) as text:
        lines = list(islice(text, skipped, skipped + HEAD))
    if any("\0" in line for line in lines):
        raise not_text(file.name, settings.encoding)
    if not any(line.strip() for line in lines):
        raise EmptyFileError(f"{file.name} is empty")
    separator, rows, starts = _split(file.name, lines, settings)
    header = find_header(file.name, rows, settings)
    width = max(len(header.names), *map(len, rows))
    check_size(file.name, 0, width)
    above = skipped + starts[header.body]
    if len(lines) == HEAD and file.is_local:  # counting is quick, and parsing is not
        check_size(file.name, file.count_lines(tables.MAX_BARS + above) - above)

    def fetch(positions: list[int], numeric: Collection[int]) -> list[Cells]:
        if settings.encoding == "utf-8" and separator != " " and width == len(header.names):
            for floats in (numeric, ()) if numeric and settings.decimal != "," else [()]:
                if columns := regular_body(file, separator, above, width, positions, floats):
                    return columns
        return _body(file, settings, separator, above, len(header.names), width, positions)

    return Table.headed(file.name, header, fetch, above + 1)


def _split(name: str, lines: list[str], settings: DataSettings) -> _Head:
    candidates = []
    for separator in settings.separator or SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows, starts = [], [0]
        try:
            for row in reader:
                rows.append([cell.strip() for cell in row])
                starts.append(reader.line_num)
        except csv.Error:  # a field of over 128 KiB: not this separator
            continue
        widths = Counter(len(row) for row in rows if any(row))
        split = 2 * widths[1] <= widths.total()
        headed = separator != " " and any(is_header(row, settings) for row in rows)
        candidates.append(((headed, split), _Head(separator, rows, starts)))
    if not any(any(score) for score, _ in candidates):
        raise UserError(f"{name} does not split into columns; if it is a table, set data.separator")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _body(
    file: File,
    settings: DataSettings,
    separator: str,
    above: int,
    named: int,
    width: int,
    positions: list[int],
) -> list[Cells]:
    """Columns of text. Blank lines are kept, so that messages can number the rows."""
    parts: dict[int, list[Cells]] = {position: [] for position in positions}
    count = 0
    with file.open_text(settings.encoding) as text:
        for _ in range(above):
            text.readline()
        try:
            for chunk in pd.read_csv(
                text,
                sep=separator,
                names=range(width + 1),  # one spare, to catch a row with too many cells
                index_col=False,
                dtype="str",
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=CHUNK_CELLS // width,
            ):
                for spare in range(named, width + 1):
                    stray = np.flatnonzero(chunk[spare].str.strip().str.len() > 0)
                    if len(stray):
                        raise _too_wide(file, above + count + stray[0] + 1, named)
                for position in positions:
                    cells = pa.chunked_array(chunk[position])
                    parts[position] += pc.cast(cells, pa.string()).chunks
                count += len(chunk)
                check_size(file.name, count)
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise _too_wide(file, above + int(line[1]), named) from None
            start = re.search(r"starting at row (\d+)", str(error))
            row = above + (int(start[1]) if start else count) + 1
            raise UserError(f"{file.name}, row {row}: a quote is never closed; mend it") from None
    return [pa.chunked_array(parts[position], pa.string()) for position in positions]


def _too_wide(file: File, row: int, named: int) -> UserError:
    return UserError(
        f"{file.name}, row {row} has more cells than the {named} of the header. Quote values that "
        "hold the separator, or set data.separator or data.header"
    )
