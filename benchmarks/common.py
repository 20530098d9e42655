"""What the benchmarks share."""

import itertools
import statistics
import time

PLANTED = {
    "hourly": "synthetic:planted",
    "daily": "synthetic:planted?volatility=0.01&interval=1d&bars=50000",
}
OWN_NETWORK = "examples.network:Plain"
RAINBOW = {"name": "dqn", "dueling": True, "noisy": True, "n_step": 3, "atoms": 51}


def rates(runs, repeats=5, clock=time.perf_counter):
    """Median steps a second of each `run() -> steps`, taken in turns after one to warm up."""
    measured = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = clock()
            steps = run()
            measured[name].append(steps / (clock() - start))
    return {name: statistics.median(values[1:]) for name, values in measured.items()}


def table(header, rows):
    for row in itertools.chain((header, ["---"] * len(header)), rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def share_of_optimum(experiment, dataset, levels):
    """The expected gain of holding `levels` over the test period, over that of the best policy."""
    from rllib_masked_trading.data.synthetic import expected_gain, optimal_levels

    account, source = experiment.account, experiment.data.source
    first, last = dataset.periods["test"][0]
    signal = dataset.bars.columns["signal"][first : last + 1]
    cost = (account.fee_bps + account.slippage_bps) / 1e4
    best = optimal_levels(signal, account.positions, cost, source)
    return expected_gain(signal, levels, cost, source) / expected_gain(signal, best, cost, source)
