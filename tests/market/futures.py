"""Random futures and shares in three currencies."""

import numpy as np
import pandas as pd

from tests.market.panels import START

OWN = {
    "BUND": {"future": True, "multiplier": 1000, "currency": "EUR", "fee_per_share": 2},
    "KOSPI": {"future": True, "multiplier": 2500, "currency": "KRW", "fee_min": 9000},
    "CORN": {"future": True, "multiplier": 50, "currency": "USD", "spread": 0.25},
    "SAP": {"currency": "EUR", "fee_fixed": 3},
    "IBM": {"spread": 0.02},
}


def world(seed, days=90, symbols=tuple(OWN), opens=True):
    """Bars with holidays and large roll gaps, whose adjusted closes pass through 0; and rates."""
    rng, tables = np.random.default_rng(seed), []
    dates = START + pd.to_timedelta(np.arange(-5, days), "D")
    for symbol in symbols:
        number = np.cumsum(rng.random(days) < 0.1)
        scale = np.exp(rng.normal(0, 0.1, days))[number] if OWN[symbol].get("future") else 1
        moves = rng.normal(0, 0.01, (2, days))
        path = 100 * np.exp(np.cumsum(moves.sum(0)))
        close, first = path * scale, path * scale / np.exp(moves[1])
        table = pd.DataFrame({"timestamp": dates[5:], "symbol": symbol, "close": close})
        if opens:
            wicks = np.exp(rng.exponential(0.005, (2, days)))
            table["open"], table["high"] = first, np.maximum(first, close) * wicks[0]
            table["low"] = np.minimum(first, close) / wicks[1]
        if OWN[symbol].get("future"):
            points = np.cumsum(np.diff(path, prepend=100) * scale)
            table = table.assign(adj_close=points - points.mean(), contract=202400 + number)
        tables.append(table[(rng.random(days) > 0.05) | (np.arange(days) == 0)])
    rates = {
        name: pd.Series(first * np.exp(np.cumsum(rng.normal(0, 0.01, len(dates)))), dates)
        for name, first in (("EUR", 1.1), ("KRW", 0.0009))
    }
    rates = {name: own[own.index.day_of_week < 5] for name, own in rates.items()}
    return pd.concat(tables, ignore_index=True), rates


def account_of(bars, rates, delay="0d", **settings):
    fx = {
        name: {"source": own.rename("rate").rename_axis("date").reset_index(), "delay": delay}
        for name, own in rates.items()
    }
    by_symbol = {symbol: dict(OWN[symbol]) for symbol in bars["symbol"].unique()}
    return {"cash": 2e6, "by_symbol": by_symbol, "fx": fx} | settings
