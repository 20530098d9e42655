"""One kind of table for every source; and the sources whose columns have names and types."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_masked_trading.data.bars import MAX_BARS
from rllib_masked_trading.data.reading.columns.headings import unique, vendor_of
from rllib_masked_trading.data.reading.columns.vendors import Vendor
from rllib_masked_trading.data.reading.formats.cells import Cells, Column
from rllib_masked_trading.data.reading.formats.header import Header
from rllib_masked_trading.data.reading.formats.sources import File
from rllib_masked_trading.errors import UserError

MAX_WIDTH = 10_000  # columns

# Reads only the columns at the first positions. Those at the second may come as floats, if all do.
Fetch = Callable[[list[int], Collection[int]], list[Cells]]


class EmptyFileError(UserError):
    """One empty file among many is passed over."""


@dataclass(frozen=True)
class Table:
    name: str
    header: Header
    fetch: Fetch
    first_row: int = 1  # the number that the user's editor gives the first row of values
    length: int | None = None  # if further tables follow, which are not read
    notes: list[str] = field(default_factory=list)

    @cached_property
    def names(self) -> dict[int, str]:
        """The headings, by position."""
        names = self.header.names
        return dict(enumerate(names if self.header.tickers else unique(names)))

    def vendor(self, reader_version: int) -> Vendor | None:
        vendor = self.header.guessed or vendor_of([*self.names.values()])
        return vendor if vendor and vendor.since <= reader_version else None

    def note(self, text: str) -> None:
        self.notes.append(f"{self.name}: {text}")

    def read(self, positions: Iterable[int], numeric: Collection[int] = ()) -> dict[int, Column]:
        wanted = sorted(set(positions))
        arrays = self.fetch(wanted, numeric)
        rows = np.arange(len(arrays[0]), dtype=np.int32) + self.first_row
        return {
            position: Column.of(self.name, self.names[position], array, rows)
            for position, array in zip(wanted, arrays, strict=True)
        }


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

    def fetch(positions: list[int], _: Collection[int]) -> list[Cells]:
        count = len(levels)
        return [_arrow(levels[i] if i < count else frame.iloc[:, i - count]) for i in positions]

    names = [level.name or "" for level in levels] + list(frame.columns)
    return Table("DataFrame", Header([str(name) for name in names]), fetch)


def _arrow(values: pd.Series | pd.Index) -> Cells:
    if values.dtype.kind == "O":  # mixed objects, categories, periods: read them as a file has them
        values = values.astype("str")
    return pa.array(values, from_pandas=True)


def check_size(name: str, rows: int, width: int = 0) -> None:
    if rows > MAX_BARS:
        raise UserError(f"{name} is over the limit of {MAX_BARS:,} rows; use fewer or longer bars")
    if width > MAX_WIDTH:
        raise UserError(f"{name} is over the limit of {MAX_WIDTH:,} columns; drop some")


def parquet_table(file: File) -> Table:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream)
        names = parquet.schema_arrow.names
        check_size(file.name, parquet.metadata.num_rows, len(names))

    def fetch(positions: list[int], _: Collection[int]) -> list[Cells]:
        with file.open() as stream:
            return pq.ParquetFile(stream).read([names[i] for i in positions]).columns

    return Table(file.name, _stored_header(names), fetch)


def feather_table(file: File) -> Table:
    with file.open() as stream:
        names = pa.ipc.open_file(stream).schema.names
    check_size(file.name, 0, len(names))

    def fetch(positions: list[int], _: Collection[int]) -> list[Cells]:
        batches, count = [], 0
        with file.open() as stream:
            options = pa.ipc.IpcReadOptions(included_fields=positions)
            reader = pa.ipc.open_file(stream, options=options)
            for number in range(reader.num_record_batches):
                batches.append(reader.get_batch(number))
                check_size(file.name, count := count + len(batches[-1]))
        return pa.Table.from_batches(batches, reader.schema).columns

    return Table(file.name, _stored_header(names), fetch)


def _stored_header(names: list[str]) -> Header:
    return Header(["" if name.startswith("__index_level_") else name for name in names])
