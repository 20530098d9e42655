"""The quick case of delimited text: UTF-8, with the same number of cells in every row.

Arrow reads it several times as fast as the general reader. At anything that the two might read
differently this gives up, so every error and every oddity is the general reader's.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import pyarrow as pa
from pyarrow import csv

from rllib_masked_trading.data.reading.formats.cells import Cells
from rllib_masked_trading.data.reading.formats.tables import check_size
from rllib_masked_trading.data.reading.sources import MAX_LINE_BYTES, File

BLOCK_BYTES = MAX_LINE_BYTES // 2  # so that no line which spans two is over the limit
BATCH = 32  # blocks that are parsed side by side, and so held as text at once
_BOM = "\ufeff".encode()


class _IrregularError(Exception):
    pass


def regular_body(
    file: File,
    separator: str,
    above: int,
    width: int,
    positions: list[int],
    floats: Collection[int],
) -> list[Cells] | None:
    """The columns at `positions` below the first `above` lines, as text or as `floats`."""
    types = {str(i): pa.float64() if i in floats else pa.string() for i in positions}
    options = {
        "read_options": csv.ReadOptions(
            use_threads=False, block_size=4 * BLOCK_BYTES, column_names=[*map(str, range(width))]
        ),
        "parse_options": csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        "convert_options": csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            null_values=["", "null", "NA", "N/A"],
            include_columns=list(types),
        ),
    }
    parts: list[pa.Table] = []
    blocks, count = _whole_lines(file, above), 0
    try:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            while batch := list(islice(blocks, BATCH)):
                for part in pool.map(_parsed, batch, repeat(options)):
                    parts.append(part)
                    check_size(file.name, count := count + len(part))
    except (_IrregularError, pa.ArrowInvalid, UnicodeError):
        return None
    return pa.concat_tables(parts).columns if parts else None


def _whole_lines(file: File, above: int) -> Iterator[bytes]:
    rest = None
    for block in file.blocks(BLOCK_BYTES):
        if rest is None:
            lines = block.removeprefix(_BOM).splitlines(keepends=True)
            if len(lines) <= above:
                raise _IrregularError
            block, rest = b"".join(lines[above:]), b""
        end = block.rfind(b"\n") + 1
        if end:
            yield rest + memoryview(block)[:end]
            rest = block[end:]
        elif len(rest := rest + block) >= BLOCK_BYTES:
            raise _IrregularError
    if rest:
        yield rest + b"\n"


def _parsed(lines: bytes, options: dict[str, object]) -> pa.Table:
    if b"\0" in lines or (not lines.isascii() and lines.decode().startswith("\ufeff")):
        raise _IrregularError
    if b'"' not in lines:
        return csv.read_csv(pa.py_buffer(lines), **options)
    # A quote that is still open at the end of a line takes in the next, so one more is added.
    table = csv.read_csv(pa.py_buffer(lines + b"\n"), **options)
    count = lines.count(b"\n")
    if b"\r" in lines:
        count += lines.count(b"\r") - lines.count(b"\r\n")
    if len(table) != count + 1 or b' "' in lines:
        raise _IrregularError
    return table[:count]
