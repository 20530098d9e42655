"""trades.parquet: the fills and the unfilled orders of a simulation."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest import costs
from rllib_masked_trading.evaluation.backtest.round_trips import Rows, trip_profits
from rllib_masked_trading.evaluation.backtest.simulation import Closures, Simulation
from rllib_masked_trading.evaluation.backtest.tables import timestamps
from rllib_masked_trading.market.kernel.exits import CASH_IN_LIEU, DELISTED, EXITS, WRITE_OFFS
from rllib_masked_trading.market.orders import REASONS
from rllib_masked_trading.market.rules.blocking import CAUSES
from rllib_masked_trading.market.rules.cuts import CUTS

ORDER = 0
UNFILLED = (*CAUSES, *CUTS, *EXITS)  # the causes of an order that did not fill


class _Trades(NamedTuple):
    """Columns of one length. A number stands for a column of itself."""

    entry: np.ndarray
    time: np.ndarray
    reason: np.ndarray | int  # indexes REASONS
    previous_level: np.ndarray
    cash: np.ndarray  # after it
    position: np.ndarray | float = 0.0
    target: np.ndarray | float = 0.0
    quantity: np.ndarray | float = 0.0
    price: np.ndarray | float = np.nan
    fee: np.ndarray | float = 0.0
    reduce_only: np.ndarray | bool = True
    cause: np.ndarray | int = 0  # indexes UNFILLED


def trades_frame(done: Simulation) -> pd.DataFrame:
    """A row for each fill and each unfilled order, by symbol and in the order they happened."""
    scenario, log = done.scenario, done.log
    parts = [*_while_absent(done)] if log.book else [_delisted(done)]
    parts += [_unfilled(done), _filled(done), _exits(done)]
    columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    joined = {name: np.concatenate(c) for name, c in zip(_Trades._fields, columns, strict=True)}
    joined["owner"] = done.owner[joined["entry"]]
    order = np.lexsort((joined["time"], joined["owner"]))
    rows = {name: column[order] for name, column in joined.items()}
    quantity, price, position = rows["quantity"], rows["price"], rows["position"]
    rows["spent"] = np.where(quantity != 0, quantity * price, 0) + rows["fee"]
    bar, charged = (
        log.row[rows["entry"]],
        np.where(np.isin(rows["reason"], WRITE_OFFS), 0, quantity),
    )
    paid = costs.of_fills(scenario, bar - 1, charged, price)
    # The side of an unfilled order is the one that it had at the last close.
    held = log.account["quantity"][rows["entry"] - 1]
    wanted = np.where(rows["reduce_only"], -held, rows["target"])
    profit, gain = trip_profits(done, rows)
    if log.book:
        rows["cash"] = _pooled_cash(done, rows)
    else:
        marks = np.where(quantity != 0, price, scenario.restated_close(bar - 1))
        rows["cash"] += position * marks * scenario.term("future", bar)
    buys = np.where(quantity != 0, quantity, wanted) > 0
    return pd.DataFrame(
        {
            "timestamp": timestamps(rows["time"]),
            "symbol": pd.array(scenario.symbols, "str").take(rows["owner"]),
            "reason": pd.array(REASONS, "str").take(rows["reason"]),
            "filled": quantity != 0,
            "side": pd.array(["sell", "buy"], "str").take(buys.astype(int)),
            "target": rows["target"],
            "quantity": scenario.contracts(quantity, bar),
            "price": price,
            "fee": rows["fee"],
            "slippage": paid.pop("slippage"),
            "position": scenario.contracts(position, bar),
            "profit": profit,
            "return": gain,
            **{name: rows[name] for name in ("previous_level", "reduce_only", "cash")},
            **paid,
            "cause": pd.array([None, *UNFILLED[1:]], "str").take(rows["cause"]),
        }
    )


def _delisted(done: Simulation) -> _Trades:
    closed = Closures._make(column[done.closures.quantity != 0] for column in done.closures)
    before = done.log.account[closed.entry]
    return _Trades(
        entry=closed.entry,
        time=closed.time,
        reason=DELISTED,
        previous_level=before["level"],
        cash=before["cash"] + closed.quantity * closed.price,
        quantity=-closed.quantity,
        price=closed.price,
    )


def _while_absent(done: Simulation) -> tuple[_Trades, _Trades]:
    """In a book: the write-offs of names with no bar, and the orders that those cancelled."""
    log = done.log
    assert log.book
    entry, step, fills = log.book.absences
    time, closed, unfilled = done.scenario.times[step], fills["exit"] > 0, fills["unfilled"]
    written_off = _Trades(
        *(entry[closed], time[closed], fills["exit"][closed]),
        previous_level=log.account["level"][entry[closed]],
        cash=np.zeros(1),
        quantity=fills["exit_quantity"][closed],
        price=fills["exit_price"][closed],
    )
    cancelled = _Trades(
        *(entry[unfilled], time[unfilled], ORDER),
        previous_level=np.zeros(1),
        cash=np.zeros(1),
        target=log.target[entry[unfilled]],
        reduce_only=fills["reduce_only"][unfilled],
        cause=_cause(fills[unfilled]),
    )
    return written_off, cancelled


def _unfilled(done: Simulation) -> _Trades:
    scenario, log = done.scenario, done.log
    entry = np.flatnonzero(log.fills["unfilled"])
    before, fills = log.account[entry - 1], log.fills[entry]
    delisted = fills["exit"] == DELISTED
    return _Trades(
        entry=entry,
        time=scenario.bars.time[log.row[entry]],
        reason=ORDER,
        previous_level=np.where(delisted, 0, before["level"]),
        cash=np.where(delisted, log.account["cash"][entry], done.opening_cash(entry)),
        position=np.where(delisted, 0, done.opening_quantity(entry)),
        target=log.target[entry - 1],
        reduce_only=fills["reduce_only"],
        cause=_cause(fills),
    )


def _cause(fills: np.ndarray) -> np.ndarray:
    """The rule that stopped each order, or else the forced exit that came before it."""
    exits = np.where(fills["exit"] > 0, fills["exit"], DELISTED).astype(int)
    return np.where(fills["cause"] > 0, fills["cause"], len(CAUSES) + len(CUTS) + exits)


def _filled(done: Simulation) -> _Trades:
    """The policy's orders, and the cuts that limits called for."""
    scenario, log = done.scenario, done.log
    entry = np.flatnonzero(log.fills["order_quantity"])
    before, fills = log.account[entry - 1], log.fills[entry]
    quantity, price, fee = (fills[f"order_{name}"] for name in ("quantity", "price", "fee"))
    chosen = log.target[entry - 1]
    leverage = "max_real_leverage" if scenario.rules.max_real_leverage else "max_leverage"
    reasons = np.array([REASONS.index(name) for name in ("order", leverage, *CUTS[2:])])
    return _Trades(
        entry=entry,
        time=scenario.bars.time[log.row[entry]],
        reason=reasons[fills["cut"]],
        previous_level=before["level"],
        cash=done.opening_cash(entry) - quantity * price - fee,
        # What the bar's exit then closed, or else what the account still holds.
        position=log.account["quantity"][entry] - fills["exit_quantity"],
        target=np.where(fills["unfilled"], before["level"], chosen),
        quantity=quantity,
        price=price,
        fee=fee,
        reduce_only=fills["reduce_only"] | (fills["cut"] > 0),
    )


def _exits(done: Simulation) -> _Trades:
    scenario, log = done.scenario, done.log
    entry = np.flatnonzero((log.fills["exit_quantity"] != 0) & (log.fills["exit"] != DELISTED))
    fills, chosen = log.fills[entry], log.target[entry - 1]
    ordered = (chosen != 0) & ~fills["unfilled"]  # after a filled order to 0, nothing is left
    return _Trades(
        entry=entry,
        time=scenario.bars.time[log.row[entry]],
        reason=fills["exit"],
        previous_level=np.where(ordered, chosen, log.account["level"][entry - 1]),
        cash=log.account["cash"][entry],
        quantity=fills["exit_quantity"],
        price=fills["exit_price"],
        fee=fills["exit_fee"],
    )


def _pooled_cash(done: Simulation, rows: Rows) -> np.ndarray:
    """The book's cash after each row. In a bar, exits that precede the orders come first, then
    sales, then the purchases that they fund, then the exits of the bar's range. A future's fill
    takes its fee, and settles its position's points up to its price."""
    scenario, log = done.scenario, done.log
    assert log.book
    closes, entry, quantity = log.book.closes, rows["entry"], rows["quantity"]
    step = np.searchsorted(scenario.times, rows["time"])
    early = (log.account["exit_due"][entry - 1] > 0) | ~scenario.tape["has_open"][log.row[entry]]
    early &= log.fills["order_quantity"][entry] == 0
    early |= np.isin(rows["reason"], (DELISTED, CASH_IN_LIEU))
    is_exit = (rows["reason"] > 0) & (rows["reason"] < len(EXITS))
    phase = np.where(~is_exit, 1 + (quantity != 0) + (quantity > 0), 4 * ~early)
    order = np.lexsort((phase, step))
    spent = np.empty(len(order))
    shares = scenario.term("future", log.row) == 0
    each = np.where(shares[entry], rows["spent"], rows["fee"] - _settled(done, rows))
    spent[order] = pd.Series(each[order]).groupby(step[order]).cumsum()
    spent -= np.bincount(scenario.steps(log.row), done.paid_out * shares, len(closes))[step]
    return closes["cash"][step - 1] - closes["borrowing"][step] + closes["interest"][step] - spent


def _settled(done: Simulation, rows: Rows) -> np.ndarray:
    """What the position before each fill gained since the last close, or the bar's last fill."""
    gain, filled = np.zeros(len(rows["entry"])), rows["quantity"] != 0
    entry, time, price = (rows[name][filled] for name in ("entry", "time", "price"))
    scenario, bar = done.scenario, done.log.row[entry]
    absent = time != scenario.bars.time[bar]
    mark = np.where(absent, scenario.tape["close"][bar], scenario.restated_close(bar - 1))
    again = (np.diff(entry, prepend=-1) == 0) & (time == np.roll(time, 1))
    mark = np.where(again, np.roll(price, 1), mark)
    gain[filled] = (rows["position"] - rows["quantity"])[filled] * (price - mark)
    return gain
