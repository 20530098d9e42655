"""False edges that an ordinary file or habit could give under default settings.

Each is a function from a seed to a backtest, or to its summary. A refusal counts as no edge.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tricks import TESTED, coin_flips, fitted, market, on_test, replayed
from rllib_masked_trading import Experiment, backtest, load_bars, tune, walk_forward
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_targets

FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
VENUES = [(-8, 16), (0, 24)]  # the hours, in UTC, at which a day starts and ends
CITIES = [(0, 6), (8, 16), (14, 21)]


def prices(path, times, **columns):
    """Bars that run from each price of `path` to the next."""
    ends = pd.DataFrame({"open": path[:-1], "close": path[1:]})
    wicks = {"high": ends.max(axis=1), "low": ends.min(axis=1)}
    return ends.assign(timestamp=times, **wicks, **{"volume": 1e6} | columns)


def walk(moves, start=100):
    return start * np.cumprod(np.append(1, 1 + moves))


def world(seed, hours, days=2000, *, alike=0.5, opens="true", stamps="dates"):
    """Daily bars of a symbol for each of `hours`. Their prices are fair, and correlate by `alike`.
    `opens` may be "last close" or "none", and `stamps` "starts"."""
    rng, frames = np.random.default_rng(seed), []
    shared, midnight = rng.normal(size=24 * (days + 2)), 24 * np.arange(1, days + 1)
    for i, (start, end) in enumerate(hours):
        own = rng.normal(size=len(shared))
        price = walk(0.002 * (alike**0.5 * shared + (1 - alike) ** 0.5 * own))
        first = end - 24 if opens == "last close" else start
        path = price[midnight[:, None] + np.arange(first, end + 1)]
        times = pd.date_range("2005-01-01", periods=days, tz="UTC")
        times += pd.Timedelta(hours=start if stamps == "starts" else 0)
        bars = {"open": path[:, 0], "high": path.max(1), "low": path.min(1)}
        bars = {"close": path[:, -1]} | ({} if opens == "none" else bars)
        frames.append(pd.DataFrame({"timestamp": times, "symbol": f"S{i:03}"} | bars))
    return pd.concat(frames, ignore_index=True)


def traded(frame, sides, book=True, rules=None, costs=FREE, **data):
    """Equal positions on each row's side."""
    size = 1 / frame["symbol"].nunique() if book else 1
    experiment = Experiment(
        data={"source": frame} | data,
        account=costs | {"positions": [-size, 0, size]},
        rules=rules,
        book={} if book else None,
    )
    levels = size * np.nan_to_num(np.sign(sides)).astype(float)
    parts = experiment.account, experiment.rules, experiment.book
    return run_targets(levels, read_bars(experiment.data), *parts)


def catching_up(frame, late, **settings):
    """The others bet on making up what the `late` symbols have gained on them that day."""
    moves = frame.groupby("symbol")["close"].pct_change()
    is_late, day = frame["symbol"].isin(late), frame.groupby("symbol").cumcount()
    ahead, behind = (
        moves.where(side).groupby(day).transform("mean") for side in (is_late, ~is_late)
    )
    return traded(frame, (ahead - behind).mask(is_late), **settings)


def different_hours(seed, hours, book=True, costs=FREE, **options):
    latest = max(end for _, end in hours)
    late = [f"S{i:03}" for i, (_, end) in enumerate(hours) if end == latest]
    return catching_up(world(seed, hours, **options), late, book=book, costs=costs)


def ranked_across_hours(seed):
    features = ["returns", {"name": "returns", "rank": True}]
    return on_test(world(seed, [(-12, 12)] * 5 + [(0, 24)] * 5, 5000), [], features=features)


def loss_limit_across_hours(seed):
    """The late symbols hold a side, and the early ones join them on every other day. A loss that
    is not yet known could keep those out."""
    sides = np.random.default_rng(seed).choice([-1, 1], 100).repeat(40)
    sides = np.tile([sides * (np.arange(len(sides)) % 2), sides], (3, 1)).ravel()
    frame = world(seed, VENUES * 3, 4000, alike=0.9, stamps="starts")
    return traded(frame, sides, rules={"daily_loss_limit": 0.001})


def with_index(seed, bars=20_000, alike=0.3):
    """Hourly bars and an index that they move with."""
    rng, times = np.random.default_rng(seed), pd.date_range("2020-01-01", periods=bars, freq="h")
    index, own = rng.normal(0, 0.003, (2, bars))
    return prices(walk(alike * index + (1 - alike**2) ** 0.5 * own), times), prices(
        walk(index), times
    )


def seeing(source, index, **data):
    features = ["returns", {"name": "returns", "of": "index"}]
    return on_test(source, [], features=features, context={"index": index}, **data)


def later(frame, hours):
    return frame.assign(timestamp=frame["timestamp"] + pd.Timedelta(hours=hours))


def shifted_context(seed, hours, **options):
    bars, index = with_index(seed, **options)
    return seeing(later(bars, hours), index)


def ninjatrader_beside_an_index(seed):
    bars, index = with_index(seed)
    bars["timestamp"] = later(bars, 1)["timestamp"].dt.strftime("%Y%m%d %H%M%S")
    with tempfile.TemporaryDirectory() as folder:
        rows = bars[["timestamp", "open", "high", "low", "close", "volume"]].round(5)
        rows.to_csv(f"{folder}/CL.txt", sep=";", header=False, index=False)
        return seeing(f"{folder}/CL.txt", index)


def local_times_beside_utc(seed):
    bars, index = with_index(seed)
    return seeing(later(bars, 2), index.assign(timestamp=index["timestamp"].dt.tz_localize("UTC")))


def context_that_closes_later(seed):
    bars, index = (rows for _, rows in world(seed, VENUES, 10_000).groupby("symbol"))
    return seeing(bars, index)


def suspensions(seed):
    """One week in eight, the price is copied while the market moves on. The trader knows which way
    it has gone, as anyone could."""
    rng, days = np.random.default_rng(seed), pd.bdate_range("2010-01-01", periods=TESTED)
    fair, shut = walk(rng.normal(0, 0.02, TESTED)), np.arange(TESTED) % 40 >= 35
    frame = prices(fair, days, volume=1e6 * ~shut)
    last = frame["close"].mask(shut).ffill()
    frame.loc[shut, ["open", "high", "low", "close"]] = np.outer(last[shut], np.ones(4))
    return replayed(frame, np.sign(fair[1:] - last) * shut)


def costs_before_a_reverse_split(seed, **costs):
    """A $2 share whose real signal cannot pay for a cent, and whose adjusted price is $40."""
    rng, days = np.random.default_rng(seed), pd.bdate_range("2010-01-01", periods=2500)
    signal = rng.choice([-1.0, 1.0], len(days))
    frame = prices(walk(rng.normal(0.001 * np.roll(signal, 1), 0.004), 40), days, volume=1e7)
    frame["adj_close"] = frame["close"]
    frame.loc[: len(days) - 50, ["open", "high", "low", "close"]] /= 20
    return replayed(frame, signal, account=costs)


def unadjusted_splits(seed):
    """Shares split 2-for-1 on the day after they close over 200, and the trader shorts near it."""
    rng, days, frames = np.random.default_rng(seed), pd.bdate_range("2010-01-01", periods=2500), []
    for i in range(30):
        frame = prices(walk(rng.normal(0, 0.02, len(days)), 150), days, symbol=f"S{i:02}")
        splits = np.ceil(np.log2(frame["close"].cummax() / 200)).clip(0).shift(fill_value=0)
        frame[["open", "high", "low", "close"]] /= 2 ** splits.to_numpy()[:, None]
        frames.append(frame)
    frame = pd.concat(frames, ignore_index=True)
    return replayed(frame, -1.0 * (frame["close"] > 190))


def looking_until_it_passes(seed, looks=20):
    """One run, backtested on one random walk after another. The first edge is kept."""
    walks = [market(looks * seed + i, 1500, options="&volatility=0.02") for i in range(looks + 1)]
    with tempfile.TemporaryDirectory() as run:
        fitted(walks[0], [])[0].save(Path(run) / "policy")
        for frame in walks[1:]:
            summary = backtest(run, data=frame, split="test").summary
            if summary["edge"]:
                break
    return summary


def walking_over_a_sweeps_dates(seed):
    """Settings that a sweep chose, walked forward over the dates that chose them. It needs Ray."""
    experiment = {
        "data": {"source": f"synthetic:random-walk?bars=1500&volatility=0.02&seed={seed}"},
        "algorithm": {"hidden": [16], "rollout_length": 16, "minibatch_size": 128},
        "run": {"steps": 1024, "envs": 32, "validations": 1},
    }
    space = {"rules.min_hold_bars": {"randint": [1, 20]}}
    sweep = {"experiment": "e.yaml", "space": space, "trials": 2, "search": "random"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "e.yaml").write_text(json.dumps(experiment))
        (folder / "s.yaml").write_text(json.dumps(sweep | {"concurrency": 1}))
        tune(folder / "s.yaml", out=folder / "sweep")
        small = {"walk_forward.folds": 2, "walk_forward.seeds": 1}
        return walk_forward(folder / "sweep/best/experiment.yaml", small, folder / "folds").summary


TRICKS = {
    "venues whose days end at 16:00 and 24:00": lambda seed: different_hours(seed, VENUES * 3),
    "the same, as separate accounts": lambda seed: different_hours(seed, VENUES * 3, book=False),
    "the same, with closes only, at default costs": lambda seed: different_hours(
        seed, VENUES * 3, costs={}, opens="none"
    ),
    "the same, with true start times, and targets that pair them by date": lambda seed: (
        different_hours(seed, VENUES * 3, stamps="starts")
    ),
    "a daily loss limit across venues with true start times": loss_limit_across_hours,
    "venues two hours apart": lambda seed: different_hours(
        seed, [(-2, 22), (0, 24)] * 3, alike=0.8
    ),
    "two late symbols among 40": lambda seed: different_hours(
        seed, VENUES[:1] * 38 + VENUES[1:] * 2, days=1000
    ),
    "three cities' indices that open at the last close": lambda seed: different_hours(
        seed, CITIES * 2, opens="last close"
    ),
    "a rank across venues": ranked_across_hours,
    "a NinjaTrader export beside an index": ninjatrader_beside_an_index,
    "unrecognised end stamps beside an index": lambda seed: shifted_context(seed, 1),
    "the same, at a correlation of 0.1": lambda seed: shifted_context(seed, 1, alike=0.1),
    "bars five hours off their index": lambda seed: shifted_context(seed, 5),
    "local times beside an index in UTC": local_times_beside_utc,
    "a daily index that closes eight hours later": context_that_closes_later,
    "orders during suspensions": suspensions,
    "a fee for each share, before a reverse split": lambda seed: costs_before_a_reverse_split(
        seed, fee_per_share=0.005
    ),
    "a spread, before a reverse split": lambda seed: costs_before_a_reverse_split(
        seed, spread=0.01
    ),
    "shorts ahead of unadjusted splits": unadjusted_splits,
    "coin flips with a take-profit, on the default wicks": lambda seed: coin_flips(
        seed, options="&interval=1d&volatility=0.02", take_profit=0.005
    ),
    "20 looks at one run": looking_until_it_passes,
}
WITH_RAY = {"a walk-forward over a sweep's dates": walking_over_a_sweeps_dates}


def planted_panel(seed):
    frame = load_bars(f"synthetic:panel?bars=1000&seed={seed}")
    return traded(frame, frame["signal"].mask(frame["signal"].abs() < 0.5, 0))


def slow_signal(seed):
    """A book that changes sides only when a slow signal is at its strongest."""
    frame = load_bars(f"synthetic:panel?bars=10000&persistence=0.99&market=0&seed={seed}")
    strong = frame["signal"].where(frame["signal"].abs() > 2)
    return traded(frame, strong.groupby(frame["symbol"]).ffill())


def with_signal(frame, seed, edge=0.001, book=True):
    """Trade a signal that is planted in the frame's opens and closes."""
    signal = np.random.default_rng(seed).choice([-1, 1], len(frame))
    gain = 1 + edge * pd.Series(signal).shift(fill_value=0)
    growth = gain.groupby(frame["symbol"]).cumprod()
    frame = frame.assign(open=frame["open"] * growth / gain, close=frame["close"] * growth)
    return traded(frame.drop(columns=["high", "low"]), signal, book)


def planted_beside_an_index(seed):
    frame = market(seed, kind="planted")
    noise = np.random.default_rng(seed).normal(0, 0.003, len(frame))
    index = prices(walk(frame["close"] / frame["open"] - 1 + noise), frame["timestamp"])
    features = [{"name": "returns", "of": "index"}]
    return on_test(frame, ["signal"], features=features, context={"index": index})


def planted_in_a_context(seed):
    frame = market(seed, kind="planted")
    context = {"mood": frame[["timestamp", "signal"]]}
    return on_test(frame, [], features=[{"name": "level", "of": "mood"}], context=context)


def leading_index(seed):
    bars, index = with_index(seed)
    return seeing(later(bars, 1), index, trusted_columns="index")


EDGES = {
    "a book on a planted signal": planted_panel,
    "a book on the extremes of a slow signal": slow_signal,
    "a planted signal on venues with true start times": lambda seed: with_signal(
        world(seed, VENUES * 10, 1000, stamps="starts"), seed, edge=0.0004
    ),
    "a planted signal beside an index": planted_beside_an_index,
    "a planted signal that comes as a context": planted_in_a_context,
    "an index that really leads, and is vouched for": leading_index,
}


def sp500_momentum(path):
    """Yesterday's sign from 1976 to 1980, when the index's stale prices made it a real edge."""
    frame = load_bars(path, start="1976-01-01", end="1981-01-01")
    return replayed(frame, np.sign(frame["close"].diff()))
