"""The positions that a backtest ends with."""

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest import tables
from rllib_masked_trading.evaluation.backtest.delistings import timestamps
from rllib_masked_trading.evaluation.backtest.run import Backtest


def open_trades(backtest: Backtest, trades: pd.DataFrame) -> pd.DataFrame:
    """For each, the row of trades.parquet that would close it at its last price, for no cost.

    Its `profit` is all that its symbol made, less that of the round trips that were closed.
    """
    scenario, log, symbols = backtest.scenario, backtest.log, pd.Index(backtest.scenario.symbols)
    fills = trades.loc[trades["filled"], ["symbol", "timestamp", "position", "quantity", "profit"]]
    by_symbol = fills.groupby("symbol")
    names = np.flatnonzero(by_symbol["position"].last().reindex(symbols, fill_value=0))
    last = np.flatnonzero(np.roll(log.first, -1))[names]
    profit = -by_symbol["profit"].sum()[symbols[names]].to_numpy()
    if log.book:
        profit += np.bincount(tables.owners(log), log.book.profit)[names]
        entries = fills[fills["position"] * (fills["position"] - fills["quantity"]) <= 0]
        opened = entries.groupby("symbol")["timestamp"].last()[symbols[names]].astype("int64")
        before = log.book.closes["equity"][np.searchsorted(scenario.times, opened) - 1]
    else:
        interest = np.bincount(tables.owners(log), log.fills["interest"])[names]
        profit += log.equity[last] - log.equity[0] - interest
        before = log.equity[last] - profit
    return pd.DataFrame(
        {
            "timestamp": timestamps(scenario.bars.time[log.row[last]]),
            "symbol": symbols[names],
            "quantity": -scenario.contracts(log.account["quantity"][last], log.row[last]),
            "price": scenario.tape["close"][log.row[last]],
            "position": 0.0,
            "profit": profit,
            "return": profit / before,
        }
    )
