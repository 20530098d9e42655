"""A backtest's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from rllib_masked_trading.evaluation import tables
from rllib_masked_trading.evaluation.backtest import Backtest


def write_backtest(
    backtest: Backtest, folder: Path, *, history: Sequence[Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    trades = backtest.trades_frame()
    summary = {**backtest.curve.figures(), "trades": int(trades["filled"].sum())}
    trades.to_parquet(folder / "trades.parquet")
    pq.write_table(tables.steps_table(backtest.desk, backtest.log), folder / "steps.parquet")
    (folder / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False))
    return summary
