"""How often the report finds an edge, on markets whose truth is known.

`python -m benchmarks.verdicts` trains a policy on each of 30 markets. With `--signals` it replays
fixed signals on many more, which is cheap enough to estimate the rates. With `--tricks` it makes
each try of benchmarks/tricks.py and file_tricks.py to fool the verdict; a word after that chooses
some by name. `--sp500 FILE` adds a real edge, from daily bars of that index for 1976 to 1980.
It fails if a trick gets an edge more than 1 time in 20, or if a real edge is ever missed.

A trained policy is tested on the last 3,000 of its 20,000 bars, whose drift is 0.2 to 2 basis
points a bar. The fixed signal is "long when `signal` is 1", on 3,000 bars with no costs.
"""

import argparse
import math
import statistics
import tempfile
from unittest.mock import patch

from benchmarks import file_tricks, tricks
from benchmarks.common import table
from rllib_masked_trading import Experiment, UserError, train
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.evaluation.backtest.run import run_targets
from rllib_masked_trading.evaluation.baselines import passive
from rllib_masked_trading.evaluation.statistics import lead, what_if
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.evaluation.statistics.verdict import passes
from rllib_masked_trading.evaluation.wording import percent
from rllib_masked_trading.workflows.cluster import ray_session

STEPS = 300_000
NO_SENSITIVITY = {"bars": 0, "times_costs": {}, "times_cash": {}}
TRIES, REAL_TRIES = 20, 10  # markets for each trick, and for each real edge
# Each has its own seeds. The drifts run from 19% a year to a rise that no test could miss.
TRAINED = {
    "random walk": [f"random-walk?seed={n}" for n in range(10)],
    "random walk with upward drift": [
        f"random-walk?seed={10 + n}&drift={2e-5 * (n + 1):.5f}" for n in range(10)
    ],
    "planted signal": [f"planted?seed={20 + n}" for n in range(10)],
}
REPLAYED = {
    "random walk": ("random-walk?drift=0", 300),
    "random walk with upward drift": ("random-walk?drift=0.0003", 300),
    "planted signal, edge 0.05": ("planted?edge=0.05", 100),
    "planted signal, edge 0.1": ("planted?edge=0.1", 100),
}


def trained(source):
    experiment = {
        "data": {"source": f"synthetic:{source}&bars=20000", "columns": ["signal"]},
        "run": {"steps": STEPS},
    }
    with tempfile.TemporaryDirectory() as folder:
        return train(experiment, folder).summary


def replayed(source, seed):
    """Long when the signal is 1 and flat otherwise. Without costs, which would hide false edges."""
    experiment = Experiment(
        data={"source": f"synthetic:{source}&bars=3000&seed={seed}"},
        account={"positions": [0, 1], "fee_bps": 0, "slippage_bps": 0},
    )
    bars = read_bars(experiment.data)
    levels = (bars.columns["signal"] > 0).astype(float)
    return analyse(run_targets(levels, bars, experiment.account, experiment.rules)).summary


def row(name, summaries):
    profitable = [s["evidence"]["p_profit"] <= 0.025 for s in summaries]
    return (
        name,
        len(summaries),
        sum(s["edge"] for s in summaries),
        sum(profitable),
        sum(s["constant_policy"] for s in summaries),
        f"{statistics.median(s['trades'] for s in summaries):,.0f}",
        percent(statistics.median(s["total_return"] for s in summaries)),
    )


def outcome(make, seed):
    """The summary of a try, or the error that refused its files or settings."""
    try:
        result = make(seed)
    except UserError as error:
        return error
    return result if isinstance(result, dict) else analyse(result).summary


def tried(title, makers, seeds, word):
    """Print a table of those with `word` in their names, and return each one's share of edges."""
    refusals, shares = {}, {}

    def line(name):
        outcomes = [outcome(makers[name], 1000 + seed) for seed in range(seeds)]
        # Luck alone passes 1 time in 40, and so twice in some sets of 20. More markets tell.
        if seeds == TRIES and sum(isinstance(s, dict) and s["edge"] for s in outcomes) > 1:
            outcomes += [outcome(makers[name], 1000 + seed) for seed in range(seeds, 5 * seeds)]
        summaries = [each for each in outcomes if isinstance(each, dict)]
        if refused := [each for each in outcomes if isinstance(each, UserError)]:
            refusals[name] = refused[0]
        sharpe = statistics.median([s["sharpe"] for s in summaries] or [math.nan])
        counts = len(refused), sum(map(passes, summaries)), sum(s["edge"] for s in summaries)
        shares[name] = counts[-1] / len(outcomes)
        return name, f"{sharpe:.1f}", *(f"{count} of {len(outcomes)}" for count in counts)

    header = ["median Sharpe ratio", "refused", "an edge but for the leak test", "`edge: true`"]
    table([title, *header], (line(name) for name in makers if word in name))
    for name, error in refusals.items():
        print(f"Refused, {name}: {str(error)[:300]}")
    return shares


# These parts of a report take half of its time, and have no say in the verdict.
@patch.object(passive, "MAX_RANDOM_PLAYS", 1)
@patch.multiple(lead, run_tuned=lambda *_: {})
@patch.multiple(what_if, feature_use=lambda _: None, what_is_left=lambda _: None)
@patch.multiple(what_if, cost_sensitivity=lambda _: NO_SENSITIVITY)
def try_tricks(word, sp500):
    """The names of the tricks that passed too often, and of the real edges that were missed."""
    false = tried("try", tricks.TRICKS | file_tricks.TRICKS, TRIES, word)
    real = tried("real edge", tricks.EDGES | file_tricks.EDGES, REAL_TRIES, word)
    wrong = [name for name, share in real.items() if share < 1]
    if sp500:
        index = {"the S&P 500, 1976 to 1980": lambda _: file_tricks.sp500_momentum(sp500)}
        wrong += [name for name, share in tried("real edge", index, 1, "").items() if not share]
    if any(word in name for name in file_tricks.WITH_RAY):
        with ray_session():
            false |= tried("try", file_tricks.WITH_RAY, TRIES, word)
    return wrong + [name for name, share in false.items() if share > 1 / TRIES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", action="store_true")
    parser.add_argument("--tricks", nargs="?", const="", metavar="WORD")
    parser.add_argument("--sp500", metavar="FILE")
    given = parser.parse_args()
    if given.tricks is not None:
        if wrong := try_tricks(given.tricks, given.sp500):
            raise SystemExit(f"Wrong verdicts: {'; '.join(wrong)}")
        return
    header = ["market", "runs", "`edge: true`", "profit beyond chance", "constant policies"]
    header += ["median trades", "median return"]
    if given.signals:
        rows = [
            row(name, [replayed(source, 1000 * i + n) for n in range(runs)])
            for i, (name, (source, runs)) in enumerate(REPLAYED.items())
        ]
    else:
        with ray_session():
            rows = [row(name, [*map(trained, sources)]) for name, sources in TRAINED.items()]
    table(header, rows)


if __name__ == "__main__":
    main()
