"""Learning under costs: the share of the optimum's gain that the default settings reach.

python -m benchmarks.costs band | book | risk | neutral | harder

`band` and `book` take a grid of the signal's persistence and of the fee over the signal's gain, for
one account and for a book of 20. Defaults are tuned on one half of it, and the other is reported.
`risk` has 9 levels and a quadratic risk term. `neutral` holds `max_net` in a rising market. In
`harder` the best rule is no simple band, so the ridge baseline should lose.

A seed sets both the market and the run. The policy that the run keeps then trades 320,000 fresh
bars of the same model, and is scored there without price noise. Its share by regret has the same
mean, and none of the noise of the signal's path either.
"""

import argparse
import statistics
import time
from contextlib import closing
from itertools import pairwise, product

import numpy as np
from scipy.stats import ttest_rel

from benchmarks.common import table
from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.synthetic import Optimum, expected_gain
from rllib_masked_trading.data.synthetic.markets import SyntheticMarket
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.baselines.tuned import run_tuned
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training
from rllib_masked_trading.workflows.train.loop import Loop

GAIN_BPS, NAMES, FRESH_BARS, FRESH_ACCOUNTS = 3, 20, 320_000, 16
GRID = [f"{rho}x{fee}" for rho, fee in product((0.8, 0.9, 0.95, 0.99), (0, 4, 8, 12))]
TUNING = ["0.8x8", "0.8x12", "0.9x0", "0.9x4", "0.95x0", "0.95x8", "0.99x4", "0.99x12"]
HALVES = {"tuning": TUNING, "reported": [cell for cell in GRID if cell not in TUNING]}
BOOK = {"symbols": NAMES, "bars": 20_000}


def cell(fee_bps, settings=None, **market):
    return market, {"account.fee_bps": fee_bps, **(settings or {})}


def on_grid(name, settings=None, **market):
    persistence, times = map(float, name.split("x"))
    return cell(times * GAIN_BPS, settings, persistence=persistence, **market)


def in_book(name):
    levels = [level / NAMES for level in (-1, -0.5, 0, 0.5, 1)]
    return on_grid(name, {"book": {}, "account.positions": levels}, **BOOK)


NINE = {"account.positions": np.linspace(-1, 1, 9).tolist(), "reward.risk_aversion": 40}
NEUTRAL = {"account.positions": [-0.05, 0, 0.05], "book": {"max_net": 0.075}}
RISING = BOOK | {"market": 1, "drift": GAIN_BPS / 1e4}
CELLS = {
    "risk": {"0.9x4": on_grid("0.9x4", NINE)},  # Chaouki et al.'s task, in our units
    "neutral": {"free": cell(0, NEUTRAL, **RISING), "costly": cell(12, NEUTRAL, **RISING)},
    "harder": {
        "two-signals": cell(12, persistence=0.5, edge=0.25, edge2=0.05, persistence2=0.99),
        "spread": cell(2, {"account.spread_column": "spread"}, spread_bps=60),
        "min-hold": cell(3, {"rules.min_hold_bars": 12}),
    },
}


def source_of(market):
    return "synthetic:costly?" + "&".join(f"{key}={value}" for key, value in market.items())


def trained(task):
    with closing(Training(task)) as training:
        loop = Loop(training)
        loop.run(task.experiment.run.steps, [])
        return loop.policy()


def by_symbol(backtest):
    """Each symbol's columns, and the levels that were chosen."""
    log, columns = backtest.log, backtest.scenario.bars.columns
    levels = log.target
    for start, stop in pairwise([*np.flatnonzero(log.first), len(levels)]):
        yield {name: x[log.row[start:stop]] for name, x in columns.items()}, levels[start:stop]


def terms(experiment):
    """The cost of a trade, and the risk aversion."""
    cost = (experiment.account.fee_bps + experiment.account.slippage_bps) / 1e4
    return cost, experiment.reward.risk_aversion


def gains(backtest, experiment, source, optimum=None):
    """Of each symbol: at the levels that were chosen, or at those of an `optimum`."""
    cost, aversion = terms(experiment)
    return [
        expected_gain(own, optimum.levels(own) if optimum else levels, cost, source, aversion)
        for own, levels in by_symbol(backtest)
    ]


def best_gain(backtest, experiment, market):
    """Exact, except under both `max_net` and costs. There it is an upper bound, by Lagrange: each
    name's own optimum on its return beyond the names' mean, and that mean on the largest net."""
    positions, source = experiment.account.positions, source_of(market)
    cost, aversion = terms(experiment)
    if not (net := experiment.book and experiment.book.max_net):
        optimum = Optimum(source, positions, cost, aversion, experiment.rules.min_hold_bars)
        return sum(gains(backtest, experiment, source, optimum))
    model, level = SyntheticMarket.from_source(source), max(positions)
    returns = np.array([model.expected_returns(own) for own, _ in by_symbol(backtest)])
    if not cost:
        return best_neutral_gain(returns, level, net)
    beyond = returns - returns.mean(0)
    size = model.gains["signal"] * np.sqrt(1 - 1 / len(returns))
    source = source_of(market | {"drift": 0, "edge": size / model.volatility})
    optimum = Optimum(source, positions, cost)
    own = sum(expected_gain(x, optimum.levels(x), cost, source) for x in beyond / size)
    return own + np.abs(returns.mean(0)).sum() * (net // level * level)


def best_neutral_gain(returns, level, max_net):
    """With no costs, each bar of `returns [names, bars]` buys the best and sells the worst."""
    ranked, names = np.sort(returns, 0), len(returns)
    best, worst = (np.insert(x.cumsum(0), 0, 0, 0) for x in (ranked[::-1], ranked))
    books = [
        best[longs] - worst[shorts]
        for longs, shorts in product(range(names + 1), repeat=2)
        if longs + shorts <= names and abs(longs - shorts) * level <= max_net
    ]
    return level * np.max(books, 0).sum()


def measure(market, settings, seed, against_ridge):
    own = {"data.source": source_of(market | {"seed": seed}), "run.seed": seed}
    task = MarketTask.load(experiment := Experiment.load("costly", settings | own))
    policy = trained(task)
    symbols = market.get("symbols", FRESH_ACCOUNTS)
    source = source_of(
        market | {"seed": 1000 + seed, "symbols": symbols, "bars": FRESH_BARS // symbols}
    )
    data = experiment.data.model_copy(update={"source": source})
    backtest = run_policy(policy, prepare(data, spec=task.dataset.spec), "all")
    mine, best = gains(backtest, experiment, source), best_gain(backtest, experiment, market)
    figures = {"share": sum(mine) / best}
    if not (experiment.rules.min_hold_bars or (experiment.book and experiment.book.max_net)):
        optimum = Optimum(source, experiment.account.positions, *terms(experiment))
        # Staying flat gives up all that the optimum gains.
        regret, whole = (
            sum(optimum.regret(own, part * levels) for own, levels in by_symbol(backtest))
            for part in (1, 0)
        )
        figures["share by regret"] = 1 - regret / whole
    if experiment.book and experiment.book.max_net:
        figures["largest net"] = np.abs(backtest.log.book.closes["net"]).max()
    if against_ridge:  # the fresh accounts are independent, so they pair up for a t-test
        baseline = run_tuned(backtest, task.dataset.bars, ["ridge"])["ridge"]
        ridge = gains(baseline.backtest, experiment, source)
        figures["ridge's share"] = sum(ridge) / best
        figures["p of the lead"] = ttest_rel(mine, ridge, alternative="greater").pvalue
    return figures


def chosen_cells(command, names):
    if command in CELLS:
        return {name: CELLS[command][name] for name in names or CELLS[command]}
    names = [each for name in names or ["reported"] for each in HALVES.get(name, [name])]
    return {name: (in_book if command == "book" else on_grid)(name) for name in names}


def spread(values):
    return f"{statistics.median(values):.1%} ({min(values):.1%} to {max(values):.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["band", "book", *CELLS])
    parser.add_argument("--cells", nargs="+", help="tuning, reported, any such as 0.9x4, or names")
    parser.add_argument("--algorithms", nargs="+", choices=["ppo", "a2c", "dqn"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--market", nargs="+", default=[], help="options, as volatility=0.01")
    parser.add_argument("--set", nargs="+", default=[], help="settings, as run.steps=100000")
    args = parser.parse_args()
    has_book = args.command in ("book", "neutral")
    algorithms = args.algorithms or ["ppo", "a2c", *([] if has_book else ["dqn"])]
    cells, rows = chosen_cells(args.command, args.cells), []
    with ray_session():
        for (name, (market, settings)), algorithm in product(cells.items(), algorithms):
            market = market | parse_overrides(args.market)
            settings = settings | {"algorithm.name": algorithm} | parse_overrides(args.set)
            runs = []
            for seed in args.seeds:
                start = time.process_time()
                runs.append(measure(market, settings, seed, args.command == "harder"))
                shown = ", ".join(f"{key} {value:.1%}" for key, value in runs[-1].items())
                seconds = time.process_time() - start
                print(f"{name} {algorithm} seed {seed}: {shown} ({seconds:.0f} CPU-s)", flush=True)
            figures = {key: spread([run[key] for run in runs]) for key in runs[0]}
            rows.append({"cell": name, "algorithm": algorithm} | figures)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table(columns, ([row.get(key, "") for key in columns] for row in rows))


if __name__ == "__main__":
    main()
