"""Workbooks and JSON. Their cells become text, so that they are understood just as a CSV's are."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rllib_masked_trading.data.reading.formats.header import (
    HEAD,
    Header,
    find_header,
    is_header,
    table_length,
)
from rllib_masked_trading.data.reading.formats.sources import File, not_text, without_period
from rllib_masked_trading.data.reading.formats.tables import EmptyFileError, Table, check_size
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

MAX_BYTES = 512 << 20  # unpacked. Each cell is a Python object for a while
MAX_CELLS = 50_000_000

Grid = list[list[str]]


def sheet_tables(file: File, settings: DataSettings, notes: list[str]) -> list[Table]:
    """Each visible sheet that holds a table of bars. Of several, each one's name is its symbol."""
    sheets = {name: grid for name, grid in _sheets(file).items() if any(map(any, grid))}
    if not sheets:
        raise EmptyFileError(f"{file.name} is empty")
    taken = [name for name, grid in sheets.items() if _has_bars(grid, settings)] or [*sheets][:1]
    notes += [
        f"{file.name}, sheet {name}: skipped, since it has no header of bars"
        for name in sheets
        if name not in taken
    ]
    if len(sheets) == 1:
        return [_table(file.name, sheets[taken[0]], settings)]
    tables = [_table(f"{file.name}, sheet {name}", sheets[name], settings) for name in taken]
    if len(tables) == 1:
        return tables
    # A year or `Sheet2` is a piece of the file's one history.
    for i, (table, name) in enumerate(zip(tables, taken, strict=True)):
        symbol = table.header.symbol or without_period(re.sub(r"^Sheet ?\d+$", "", name))
        tables[i] = replace(table, header=table.header._replace(symbol=symbol))
    return tables


def _sheets(file: File) -> dict[str, Grid]:
    import openpyxl  # it takes a while

    content = io.BytesIO(_content(file))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > MAX_BYTES:
            raise _too_large(file.name)
        with warnings.catch_warnings(action="ignore"):  # about styles and charts
            book, sheets = openpyxl.load_workbook(content, read_only=True, data_only=True), {}
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size
                    sheets[sheet.title] = _grid(file.name, sheet.iter_rows(values_only=True))
        return sheets
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise UserError(
            f"{file.name} is not a workbook that can be read ({error!s:.100}). If it has a "
            "password, save it without; or save it as CSV"
        ) from None


def _has_bars(grid: Grid, settings: DataSettings) -> bool:
    rows = _head(grid, settings)
    try:
        header = find_header("", rows, settings)
    except UserError:
        return False
    named = settings.header or header.guessed or any(is_header(row, settings) for row in rows)
    return bool(named) and any(map(any, rows[header.body :]))


def json_table(file: File, settings: DataSettings) -> Table:
    content = _content(file)
    try:
        text = content.decode("utf-8-sig" if settings.encoding == "utf-8" else settings.encoding)
        value = json.loads(text) if text.strip() else []
    except UnicodeError:
        raise not_text(file.name, settings.encoding) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.name} is not JSON: {error}. Is the file complete?") from None
    names, rows = _json_rows(file.name, value)
    if not (grid := _grid(file.name, rows)):
        raise EmptyFileError(f"{file.name} is empty")
    return _table(file.name, grid, settings, Header(names) if names else None)


def _json_rows(name: str, value: object) -> tuple[list[str], Iterable[Sequence[object]]]:
    """The names of the columns, if it has any, and the rows."""
    if isinstance(value, dict):  # a list of rows among other things, or a list for each column
        lists = {key: part for key, part in value.items() if isinstance(part, list) and part}
        nested = [part for part in lists.values() if isinstance(part[0], list | dict)]
        if len(lists) > 1 and not nested and len({len(part) for part in lists.values()}) == 1:
            return list(lists), zip(*lists.values(), strict=True)
        if len(lists) == len(nested) == 1:
            value = nested[0]
    if isinstance(value, list) and all(isinstance(row, list) for row in value):
        return [], value
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        names = list(dict.fromkeys(key for row in value for key in row))
        return names, ([row.get(key) for key in names] for row in value)
    raise UserError(
        f"{name} is not a table. Write a list of bars, each as [time, open, high, low, close, "
        'volume] or as {"time": ..., "close": ...}; from pandas, to_json(orient="records")'
    )


def _content(file: File) -> bytes:
    with file.open() as stream:
        if len(content := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise _too_large(file.name)
    return content


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_CELLS:,} cells for its kind; "
        "save it as CSV or Parquet"
    )


def _grid(name: str, rows: Iterable[Sequence[object]]) -> Grid:
    """Without the empty rows and cells at its ends, which a sheet's formatting leaves."""
    grid, width = [], 1
    for row in rows:
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        grid.append(cells)
        width = max(width, len(row))
        if len(grid) * width > MAX_CELLS:
            raise _too_large(name)
    while grid and not grid[-1]:
        grid.pop()
    return grid


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        return f"{text}0" if text[-4:-3] == "." and "e" not in text else text  # 1.234 is never 1234
    return "" if cell is None else str(cell).strip().encode(errors="replace").decode()


def _head(grid: Grid, settings: DataSettings) -> Grid:
    rows = grid[settings.skip_rows or 0 :][:HEAD]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _table(name: str, grid: Grid, settings: DataSettings, header: Header | None = None) -> Table:
    above = 0
    if not header:
        header = find_header(name, _head(grid, settings), settings)
        above = (settings.skip_rows or 0) + header.body
    check_size(name, 0, len(header.names))
    length = table_length(header, grid[above:]) if header.may_end else None
    body = grid[above:][:length]
    width = len(header.names)
    columns = [
        pa.array([r[i] if i < len(r) else "" for r in body], pa.string()) for i in range(width)
    ]
    return Table(name, header, lambda wanted, _: [columns[i] for i in wanted], above + 1, length)
