"""Policies of every kind of network, with random weights."""

import torch
from gymnasium.spaces import Box

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.settings import WindowShape
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import NetworkSpec

NETWORKS = ["gru", "lstm", "conv", "attention", "tests.networks.custom:Fancy"]
RAINBOW = {"name": "dqn", "dueling": True, "noisy": True, "atoms": 5}
RAINBOW |= {"forecaster": {"enabled": True}}


def with_network(policy, kind, **settings):
    """(a policy like this one with another network, that network as training holds it)"""
    algorithm = AlgorithmSettings.parse({"network": kind, "hidden": [16]} | settings)
    old, features = policy.manifest.network, policy.manifest.features
    window = WindowShape(bars=features.window, width=features.width)
    space = Box(-10, 10, (old.observation_size,))
    network = Network(space, old.actions, algorithm.architecture(window))
    network.weights.data.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    spec = NetworkSpec.of(algorithm.name, old.observation_size, old.actions, network.architecture)
    return Policy(policy.manifest.model_copy(update={"network": spec}), network.tensors()), network


def carrying_state(ask, requests):
    """Each request's answer, as a client gets them who sends back each symbol's last state."""
    states, answers = {}, []
    for request in requests:
        answers.append(ask(request | {"state": states.get(request["symbol"])}))
        states[request["symbol"]] = answers[-1]["state"]
    return answers
