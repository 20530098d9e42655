"""Round trips: a position from its opening to flat, or to a flip."""

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest.costs import paid_for
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.backtest.tables import timestamps

Rows = dict[str, np.ndarray]  # of trades, by symbol and in the order in which they happened


def trip_profits(done: Simulation, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """On each fill that ends a position, all that it made: in cash, and as a share of equity.

    That is the change in its symbol's cash and position since the last such fill, but for interest.
    A book's equity is that of the close before the position was opened.
    """
    log, owner, quantity, position = done.log, rows["owner"], rows["quantity"], rows["position"]
    before = position - quantity
    ends = np.flatnonzero((quantity != 0) & (before != 0) & (before * position <= 0))

    def previous(values: np.ndarray, at_first: float) -> np.ndarray:
        return np.where(np.diff(owner[ends], prepend=-1) != 0, at_first, np.roll(values, 1))

    def so_far(values: np.ndarray) -> np.ndarray:
        return _running(values, done.owner)[rows["entry"][ends]]

    cash = rows["cash"][ends]
    if log.book:
        carried = so_far(log.fills["borrow_cost"] - done.paid_out)
        cash = -_running(rows["spent"], owner)[ends] - carried
    opening_fee = rows["fee"][ends] * np.abs(position[ends] / quantity[ends])  # a flip's share
    after = cash + position[ends] * rows["price"][ends] + opening_fee
    start = equity = previous(after, 0.0 if log.book else log.equity[0])
    if log.book:
        openings = np.flatnonzero((position != 0) & (position * before <= 0))
        equity = _equity_before(done, rows["time"][openings[np.searchsorted(openings, ends) - 1]])
    elif log.fills["interest"].any():
        earned = so_far(log.fills["interest"])
        after -= earned - previous(earned, 0)
    profit, gain = np.full((2, len(owner)), np.nan)
    profit[ends], gain[ends] = after - start, (after - start) / equity
    return profit, gain


def open_trades(done: Simulation, trades: pd.DataFrame) -> pd.DataFrame:
    """For each, the row of trades.parquet that would close it at its last price, for no cost.

    Its `profit` is all that its symbol made, less that of the round trips that were closed.
    """
    scenario, log, symbols = done.scenario, done.log, pd.Index(done.scenario.symbols)
    fills = trades.loc[trades["filled"], ["symbol", "timestamp", "position", "quantity", "profit"]]
    by_symbol = fills.groupby("symbol")
    names = np.flatnonzero(by_symbol["position"].last().reindex(symbols, fill_value=0))
    last = np.flatnonzero(done.last)[names]
    profit = -by_symbol["profit"].sum()[symbols[names]].to_numpy()
    if log.book:
        profit += np.bincount(done.owner, log.book.profit)[names]
        entries = fills[fills["position"] * (fills["position"] - fills["quantity"]) <= 0]
        opened = entries.groupby("symbol")["timestamp"].last()[symbols[names]].astype("int64")
        before = _equity_before(done, opened.to_numpy())
    else:
        interest = np.bincount(done.owner, log.fills["interest"])[names]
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


def round_trips(
    fills: pd.DataFrame, splits: np.ndarray | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """From the filled rows of trades.parquet, a row for each round trip that ended; and for each
    fill, the one that it ends or else is part of, or -1 for a position that is still open.

    `first` and `last` count fills. `entry` and `exit` are mean prices, `size` is the most that was
    held, and `costs` are those of the fills: a flip's are divided by quantity. Given each
    fill's `splits_so_far`, sizes and prices are in the shares that the trip ended with.
    """
    position, quantity, price = (fills[k].to_numpy() for k in ("position", "quantity", "price"))
    splits = np.ones(len(fills)) if splits is None else splits
    position, quantity, price = position / splits, quantity / splits, price * splits
    ends = fills["profit"].notna().to_numpy()
    last = np.flatnonzero(ends)
    closes = np.cumsum(ends) - ends + (fills["symbol"] != fills["symbol"].shift()).cumsum().values
    opens, numbers = closes + ends, closes[last]
    grown = np.maximum(np.abs(position) - np.abs(position - quantity), 0)
    opened = np.where(ends, np.abs(position), grown)
    closed = np.maximum(np.abs(quantity) - opened, 0)
    unit_cost = paid_for(fills) / np.abs(quantity)

    def total(trip: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(trip, values, 1)[numbers]

    holding = np.flatnonzero(position)
    first = holding[np.searchsorted(opens[holding], numbers)]
    trips = pd.DataFrame(
        {
            "first": first,
            "last": last,
            "long": position[first] > 0,
            "size": pd.Series(np.abs(position)).groupby(opens).max()[numbers].to_numpy(),
            "entry": total(opens, opened * price) / total(opens, opened),
            "exit": total(closes, closed * price) / total(closes, closed),
            "costs": total(opens, opened * unit_cost) + total(closes, closed * unit_cost),
            **{key: fills[key].to_numpy()[last] for key in ("profit", "return", "reason")},
        }
    )
    trips["size"] *= splits[last]
    trips[["entry", "exit"]] /= splits[last, None]
    return trips, pd.Index(numbers).get_indexer(closes)


def splits_so_far(fills: pd.DataFrame, actions: pd.DataFrame) -> np.ndarray:
    """At each fill, how many shares its symbol's first has become, by corporate_actions.parquet."""
    shares, rows = np.ones(len(fills)), fills.groupby("symbol").indices
    for symbol, own in actions[actions["split"] != 1].groupby("symbol"):
        if (at := rows.get(symbol)) is not None:
            count = own["timestamp"].searchsorted(fills["timestamp"].iloc[at], "right")
            shares[at] = np.append(1, own["split"].cumprod())[count]
    return shares


def _running(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
    return pd.Series(values).groupby(owner).cumsum().to_numpy()


def _equity_before(book: Simulation, times: np.ndarray) -> np.ndarray:
    return book.curve.equity[np.searchsorted(book.curve.time, times) - 1]
