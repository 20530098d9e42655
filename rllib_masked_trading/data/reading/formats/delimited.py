"""Delimited text, however untidy. Its first lines settle the layout, and Arrow parses the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from rllib_masked_trading.data.reading.formats import tables
from rllib_masked_trading.data.reading.formats.cells import Cells
from rllib_masked_trading.data.reading.formats.header import (
    HEAD,
    find_header,
    is_header,
    table_length,
)
from rllib_masked_trading.data.reading.formats.sources import MAX_LINE_BYTES, File, not_text
from rllib_masked_trading.data.reading.formats.tables import EmptyFileError, Table, check_size
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

SEPARATORS = "\t;|, "  # the comma is late because it is also a decimal mark
BLOCK = MAX_LINE_BYTES // 2  # characters
BATCH = 32  # blocks that are parsed side by side, and so held as text at once
_END = "\0"  # a line put after each block: a quote that is left open takes it in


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
    check_size(file.name, 0, max(len(header.names), *map(len, rows)))
    above = skipped + starts[header.body]
    if len(lines) == HEAD and file.is_local:  # counting is quick, and parsing is not
        check_size(file.name, file.count_lines(tables.MAX_BARS + above) - above)
    length = None
    if header.may_end:
        if separator == ";" and not settings.decimal and settings.reader_version > 2:
            _refuse_points(file.name, [cell for row in rows[header.body :] for cell in row[1:]])
        with file.open_text(settings.encoding) as text:
            body = (line.strip(" ").split(separator, 2) for line in islice(text, above, None))
            length = table_length(header, ([c.strip(' "\n') for c in row] for row in body))

    def fetch(positions: list[int], numeric: Collection[int]) -> list[Cells]:
        def read(text: TextIO, floats: Collection[int]) -> list[Cells]:
            types = {str(i): pa.float64() if i in floats else pa.string() for i in positions}
            parser = _Parser(file.name, separator, len(header.names), types)
            return parser.table(text, above, length).columns

        if numeric and settings.decimal != ",":  # most files have plain numbers, and no $1,200
            with file.open_text(settings.encoding) as text, suppress(pa.ArrowInvalid):
                return read(text, numeric)
        with file.open_text(settings.encoding) as text:
            return read(text, ())

    return Table(file.name, header, fetch, above + 1, length)


def _refuse_points(name: str, cells: list[str]) -> None:
    """Where semicolons part the cells, 4.000 beside whole numbers may be four thousand."""
    marked = [cell for cell in cells if re.search(r"\d[.,]\d", cell)]
    thousands = all(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell) for cell in marked)
    if marked and thousands and any(map(str.isdigit, cells)):
        raise UserError(
            f"{name}: {marked[0]!r} could have a decimal point or a thousands point; set "
            "data.decimal to point or comma"
        )


def _split(
    name: str, lines: list[str], settings: DataSettings
) -> tuple[str, list[list[str]], list[int]]:
    """The separator, the rows, and the line at which each row starts and the last one ends."""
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
        dated = [row for row in rows if row and row[0][:1].isdigit()]  # titles may outnumber them
        widths = Counter(len(row) for row in (dated if len(dated) > 1 else rows) if any(row))
        split = 2 * widths[1] <= widths.total()
        headed = separator != " " and any(is_header(row, settings) for row in rows)
        candidates.append(((headed, split), (separator, rows, starts)))
    if not any(any(score) for score, _ in candidates):
        raise UserError(f"{name} does not split into columns; if it is a table, set data.separator")
    return max(candidates, key=lambda candidate: candidate[0])[1]


class _Block(NamedTuple):
    """Parsed lines. Blank ones are kept as rows, so that messages can number the rows."""

    even: pa.Table  # the rows that have as many cells as the header
    uneven: list[arrow_csv.InvalidRow]  # the others

    @property
    def rows(self) -> int:
        return len(self.even) + len(self.uneven)

    @property
    def ends_in_a_quote(self) -> bool:
        return (self.rows, _END) not in [(row.number, row.text) for row in self.uneven[-1:]]


@dataclass(frozen=True)
class _Parser:
    name: str
    separator: str
    width: int
    types: dict[str, pa.DataType]  # of the columns to read, by position

    def table(self, text: TextIO, above: int, length: int | None) -> pa.Table:
        """All below the first `above` lines, or `length` of them."""
        if length is not None:
            text = io.StringIO("".join(islice(text, above + length)))
        parts, row, unclosed = [pa.schema(self.types).empty_table()], above, ""
        blocks = _whole_lines(text, above)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            batches = iter(lambda: list(islice(blocks, BATCH)), [])
            parsed = (zip(batch, pool.map(self._parsed, batch), strict=True) for batch in batches)
            for lines, block in chain.from_iterable(parsed):
                if unclosed:  # a quoted cell goes on from the block before
                    block = self._parsed(unclosed + lines)
                if not block.ends_in_a_quote:
                    parts.append(self._evened(block, row))
                    row, unclosed = row + len(parts[-1]), ""
                    check_size(self.name, row - above)
                elif len(unclosed := unclosed + lines) > 4 * MAX_LINE_BYTES:
                    break
        if unclosed:
            row += self._parsed(unclosed).rows
            raise UserError(f"{self.name}, row {row}: a quote is never closed; fix it")
        return pa.concat_tables(parts)

    def _parsed(self, lines: str) -> _Block:
        quoted = '"' in lines
        if self.separator == " ":
            lines = re.sub(r"(?m)^ +|(?<= ) +", "", lines)
        elif quoted and ' "' in lines:  # Arrow sees a quote only at the very start of a cell
            lines = re.sub(rf'(?m)(^|{re.escape(self.separator)}) +"', r'\1"', lines)
        uneven: list[arrow_csv.InvalidRow] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        content = (lines + _END).encode()
        names = [str(i) for i in range(max(self.width, 2))]  # so that `_END` is always uneven
        even = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=self.types,
                null_values=["", "null", "NA", "N/A"],
                include_columns=list(self.types),
            ),
        )
        return _Block(even, uneven)

    def _evened(self, block: _Block, above: int) -> pa.Table:
        """With its uneven rows back in place: short ones filled, and empty spare cells dropped."""
        if not (uneven := block.uneven[:-1]):
            return block.even
        mended = self._parsed("".join(self._mended(row, above) + "\n" for row in uneven)).even
        is_uneven = np.isin(np.arange(1, block.rows), [row.number for row in uneven])
        places = np.argsort(is_uneven, kind="stable")
        return pa.concat_tables([block.even, mended]).take(np.argsort(places))

    def _mended(self, row: arrow_csv.InvalidRow, above: int) -> str:
        if (spare := row.actual_columns - row.expected_columns) < 0:
            return row.text + self.separator * -spare
        kept, *cells = row.text.rsplit(self.separator, spare)
        if any(cell.strip() not in ("", '""') for cell in cells):
            raise UserError(
                f"{self.name}, row {above + row.number} has more cells than the {self.width} of "
                "the header. Quote values that hold the separator, or set data.separator or "
                "data.header"
            )
        return kept


def _whole_lines(text: TextIO, above: int) -> Iterator[str]:
    for _ in range(above):
        text.readline()
    while lines := text.read(BLOCK) + text.readline():
        lines = lines.replace("\n\ufeff", "\n")  # of joined files; Arrow drops only a block's first
        # A program that died while writing may leave zeros at the end.
        yield lines if lines.endswith("\n") else lines.rstrip("\0") + "\n"
