import copy
from dataclasses import replace
from functools import cache

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rllib_masked_trading.envs.gym_source import GymSource, vectorise
from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
from rllib_masked_trading.learning.fused_random import uniform
from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.trainer import Plan
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.network import Network
from tests.learning.logged_env import ACTIONS, LoggedEnv

torch.set_num_threads(1)


def seed(number=0):
    return np.random.SeedSequence(number)


def make_trainer(size=3, actions=ACTIONS, plan=None, scrambled=False, **settings):
    """`scrambled` gives weights large enough that every output differs."""
    algorithm = AlgorithmSettings.parse({"hidden": [16, 8], "input_decay": 0} | settings)
    space = Box(-np.inf, np.inf, size if isinstance(size, tuple) else (size,))
    network = Network(space, actions, algorithm.architecture())
    if scrambled:
        generator = torch.Generator().manual_seed(1)
        for tensor in (network.weights.data, network.target, network.forecaster.data):
            tensor.normal_(0, 0.3, generator=generator)
    kind = DQNTrainer if network.is_q else OnPolicyTrainer
    return kind(network, Plan(algorithm, **plan or {}))


def logged_collector(network, length=5, count=6):
    envs = [LoggedEnv(name=name) for name in range(count)]
    source = GymSource(vectorise(envs), seed(), network.is_q)
    return Collector(source, network, count, length, seed()), envs


def market_collector(market, network, envs, length):
    source = Books(market, envs, seed())
    return Collector(source, network, envs, length, seed(), market.reward_scale)


def use_torch_with_the_same_draws(patch):
    def rand(count, generator, device):
        return torch.from_numpy(uniform(count, generator))

    patch.setattr(devices, "compiles", lambda tensor: False)
    patch.setattr(torch, "rand", rand)


def run(trainer, collector, steps):
    """Returns the metrics of each update."""
    history, done = [], 0
    while done < steps:
        rollout, _ = collector.collect(epsilon(trainer.settings, done))
        done += rollout.steps
        history.append(trainer.update([rollout], done))
    return history


class Fresh(gym.Wrapper):
    """Gymnasium's same-step mode keeps the final observation by reference."""

    def step(self, action):
        return copy.deepcopy(self.env.step(action))


def vector_source(mode, mask_in, wrapped, is_q):
    envs = [LoggedEnv(name=name, mask_in=mask_in) for name in range(6)]
    vector = SyncVectorEnv([lambda env=env: Fresh(env) for env in envs], autoreset_mode=mode)
    return GymSource(VectorWrapper(vector) if wrapped else vector, seed(), is_q), envs


@cache
def market_of(kind, split="train"):
    data = {"source": f"synthetic:{kind}?bars=60000", "features": ["returns"], "window": 1}
    return replace(build_market(data=data | {"columns": ["signal"]}, split=split), horizon=1)
