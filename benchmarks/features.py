"""20 features, beside the same formulas in pandas: time, agreement and memory.

    python -m benchmarks.features [--bars 1000000]

Time is the median CPU time of five alternating rounds. pandas' exponential averages remember for
ever, so those differ by what ours have forgotten. Memory is the peak that `prepare` allocates.
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np
import pandas as pd

from benchmarks.common import table
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.dataset.planning import plan_features
from rllib_masked_trading.data.reading.load import load_bars, read_bars
from rllib_masked_trading.data.settings import DataSettings

SOURCE = "synthetic:random-walk?bars={}&interval=1m&volatility=0.0002"
FEATURES = [
    *("returns", {"name": "momentum", "bars": 60}, "volatility", "range", "volume"),
    *({"name": "ma_distance", "bars": 200}, "ema_distance", "rsi", "macd", "bollinger", "atr"),
    *("stochastic", "adx", {"name": "zscore", "bars": 100}, "volume_zscore", "vwap_distance"),
    *("high_distance", "low_distance", "gap", "time_of_day"),
]
ROUNDS = 5


def in_pandas(bars):
    high, low, close, volume = (bars[name] for name in ("high", "low", "close", "volume"))

    def wilder(values):
        return values.ewm(alpha=1 / 14, adjust=False).mean()

    def ema(values, span):
        return values.ewm(span=span, adjust=False).mean()

    def score(values, count):
        return (values - values.rolling(count).mean()) / values.rolling(count).std(ddof=0)

    before, moves, day = close.shift(), close.diff(), bars["timestamp"].dt.floor("D")
    returns, line = np.log(close / before), ema(close, 12) - ema(close, 26)
    up, down, floor = high.diff(), -low.diff(), low.rolling(14).min()
    rises, falls = (wilder(a.where((a > b) & (a > 0), 0)) for a, b in ((up, down), (down, up)))
    paid = ((high + low + close) / 3 * volume).rolling(20).sum()
    return [
        returns,
        np.log(close / close.shift(60)),
        (returns**2).rolling(20).mean() ** 0.5,
        np.log(high / low),
        np.log1p(volume / volume.rolling(20).mean()),
        np.log(close / close.rolling(200).mean()),
        np.log(close / ema(close, 20)),
        100 * wilder(moves.clip(lower=0)) / wilder(moves.abs()),
        (line - ema(line, 9)) / close,
        0.5 + score(close, 20) / 4,
        wilder(np.maximum(high, before) - np.minimum(low, before)) / close,
        100 * (close - floor) / (high.rolling(14).max() - floor),
        100 * wilder((rises - falls).abs() / (rises + falls)),
        score(close, 100),
        score(volume, 20),
        np.log(close * volume.rolling(20).sum() / paid),
        np.log(close / high.rolling(20).max()),
        np.log(close / low.rolling(20).min()),
        np.log(bars["open"] / before).where(day != day.shift(), 0),
        (bars["timestamp"] - day) / pd.Timedelta("1D"),
    ]


def speed(count):
    settings = DataSettings(source=SOURCE.format(count), features=FEATURES)
    bars, frame = read_bars(settings), load_bars(settings.source)
    spec = plan_features(settings, bars)
    sides = {
        "pandas": lambda: in_pandas(frame),
        "ours": lambda: list(spec.raw(bars)),
        "ours, with the split and scaling": lambda: prepare(settings, bars),
    }
    seconds = {name: [] for name in sides}
    for _ in range(ROUNDS + 1):
        for name, run in sides.items():
            start = time.process_time()
            run()
            seconds[name].append(time.process_time() - start)
    medians = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    rows = [(name, f"{s:.2f}", f"{s / medians['pandas']:.2f}×") for name, s in medians.items()]
    table([f"{count:,} bars", "CPU seconds", "over pandas"], rows)
    apart = {
        label: np.abs(ours - theirs)[1000:].max() / (ours[1000:].std() or 1)
        for label, ours, theirs in zip(spec.labels, spec.raw(bars), in_pandas(frame), strict=True)
    }
    worst = max(apart, key=apart.get)
    print(f"Furthest from pandas: {worst}, by {apart[worst]:.1e} of its standard deviation.\n")


def memory(count):
    settings = DataSettings(source=SOURCE.format(count), features=FEATURES)
    bars = read_bars(settings)
    tracemalloc.start()
    prepare(settings, bars)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{count:,}", peak >> 20, peak // count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bars", type=int, default=1_000_000)
    count = parser.parse_args().bars
    speed(count)
    table(["bars", "peak MB", "bytes a bar"], map(memory, (count // 4, count, 2 * count)))
