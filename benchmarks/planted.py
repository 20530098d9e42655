"""How much of the planted market's optimal gain each algorithm reaches with its defaults.

Hourly bars have a volatility of 0.3%, and daily ones of 1%. Rainbow is DQN with double, dueling,
noisy, 3-step, prioritized and 51 atoms.
"""

import tempfile

import pandas as pd

from benchmarks.common import PLANTED, RAINBOW, share_of_optimum, table
from rllib_masked_trading import Experiment, train
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.workflows.cluster import ray_session

SEEDS = (0, 1, 2)
ALGORITHMS = {name.upper(): {"name": name} for name in ("ppo", "a2c", "dqn")} | {"Rainbow": RAINBOW}


def share(source, algorithm, seed):
    experiment = Experiment(data={"source": source}, algorithm=algorithm, run={"seed": seed})
    with tempfile.TemporaryDirectory() as folder:
        assert train(experiment, folder).summary["illegal_actions"] == 0
        levels = pd.read_parquet(f"{folder}/test/steps.parquet")["target"]
    return share_of_optimum(experiment, prepare(experiment.data), levels)


def row(name):
    shares = ([share(source, ALGORITHMS[name], s) for s in SEEDS] for source in PLANTED.values())
    return name, *(", ".join(f"{value:.1%}" for value in values) for values in shares)


if __name__ == "__main__":
    with ray_session():
        table(("algorithm", *PLANTED), map(row, ALGORITHMS))
