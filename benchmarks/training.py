"""PPO, DQN and PPO with an LSTM, end to end on the reference work, beside their peers.

`--compile` adds our side with `algorithm.compile`, which needs a C++ compiler.
"""

import argparse
import logging
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.common import OWN_NETWORK, rates, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.train.algorithm import Training, training_market

PPO = {"run.envs": 256, "algorithm.rollout_length": 64}
DQN = {"run.envs": 64, "algorithm.rollout_length": 4, "algorithm.name": "dqn"}


class Work(NamedTuple):
    settings: dict
    steps: int  # in one of our turns
    peers: dict
    variants: dict  # of our side


# Where the peers cannot mask, the market has no rule that would make an action illegal.
WORKS = {
    "PPO": Work(
        PPO | {"rules.min_hold_bars": 2},
        131_072,
        {"stock RLlib": peers.rllib_ppo, "MaskablePPO": peers.maskable_ppo},
        {"a user's module": {"algorithm.network": OWN_NETWORK}},
    ),
    "DQN": Work(DQN, 49_152, {"stock RLlib": peers.rllib_dqn, "SB3": peers.sb3_dqn}, {}),
    "LSTM": Work(
        PPO | {"algorithm.network": "lstm"}, 32_768, {"RecurrentPPO": peers.recurrent_ppo}, {}
    ),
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


def compare(name, options):
    work = WORKS[name]
    base = {"data": {"source": "synthetic:random-walk?bars=20000"}, "run": {"steps": 10**7}}
    experiment = Experiment.load(base, work.settings)
    dataset = prepare(experiment.data)
    variants = {"ours": {}} | work.variants
    if options.compile:
        variants["compiled"] = {"algorithm.compile": True}
    runs = {
        variant: ours(experiment.with_overrides(changes), dataset, work.steps)
        for variant, changes in variants.items()
    }
    for peer, build in work.peers.items():
        runs[peer] = build(partial(peers.Features, training_market(experiment, dataset)))
        runs[f"{peer}, free env"] = build(peers.FreeEnv)
    measured = rates(runs, options.turns)
    rows = [
        (key, f"{rate:,.0f}", *(f"{measured[variant] / rate:.1f}×" for variant in variants))
        for key, rate in measured.items()
    ]
    table((name, "steps a second", *(f"{variant} over it" for variant in variants)), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with ray_session():
        for name in options.works:
            compare(name, options)
