"""The networks of PPO, A2C and DQN. Outputs and masks have the batch last, as in `perceptron`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks import perceptron
from rllib_masked_trading.networks.perceptron import Layers

NOISE_SCALE = 0.5  # σ₀ of noisy nets


def q_head(output: Tensor, mask: Tensor, dueling: bool) -> Tensor:
    """`[A, atoms, B]` from a Q network's output. The dueling mean is over legal actions alone."""
    rows = output.view(len(mask) + dueling, -1, output.shape[-1])
    if not dueling:
        return rows
    advantages, value = rows[:-1], rows[-1]
    legal = torch.where(mask.unsqueeze(1), advantages, 0.0)
    return advantages + (value - legal.sum(0) / mask.sum(0).clamp(min=1))


def q_head_backward(d_taken: Tensor, actions: Tensor, mask: Tensor, dueling: bool) -> Tensor:
    """The gradient of the output, given that of the taken action's row of `q_head`."""
    d = d_taken.new_zeros((len(mask) + dueling, *d_taken.shape))
    if dueling:
        d[:-1] = (mask / -mask.sum(0).clamp(min=1)).unsqueeze(1) * d_taken
        d[-1] = d_taken
    d.scatter_add_(0, actions.expand(1, *d_taken.shape), d_taken.unsqueeze(0))
    return d.flatten(0, 1)


def expected(head: Tensor, support: Tensor) -> Tensor:
    """Q-values `[A, B]` from `q_head`."""
    return head[:, 0] if head.shape[1] == 1 else (head.softmax(1) * support.unsqueeze(1)).sum(1)


class Network(nn.Module):
    """All the weights of one algorithm.

    `weights` holds the policy or Q network, followed by the critic or by the noise scales.
    """

    support: Tensor
    target: Tensor

    def __init__(
        self, observation_size: int, actions: int, settings: AlgorithmSettings, seed: int = 0
    ) -> None:
        super().__init__()
        self.is_q = settings.name == "dqn"
        self.tanh = settings.activation == "tanh"
        self.dueling, self.noisy = self.is_q and settings.dueling, self.is_q and settings.noisy
        self.observation_size, self.actions = observation_size, actions
        self.atoms = settings.atoms if self.is_q else 1
        self.forecasts = settings.forecaster.enabled
        inputs = observation_size + self.forecasts
        self.sizes = (inputs, *settings.hidden, (actions + self.dueling) * self.atoms)
        self.critic_sizes = (inputs, *settings.hidden, 1)
        self.forecaster_sizes = (observation_size, *settings.forecaster.hidden, 1)
        self.policy_count = perceptron.count(self.sizes)

        generator = torch.Generator().manual_seed(seed)
        parts = [perceptron.initial(self.sizes, 0.01, generator)]
        if not self.is_q:
            parts.append(perceptron.initial(self.critic_sizes, 0.1, generator))
        elif self.noisy:
            parts.append(torch.empty(self.policy_count))
            for weight, bias in perceptron.split(parts[1], self.sizes):
                weight.fill_(NOISE_SCALE / len(weight) ** 0.5)
                bias.fill_(NOISE_SCALE / len(weight) ** 0.5)
        self.weights = nn.Parameter(torch.cat(parts))
        forecaster = perceptron.initial(self.forecaster_sizes, 0.1, generator)
        self.forecaster = nn.Parameter(forecaster if self.forecasts else torch.zeros(0))
        self.register_buffer("target", torch.cat(parts) if self.is_q else torch.zeros(0))
        ends = (settings.v_min, settings.v_max)
        if settings.moving_support:
            ends = (-settings.support_scale, settings.support_scale)
        self.register_buffer("support", torch.linspace(*ends, self.atoms))

    def policy_layers(self, flat: Tensor) -> Layers:
        return perceptron.split(flat, self.sizes)

    def critic_layers(self, flat: Tensor) -> Layers:
        return perceptron.split(flat[self.policy_count :], self.critic_sizes)

    def forecaster_layers(self, flat: Tensor) -> Layers:
        return perceptron.split(flat, self.forecaster_sizes)

    def inputs(self, observations: Tensor) -> Tensor:
        """The observations, with the forecast after them. No gradient flows back through it."""
        if not self.forecasts:
            return observations
        layers = self.forecaster_layers(self.forecaster.detach())
        return torch.cat(
            [observations, perceptron.forward(layers, observations, self.tanh)[0].T], 1
        )

    def scores(self, layers: Layers, inputs: Tensor, mask: Tensor) -> Tensor:
        """Unmasked logits or Q-values, `[A, B]`."""
        output, _ = perceptron.forward(layers, inputs, self.tanh)
        return expected(q_head(output, mask, self.dueling), self.support) if self.is_q else output

    def forward(self, observations: Tensor, mask: Tensor, target: bool = False) -> Tensor:
        """`scores` without noise, in the usual layout: the mask and the result are `[B, A]`."""
        layers = self.policy_layers(self.target if target else self.weights)
        return self.scores(layers, self.inputs(observations), mask.T).T

    def logits(self, observations: Tensor) -> Tensor:
        layers = self.policy_layers(self.weights)
        return perceptron.forward(layers, self.inputs(observations), self.tanh)[0].T

    def values(self, observations: Tensor) -> Tensor:
        layers = self.critic_layers(self.weights)
        return perceptron.forward(layers, self.inputs(observations), self.tanh)[0][0]

    def acting_weights(self) -> dict[str, Tensor]:
        """All that a runner needs, not copied."""
        weights = self.weights.data if self.is_q else self.weights.data[: self.policy_count]
        return {"weights": weights, "forecaster": self.forecaster.data, "support": self.support}

    def load_acting_weights(self, weights: Mapping[str, Any]) -> None:
        for name, mine in self.acting_weights().items():
            given = weights[name]
            mine.copy_(given if isinstance(given, Tensor) else torch.tensor(given))

    def tensors(self) -> dict[str, np.ndarray]:
        """The tensors of a saved policy."""
        tensors = {"support": self.support} if self.atoms > 1 else {}
        return {
            name: np.array(tensor.cpu().numpy(), order="C")
            for name, tensor in (tensors | self._saved_views()).items()
        }

    def _saved_views(self) -> dict[str, Tensor]:
        networks = {"policy": self.policy_layers(self.weights.data)}
        if self.forecasts:
            networks["forecaster"] = self.forecaster_layers(self.forecaster.data)
        return {
            f"{name}.{index}.{part}": tensor
            for name, layers in networks.items()
            for index, (weight, bias) in enumerate(layers)
            for part, tensor in (("weight", weight.T), ("bias", bias))
        }


class NoisyWeights:
    """One draw of a noisy network's weights: mean + scale × noise."""

    def __init__(self, network: Network) -> None:
        self._sizes = network.sizes
        self.noise = network.weights.data.new_zeros(network.policy_count)
        self._drawn = torch.zeros_like(self.noise)
        self._noise_layers = network.policy_layers(self.noise)
        self.layers = network.policy_layers(self._drawn)

    def draw(self, flat: Tensor, generator: torch.Generator) -> Layers:
        perceptron.factorised_noise(self._sizes, generator, self._noise_layers)
        mean, scale = flat.chunk(2)
        torch.addcmul(mean, scale, self.noise, out=self._drawn)
        return self.layers


def from_tensors(tensors: Mapping[str, np.ndarray], activation: str, dueling: bool) -> Network:
    """The torch network of a saved policy."""

    def widths(name: str) -> list[int]:
        depth = sum(key.startswith(f"{name}.") for key in tensors) // 2
        return [len(tensors[f"{name}.{index}.bias"]) for index in range(depth)]

    (*hidden, outputs), forecaster = widths("policy"), widths("forecaster")
    atoms = len(tensors["support"]) if "support" in tensors else 1
    # A policy network's logits are computed just as plain Q-values are.
    settings = AlgorithmSettings.parse(
        {"name": "dqn", "hidden": hidden, "activation": activation, "dueling": dueling}
        | {"atoms": atoms, "forecaster": {"enabled": bool(forecaster), "hidden": forecaster[:-1]}}
    )
    size = tensors["policy.0.weight"].shape[1] - bool(forecaster)
    network = Network(size, outputs // atoms - dueling, settings)
    views = network._saved_views() | {"support": network.support}
    for name, values in tensors.items():
        views[name].copy_(torch.tensor(values))
    return network
