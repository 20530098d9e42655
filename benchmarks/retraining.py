"""What an ensemble and a warm start each change in the test Sharpe ratio, over 10 seeds.

`python -m benchmarks.retraining [STEPS [SPX_CSV]]`. The file is Stooq's daily ^SPX; without it,
only the planted market is run. Every row of a market is tested on the same bars.
"""

import sys
import time
from contextlib import closing

import numpy as np

from benchmarks.common import table
from rllib_masked_trading import Callback, Experiment, Policy
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.saved.store import joined
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training
from rllib_masked_trading.workflows.train.loop import Loop
from rllib_masked_trading.workflows.train.warm_start import Parent

SEEDS, MEMBERS = 10, 5
PLANTED = {
    "source": "synthetic:planted?volatility=0.01&interval=1d&bars=20000",
    "split": {"validation": 0.05, "test": 0.7},  # a long test, so that its own noise is small
}


class Candidates(Callback):
    def __init__(self):
        self.policies = []

    def on_validation(self, validation):
        self.policies.append(validation.policy)


def candidates(experiment, steps, seed, parent=None):
    """A run's policy at each of its validations."""
    experiment = experiment.with_overrides({"run.steps": steps, "run.seed": seed})
    task, seen = MarketTask.load(experiment), Candidates()
    with closing(Training(parent.scaled(task) if parent else task, parent)) as training:
        Loop(training).run(steps, [seen])
    return seen.policies


def together(runs):
    """The candidates of `run.seeds`, each of whose members is the run of its seed."""
    manifest = runs[0][0].manifest
    network = manifest.network.model_copy(update={"seeds": tuple(range(len(runs)))})
    manifest = manifest.model_copy(update={"network": network})
    return [Policy(manifest, joined([p.tensors for p in ps])) for ps in zip(*runs, strict=True)]


def best(policies, experiment):
    dataset = prepare(experiment.data, spec=policies[0].manifest.features)
    return max(policies, key=lambda p: run_policy(p, dataset, "validation").curve.sharpe)


def sharpe_ratios(data, steps):
    """By row, one for each seed."""
    now, short, seeds = Experiment(data=data), steps // MEMBERS, range(SEEDS)
    end = iso_time(prepare(now.data).spans["train"][1])
    before = now.with_overrides({"data.end": end, "data.split": {"validation": 0.15, "test": 0}})
    long_runs = [candidates(now, steps, seed) for seed in seeds]
    short_runs = [candidates(now, short, seed) for seed in range(SEEDS * MEMBERS)]
    old = [best(candidates(before, steps, 100 + seed), before) for seed in seeds]
    rows = {
        "one seed": long_runs,
        "ensemble of 5": [together((long_runs * 2)[i : i + MEMBERS]) for i in seeds],
        "one seed, 1/5 of the steps": short_runs[::MEMBERS],
        "ensemble of 5, 1/5 each": [together(short_runs[i * MEMBERS :][:MEMBERS]) for i in seeds],
        "old run, not retrained": [[policy] for policy in old],
        "warm start": [candidates(now, steps, s, Parent.load(old[s])) for s in seeds],
        "warm start, 1/5 of the steps": [
            candidates(now, short, s, Parent.load(old[s])) for s in seeds
        ],
    }

    def tested(policy):
        dataset = prepare(now.data, spec=policy.manifest.features)
        return run_policy(policy, dataset, "test").curve.sharpe

    return {name: [tested(best(run, now)) for run in runs] for name, runs in rows.items()}


def cell(values):
    mean, deviation = np.mean(values), np.std(values, ddof=1)
    return f"{mean:.2f} ± {deviation:.2f} ({min(values):.2f} to {max(values):.2f})"


def main(steps=500_000, spx=None):
    markets = {"planted": PLANTED}
    if spx:
        data = {"source": spx, "start": "1950-01-01", "end": "1980-01-01"}
        markets = {"S&P 500": data} | markets
    found = {}
    with ray_session():
        for name, data in markets.items():
            found[name] = sharpe_ratios(data, int(steps))
            for row, values in found[name].items():
                print(f"{name}, {row}: {np.round(values, 2).tolist()}", flush=True)
    rows = ([row, *(cell(own[row]) for own in found.values())] for row in found["planted"])
    table(["test Sharpe ratio", *found], rows)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main(*sys.argv[1:])
