"""Each network on a market whose signal comes early, and its backtest beside a real server.

python -m benchmarks.networks [--algorithm dqn] [--seeds 0 1] [NETWORK:WINDOW ...]

Each trains with default settings for 1.5M steps, with three validations. Its policy is then served
over HTTP, to a client that sends any state back.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import requests

from benchmarks.common import OWN_NETWORK, share_of_optimum, table
from rllib_masked_trading import Experiment, load_bars, train
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.serve.server import running_server

SOURCE, STEPS, SERVED = "synthetic:planted?lead=4&persistence=0.7", 1_500_000, 500
CASES = ["mlp:1", "mlp:6", "gru:1", "lstm:1", "conv:6", "attention:6", f"{OWN_NETWORK}:6"]


def share(case, algorithm, seed, folder):
    network, window = case.rsplit(":", 1)
    experiment = Experiment(
        data={"source": SOURCE, "window": int(window)},
        algorithm={"name": algorithm, "network": network},
        run={"steps": STEPS, "seed": seed, "validations": 3},
    )
    train(experiment, folder)
    levels = pd.read_parquet(folder / "test/steps.parquet")["target"]
    return share_of_optimum(experiment, prepare(experiment.data), levels)


def agreed(server, folder, bars):
    """Of the backtest's first decisions, those that a client gets who sends the state back."""
    server.swap(folder)
    steps = pd.read_parquet(folder / "test/steps.parquet").head(SERVED)
    first, lookback = bars["timestamp"].searchsorted(steps["timestamp"][0]), server.policy.lookback
    rows = bars[first + 1 - lookback : first + SERVED].astype({"timestamp": str}).to_dict("records")
    count, state = 0, None
    with requests.Session() as session:
        for i, step in enumerate(steps.itertuples()):
            body = {"bars": rows[i : i + lookback], "account": step.account, "state": state}
            answer = session.post(f"{server.url}/v1/act", json=body).json()
            count, state = count + (answer["action"] == step.action), answer["state"]
    return f"{count} of {len(steps)}"


def learned(case, options, folder):
    shares = (share(case, options.algorithm, s, folder / str(s)) for s in options.seeds)
    return *case.rsplit(":", 1), ", ".join(f"{value:.1%}" for value in shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folders = {case: Path(name, str(i)) for i, case in enumerate(options.cases)}
        with ray_session():
            rows = (learned(case, options, folder) for case, folder in folders.items())
            table(("network", "window", "share of the optimum"), rows)
        runs = {case: folder / str(options.seeds[0]) for case, folder in folders.items()}
        bars = load_bars(SOURCE)
        with running_server(runs[options.cases[0]], port=0, allow_imports=True) as server:
            rows = ((case, agreed(server, run, bars)) for case, run in runs.items())
            table(("network", "served decisions that equal the backtest's"), rows)
