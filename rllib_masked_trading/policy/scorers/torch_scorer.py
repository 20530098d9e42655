"""The `Scorer` of networks that run in torch: `set`, and a user's. Importing this imports torch."""

import threading
from functools import cached_property

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rllib_masked_trading.networks.checks import examples
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.sets import SetTower
from rllib_masked_trading.networks.tower import Inputs

_WORKSPACES = threading.Lock()  # a compiled tower has one, whichever thread calls it
BATCH = 32
MAX_BATCHED = 100_000  # weights and inputs. With more, one decision would wait for the padding


class TorchScorer:
    """The last bit of a matrix product depends on the size of its batch, and on how its operands
    are aligned. So every batch is as large, and in memory of its own."""

    state_size = 0

    def __init__(self, space: Box, actions: int, weights: int, temperature: float) -> None:
        self._space, self._actions, self.temperature = space, actions, temperature
        self._may_batch = weights + BATCH * space.low.size <= MAX_BATCHED

    def _forward(self, observations: Tensor, masks: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's values, and its next state."""
        raise NotImplementedError

    @torch.inference_mode()
    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        values, size = np.empty(masks.shape), self._batch_size
        for first in range(0, len(masks), size):
            rows = np.arange(first, first + size).clip(max=len(masks) - 1)
            outputs = self._forward(*(torch.tensor(x[rows]) for x in (observations, masks, state)))
            for array, output in zip((values, state), outputs, strict=True):
                array[first : first + size] = output.numpy()[: len(masks) - first]
        return values

    @cached_property
    def _batch_size(self) -> int:
        """`BATCH` if a row is seen to get the same bits at any place, and among any rows. Or 1."""
        if not self._may_batch:
            return 1
        x = examples(self._space, count=BATCH).features
        masks = torch.ones(BATCH, self._actions, dtype=torch.bool)
        places = torch.arange(BATCH)

        def outputs(rows: Tensor) -> Tensor:
            _, state = self._forward(x[rows], masks, torch.zeros(BATCH, self.state_size))
            return torch.cat(self._forward(x[rows], masks, state), 1)

        try:
            usual = outputs(places)
            same = all(
                torch.equal(usual[rows], outputs(rows)) for rows in (places.roll(1), places * 0)
            )
        except Exception:  # a user's code may refuse observations that its env never gives
            return 1
        return BATCH if same else 1


class NetworkScorer(TorchScorer):
    def __init__(self, network: Network, temperature: float) -> None:
        super().__init__(network.space, network.actions, len(network.weights), temperature)
        self._network, self._is_set = network, isinstance(network.actor, SetTower)
        self._has_head = network.dueling or network.atoms > 1
        self._may_batch &= not self._is_set  # which takes rows of any size

    def _forward(self, observations: Tensor, masks: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        reads_mask = self._has_head or self._is_set
        return self._network(observations, masks if reads_mask else None).output, state

    @torch.inference_mode()
    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        network = self._network
        if not (self._is_set and network.actor.fused):
            return super().values(observations, masks, state)
        legal = torch.tensor(masks)
        with _WORKSPACES:  # compiled code gives a row the same bits in any batch
            output = network.actor.forward(Inputs(torch.tensor(observations), legal)).output
        if self._has_head and len(masks):
            rows = zip(output.split(1, 1), legal.T.split(1, 1), strict=True)
            output = torch.cat([network.scores(own.clone(), mask) for own, mask in rows], 1)
        return np.array(output[: masks.shape[1]].T.numpy(), np.float64, order="C")
