"""A backtest's tables, but for its trades: steps, book, corporate actions, rolls, delistings."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS
from rllib_masked_trading.market.rates import as_shown
from rllib_masked_trading.market.rules.blocking import rule_names

PIECE = 1 << 17  # rows
TIME = pa.timestamp("us", "UTC")


def timestamps(time: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(time.astype("M8[us]"), tz="UTC")


def steps_tables(whole: Simulation) -> Iterator[pa.Table]:
    """In pieces, since the whole is as large as the log."""
    scenario, fields, actions = whole.scenario, ACCOUNT_FIELDS, len(whole.scenario.levels)
    for rows in (slice(start, start + PIECE) for start in range(0, len(whole.log.row), PIECE)):
        columns = [column[rows] for column in whole.log[:-1]]  # type: ignore[index]
        log = Log._make([*columns, whole.log.book])
        piece = Simulation(scenario, log)
        kinds, kind = np.unique(log.blocked, return_inverse=True)
        blockers = pa.array([rule_names(bits) for bits in kinds], pa.list_(pa.string()))
        account = as_shown(log.account, scenario.term("multiplier", log.row), piece.futures_value)
        starts = np.arange(0, len(log.mask) * actions + 1, actions)
        yield _table(
            whole,
            log.row,
            close=piece.close,
            equity=log.equity,
            account=pa.StructArray.from_arrays([account[name] for name in fields], fields),
            action_mask=pa.ListArray.from_arrays(starts, log.mask[:, :actions].ravel()),
            action=np.where(log.action < actions, log.action, -1),
            target=log.target,
            preferred=log.wanted,
            blocked_by=blockers.take(kind),
            gated=log.gated,
        )


def book_table(done: Simulation) -> pa.Table:
    assert done.log.book
    columns = {
        key: done.log.book.closes[key] for key in ("equity", "cash", "gross", "net", "names")
    }
    return pa.table({"timestamp": pa.array(done.scenario.times, TIME)} | columns)


def actions_table(done: Simulation) -> pa.Table:
    """A row for each split or dividend, whether or not anything was held."""
    scenario, log = done.scenario, done.log
    split, dividend = (scenario.term(name, log.row - 1) for name in ("split", "dividend"))
    of_shares = ~log.first & (scenario.term("future", log.row) == 0)
    entry = np.flatnonzero(of_shares & ((split != 1) | (dividend != 0)))
    fills, rows = log.fills[entry], log.row[entry]
    change = scenario.term("rate", rows) / scenario.term("rate", rows - 1) - 1
    added = fills["split_quantity"] - log.account["quantity"][entry - 1] * change
    return _table(
        done,
        rows,
        split=split[entry],
        dividend_per_share=dividend[entry],
        quantity=scenario.contracts(added * (split[entry] != 1), rows),
        dividend=fills["dividend"],
        cash_in_lieu=fills["cash_in_lieu"],
    )


def rolls_table(done: Simulation) -> pa.Table:
    """A row for each time that a position went on to another contract."""
    scenario, log = done.scenario, done.log
    futures, held = scenario.bars.futures, np.roll(log.account["quantity"], 1)
    assert futures
    kept = ~(log.first | scenario.tape["delisted"][log.row - 1]) & (held != 0)
    entry = np.flatnonzero(kept & (scenario.term("rolls", log.row - 1) > 0))
    rows, names = log.row[entry], pa.array(futures.names)
    return _table(
        done,
        rows,
        from_contract=names.take(futures.contract[rows - 1]),
        to_contract=names.take(futures.contract[rows]),
        quantity=scenario.contracts(held[entry], rows - 1),
        cost=log.fills["roll"][entry],
    )


def delistings_frame(done: Simulation) -> pd.DataFrame:
    scenario, closed, rows = done.scenario, done.closures, done.scenario.delistings.row
    return pd.DataFrame(
        {
            "symbol": pd.array(scenario.symbols_at(rows), "str"),
            "last_bar": timestamps(scenario.bars.time[rows]),
            "timestamp": timestamps(closed.time),
            "quantity": scenario.contracts(closed.quantity, rows),
            "price": closed.price,
            "loss": closed.loss,
            "resumed": closed.resumed,
        }
    )


def _table(done: Simulation, rows: np.ndarray, **columns: np.ndarray | pa.Array) -> pa.Table:
    """With the time and the symbol of those bars before the columns."""
    bars = done.scenario.bars
    symbols = pa.array(bars.symbols).take(np.searchsorted(bars.offsets, rows, "right") - 1)
    return pa.table({"timestamp": pa.array(bars.time[rows], TIME), "symbol": symbols} | columns)
