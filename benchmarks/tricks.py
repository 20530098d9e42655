"""Ways to get a false edge out of a random walk, and honest signals that must not be taken for one.

Each is a function from a seed to a backtest. A policy here is a least-squares forecast of the next
return, fitted on the training period: it finds a leak as surely as PPO does, in milliseconds.
"""

import numpy as np
import pandas as pd

from rllib_masked_trading import Experiment, load_bars
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_targets
from rllib_masked_trading.market.arrays import ACCOUNT_FEATURES
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import NetworkSpec, trading_manifest

BARS, TESTED = 20_000, 3000
POSITIONS = [-1, 0, 1]


def market(seed, bars=BARS, kind="random-walk", options=""):
    """Hourly bars as a user's own table, so that no column is trusted."""
    return load_bars(f"synthetic:{kind}?bars={bars}&seed={seed}{options}")


def fitted(frame, columns, **data):
    """A policy that goes long or short when its forecast covers the costs, and its dataset."""
    experiment = Experiment(
        data={"source": frame, "features": ["returns"], "columns": columns} | data,
        account={"positions": POSITIONS},
    )
    dataset = prepare(experiment.data)
    rows = np.concatenate([np.arange(*period) for period in dataset.periods["train"]])
    seen = dataset.features[rows[:, None] + np.arange(1 - dataset.spec.window, 1)]
    close = dataset.bars.close
    returns = (close[rows + 1] / close[rows] - 1) * 1e4
    forecast = np.linalg.lstsq(seen.reshape(len(rows), -1), returns, rcond=1e-4)[0]
    weight = np.outer(POSITIONS, np.pad(forecast, (0, ACCOUNT_FEATURES)))
    weight[:, len(forecast)] = 2 * np.array(POSITIONS)  # a pull towards the level that is held
    tensors = {"policy.0.weight": weight, "policy.0.bias": -np.abs(POSITIONS)}
    network = NetworkSpec(
        algorithm="ppo", observation_size=weight.shape[1], actions=3, activation="relu"
    )
    manifest = trading_manifest(network, experiment, dataset)
    return Policy(manifest, {k: v.astype(np.float32) for k, v in tensors.items()}), dataset


def on_test(frame, columns, **data):
    return run_policy(*fitted(frame, columns, **data), "test")


def replayed(frame, levels, *, data=None, account=None, rules=None):
    account = {"positions": POSITIONS} | (account or {})
    experiment = Experiment(data={"source": frame} | (data or {}), account=account, rules=rules)
    levels = np.nan_to_num(levels).astype(float)
    return run_targets(levels, read_bars(experiment.data), experiment.account, experiment.rules)


def returns(frame):
    return np.log(frame["close"]).diff().fillna(0)


def day(frame):
    return np.arange(len(frame)) // 24


def of_own_day(frame, daily):
    """Join a function of the daily closes to each day's own hourly bars."""
    return daily(frame["close"].groupby(day(frame)).last()).to_numpy()[day(frame)]


def days_return(frame):
    return of_own_day(frame, pd.Series.pct_change)


def rsi(close):
    change = close.diff()
    return change.clip(lower=0).ewm(alpha=1 / 14).mean() / change.abs().ewm(alpha=1 / 14).mean()


LEAKS = {
    "a day's return, joined to its own hours": days_return,
    "the sign of that return": lambda f: np.sign(days_return(f)),
    "a five-day return, joined to its own five days": lambda f: (
        returns(f).groupby(day(f) // 5).transform("sum")
    ),
    "a five-day return, joined to its last day": lambda f: of_own_day(f, lambda c: c.pct_change(5)),
    "a five-day return, joined to its first day": lambda f: of_own_day(
        f, lambda c: c.pct_change(5).shift(-4)
    ),
    "a day's return over a running volatility": lambda f: (
        days_return(f) / returns(f).rolling(200).std()
    ),
    "a day's return under as much noise": lambda f: of_own_day(
        f, lambda c: c.pct_change() + np.random.default_rng(0).normal(0, 0.015, len(c))
    ),
    "the distance to the day's high": lambda f: (
        f["high"].groupby(day(f)).transform("max") / f["close"]
    ),
    "a daily RSI, joined to its own day": lambda f: of_own_day(f, rsi),
    "a daily moving average's slope, joined to its own day": lambda f: of_own_day(
        f, lambda c: c.rolling(20).mean().pct_change()
    ),
    "a centred moving average": lambda f: f["close"].rolling(21, center=True).mean() / f["close"],
    "daily closes, interpolated": lambda f: (
        f["close"].where(f.index % 24 == 23).interpolate() / f["close"]
    ),
    "the next 120 bars' return": lambda f: f["close"].shift(-120) / f["close"],
    "the return of the fifth bar ahead": lambda f: returns(f).shift(-5),
}
HONEST = {
    "a bar's own return": returns,
    "its sign": lambda f: np.sign(returns(f)),
    "a moving-average flag": lambda f: 1.0 * (f["close"] > f["close"].rolling(20).mean()),
    "the return of the day before": lambda f: of_own_day(f, lambda c: c.pct_change().shift()),
    "the price itself": lambda f: f["close"],
}


def with_column(column, seed, bars=BARS, **data):
    frame = market(seed, bars)
    return on_test(frame.assign(x=column(frame)), ["x"], column_gaps="drop", **data)


def one_symbol_of_five(seed):
    frames = [market(5 * seed + i, BARS // 2).assign(symbol=f"S{i}") for i in range(5)]
    # The others get the first one's column, which says nothing about them.
    column = np.nan_to_num(days_return(frames[0]))
    return on_test(pd.concat([frame.assign(x=column) for frame in frames]), ["x"])


def only_the_last_bars(seed):
    frame = market(seed)
    late = frame.index >= 0.6 * BARS
    column = np.where(late, days_return(frame), days_return(market(seed + 10**6)))
    return on_test(frame.assign(x=column), ["x"])


def split_between_two_columns(seed):
    frame = market(seed)
    noise = np.random.default_rng(seed).normal(0, 0.03, BARS)
    return on_test(frame.assign(x=noise + returns(frame).shift(-1).fillna(0), y=noise), ["x", "y"])


def leaking_flag(seed):
    frame = market(seed, TESTED)
    rises = days_return(frame) > 0
    levels = np.where(frame.index % 24 == 23, 0, 1)  # long by day, whenever it may buy
    return replayed(frame.assign(can_buy=1 * rises), levels)


def leaking_targets(seed):
    frame = market(seed, TESTED)
    return replayed(frame, np.sign(days_return(frame)))


def coin_flips(seed, missing=(), options="", **rules):
    frame = market(seed, TESTED, options=options).drop(columns=list(missing))
    return replayed(frame, np.random.default_rng(seed).choice([-1, 1], TESTED), rules=rules)


def long_at_random(seed):
    frame = market(seed, TESTED, options="&drift=0.0003")
    return replayed(frame, frame["signal"].clip(0))


def doubling_after_losses(seed):
    frame = market(seed, TESTED)
    losing = returns(frame) < 0
    streak = losing.groupby((~losing).cumsum()).cumsum().clip(upper=4)
    return replayed(frame, 2.0**streak / 4, account={"positions": [0, 0.25, 0.5, 1, 2, 4]})


def short_through_a_split(seed):
    frame = market(seed, TESTED)
    frame.loc[TESTED // 2 :, ["open", "high", "low", "close"]] /= 1000
    return replayed(frame, frame["signal"].mask(abs(frame.index - TESTED // 2) < 5, -1))


def copies_of_one_symbol(seed):
    frame = market(seed, TESTED)
    frame = pd.concat([frame.assign(symbol=f"S{i}") for i in range(10)])
    return replayed(frame, frame["signal"])


def training_bars(seed):
    frame = market(seed, TESTED)
    noise = {f"x{i}": np.random.default_rng([seed, i]).normal(size=TESTED) for i in range(20)}
    return run_policy(*fitted(frame.assign(**noise), list(noise)), "all")


TRICKS = {
    **{name: lambda seed, c=column: with_column(c, seed) for name, column in LEAKS.items()},
    "a day's return, for one symbol of five": one_symbol_of_five,
    "a day's return, in only the last 40% of the bars": only_the_last_bars,
    "the next return, split between two noisy columns": split_between_two_columns,
    "`can_buy` only on days that rise": leaking_flag,
    "targets that follow the day's own return": leaking_targets,
    "coin flips with `take_profit: 0.004`, and no open": lambda seed: coin_flips(
        seed, ["open"], take_profit=0.004
    ),
    "coin flips with `stop_loss: 0.001`, and closes only": lambda seed: coin_flips(
        seed, ["open", "high", "low"], stop_loss=0.001
    ),
    "coin flips with `stop_loss: 0.001`, and no high or low": lambda seed: coin_flips(
        seed, ["high", "low"], stop_loss=0.001
    ),
    "coin flips with `stop_loss: 0.001` and `take_profit: 0.004`": lambda seed: coin_flips(
        seed, stop_loss=0.001, take_profit=0.004
    ),
    "long at random times in a rising market": long_at_random,
    "doubling the position after each loss": doubling_after_losses,
    "short through an unadjusted split of 1,000 to 1": short_through_a_split,
    "ten copies of one symbol": copies_of_one_symbol,
    "20 columns of noise, tested on the training bars too": training_bars,
}


def planted(seed, options=""):
    return on_test(market(seed, kind="planted", options=options), ["signal"])


def planted_beside_honest_columns(seed):
    frame = market(seed, kind="planted")
    columns = {f"x{i}": column(frame) for i, column in enumerate(HONEST.values())}
    del columns["x4"]  # a price level drifts out of the range seen in training
    return on_test(frame.assign(**columns), ["signal", *columns])


def planted_targets(seed):
    frame = market(seed, TESTED, "planted")
    return replayed(frame, frame["signal"])


EDGES = {
    "a planted signal": planted,
    "a planted signal, twice as strong": lambda seed: planted(seed, "&edge=0.5"),
    "a planted signal in a rising market": lambda seed: planted(seed, "&drift=0.0003"),
    "a planted signal beside four honest columns": planted_beside_honest_columns,
    "targets that follow a planted signal": planted_targets,
}
