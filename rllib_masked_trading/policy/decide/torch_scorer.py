"""The `Scorer` of every network but the perceptron. Importing this imports torch."""

import numpy as np
import torch
from gymnasium.spaces import Box

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.settings import Architecture
from rllib_masked_trading.policy.saved.manifest import NetworkSpec
from rllib_masked_trading.policy.saved.store import Tensors, layers


def load_network(spec: NetworkSpec, tensors: Tensors) -> Network:
    """The saved part of a network: its critic and its noise are not kept."""
    unbounded = np.full(spec.observation_size, np.inf, np.float32)
    low, high = tensors.get("space.low", -unbounded), tensors.get("space.high", unbounded)
    forecaster = [len(bias) for _, bias in layers(tensors, "forecaster")]
    architecture = Architecture(
        network=spec.name,
        **spec.model_dump(include={"options", "hidden", "activation", "window", "dueling"}),
        forecaster=tuple(forecaster[:-1]) if forecaster else None,
        atoms=len(tensors.get("support", [0])),
    )
    network = Network(Box(low, high), spec.actions, architecture)
    network.load_tensors(tensors)
    if not (network.weights.isfinite().all() and network.forecaster.isfinite().all()):
        raise UserError("the policy's weights are not finite")
    return network


class TorchScorer:
    def __init__(self, network: Network, temperature: float) -> None:
        self.network, self.temperature, self.state_size = network, temperature, network.state_size

    @torch.inference_mode()
    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        # A row at a time, each in memory of its own: the last bit of a matrix product depends on
        # the size of its batch, and on how its operands are aligned.
        values, network = np.empty(masks.shape), self.network
        has_head = network.dueling or network.atoms > 1
        for i in range(len(masks)):
            row = slice(i, i + 1)
            mask = torch.tensor(masks[row]) if has_head else None
            before = torch.tensor(state[row]) if self.state_size else None
            scores, after = network(torch.tensor(observations[row]), mask, before)
            values[row] = scores.numpy()
            if after is not None:
                state[row] = after.numpy()
        return values
