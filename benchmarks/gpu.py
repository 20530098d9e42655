"""Sampling and training speed on a GPU, beside one CPU thread. Needs no Ray.

python -m benchmarks.gpu [--envs 65536] [--device cuda]
"""

import argparse

import numpy as np
import torch
from gymnasium.spaces import Box

from benchmarks.common import rates, table
from rllib_masked_trading.learning.collector import Collector
from rllib_masked_trading.learning.on_policy import OnPolicyTrainer
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.sources import market_source, pick_device
from rllib_masked_trading.learning.trainer import Plan
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.networks.network import Network

CPU = torch.device("cpu")


def measure(market, device, envs):
    """The reference PPO, with the minibatch grown in step with the envs."""
    settings, seed = AlgorithmSettings(minibatch_size=8 * envs), np.random.SeedSequence(0)
    space = Box(-10, 10, (market.observation_size,))
    network = Network(space, len(market.levels), settings.architecture()).to(device)
    source = market_source(market, envs, seed, device)
    collector = Collector(source, network, envs, 64, seed, market.reward_scale)
    trainer = OnPolicyTrainer(network, Plan(settings))

    def train():
        rollout, _ = collector.collect(0)
        trainer.update([rollout], rollout.steps)  # reading its metrics waits for the device
        return rollout.steps

    runs = {
        "sampled": lambda: collector.collect(0)[0].steps,
        "sampled and copied to the host": lambda: collector.collect(0, CPU)[0].steps,
        "trained": train,
    }
    return rates(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=65_536)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = pick_device(options.device == "cuda", "the GPU count")
    market = build_market(data={"source": "synthetic:random-walk"}, rules={"min_hold_bars": 2})
    cpu, large = measure(market, CPU, 256), measure(market, device, options.envs)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    rows = [(k, f"{cpu[k]:,.0f}", f"{large[k]:,.0f}", f"{large[k] / cpu[k]:.1f}×") for k in cpu]
    table(("steps a second", "CPU, 256 envs", f"{name}, {options.envs:,} envs", "ratio"), rows)
