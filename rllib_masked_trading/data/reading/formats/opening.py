"""A source's tables, by the kind of each file."""

from collections.abc import Iterator

from rllib_masked_trading.data.reading.formats import sheets, sources, tables
from rllib_masked_trading.data.reading.formats.delimited import text_table
from rllib_masked_trading.data.reading.formats.tables import EmptyFileError, Table
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def source_tables(settings: DataSettings, notes: list[str]) -> Iterator[tuple[Table, str]]:
    """Each table, with the symbol that its rows get if it names none."""
    if not isinstance(settings.source, str):
        yield tables.frame_table(settings.source), settings.symbol or "bars"
        return
    files, passed_over = sources.find_files(settings.source)
    notes += passed_over
    for file, symbol in zip(files, sources.file_symbols(files), strict=True):
        try:
            for table in _file_tables(file, settings, notes):
                yield table, settings.symbol or table.header.symbol or symbol
        except EmptyFileError:
            if len(files) == 1:
                raise
            notes.append(f"{file.name}: skipped, since it is empty")


def only_table(settings: DataSettings, option: str) -> Table:
    """Of the source that a command's `option` names."""
    files, _ = sources.find_files(settings.source)
    table, *others = _file_tables(files[0], settings, [])
    if others or len(files) > 1:
        raise UserError(
            f"{option} takes one file of one sheet, and {settings.source_name} has several"
        )
    return table


def _file_tables(file: sources.File, settings: DataSettings, notes: list[str]) -> list[Table]:
    if file.suffix in sources.WORKBOOKS:
        return sheets.sheet_tables(file, settings, notes)
    if file.suffix in sources.JSON:
        return [sheets.json_table(file, settings)]
    if file.suffix in sources.PARQUET:
        return [tables.parquet_table(file)]
    if file.suffix in sources.FEATHER:
        return [tables.feather_table(file)]
    return [text_table(file, settings)]
