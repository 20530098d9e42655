"""How often the report calls a book an edge, on panels whose truth is known.

`python -m benchmarks.book_edges` trains a policy on each of 20 panels of correlated random walks,
and on 3 with a planted signal. With `--rules` it replays fixed rules on more, with no training.
Nothing pays costs, which would hide false edges.
"""

import argparse
import statistics
import tempfile

import numpy as np
import pandas as pd

from benchmarks.common import table
from rllib_masked_trading import Experiment, train
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_targets
from rllib_masked_trading.evaluation.statistics.evidence import LEVEL
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.workflows.cluster import ray_session

BARS, STEPS = 500, 10_000
FREE = {"fee_bps": 0, "slippage_bps": 0}
QUARTERS = FREE | {"positions": [-0.25, 0, 0.25]}
RISE = 0.002  # a day, against a volatility of 0.01: no test of profit could miss it


def trade(source, score, places=4):
    """Equal positions in the names whose `score(bars)`, `[names, bars]`, is largest in size."""
    account = FREE | {"positions": [-1 / places, 0, 1 / places]}
    experiment = Experiment(data={"source": source}, account=account, book={"max_names": places})
    bars = read_bars(experiment.data)
    scores = score(bars).reshape(len(bars.symbols), -1)
    chosen = (-np.abs(scores)).argsort(0).argsort(0) < places
    levels = (np.sign(scores) * chosen).astype(float).ravel() / places
    return run_targets(levels, bars, experiment.account, experiment.rules, experiment.book)


def frame(returns):
    """Daily bars of `returns [names, bars]`, each of which opens at the last close."""
    price = 100 * np.cumprod(1 + np.pad(returns, ((0, 0), (1, 0))), axis=1)
    days = pd.date_range("2020-01-01", periods=returns.shape[1], tz="UTC")
    names = [f"N{i:03}" for i in range(len(returns))]
    index = pd.MultiIndex.from_product([names, days], names=["symbol", "timestamp"])
    prices = pd.DataFrame({"open": price[:, :-1].ravel(), "close": price[:, 1:].ravel()}, index)
    return prices.assign(high=prices.max(axis=1), low=prices.min(axis=1)).reset_index()


def rising(rng, betas):
    return betas * rng.normal(RISE, 0.01, BARS) + rng.normal(0, 0.01, (len(betas), BARS))


def signal(seed, options, side=lambda signal: signal):
    source = f"synthetic:panel?bars={BARS}&seed={seed}&{options}"
    return trade(source, lambda bars: side(bars.columns["signal"]))


def high_betas(seed):
    rng, betas = np.random.default_rng(seed), np.linspace(0.2, 2, 20)[:, None]
    return trade(frame(rising(rng, betas)), lambda _: betas + rng.random((20, BARS)) / 2)


def changing_betas(seed):
    """The names change places every 50 days, so over the period all have about the same beta."""
    rng = np.random.default_rng(seed)
    betas = rng.permuted(np.tile(np.linspace(0.2, 2, 20), (BARS // 50, 1)), axis=1).T.repeat(50, 1)
    return trade(frame(rising(rng, betas)), lambda _: betas)


def high_against_low(seed):
    rng, betas = np.random.default_rng(seed), np.linspace(0.2, 2, 20)[:, None]
    return trade(frame(rising(rng, betas)), lambda _: betas - 1.1 + rng.normal(0, 0.1, (20, BARS)))


def dips(seed):
    returns = rising(np.random.default_rng(seed), np.ones((200, 1)))
    recent = pd.DataFrame(returns.T).rolling(100, min_periods=1).sum().to_numpy().T
    return trade(frame(returns), lambda _: np.exp(-recent), places=50)


def timed(seed):
    rng = np.random.default_rng(seed)
    mood = rng.choice([-1, 1], BARS // 10).repeat(10)
    returns = rising(rng, np.ones((20, 1))) - RISE + 0.0025 * np.roll(mood, 1)
    return trade(frame(returns), lambda _: np.outer(np.arange(1, 21), mood))


FALSE = {
    "a worthless signal": lambda seed: signal(seed, "edge=0"),
    "the same, long in a rising market": lambda seed: signal(seed, "edge=0&drift=0.001", np.exp),
    "long the highest betas of a rising market": high_betas,
    "the same, with betas that change": changing_betas,
    "long high betas and short low ones": high_against_low,
    "buying dips among 200 rising names": dips,
}
REAL = {
    "a planted signal": lambda seed: signal(seed, "edge=0.1"),
    "the same, long in a rising market": lambda seed: signal(seed, "edge=0.1&drift=0.001", np.exp),
    "timing the market": timed,
}


def trained(seed, edge, steps):
    experiment = {
        "data": {"source": f"synthetic:panel?bars=4000&edge={edge}&seed={seed}"},
        "account": QUARTERS,
        "book": {"max_names": 4},
        "run": {"steps": steps, "validations": 4},
    }
    with tempfile.TemporaryDirectory() as folder:
        return train(experiment, folder).summary


def row(name, summaries):
    profitable = sum(s["evidence"]["p_profit"] <= LEVEL for s in summaries)
    trades = statistics.median(s["trades"] for s in summaries)
    return name, len(summaries), sum(s["edge"] for s in summaries), profitable, f"{trades:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", action="store_true")
    parser.add_argument("--panels", type=int, default=20)
    parser.add_argument("--steps", type=int, default=STEPS)
    given = parser.parse_args()
    header, seeds = (
        ["panels", "`edge: true`", "profit beyond chance", "trades"],
        range(given.panels),
    )
    if given.rules:
        for title, rules in (("no edge", FALSE), ("real edge", REAL)):
            rows = (row(k, [analyse(rule(n)).summary for n in seeds]) for k, rule in rules.items())
            table([title, *header], rows)
        return
    markets = (("random walks", 0, seeds), ("planted signal", 0.1, seeds[:3]))
    with ray_session():
        rows = (row(k, [trained(n, edge, given.steps) for n in some]) for k, edge, some in markets)
        table(["trained on", *header], rows)


if __name__ == "__main__":
    main()
