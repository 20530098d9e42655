"""Two effects that real markets are known to have had, by walk-forward with the defaults.

python -m benchmarks.real_effects industries FILE | sp500 FILE

`industries` takes Kenneth French's daily returns of 10 industries, in percent, from 1926 to 1979.
The book has six places of 15% and a net of at most 20%. Beside it stand two rules: long the three
best and short the three worst of the last 21 or 252 days, in the same book at the same costs.
`sp500` takes daily bars of that index, and trades one account on those of 1950 to 1979.
"""

import sys
import tempfile

import pandas as pd

from benchmarks.common import table
from benchmarks.walk_forward import figures, rows
from rllib_masked_trading import Experiment, backtest, walk_forward
from rllib_masked_trading.workflows.cluster import ray_session

LEVEL, SIDE, END = 0.15, 3, "1980-01-01"


def walked(experiment):
    with tempfile.TemporaryDirectory() as out, ray_session():
        return walk_forward(experiment, out=out, progress=True).summary


def show(summary, more=()):
    own = [row[1:] for row in rows("", summary)]
    table(["trader", "return", "Sharpe", "max drawdown", "trades"], [*own, *more])
    print(f"{summary['first'][:10]} to {summary['last'][:10]}:", summary["reason"])


def momentum_rule(experiment, closes, days, start):
    place = (closes / closes.shift(days)).rank(axis=1, method="first")[start:]
    targets = LEVEL * (place > len(closes.columns) - SIDE) - LEVEL * (place <= SIDE)
    summary = backtest(experiment, targets=targets, overrides={"data.start": start}).summary
    return f"the rule, by {days} days", *figures(summary), summary["trades"]


def industries(path):
    returns = pd.read_csv(path, index_col=0).rename_axis(columns="symbol")
    returns.index = pd.to_datetime(returns.index.astype(str)).rename("timestamp")
    closes = 100 * (1 + returns / 100).cumprod()
    experiment = Experiment(
        data={"source": closes.stack().rename("close").reset_index(), "end": END},
        account={"positions": [-LEVEL, 0, LEVEL]},
        book={"max_names": 2 * SIDE, "max_net": 0.2},
    )
    summary = walked(experiment)
    start = summary["first"][:10]
    show(summary, [momentum_rule(experiment, closes, days, start) for days in (21, 252)])


def sp500(path):
    show(walked(Experiment(data={"source": path, "start": "1950-01-01", "end": END})))


if __name__ == "__main__":
    {f.__name__: f for f in (industries, sp500)}[sys.argv[1]](sys.argv[2])
