"""book.parquet, and the columns of trades.parquet that differ in a book."""

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.evaluation.backtest.log import Log, paid_out
from rllib_masked_trading.evaluation.backtest.round_trips import trip_worths
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.kernel.exits import CASH_IN_LIEU, DELISTED, EXITS

Rows = dict[str, np.ndarray]  # of trades, by symbol and in the order in which they happened


def book_table(scenario: Scenario, log: Log) -> pa.Table:
    assert log.book
    columns = {name: log.book.closes[name] for name in ("equity", "cash", "gross", "net", "names")}
    return pa.table(
        {"timestamp": pa.array(scenario.universe.times, pa.timestamp("us", "UTC"))} | columns
    )


def pooled_cash(scenario: Scenario, log: Log, rows: Rows) -> np.ndarray:
    """The book's cash after each row. In a bar, exits that precede the orders come first, then
    sales, then the purchases that they fund, then the exits of the bar's range."""
    assert log.book
    closes, entry, quantity = log.book.closes, rows["entry"], rows["quantity"]
    step = np.searchsorted(scenario.universe.times, rows["time"])
    early = (log.account["exit_due"][entry - 1] > 0) | ~scenario.tape["has_open"][log.row[entry]]
    early &= log.fills["order_quantity"][entry] == 0
    early |= np.isin(rows["reason"], (DELISTED, CASH_IN_LIEU))
    is_exit = (rows["reason"] > 0) & (rows["reason"] < len(EXITS))
    phase = np.where(~is_exit, 1 + (quantity != 0) + (quantity > 0), 4 * ~early)
    order = np.lexsort((phase, step))
    spent = np.empty(len(order))
    spent[order] = pd.Series(_spent(rows)[order]).groupby(step[order]).cumsum()
    steps = np.searchsorted(scenario.universe.times, scenario.bars.time[log.row])
    spent -= np.bincount(steps, paid_out(log.fills), len(closes))[step]
    return closes["cash"][step - 1] - closes["borrowing"][step] + closes["interest"][step] - spent


def round_trips(
    scenario: Scenario, log: Log, owner: np.ndarray, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """On each fill that ends a position, all that it made: in cash, and as a share of the book's
    equity at the close before it was opened."""
    assert log.book
    carrying = pd.Series(log.fills["borrow_cost"] - paid_out(log.fills))
    carried = carrying.groupby(np.cumsum(log.first)).cumsum().to_numpy()
    own_cash = -pd.Series(_spent(rows)).groupby(owner).cumsum().to_numpy() - carried[rows["entry"]]
    ends, start, after = trip_worths(owner, rows, own_cash, 0.0)
    position = rows["position"]
    openings = np.flatnonzero((position != 0) & (position * (position - rows["quantity"]) <= 0))
    opened = rows["time"][openings[np.searchsorted(openings, ends) - 1]]
    equity = log.book.closes["equity"][np.searchsorted(scenario.universe.times, opened) - 1]
    profit, gain = np.full((2, len(owner)), np.nan)
    profit[ends], gain[ends] = after - start, (after - start) / equity
    return profit, gain


def _spent(rows: Rows) -> np.ndarray:
    return np.where(rows["quantity"] != 0, rows["quantity"] * rows["price"], 0) + rows["fee"]
