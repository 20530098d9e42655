"""PPO and DQN end to end on the reference work, beside their peers, on one thread.

`--compile` adds our side with `algorithm.compile`, which needs a C++ compiler.
"""

import logging
import sys

import torch

from benchmarks import peers
from benchmarks.common import rates, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.training import Training

REFERENCE = {
    "ppo": {"run.envs": 256, "algorithm.rollout_length": 64},
    "dqn": {"run.envs": 64, "algorithm.rollout_length": 4, "algorithm.name": "dqn"},
}


def ours(name, steps, **overrides):
    """The whole RLlib Algorithm, over the real simulator with a rule that masks."""
    base = {"data": {"source": "synthetic:random-walk"}, "rules": {"min_hold_bars": 2}}
    experiment = Experiment.load(base, REFERENCE[name] | {"run.steps": 10**7} | overrides)
    training = Training(experiment, prepare(experiment.data))
    assert training.algorithm.network.observation_size == peers.OBSERVED

    def run():
        before = training.steps
        training.advance(before + steps)
        return training.steps - before

    return run


def compare(name, steps, others):
    runs = {"ours": ours(name, steps)}
    if "--compile" in sys.argv:
        runs["ours, compiled"] = ours(name, steps, **{"algorithm.compile": True})
    measured = rates(runs | others)
    rows = [(k, f"{v:,.0f}", f"{measured['ours'] / v:.2f}×") for k, v in measured.items()]
    table((name.upper(), "steps a second", "ours over it"), rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with ray_session():
        compare("ppo", 131_072, {"RLlib": peers.rllib_ppo(), "MaskablePPO": peers.maskable_ppo()})
        compare("dqn", 49_152, {"RLlib": peers.rllib_dqn(), "SB3": peers.sb3_dqn()})
