"""A file's tables, by its kind."""

from rllib_masked_trading.data.reading.formats import sheets, sources, tables
from rllib_masked_trading.data.reading.formats.delimited import text_table
from rllib_masked_trading.data.settings import DataSettings


def open_tables(file: sources.File, settings: DataSettings, notes: list[str]) -> list[tables.Table]:
    """Only a workbook has several."""
    if file.suffix in sources.WORKBOOKS:
        return sheets.sheet_tables(file, settings, notes)
    if file.suffix in sources.JSON:
        return [sheets.json_table(file, settings)]
    if file.suffix in sources.PARQUET:
        return [tables.parquet_table(file)]
    if file.suffix in sources.FEATHER:
        return [tables.feather_table(file)]
    return [text_table(file, settings)]
