"""Networks over a small window of bars."""

from gymnasium.spaces import Box

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.settings import WindowShape

SPACE = Box(-10, 10, (11,))  # four bars of two features, and three more values


def built(network, space=SPACE, seed=0, **settings):
    algorithm = AlgorithmSettings.parse({"network": network} | settings)
    window = WindowShape(bars=4, width=2) if space is SPACE else None
    return Network(space, 3, algorithm.architecture(window), seed)
