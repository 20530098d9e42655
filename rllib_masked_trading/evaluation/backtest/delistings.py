"""Symbols whose bars stop, and others that a backtest could not trade."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.kernel.exits import RUIN

SHOWN = 5  # symbols in a warning


class Closures(NamedTuple):
    """A row for each delisting. The log shows one only at its symbol's next bar, if it has one."""

    entry: np.ndarray  # of the log: the last before it
    time: np.ndarray  # when it was declared
    quantity: np.ndarray  # held until then
    price: np.ndarray
    loss: np.ndarray  # in cash
    resumed: np.ndarray  # whether the symbol has a later entry


def closures(scenario: Scenario, log: Log) -> Closures:
    row, time = scenario.delistings
    entry = np.searchsorted(log.row, row)
    quantity, close = _still_held(log, entry), scenario.tape["close"][row]
    price = close * (1 - scenario.account.delist_loss)
    resumed = ~np.append(log.first, True)[entry + 1]
    return Closures(entry, time, quantity, price, quantity * (close - price), resumed)


def delistings_frame(scenario: Scenario, log: Log) -> pd.DataFrame:
    closed = closures(scenario, log)
    return pd.DataFrame(
        {
            "symbol": pd.array(_symbols(scenario, log.row[closed.entry]), "str"),
            "last_bar": timestamps(scenario.bars.time[log.row[closed.entry]]),
            "timestamp": timestamps(closed.time),
            "quantity": scenario.contracts(closed.quantity, log.row[closed.entry]),
            "price": closed.price,
            "loss": closed.loss,
            "resumed": closed.resumed,
        }
    )


def timestamps(time: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(time.astype("M8[us]"), tz="UTC")


def warnings(scenario: Scenario, log: Log) -> list[str]:
    account, time, closed = scenario.account, scenario.bars.time, closures(scenario, log)
    found = []
    if len(closed.entry):
        names = _symbols(scenario, log.row[closed.entry])
        dated = [f"{n} on {iso_time(t)[:10]}" for n, t in zip(names, closed.time, strict=True)]
        found.append(
            f"Delisted after {account.delist_after_days:g} days with no bar: {_some(dated)}. Any "
            f"position was closed at its last price less {account.delist_loss:.0%} "
            "(account.delist_loss)."
        )
    traded = scenario.periods[:, 0] >= 0
    first, last = scenario.spans.T
    held = _still_held(log, log.row.searchsorted(np.asarray(last))) != 0
    stopped = time[last] + 2 * scenario.intervals[traded] <= time[last].max()
    if len(stale := last[held & stopped & ~scenario.tape["delisted"][last]]):
        found.append(
            f"Held, with no bar at the end, and so valued at its last price: "
            f"{_some(_symbols(scenario, stale))}."
        )
    tape = scenario.tape
    shut = [
        start
        for start, end in zip(first, last + 1, strict=True)
        if not (tape["can_order"][start : end - 1] & tape["can_trade"][start + 1 : end]).any()
    ]
    if shut and scenario.rules.trading_hours:
        names = _symbols(scenario, np.array(shut))
        found.append(f"Never traded, having no bars inside rules.trading_hours: {_some(names)}.")
    return found


def _still_held(log: Log, entries: np.ndarray) -> np.ndarray:
    """The quantity at each, unless the ruin of its book closed that before the name's next bar."""
    absences = log.book.absences if log.book else None
    ruined = absences.entry[absences.fills["exit"] == RUIN] if absences else []
    return np.where(np.isin(entries, ruined), 0.0, log.account["quantity"][entries])


def _symbols(scenario: Scenario, rows: np.ndarray) -> list[str]:
    bars = scenario.bars
    return [bars.symbols[i] for i in np.searchsorted(bars.offsets, rows, "right") - 1]


def _some(items: list[str]) -> str:
    more = f" and {len(items) - SHOWN:,} more" if len(items) > SHOWN else ""
    return ", ".join(items[:SHOWN]) + more
