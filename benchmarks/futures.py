"""A book of real futures: a trend rule replayed as targets, and a walk-forward beside it.

python -m benchmarks.futures rules FOLDER | walk FOLDER

FOLDER has prices.parquet (date, symbol, close, adj_close, contract), contracts.csv (symbol,
multiplier, currency, half_spread, fee_per_contract), and fx/CURRENCY.csv with dollars for a unit.

The rule holds the sign of the 252-bar change in adj_close, with 2% volatility in each market by its
last 60 bars, sized again at every fifth. Orders fill at the next close, and pay for their rolls.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import table
from benchmarks.real_effects import show, walked
from benchmarks.walk_forward import figures
from rllib_masked_trading import Experiment
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_targets

RISK, BARS_A_YEAR = 0.02, 256
RULES = {"trend": np.sign, "always long": lambda change: change * 0 + 1}
PERIODS = {"1980 to 1999": ("1980", "2000"), "2000 to 2016": ("2000", "2017")}


def experiment_of(folder, **account):
    contracts = pd.read_csv(folder / "contracts.csv", index_col="symbol")
    costs = {"spread": 2 * contracts["half_spread"], "fee_per_share": contracts["fee_per_contract"]}
    terms = contracts[["multiplier", "currency"]].assign(**costs).to_dict("index")
    fx = {path.stem: str(path) for path in folder.glob("fx/*.csv")}
    usual = {"future": True, "cash": 1e8, "fee_bps": 0, "slippage_bps": 0}
    return Experiment(
        data={"source": str(folder / "prices.parquet")},
        account=usual | {"by_symbol": terms, "fx": fx} | account,
        book={},
    )


def weights(bars, side):
    each = []
    for own in map(bars.rows, range(len(bars.symbols))):
        points, close = pd.Series(bars.futures.adj_close[own]), pd.Series(bars.held["close"][own])
        volatility = ((points.diff() / close.shift()) ** 2).rolling(60).mean() ** 0.5
        weight = side(points.diff(252)) * RISK / (volatility * BARS_A_YEAR**0.5)
        each.append(weight.where(weight.index % 5 == 0))
    return np.concatenate(each)


def replayed(folder, periods):
    """Each rule's backtest on each period, from flat."""
    experiment = experiment_of(folder, interest_rate=0.03)
    bars = read_bars(experiment.data)
    for name, side in RULES.items():
        for period, dates in periods.items():
            span = period, tuple(pd.Timestamp(date).value // 1000 for date in dates)
            sections = experiment.account, experiment.rules, experiment.book
            yield name, period, run_targets(weights(bars, side), bars, *sections, span)


def rules(folder):
    rows = [(*each[:2], *figures(each[2].curve.figures())) for each in replayed(folder, PERIODS)]
    table(["rule", "period", "return", "Sharpe", "max drawdown"], rows)


def walk(folder):
    summary = walked(experiment_of(folder, interest_rate=0.03, target_volatility=RISK))
    found = replayed(folder, {"test": (summary["first"], "2100")})
    show(summary, [(name, *figures(each.curve.figures()), "") for name, _, each in found])


if __name__ == "__main__":
    {f.__name__: f for f in (rules, walk)}[sys.argv[1]](Path(sys.argv[2]))
