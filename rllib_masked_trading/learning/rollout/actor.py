"""How each algorithm picks actions while sampling. No call here makes a device wait."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.fused_random import uniform
from rllib_masked_trading.masking.categorical import greedy
from rllib_masked_trading.masking.distribution import MaskedDistribution
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.devices import Dial
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.noise import NoisyTower
from rllib_masked_trading.networks.tower import Inputs


class Choice(NamedTuple):
    action: Tensor  # [N], or a layout's [N, columns]
    scores: Tensor  # [A, N]: unmasked logits or Q-values, or a layout's masked parameters
    state: Tensor  # [N, S], after the observation
    preference: Tensor | None = None  # [N, A]: `action` is the highest of these that is legal


class Actor:
    """Exploring is a greedy choice over scores plus noise, so one masked argmax serves all.

    Adding Gumbel noise to logits draws from their softmax. Putting the noise in place of Q-values
    draws uniformly among the legal actions.
    """

    def __init__(self, network: Network, generator: torch.Generator) -> None:
        self._network, self._generator = network, generator
        self.tower = network.actor
        self._noisy = NoisyTower(network.actor, network.weights.data) if network.noisy else None
        self.epsilon = Dial(network.weights.device)
        self._nothing = torch.zeros(0, 0, 0)
        self.noise = self._nothing  # [T, N, A]
        self.at_random = self._nothing.bool()  # [T, N, 1], for DQN
        self._explores = False

    def prepare(self, length: int, envs: int, epsilon: float | None) -> None:
        """Draw a whole rollout's randomness. `epsilon` is DQN's; None means no exploring at all."""
        self.tower, self.noise = self._network.actor, self._nothing
        self._explores = epsilon is not None
        if epsilon is None or self._network.layout:
            return
        count, is_q = length * envs * self._network.actions, self._network.is_q
        xp, drawn = self._uniform(count + length * envs * is_q)
        noise = drawn[:count].reshape(length, envs, -1)
        self.noise = torch.as_tensor(noise if is_q else -xp.log(-xp.log(noise)))
        if is_q:
            chance = epsilon if xp is np else self.epsilon.set(epsilon)
            self.at_random = torch.as_tensor(drawn[count:].reshape(length, envs, 1) < chance)
        if self._noisy:
            self.tower = self._noisy.draw(self._generator)

    def __call__(self, t: int, observation: Tensor, mask: Tensor, state: Tensor) -> Choice:
        """For step `t` of the rollout, from `observation [N, D]` and `mask [N, A]`."""
        network = self._network
        features = network.features(observation)
        output, after = self.tower.forward(Inputs(features, mask, network.actor_state(state)))
        scores = network.scores(output, mask.T)
        if after is not None and network.critic:
            critic = network.critic.forward(Inputs(features, mask, network.critic_state(state)))
            assert critic.state is not None
            after = torch.cat([after, critic.state], 1)
        if network.layout:
            parameters = network.masked(output, mask)
            policy = MaskedDistribution(network.layout, parameters)
            action = policy.sample(self._generator) if self._explores else policy.greedy()
            return Choice(action, parameters.T, state if after is None else after)
        if not self._explores:
            perturbed = scores.T
        elif network.is_q:
            perturbed = torch.where(self.at_random[t], self.noise[t], scores.T)
        else:
            perturbed = self.noise[t] + scores.T
        return Choice(greedy(perturbed, mask), scores, state if after is None else after, perturbed)

    def _uniform(self, count: int) -> tuple[Any, Any]:
        """NumPy or torch, and its numbers in (0, 1). NumPy's calls take far less time."""
        if devices.compiles(place := self.epsilon.tensor):
            return np, uniform(count, self._generator)
        drawn = torch.rand(count, generator=self._generator, device=place.device)
        return torch, drawn.clamp_(min=1e-30)
