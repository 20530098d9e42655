"""What each risk and reward control changes on the test period, as means over five seeds."""

import tempfile

import numpy as np

from benchmarks.common import table
from rllib_masked_trading import train
from rllib_masked_trading.workflows.cluster import ray_session

SEEDS, STEPS = range(5), 300_000
FIGURES = {"win_rate": ".1%", "mean_win": ".2%", "mean_loss": ".2%", "total_return": "+.1%"}
# Each market, and a trailing stop of about three of its bars' volatility.
MARKETS = {"synthetic:planted?bars=30000": 0.01, "sample:sp500": 0.03}


def controls(trail):
    return {
        "none": {},
        "`rules.min_confidence: 0.6`": {"rules.min_confidence": 0.6},
        "`reward.drawdown_penalty: 0.1`": {"reward.drawdown_penalty": 0.1},
        f"`rules.trailing_stop: {trail}`": {"rules.trailing_stop": trail},
        "`rules.max_hold_bars: 10`": {"rules.max_hold_bars": 10},
        "`reward.clamp: true`": {"reward.clamp": True},
        "`algorithm.forecaster.enabled: true`": {"algorithm.forecaster.enabled": True},
    }


def figures(source, overrides, seed):
    experiment = {"data": {"source": source}, "run": {"seed": seed, "steps": STEPS}}
    with tempfile.TemporaryDirectory() as folder:
        summary = train(experiment, folder, overrides=overrides).summary
    return [summary[name] for name in (*FIGURES, "round_trips")]


def row(source, name, overrides):
    """A seed that closes no position has no win rate, and is left out of that mean."""
    values = np.array([figures(source, overrides, seed) for seed in SEEDS], float)
    *means, trips = np.nanmean(values, 0)
    cells = [format(mean, form) for mean, form in zip(means, FIGURES.values(), strict=True)]
    return name, f"{trips:.0f}", *cells[:-1], f"{cells[-1]} ± {values[:, -2].std(ddof=1):.1%}"


if __name__ == "__main__":
    with ray_session():
        for source, trail in MARKETS.items():
            rows = (row(source, *control) for control in controls(trail).items())
            table(
                (f"`{source}`", "round trips", "win rate", "mean win", "mean loss", "net return"),
                rows,
            )
