"""Small markets with prices chosen by hand, and signals to trade on them."""

import numpy as np
import pandas as pd

from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_targets
from rllib_masked_trading.market.settings import MarketSettings

FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
SOURCE = "synthetic:planted?bars=3000&edge=0.5"
SMALL = {  # an experiment that learns its signal in a fraction of a second
    "data": {"source": SOURCE, "features": [], "columns": ["signal"], "window": 1},
    "algorithm": {"hidden": [16], "rollout_length": 16, "minibatch_size": 128, "lr": 0.01},
    "run": {"steps": 4096, "envs": 32, "validations": 4, "metric": "sharpe"},
}


def frame(closes, symbol="A", start="2024-01-01", freq="D", **columns):
    """Bars that open at the last close and never leave open..close."""
    close = np.asarray(closes, float)
    opens = np.concatenate([close[:1], close[:-1]])
    prices = {"open": opens, "high": np.maximum(opens, close), "low": np.minimum(opens, close)}
    times = pd.date_range(start, periods=len(close), freq=freq, tz="UTC")
    return pd.DataFrame(
        {"timestamp": times, "symbol": symbol, **prices, "close": close}
        | {"volume": 1000}
        | columns
    )


def trade(source, levels, account=FREE, rules=None, book=None):
    """`levels` has one for each bar, or None for no row. It may be a function of the bars."""
    data = {"source": source, "jumps": "real"}
    sections = {"data": data, "account": account, "rules": rules, "book": book}
    settings = MarketSettings.parse(sections)
    bars = read_bars(settings.data)
    levels = levels(bars) if callable(levels) else levels
    return run_targets(
        np.array(levels, float), bars, settings.account, settings.rules, settings.book
    )


def only_with_the_signal(account, bar, positions):
    return positions * bar["signal"][:, None] > 0
