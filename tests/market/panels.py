"""Panels of bars for a book, and their backtests through the public API."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading import Experiment
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest import costs, tables
from rllib_masked_trading.evaluation.backtest.run import run_targets
from rllib_masked_trading.market.sizing import with_bars_per_year

FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
START = pd.Timestamp("2024-01-01", tz="UTC")


class Traded(NamedTuple):
    trades: pd.DataFrame
    steps: pd.DataFrame
    book: pd.DataFrame
    costs: dict
    actions: pd.DataFrame
    rolls: pd.DataFrame
    currencies: dict


def panel(**prices):
    """Daily bars from each symbol's closes or (open, high, low, close). None is no bar."""
    rows = [
        (START + pd.Timedelta(days=day), symbol, *(bar if isinstance(bar, tuple) else [bar] * 4))
        for symbol, bars in prices.items()
        for day, bar in enumerate(bars)
        if bar is not None
    ]
    frame = pd.DataFrame(rows, columns=["timestamp", "symbol", "open", "high", "low", "close"])
    return frame.astype(dict.fromkeys(("open", "high", "low", "close"), float))


def asking(bars, **levels):
    """`bars` with a `target` column, from each symbol's levels by day. None keeps the level."""
    days = (bars["timestamp"] - START).dt.days
    asked = [levels.get(s, [])[day : day + 1] for s, day in zip(bars["symbol"], days, strict=True)]
    return bars.assign(target=[np.nan if one in ([], [None]) else one[0] for one in asked])


def trade(bars, book, account=FREE, rules=None):
    """Replay the `target` column of `bars`, with no report."""
    levels = sorted({0.0, 1.0, *bars["target"].dropna()})
    prices = bars.drop(columns=["target", "split", "dividend", "rolls"], errors="ignore")
    settings = Experiment(
        data={"source": prices, "jumps": "real"},
        account={"positions": levels} | account,
        rules=rules,
        book=book,
    )
    read = read_bars(settings.data)
    asked = [bars[bars["symbol"] == symbol].sort_values("timestamp") for symbol in read.symbols]
    account = with_bars_per_year(settings, read, (0, 0))
    targets = pd.concat(asked)["target"].to_numpy(float)
    result = run_targets(targets, read, account, settings.rules, settings.book)
    closes = tables.book_table(result) if settings.book else None
    trades, interest = result.trades_frame(), costs.interest(result)
    totals = costs.totals(result, trades) | {"interest": interest}
    paid = tables.actions_table(result).to_pandas()
    rolls = read.futures and tables.rolls_table(result).to_pandas()
    closes, effects = closes and closes.to_pandas(), costs.currency_effects(result)
    return Traded(trades, result.steps_frame(), closes, totals, paid, rolls, effects)


def random_panel(rng, names, length, hours=6):
    """With gaps, crashes, halts, late listings, missing bars, delistings and two calendars."""
    market, tables = rng.normal(0, 0.01, length), []
    for number in range(names):
        moves = market + rng.standard_t(4, (2, length)) * rng.choice([0.003, 0.02])
        moves += (rng.random((2, length)) < 0.003) * rng.normal(0, 0.3, (2, length))
        close = rng.choice([0.05, 30, 2000]) * np.exp(np.cumsum(moves.sum(0)))
        opens, wicks = close / np.exp(moves[1]), np.exp(rng.exponential(0.01, (2, length)))
        shift = hours / 2 * (number % 4 == 3)
        table = pd.DataFrame(
            {
                "timestamp": START + pd.to_timedelta(np.arange(length) * hours + shift, "h"),
                "symbol": f"N{number}",
                "open": opens,
                "high": np.maximum(opens, close) * wicks[0],
                "low": np.minimum(opens, close) / wicks[1],
                "close": close,
                **{f"can_{side}": 1 * (rng.random(length) > 0.05) for side in ("buy", "sell")},
            }
        )
        kept = rng.random(length) > rng.choice([0, 0.1])
        at = rng.integers(length)
        gaps = [slice(0), slice(at // 2), slice(length // 2 + at, None), slice(at, at + 30)]
        kept[gaps[rng.integers(4)]] = False
        tables.append(table[kept])
    return pd.concat(tables, ignore_index=True)


def random_limits(rng, symbols):
    choices = {
        "max_names": (1, 2, 4),
        "max_gross": (0.5, 1, 2),
        "max_net": (0.3, 0.5, 1),
        "max_position": (0.3, 0.55),
        "max_turnover": (0.3, 0.6, 1),
        "min_cash": (-0.5, 0, 0.4),
        "max_group": (0.5, {"a": 0.25, "b": 0.8}),
    }
    book = {k: v[rng.integers(len(v))] for k, v in choices.items() if rng.random() < 0.35}
    groups = {symbol: "abc"[i % 3] for i, symbol in enumerate(symbols)}
    return book | ({"groups": groups} if "max_group" in book else {})


def random_account(rng, positions):
    costs = {"fee_bps": (0, 5, 50), "slippage_bps": (0, 10), "fee_fixed": (0, 0, 20)}
    others = {"borrow_rate": (0, 0.5), "delist_loss": (0, 0.4), "maintenance_margin": (0, 0, 0.3)}
    chosen = {name: float(rng.choice(values)) for name, values in (costs | others).items()}
    return {"cash": 1e6, "positions": positions, "delist_after_days": 2} | chosen
