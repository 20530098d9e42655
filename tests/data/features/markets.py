"""Bars with nights, weekends and gaps, and what the product makes of them."""

import numpy as np
import pandas as pd

from rllib_masked_trading import load_features
from rllib_masked_trading.data.features.registry import FEATURES

NEW_YORK = "America/New_York"
FOR_PRICES = [name for name in FEATURES if name not in ("level", "change")]


def session_hours(days, start="2023-02-01"):
    """Hourly from 9:00 to 15:00 in New York. Its clocks change on March 12."""
    begins = pd.bdate_range(start, periods=days).repeat(7)
    hours = pd.to_timedelta(np.tile(np.arange(9, 16), days), "h")
    return (begins + hours).tz_localize(NEW_YORK).tz_convert("UTC")


def walk(times, seed=0, symbol="A"):
    random, count = np.random.default_rng(seed), len(times)
    close = 100 * np.exp(np.cumsum(random.normal(0, 0.01, count)))
    opens = np.append(100, close[:-1]) * np.exp(random.normal(0, 0.003, count))
    return pd.DataFrame(
        {
            "timestamp": times,
            "symbol": symbol,
            "open": opens,
            "high": np.maximum(opens, close) * (1 + random.uniform(0, 0.005, count)),
            "low": np.minimum(opens, close) * (1 - random.uniform(0, 0.005, count)),
            "close": close,
            "volume": random.uniform(1e3, 1e5, count).round(),
        }
    )


def days(count, start="2023-01-02"):
    return pd.bdate_range(start, periods=count, tz="UTC")


def panel(times, symbols="ABC"):
    frames = [walk(times, seed, symbol) for seed, symbol in enumerate(symbols)]
    return pd.concat(frames, ignore_index=True)


def table(source, *features, **data):
    frame = load_features({"data": {"source": source, "features": list(features), **data}})
    return frame.drop(columns=["timestamp", "symbol"])


def column(source, feature, **data):
    return table(source, feature, **data).iloc[:, 0].to_numpy()
