"""Text files, Parquet files and DataFrames as one kind of table, with its header found."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rllib_masked_trading.data.bars import MAX_BARS
from rllib_masked_trading.data.reading.cells import Cells, Column
from rllib_masked_trading.data.reading.headings import plain, role_of, unique
from rllib_masked_trading.data.reading.sources import PARQUET, File, not_text
from rllib_masked_trading.data.reading.vendors import TICKER_ROW, VENDORS, Vendor
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

MAX_WIDTH = 10_000  # columns
HEAD = 100  # lines searched for the header
SEPARATORS = "\t;|, "  # the comma is late because it is also a decimal mark
CHUNK_CELLS = 1_000_000


class EmptyFileError(UserError):
    """One empty file among many is passed over."""


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    fetch: Callable[[list[int]], list[Cells]]  # reads only the columns at these positions
    tickers: list[str] | None = None  # the second level of a two-level header
    first_row: int = 1  # the number that the user's editor gives the first row of values
    guessed: Vendor | None = None  # where the header came from, if the file has none

    def read(self, positions: Sequence[int]) -> dict[int, Column]:
        wanted = sorted(set(positions))
        arrays = self.fetch(wanted)
        rows = np.arange(len(arrays[0]), dtype=np.int32) + self.first_row
        return {
            position: Column.of(self.name, self.header[position], array, rows)
            for position, array in zip(wanted, arrays, strict=True)
        }


class _Head(NamedTuple):
    """The first lines of a text file, split into cells."""

    separator: str
    rows: list[list[str]]
    starts: list[int]  # the line at which each row starts, and the last one ends


class _Header(NamedTuple):
    names: list[str]
    body: int  # the first row of values
    tickers: list[str] | None = None
    guessed: Vendor | None = None


def open_table(file: File, settings: DataSettings) -> Table:
    return _parquet(file) if file.suffix in PARQUET else _text(file, settings)


def frame_table(frame: pd.DataFrame | pd.Series) -> Table:
    """The index counts as columns, unless it only numbers the rows."""
    frame = pd.DataFrame(frame)
    check_size("DataFrame", *frame.shape)
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    levels = [
        level
        for level in levels
        if level.name not in frame.columns and (level.name or level.dtype.kind not in "iu")
    ]

    def fetch(positions: list[int]) -> list[Cells]:
        count = len(levels)
        return [_arrow(levels[i] if i < count else frame.iloc[:, i - count]) for i in positions]

    names = [level.name or "" for level in levels] + list(frame.columns)
    return Table("DataFrame", unique([str(name) for name in names]), fetch)


def _arrow(values: pd.Series | pd.Index) -> Cells:
    if values.dtype.kind == "O":  # mixed objects, categories, periods: read them as a file has them
        values = values.astype("str")
    return pa.array(values, from_pandas=True)


def check_size(name: str, rows: int, width: int = 0) -> None:
    if rows > MAX_BARS:
        raise UserError(f"{name} is over the limit of {MAX_BARS:,} rows; use fewer or longer bars")
    if width > MAX_WIDTH:
        raise UserError(f"{name} is over the limit of {MAX_WIDTH:,} columns; drop some")


def _parquet(file: File) -> Table:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream)
        names = parquet.schema_arrow.names
        check_size(file.name, parquet.metadata.num_rows, len(names))

    def fetch(positions: list[int]) -> list[Cells]:
        with file.open() as stream:
            return pq.ParquetFile(stream).read([names[i] for i in positions]).columns

    header = ["" if name.startswith("__index_level_") else name for name in names]
    return Table(file.name, unique(header), fetch)


def _text(file: File, settings: DataSettings) -> Table:
    skipped = settings.skip_rows or 0
    with file.open_text(settings.encoding) as text:
        lines = list(islice(text, skipped, skipped + HEAD))
    if any("\0" in line for line in lines):
        raise not_text(file.name, settings.encoding)
    if not any(line.strip() for line in lines):
        raise EmptyFileError(f"{file.name} is empty")
    separator, rows, starts = _split(file.name, lines, settings)
    header = _header(file.name, rows, settings)
    width = max(len(header.names), *map(len, rows))
    check_size(file.name, 0, width)
    above = skipped + starts[header.body]
    if len(lines) == HEAD and file.is_local:  # counting is quick, and parsing is not
        check_size(file.name, file.count_lines(MAX_BARS + above) - above)

    def fetch(positions: list[int]) -> list[Cells]:
        return _body(file, settings, separator, above, len(header.names), width, positions)

    names = header.names if header.tickers else unique(header.names)
    return Table(file.name, names, fetch, header.tickers, above + 1, header.guessed)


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
        headed = separator != " " and any(_is_header(row, settings) for row in rows)
        candidates.append(((headed, split), _Head(separator, rows, starts)))
    if not any(any(score) for score, _ in candidates):
        raise UserError(f"{name} does not split into columns; if it is a table, set data.separator")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _roles(row: list[str], settings: DataSettings) -> set[str]:
    chosen = {plain(name): role for role, name in settings.roles.items() if name}
    return {role for cell in row if (role := chosen.get(plain(cell)) or role_of(cell))}


def _is_header(row: list[str], settings: DataSettings) -> bool:
    roles = _roles(row, settings)
    valued = bool(roles & {"close", "adj_close", "target"})
    return valued and len(row) > 1 and (len(roles) > 1 or not _is_values(row))


def _is_values(row: list[str]) -> bool:
    numeric = sum(bool(re.match(r"(?!.*[A-Za-z]{4})\W*\d", cell)) for cell in row)
    return numeric >= 2 or (numeric == 1 and len(row) > 1 and not row[0][:3].isalpha())


def _header(name: str, rows: list[list[str]], settings: DataSettings) -> _Header:
    values = [i for i, row in enumerate(rows) if _is_values(row)]
    if values:  # a title may hold a date or two, but it is narrower than the table
        usual = Counter(_filled(rows[i]) for i in values).most_common(1)[0][0]
        values = [i for i in values if _filled(rows[i]) >= min(usual, 4)]
    if settings.header:
        return _Header(settings.header, values[0] if values else 0)
    headers = [i for i, row in enumerate(rows) if _is_header(row, settings)]
    if headers:
        top = max(headers, key=lambda i: len(_roles(rows[i], settings)))
        return _two_levels(rows, top)
    first = values[0] if values else len(rows)
    for top in reversed(range(first)):
        if _filled(rows[top]) >= 2 and (not values or len(rows[top]) >= _filled(rows[first])):
            return _Header(rows[top], top + 1)
    row = "|".join(rows[first] if values else []).rstrip("|").replace(",", ".")
    for vendor in VENDORS:
        if vendor.row and re.fullmatch(vendor.row, row):
            return _Header(vendor.header.split()[: row.count("|") + 1], first, guessed=vendor)
    raise UserError(
        f"{name} has no header that names its columns. Add one, or list them in data.header, "
        "such as [timestamp, open, high, low, close, volume]"
    )


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _two_levels(rows: list[list[str]], top: int) -> _Header:
    """yfinance puts a row of tickers below or above the fields, then a row that names the index."""
    fields = rows[top]
    for other in (top + 1, top - 1):
        row = rows[other] if 0 <= other < len(rows) else []
        if _filled(row[1:]) < max(_filled(fields[1:]), 1):
            continue
        words = all(re.search("[A-Za-z]", cell) for cell in row[1:] if cell)
        labelled = plain(row[0]) in TICKER_ROW and role_of(fields[0]) != "symbol"
        if labelled or (not row[0] and words and len(set(row[1:])) <= len(row) / 2):
            body = max(top, other) + 1
            if body < len(rows) and _filled(rows[body]) == 1 and role_of(rows[body][0]):
                body += 1
            return _Header(["Date", *fields[1:]], body, tickers=["", *row[1 : len(fields)]])
    return _Header(fields, top + 1)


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
