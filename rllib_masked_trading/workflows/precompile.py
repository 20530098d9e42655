"""Compiling ahead of need, on cores that would be idle. Each process fills the cache for all."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from rllib_masked_trading.errors import UserError

# Between them these call all that the default network's runs compile.
RUNS = (("book", "ppo"), ("sp500", "ppo"), ("sp500", "dqn"))


def compile_all() -> None:
    """By a few steps of training of each kind, side by side."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:

        def train(run: tuple[str, str]) -> "subprocess.CompletedProcess[str]":
            command = [sys.executable, "-m", "rllib_masked_trading", "train", run[0]]
            command += [f"--set=algorithm.name={run[1]}", "--set=run.steps=20000"]
            command += [f"--out={folder}/{'-'.join(run)}"]
            return subprocess.run(command, capture_output=True, text=True)

        for done in pool.map(train, RUNS):
            if done.returncode:
                raise UserError(f"a trial run failed:\n{done.stderr}")


def compile_backtest(source: str, *assignments: str) -> None:
    """That of an experiment, which `train` needs only after it has compiled its rollout."""
    import numpy as np

    from rllib_masked_trading.data.dataset import prepare
    from rllib_masked_trading.evaluation.backtest.run import run_targets
    from rllib_masked_trading.experiment import Experiment
    from rllib_masked_trading.settings import parse_overrides

    real = Experiment.load(source, parse_overrides(assignments))
    if not real.env:
        small = Experiment.load("book" if real.book else "random-walk")
        bars = prepare(small.data).bars
        run_targets(np.zeros(len(bars.time)), bars, small.account, small.rules, small.book)


if __name__ == "__main__":
    compile_backtest(*sys.argv[1:])
