"""The `Scorer` of `set` and of a user's network. Importing this imports torch."""

import threading
from functools import cached_property

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import FlatSpace, box_space
from rllib_masked_trading.networks.checks import examples
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.sets import SetTower
from rllib_masked_trading.networks.settings import Architecture
from rllib_masked_trading.networks.tower import Inputs
from rllib_masked_trading.policy.saved.manifest import NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.policy.saved.store import Tensors, layers

_WORKSPACES = threading.Lock()  # a compiled tower has one, whichever thread calls it
BATCH = 32
MAX_BATCHED = 100_000  # weights and inputs. With more, one decision would wait for the padding


def load_network(spec: NetworkSpec, tensors: Tensors, env: EnvSpec | None = None) -> Network:
    """The saved part of a network: its critic and its noise are not kept."""
    shape = spec.items[:2] if spec.items else spec.observation_size
    unbounded = np.full(shape, np.inf, np.float32)
    low, high = tensors.get("space.low", -unbounded), tensors.get("space.high", unbounded)
    forecaster = [len(bias) for _, bias in layers(tensors, "forecaster")]
    architecture = Architecture(
        network=spec.name,
        **spec.model_dump(include={"options", "hidden", "activation", "window", "dueling"}),
        forecaster=tuple(forecaster[:-1]) if forecaster else None,
        atoms=len(tensors.get("support", [0])),
    )
    space = Box(low, high)
    if env and isinstance(flat := box_space(env.observation.build()), FlatSpace):
        space = flat  # whose structure a user's class may read
    network = Network(space, spec.actions, architecture)
    network.load_tensors(tensors)
    if not (network.weights.isfinite().all() and network.forecaster.isfinite().all()):
        raise UserError("the policy's weights are not finite")
    return network


class TorchScorer:
    def __init__(self, network: Network, temperature: float) -> None:
        self.network, self.temperature, self.state_size = network, temperature, 0

    @torch.inference_mode()
    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        values, network = np.empty(masks.shape), self.network
        is_set, has_head = isinstance(network.actor, SetTower), network.dueling or network.atoms > 1
        if is_set and network.actor.fused:
            return self._pooled_values(torch.tensor(observations), torch.tensor(masks), has_head)
        # The last bit of a matrix product depends on the size of its batch, and on how its operands
        # are aligned. So every batch is as large, and in memory of its own.
        size = 1 if is_set else self._batch_size
        for first in range(0, len(masks), size):
            rows = np.arange(first, first + size).clip(max=len(masks) - 1)
            mask = torch.tensor(masks[rows]) if has_head or is_set else None
            scores = network(torch.tensor(observations[rows]), mask).output
            values[first : first + size] = scores.numpy()[: len(masks) - first]
        return values

    @cached_property
    def _batch_size(self) -> int:
        """`BATCH` if a row is seen to get the same bits at every place in one, and else 1."""
        network = self.network
        if len(network.weights) + BATCH * network.observation_size > MAX_BATCHED:
            return 1
        x, mask = examples(network.space, network.actions, BATCH)[:2]
        mask = mask if network.dueling or network.atoms > 1 else None
        first, moved = (network(x.roll(by, 0), mask).output for by in (0, 1))
        return BATCH if torch.equal(first.roll(1, 0), moved) else 1

    def _pooled_values(self, observations: Tensor, masks: Tensor, has_head: bool) -> np.ndarray:
        """Compiled code gives a row the same bits in any batch."""
        with _WORKSPACES:
            output = self.network.actor.forward(Inputs(observations, masks)).output
        if has_head and len(masks):
            rows = zip(output.split(1, 1), masks.T.split(1, 1), strict=True)
            output = torch.cat([self.network.scores(own.clone(), mask) for own, mask in rows], 1)
        return np.array(output[: masks.shape[1]].T.numpy(), np.float64, order="C")
