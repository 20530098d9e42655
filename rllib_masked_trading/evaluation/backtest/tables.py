"""A backtest's Parquet files, from its log: steps, book, corporate_actions, rolls, trades."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.evaluation.backtest import delistings as ends
from rllib_masked_trading.evaluation.backtest import fill_costs
from rllib_masked_trading.evaluation.backtest.log import Log, futures_value, paid_out
from rllib_masked_trading.evaluation.backtest.round_trips import trip_worths
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.kernel.exits import CASH_IN_LIEU, DELISTED, EXITS, WRITE_OFFS
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS
from rllib_masked_trading.market.orders import REASONS
from rllib_masked_trading.market.rates import as_shown
from rllib_masked_trading.market.rules.blocking import CAUSES, rule_names
from rllib_masked_trading.market.rules.cuts import CUTS

ORDER = 0
UNFILLED = (*CAUSES, *CUTS, *EXITS)  # the causes of an order that did not fill
PIECE = 1 << 17  # rows
Rows = dict[str, np.ndarray]  # of trades, by symbol and in the order in which they happened


def owners(log: Log) -> np.ndarray:
    """For each entry, the index of its symbol in `Scenario.symbols`."""
    return np.cumsum(log.first) - 1


def opening_cash(log: Log, entry: np.ndarray) -> np.ndarray:
    """Of an account of its own: after the bar's accruals, and before its fills."""
    accrued = log.fills["interest"][entry] - log.fills["borrow_cost"][entry]
    return log.account["cash"][entry - 1] + accrued + paid_out(log.fills)[entry]


def opening_quantity(log: Log, entry: np.ndarray) -> np.ndarray:
    """After any split, and before the bar's fills."""
    return log.account["quantity"][entry - 1] + log.fills["split_quantity"][entry]


def steps_tables(scenario: Scenario, log: Log) -> Iterator[pa.Table]:
    """In pieces, since the whole is as large as the log."""
    owner = owners(log)
    for rows in (slice(start, start + PIECE) for start in range(0, len(owner), PIECE)):
        piece = Log._make([*(column[rows] for column in log[:-1]), log.book])  # type: ignore[index]
        yield _steps(scenario, piece, owner[rows])


def _steps(scenario: Scenario, log: Log, owner: np.ndarray) -> pa.Table:
    fields, actions = ACCOUNT_FIELDS, len(scenario.levels)
    kinds, kind = np.unique(log.blocked, return_inverse=True)
    blockers = pa.array([rule_names(bits) for bits in kinds], pa.list_(pa.string()))
    multiplier = scenario.term("multiplier", log.row)
    account = as_shown(log.account, multiplier, futures_value(scenario, log))
    starts = np.arange(0, len(log.mask) * actions + 1, actions)
    return pa.table(
        {
            "timestamp": pa.array(scenario.bars.time[log.row], pa.timestamp("us", "UTC")),
            "symbol": pa.array(scenario.symbols).take(owner),
            "close": scenario.tape["close"][log.row],
            "equity": log.equity,
            "account": pa.StructArray.from_arrays([account[name] for name in fields], fields),
            "action_mask": pa.ListArray.from_arrays(starts, log.mask[:, :actions].ravel()),
            "action": np.where(log.action < actions, log.action, -1),
            "target": log.target,
            "preferred": log.wanted,
            "blocked_by": blockers.take(kind),
            "gated": log.gated,
        }
    )


def book_table(scenario: Scenario, log: Log) -> pa.Table:
    assert log.book
    columns = {name: log.book.closes[name] for name in ("equity", "cash", "gross", "net", "names")}
    return pa.table({"timestamp": pa.array(scenario.times, pa.timestamp("us", "UTC"))} | columns)


def actions_table(scenario: Scenario, log: Log) -> pa.Table:
    """A row for each split or dividend, whether or not anything was held."""
    split, dividend = (scenario.term(name, log.row - 1) for name in ("split", "dividend"))
    of_shares = ~log.first & (scenario.term("future", log.row) == 0)
    entry = np.flatnonzero(of_shares & ((split != 1) | (dividend != 0)))
    fills, rows = log.fills[entry], log.row[entry]
    change = scenario.term("rate", rows) / scenario.term("rate", rows - 1) - 1
    added = fills["split_quantity"] - log.account["quantity"][entry - 1] * change
    return pa.table(
        {
            "timestamp": pa.array(scenario.bars.time[log.row[entry]], pa.timestamp("us", "UTC")),
            "symbol": pa.array(scenario.symbols).take(owners(log)[entry]),
            "split": split[entry],
            "dividend_per_share": dividend[entry],
            "quantity": scenario.contracts(added * (split[entry] != 1), rows),
            "dividend": fills["dividend"],
            "cash_in_lieu": fills["cash_in_lieu"],
        }
    )


def rolls_table(scenario: Scenario, log: Log) -> pa.Table:
    """A row for each time that a position went on to another contract."""
    futures, held = scenario.bars.futures, np.roll(log.account["quantity"], 1)
    assert futures
    kept = ~(log.first | scenario.tape["delisted"][log.row - 1]) & (held != 0)
    entry = np.flatnonzero(kept & (scenario.term("rolls", log.row - 1) > 0))
    rows, names = log.row[entry], pa.array(futures.names)
    return pa.table(
        {
            "timestamp": pa.array(scenario.bars.time[rows], pa.timestamp("us", "UTC")),
            "symbol": pa.array(scenario.symbols).take(owners(log)[entry]),
            "from_contract": names.take(futures.contract[rows - 1]),
            "to_contract": names.take(futures.contract[rows]),
            "quantity": scenario.contracts(held[entry], rows - 1),
            "cost": log.fills["roll"][entry],
        }
    )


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


def trades_frame(scenario: Scenario, log: Log) -> pd.DataFrame:
    """A row for each fill and each unfilled order, by symbol and in the order they happened."""
    delisted, unfilled = _delisted(scenario, log), _unfilled(scenario, log)
    parts = [*_while_absent(scenario, log), unfilled] if log.book else [delisted, unfilled]
    parts += [_filled(scenario, log), _exits(scenario, log)]
    columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    joined = {name: np.concatenate(c) for name, c in zip(_Trades._fields, columns, strict=True)}
    owner = owners(log)[joined["entry"]]
    order = np.lexsort((joined["time"], owner))
    owner, rows = owner[order], {name: column[order] for name, column in joined.items()}
    reason, quantity, price, position = (
        rows[name] for name in ("reason", "quantity", "price", "position")
    )
    charged = np.where(np.isin(reason, WRITE_OFFS), 0, quantity)
    costs = fill_costs.parts(scenario, log.row[rows["entry"]] - 1, charged, price)
    bar = log.row[rows["entry"]]
    # The side of an unfilled order is the one that it had at the last close.
    held = log.account["quantity"][rows["entry"] - 1]
    wanted = np.where(rows["reduce_only"], -held, rows["target"])
    if log.book:
        rows["cash"] = _pooled_cash(scenario, log, rows)
        profit, gain = _trips_in_book(scenario, log, owner, rows)
    else:
        profit, gain = _trips_in_account(owner, rows, log)
        marks = np.where(quantity != 0, price, scenario.restated_close(bar - 1))
        rows["cash"] += position * marks * scenario.term("future", bar)
    buys = np.where(quantity != 0, quantity, wanted) > 0
    return pd.DataFrame(
        {
            "timestamp": ends.timestamps(rows["time"]),
            "symbol": pd.array(scenario.symbols, "str").take(owner),
            "reason": pd.array(REASONS, "str").take(reason),
            "filled": quantity != 0,
            "side": pd.array(["sell", "buy"], "str").take(buys.astype(int)),
            "target": rows["target"],
            "quantity": scenario.contracts(quantity, bar),
            "price": price,
            "fee": rows["fee"],
            "slippage": costs.pop("slippage"),
            "position": scenario.contracts(position, bar),
            "profit": profit,
            "return": gain,
            **{name: rows[name] for name in ("previous_level", "reduce_only", "cash")},
            **costs,
            "cause": pd.array([None, *UNFILLED[1:]], "str").take(rows["cause"]),
        }
    )


def _delisted(scenario: Scenario, log: Log) -> _Trades:
    closed = ends.closures(scenario, log)
    closed = ends.Closures._make(column[closed.quantity != 0] for column in closed)
    before = log.account[closed.entry]
    return _Trades(
        entry=closed.entry,
        time=closed.time,
        reason=DELISTED,
        previous_level=before["level"],
        cash=before["cash"] + closed.quantity * closed.price,
        quantity=-closed.quantity,
        price=closed.price,
    )


def _while_absent(scenario: Scenario, log: Log) -> tuple[_Trades, _Trades]:
    """In a book: the write-offs of names with no bar, and the orders that those cancelled."""
    assert log.book
    entry, step, fills = log.book.absences
    time, closed, unfilled = scenario.times[step], fills["exit"] > 0, fills["unfilled"]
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


def _unfilled(scenario: Scenario, log: Log) -> _Trades:
    entry = np.flatnonzero(log.fills["unfilled"])
    before, fills = log.account[entry - 1], log.fills[entry]
    delisted = fills["exit"] == DELISTED
    return _Trades(
        entry=entry,
        time=scenario.bars.time[log.row[entry]],
        reason=ORDER,
        previous_level=np.where(delisted, 0, before["level"]),
        cash=np.where(delisted, log.account["cash"][entry], opening_cash(log, entry)),
        position=np.where(delisted, 0, opening_quantity(log, entry)),
        target=log.target[entry - 1],
        reduce_only=fills["reduce_only"],
        cause=_cause(fills),
    )


def _cause(fills: np.ndarray) -> np.ndarray:
    """The rule that stopped each order, or else the forced exit that came before it."""
    exits = np.where(fills["exit"] > 0, fills["exit"], DELISTED).astype(int)
    return np.where(fills["cause"] > 0, fills["cause"], len(CAUSES) + len(CUTS) + exits)


def _filled(scenario: Scenario, log: Log) -> _Trades:
    """The policy's orders, and the cuts that limits called for."""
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
        cash=opening_cash(log, entry) - quantity * price - fee,
        # What the bar's exit then closed, or else what the account still holds.
        position=log.account["quantity"][entry] - fills["exit_quantity"],
        target=np.where(fills["unfilled"], before["level"], chosen),
        quantity=quantity,
        price=price,
        fee=fee,
        reduce_only=fills["reduce_only"] | (fills["cut"] > 0),
    )


def _exits(scenario: Scenario, log: Log) -> _Trades:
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


def _trips_in_account(owner: np.ndarray, rows: Rows, log: Log) -> tuple[np.ndarray, np.ndarray]:
    """On each fill that ends a position, all that it made: in cash, and as a share of equity.

    That is the change in the account's worth since the last such fill, but for its interest.
    """
    ends, start, after = trip_worths(owner, rows, rows["cash"], log.equity[0])
    if log.fills["interest"].any():
        so_far = pd.Series(log.fills["interest"]).groupby(owners(log)).cumsum().to_numpy()
        earned = so_far[rows["entry"][ends]]
        after -= earned - np.where(np.diff(owner[ends], prepend=-1) != 0, 0, np.roll(earned, 1))
    profit, gain = np.full((2, len(owner)), np.nan)
    profit[ends], gain[ends] = after - start, after / start - 1
    return profit, gain


def _trips_in_book(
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
    equity = log.book.closes["equity"][np.searchsorted(scenario.times, opened) - 1]
    profit, gain = np.full((2, len(owner)), np.nan)
    profit[ends], gain[ends] = after - start, (after - start) / equity
    return profit, gain


def _pooled_cash(scenario: Scenario, log: Log, rows: Rows) -> np.ndarray:
    """The book's cash after each row. In a bar, exits that precede the orders come first, then
    sales, then the purchases that they fund, then the exits of the bar's range. A future's fill
    takes its fee, and settles its position's points up to its price."""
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
    each = np.where(shares[entry], _spent(rows), rows["fee"] - _settled(scenario, log, rows))
    spent[order] = pd.Series(each[order]).groupby(step[order]).cumsum()
    steps = np.searchsorted(scenario.times, scenario.bars.time[log.row])
    spent -= np.bincount(steps, paid_out(log.fills) * shares, len(closes))[step]
    return closes["cash"][step - 1] - closes["borrowing"][step] + closes["interest"][step] - spent


def _settled(scenario: Scenario, log: Log, rows: Rows) -> np.ndarray:
    """What the position before each fill gained since the last close, or the bar's last fill."""
    gain, filled = np.zeros(len(rows["entry"])), rows["quantity"] != 0
    entry, time, price = (rows[name][filled] for name in ("entry", "time", "price"))
    bar = log.row[entry]
    absent = time != scenario.bars.time[bar]
    mark = np.where(absent, scenario.tape["close"][bar], scenario.restated_close(bar - 1))
    again = (np.diff(entry, prepend=-1) == 0) & (time == np.roll(time, 1))
    mark = np.where(again, np.roll(price, 1), mark)
    gain[filled] = (rows["position"] - rows["quantity"])[filled] * (price - mark)
    return gain


def _spent(rows: Rows) -> np.ndarray:
    return np.where(rows["quantity"] != 0, rows["quantity"] * rows["price"], 0) + rows["fee"]
