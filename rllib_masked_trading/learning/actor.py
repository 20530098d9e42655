"""How each algorithm picks actions while sampling. No call here makes a device wait."""

import torch
from torch import Tensor

from rllib_masked_trading.masking.categorical import greedy
from rllib_masked_trading.networks.network import Network, NoisyWeights


class Actor:
    """Exploring is a greedy choice over scores plus noise, so one masked argmax serves all.

    Adding Gumbel noise to logits draws from their softmax. Putting the noise in place of Q-values
    draws uniformly among the legal actions.
    """

    def __init__(self, network: Network, generator: torch.Generator) -> None:
        self._network, self._generator = network, generator
        self._mean = self._layers = network.policy_layers(network.weights.data)
        self._noisy = NoisyWeights(network) if network.noisy else None
        self._noise: tuple[Tensor, ...] = ()
        self._at_random: tuple[Tensor, ...] = ()

    def prepare(self, length: int, envs: int, epsilon: float | None) -> None:
        """Draw a whole rollout's randomness. `epsilon` is DQN's; None means no exploring at all."""
        self._layers, self._noise = self._mean, ()
        if epsilon is None:
            return
        network = self._network
        uniform = self._uniform(length, envs, network.actions)
        if network.is_q:
            self._noise = uniform.unbind()
            self._at_random = (self._uniform(length, envs, 1) < epsilon).unbind()
        else:
            self._noise = uniform.clamp_(min=1e-30).log_().neg_().log_().neg_().unbind()
        if self._noisy:
            self._layers = self._noisy.draw(network.weights.data, self._generator)

    def __call__(self, t: int, observation: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Actions `[N]` for step `t`, and the network's scores `[A, N]`."""
        network = self._network
        scores = network.scores(self._layers, network.inputs(observation), mask.T)
        if not self._noise:
            perturbed = scores.T
        elif network.is_q:
            perturbed = torch.where(self._at_random[t], self._noise[t], scores.T)
        else:
            perturbed = self._noise[t] + scores.T
        return greedy(perturbed, mask), scores

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._network.weights.device)
