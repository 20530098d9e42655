"""A finished backtest, read back from its folder as any release wrote it."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.errors import UnreadableError, UserError
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import about
from rllib_masked_trading.evaluation.report.output import ABOUT, BOOK, STEPS, SUMMARY
from rllib_masked_trading.evaluation.statistics.summary import FORMAT_VERSION
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.files import read_file


class Record(NamedTuple):
    summary: Summary
    about: Summary  # empty for the first release, which wrote none
    curve: Curve


def read_record(folder: Path) -> Record | None:
    """Of a backtest, a run, a sweep or a walk-forward. None if it holds no backtest."""
    if (folder / "result.json").is_file():  # a run, whatever else was put in its folder
        return _read(folder / "test")
    return _read(folder) or _read(folder / "test")


def _read(own: Path) -> Record | None:
    if not (own / SUMMARY).is_file():
        return None
    try:
        summary = json.loads(read_file(own / SUMMARY))
        if "held_out" not in summary:  # an env's, or a comparison
            return None
        found = json.loads(read_file(own / ABOUT)) if (own / ABOUT).is_file() else {}
        newer = summary["format_version"] > FORMAT_VERSION
        if newer or found.get("format_version", 0) > about.FORMAT_VERSION:
            raise ValueError("it was written by a newer release")
        tables = own / "best" / "test" if "sweep" in summary else own
        return Record(summary, found, _read_curve(tables, summary))
    except UnreadableError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise UserError(f"cannot read the backtest in {own} ({error})") from None


def _read_curve(folder: Path, summary: Summary) -> Curve:
    """`Backtest.curve`, from the tables."""
    rate, is_book = summary.get("interest_rate", 0.0), "book" in summary
    yearly = summary.get("bars_per_year", 0.0)
    columns = ["timestamp", "equity", *["symbol"] * (not is_book)]
    rows = pd.read_parquet(folder / (BOOK if is_book else STEPS), columns=columns)
    times, equity = _microseconds(rows["timestamp"]), rows["equity"].to_numpy()
    if is_book or len(summary["symbols"]) == 1:
        return Curve(times, equity, rate, yearly)
    first = (rows["symbol"] != rows["symbol"].shift()).to_numpy()
    time, place = np.unique(times, return_inverse=True)
    changes = np.bincount(place, np.where(first, 0, np.diff(equity, prepend=0)))
    for row in summary.get("delistings", ()):  # a loss is in the rows only once the bars resume
        if row["loss"]:
            declared, last = _microseconds([row["timestamp"], row["last_bar"]])
            later = place[(rows["symbol"] == row["symbol"]).to_numpy() & (times > last)]
            changes[np.searchsorted(time, declared)] -= row["loss"]
            changes[later[:1]] += row["loss"]
    return Curve(time, equity[first].sum() + np.cumsum(changes), rate, yearly)


def _microseconds(times: pd.Series | list[str]) -> np.ndarray:
    return pd.DatetimeIndex(times).as_unit("us").asi8
