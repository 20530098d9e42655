"""steps.parquet and trades.parquet, from a backtest's log."""

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.evaluation.backtest.replay import Log, Scenario
from rllib_masked_trading.market.ledger import EXITS, RUIN
from rllib_masked_trading.market.rules import rule_names


def owners(log: Log) -> np.ndarray:
    """For each entry, the index of its symbol in `Scenario.symbols`."""
    return np.cumsum(log.first) - 1


def steps_table(scenario: Scenario, log: Log) -> pa.Table:
    fields, positions = log.account.dtype.names or (), scenario.levels["value"]
    kinds, kind = np.unique(log.blocked, return_inverse=True)
    blockers = pa.array([rule_names(bits) for bits in kinds], pa.list_(pa.string()))
    starts = np.arange(0, log.mask.size + 1, len(positions))
    masks = pa.ListArray if log.mask.size < 2**31 else pa.LargeListArray
    return pa.table(
        {
            "timestamp": pa.array(scenario.bars.time[log.row], pa.timestamp("us", "UTC")),
            "symbol": pa.array(scenario.symbols).take(owners(log)),
            "close": scenario.bars.close[log.row],
            "equity": log.equity,
            "account": pa.StructArray.from_arrays([log.account[name] for name in fields], fields),
            "action_mask": masks.from_arrays(starts, log.mask.ravel()),
            "action": log.action,
            "target": positions[log.action],
            "preferred": positions[log.preferred],
            "blocked_by": blockers.take(kind),
            "gated": log.gated,
        }
    )


def trades_frame(scenario: Scenario, log: Log) -> pd.DataFrame:
    """A row for each fill and each unfilled order, by symbol and in the order they happened."""
    fills = log.fills
    orders = np.flatnonzero((fills["order_quantity"] != 0) | fills["unfilled"])
    exits = np.flatnonzero(fills["exit_quantity"] != 0)
    order = np.argsort(np.concatenate([orders, exits]), kind="stable")

    def column(of_orders: np.ndarray, of_exits: np.ndarray) -> np.ndarray:
        return np.concatenate([of_orders, of_exits])[order]

    def filled(name: str) -> np.ndarray:
        return column(fills[f"order_{name}"][orders], fills[f"exit_{name}"][exits])

    entries, nothing = column(orders, exits), np.zeros(len(exits))
    reason = column(np.zeros(len(orders), int), fills["exit"][exits])
    quantity, price, fee = filled("quantity"), filled("price"), filled("fee")
    target = column(scenario.levels["value"][log.action[orders - 1]], nothing)
    # An order leaves what the bar's exit then closed, or else what the account still holds.
    left = log.account["quantity"][orders] - fills["exit_quantity"][orders]
    position = column(left, nothing)
    cash = log.account["cash"][orders - 1] - fills["borrow_cost"][orders]
    cash -= fills["order_quantity"][orders] * fills["order_price"][orders]
    cash = column(cash - fills["order_fee"][orders], log.account["cash"][exits])
    slip = np.where(reason == RUIN, 0, np.sign(quantity) * scenario.account.slippage_bps / 1e4)
    direction = np.where(quantity != 0, quantity, target - log.account["level"][entries - 1])
    owner = owners(log)[entries]
    profit, gain = _round_trips(owner, quantity, position, cash + position * price, fee, log)
    return pd.DataFrame(
        {
            "timestamp": pd.DatetimeIndex(
                scenario.bars.time[log.row[entries]].astype("M8[us]"), tz="UTC"
            ),
            "symbol": pd.array(scenario.symbols, "str").take(owner),
            "reason": pd.array(["order", *EXITS[1:]], "str").take(reason),
            "filled": quantity != 0,
            "side": pd.array(["sell", "buy"], "str").take((direction > 0).astype(int)),
            "target": target,
            "quantity": quantity,
            "price": np.where(quantity != 0, price, np.nan),
            "fee": fee,
            "slippage": quantity * price * slip / (1 + slip),
            "position": position,
            "profit": profit,
            "return": gain,
        }
    )


def _round_trips(
    owner: np.ndarray,
    quantity: np.ndarray,
    position: np.ndarray,
    worth: np.ndarray,
    fee: np.ndarray,
    log: Log,
) -> tuple[np.ndarray, np.ndarray]:
    """On each fill that ends a position, all that it made: in cash, and as a share of equity.

    A flat account earns nothing, so that is the change in its worth since the last such fill.
    """
    before = position - quantity
    ends = np.flatnonzero((quantity != 0) & (before != 0) & (before * position <= 0))
    opening_fee = fee[ends] * np.abs(position[ends] / quantity[ends])  # a flip's share of it
    after = worth[ends] + opening_fee
    start = np.where(np.diff(owner[ends], prepend=-1) != 0, log.equity[0], np.roll(after, 1))
    profit, gain = np.full((2, len(quantity)), np.nan)
    profit[ends], gain[ends] = after - start, after / start - 1
    return profit, gain
