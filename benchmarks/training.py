"""PPO and DQN end to end on the reference work, beside their peers, on one thread.

`--compile` adds our side with `algorithm.compile`, which needs a C++ compiler.
"""

import logging
import sys
from functools import partial

import torch

from benchmarks import peers
from benchmarks.common import rates, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.train.algorithm import Training, training_market

# The DQN peers cannot mask, so their market has no rule that would make an action illegal.
REFERENCE = {
    "ppo": {"run.envs": 256, "algorithm.rollout_length": 64, "rules.min_hold_bars": 2},
    "dqn": {"run.envs": 64, "algorithm.rollout_length": 4, "algorithm.name": "dqn"},
}
PEERS = {
    "ppo": {"stock RLlib": peers.rllib_ppo, "MaskablePPO": peers.maskable_ppo},
    "dqn": {"stock RLlib": peers.rllib_dqn, "SB3": peers.sb3_dqn},
}


def ours(experiment, dataset, steps):
    """The whole RLlib Algorithm."""
    training = Training(experiment, dataset)
    assert training.algorithm.network.observation_size == peers.OBSERVED

    def run():
        before = training.steps
        training.advance(before + steps)
        return training.steps - before

    return run


def compare(name, steps):
    base = {"data": {"source": "synthetic:random-walk?bars=20000"}, "run": {"steps": 10**7}}
    experiment = Experiment.load(base, REFERENCE[name])
    dataset = prepare(experiment.data)
    runs = {"ours": ours(experiment, dataset, steps)}
    if "--compile" in sys.argv:
        compiled = experiment.with_overrides({"algorithm.compile": True})
        runs["ours, compiled"] = ours(compiled, dataset, steps)
    for peer, build in PEERS[name].items():
        runs[peer] = build(partial(peers.Features, training_market(experiment, dataset)))
        runs[f"{peer}, free env"] = build(peers.FreeEnv)
    measured = rates(runs)
    rows = [(k, f"{v:,.0f}", f"{measured['ours'] / v:.1f}×") for k, v in measured.items()]
    table((name.upper(), "steps a second", "ours over it"), rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with ray_session():
        compare("ppo", 131_072)
        compare("dqn", 49_152)
