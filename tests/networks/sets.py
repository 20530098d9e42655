"""Set networks with random weights, and sets for them."""

import torch
from gymnasium.spaces import Box

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.network import Network

RAINBOW = {"name": "dqn", "dueling": True, "atoms": 3}


def built(options=(), shape=(6, 3), actions=7, **settings):
    settings = {"network": "set", "network_options": {"size": 20, **dict(options)}} | settings
    algorithm = AlgorithmSettings.parse({"hidden": [9]} | settings)
    network = Network(Box(-9, 9, shape), actions, algorithm.architecture())
    network.weights.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    return network


def examples(count, items):
    """With one action that is no item. The first set is empty, and the second full."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, items, 3, generator=generator)
    mask = torch.rand(count, items + 1, generator=generator) < 0.6
    mask[0], mask[1], mask[:, -1] = False, True, True
    return x, mask
