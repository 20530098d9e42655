"""A backtest's folder."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest import tables
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin, describe
from rllib_masked_trading.evaluation.report.page import render_page
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import History, Summary
from rllib_masked_trading.files import write_file

REPORT, SUMMARY, STEPS, TRADES = "report.html", "summary.json", "steps.parquet", "trades.parquet"
BOOK, ABOUT, ACTIONS = "book.parquet", "about.json", "corporate_actions.parquet"
ROLLS = "rolls.parquet"
FILES = (REPORT, SUMMARY, STEPS, TRADES, BOOK, ABOUT, ACTIONS, ROLLS)


def write_analysis(
    analysis: Analysis, folder: Path, *, history: History = (), origin: Origin = UNKNOWN
) -> None:
    write_tables(analysis, folder)
    write_report(analysis, folder, histories=[history], origin=origin)


def write_tables(analysis: Analysis, folder: Path) -> None:
    backtest = analysis.backtest
    write_parquet(folder / STEPS, tables.steps_tables(backtest))
    write_parquet(folder / TRADES, pa.Table.from_pandas(analysis.trades, preserve_index=False))
    if backtest.scenario.book:
        write_parquet(folder / BOOK, tables.book_table(backtest))
    if backtest.scenario.account.traded_prices:
        write_parquet(folder / ACTIONS, tables.actions_table(backtest))
    if backtest.scenario.bars.futures:
        write_parquet(folder / ROLLS, tables.rolls_table(backtest))


def write_report(
    analysis: Analysis,
    folder: Path,
    *,
    histories: Sequence[History],
    seeds: Sequence[Curve] = (),
    trials: Sequence[Summary] = (),
    origin: Origin = UNKNOWN,
) -> None:
    page = render_page(analysis, histories=histories, seeds=seeds, trials=trials, origin=origin)
    write_file(folder / ABOUT, json.dumps(describe(analysis.backtest, origin), indent=2).encode())
    write_page(folder, page, analysis.summary)


def write_page(folder: Path, page: str, summary: Summary) -> None:
    """The page, then the summary: a folder that has summary.json is complete."""
    write_file(folder / REPORT, page.encode())
    write_file(folder / SUMMARY, json.dumps(summary, indent=2, allow_nan=False).encode())


def write_parquet(path: Path, table: pa.Table | Iterator[pa.Table]) -> None:
    """A table, or its pieces."""
    pieces, sink = iter([table]) if isinstance(table, pa.Table) else table, pa.BufferOutputStream()
    first = next(pieces)
    words = [field.name for field in first.schema if "string" in str(field.type)]  # no numbers
    with pq.ParquetWriter(sink, first.schema, use_dictionary=words) as writer:
        for piece in chain([first], pieces):
            writer.write_table(piece)
    write_file(path, sink.getvalue())


def read_history(path: Path) -> list[dict[str, Any]]:
    """The lines of a result.json, if there is one. A run in progress may have half a line."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line]
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged; delete its line {error.doc!r:.80}") from None
