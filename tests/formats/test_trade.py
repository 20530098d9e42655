"""A state of `trade` must go on in every later release. Never rewrite the folders beside this file.

Each has traded three bars through `files`, and has orders that the desk has yet to fill.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from rllib_masked_trading import UserError, trade, trade_report
from rllib_masked_trading.workflows.trade.journal import FORMAT_VERSION

HERE = Path(__file__).parent


def step(folder):
    bars = folder / "bars.csv"
    now = pd.read_csv(bars, parse_dates=["timestamp"])["timestamp"].max() + pd.Timedelta(days=1)
    return trade(folder / "policy", broker="files", bars=bars, state=folder / "desk", now=now)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_state_books_its_open_orders_and_goes_on(version, tmp_path):
    folder = shutil.copytree(HERE / f"trade_v{version}", tmp_path / "copy")
    last = pd.read_csv(folder / "bars.csv").groupby("symbol").last()
    orders = pd.read_csv(folder / "desk/orders.csv", index_col="client_id")
    fills = pd.read_csv(folder / "desk/fills.csv", index_col="client_id")
    waiting = orders.drop(fills.index)
    assert len(waiting)
    for client_id, order in waiting.iterrows():
        fills.loc[client_id] = *last.loc[order.symbol, ["timestamp"]], order.quantity, 50.0, 1
    fills.to_csv(folder / "desk/fills.csv")

    done, signed = step(folder), orders["quantity"] * orders["side"].map({"buy": 1, "sell": -1})
    made = signed * (orders["symbol"].map(last["close"]) - fills["price"]) - fills["fee"]
    assert (done.booked, done.equity) == (1, pytest.approx(100_000 + made.sum(), rel=1e-12))
    report = trade_report(folder / "policy", folder / "desk")
    assert (report["bars"], report["orders"]) == (4, len(orders))


def test_a_newer_or_damaged_state_is_refused(tmp_path):
    folder = shutil.copytree(HERE / "trade_v1", tmp_path / "copy")
    with closing(sqlite3.connect(file := folder / "desk/state.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="upgrade"):
        step(folder)
    file.write_bytes(b"no database" * 100)
    with pytest.raises(UserError, match="is damaged"):
        step(folder)
