"""Compiling ahead of need, on cores that would be idle. Each process fills the cache for all."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from rllib_masked_trading.errors import UserError

if TYPE_CHECKING:
    from rllib_masked_trading.experiment import Experiment

# Between them these call all that the default network's runs compile.
RUNS = (("book", "ppo"), ("sp500", "ppo"), ("sp500", "dqn"), ("futures", "ppo"))


def compile_all(portable: bool = False) -> None:
    """For this CPU; or if `portable`, for each family of CPUs whose code this one can run."""
    from rllib_masked_trading.compiled.families import host_features, runs_on

    families = runs_on(host_features()) if portable else []
    for target in [family.environment() for family in families] or [{}]:
        _run_each_kind(os.environ | target)


def _run_each_kind(environment: dict[str, str]) -> None:
    """For a few steps, side by side."""

    def run(arguments: list[str]) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        train = ["-m", "rllib_masked_trading", "train", "--set=run.steps=20000"]
        trials = [
            [*train, source, f"--set=algorithm.name={name}", f"--out={folder}/{source}-{name}"]
            for source, name in RUNS
        ]
        exchange = ["-c", f"from {__name__} import compile_exchange; compile_exchange()"]
        for done in pool.map(run, [*trials, exchange]):
            if done.returncode:
                raise UserError(f"a trial run failed:\n{done.stderr}")


def compile_exchange() -> None:
    """What workers pass gradients with. A trial run of theirs would have to start Ray."""
    import numpy as np

    from rllib_masked_trading.learning.peers import Peers
    from rllib_masked_trading.plugin.distributed import rings

    pair = Peers()
    pair.count = 2
    pair.average(np.zeros(1, np.float32), 1)
    rings.move(*np.zeros((2, rings.CAPACITY), np.uint8), *np.zeros((2, 0), np.uint8))


def compile_ahead(source: str, *assignments: str) -> None:
    """What `train` needs for an experiment only after it has compiled its rollout."""
    from rllib_masked_trading.experiment import Experiment
    from rllib_masked_trading.settings import parse_overrides

    experiment = Experiment.load(source, parse_overrides(assignments))
    if not experiment.env:
        _backtest(Experiment.load("book" if experiment.book else "random-walk"))
    _update(experiment.algorithm.name)


def _backtest(small: "Experiment") -> None:
    import numpy as np

    from rllib_masked_trading.data.dataset import prepare
    from rllib_masked_trading.evaluation.backtest.run import run_targets

    bars = prepare(small.data).bars
    run_targets(np.zeros(len(bars.time)), bars, small.account, small.rules, small.book)


def _update(algorithm: str) -> None:
    """Compiled code is the same for any sizes, so an env in which nothing happens will do."""
    from gymnasium.spaces import Box
    from numpy.random import SeedSequence

    from rllib_masked_trading.envs.source import Source, Step
    from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
    from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
    from rllib_masked_trading.learning.rollout.collector import Collector
    from rllib_masked_trading.learning.settings import AlgorithmSettings
    from rllib_masked_trading.learning.trainer import Plan
    from rllib_masked_trading.networks.network import Network

    class Idle(Source):
        guided = True

        def reset(self, out: Step) -> None:
            out.mask[:] = True

        def advance(self, actions: object, mask: object, out: Step) -> None:
            self.reset(out)

    settings = AlgorithmSettings.parse({"name": algorithm})
    network = Network(Box(-1, 1, (2,)), 2, settings.architecture())
    rollout, _ = Collector(Idle(), network, 64, 4, SeedSequence(0)).collect(1.0)
    trainer = (DQNTrainer if network.is_q else OnPolicyTrainer)(network, Plan(settings))
    trainer.update([rollout], trainer.plan.total_steps)


if __name__ == "__main__":
    compile_ahead(*sys.argv[1:])
