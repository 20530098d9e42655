"""What learning from rollouts involves in every algorithm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.errors import NonFiniteError
from rllib_masked_trading.learning.clamp import RewardClamp
from rllib_masked_trading.learning.optimizer import Adam, lr_share, shrink_inputs
from rllib_masked_trading.learning.rollout import Rollout, join
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.state import new_generator, restore_generator, snapshot
from rllib_masked_trading.market.settings import RewardSettings
from rllib_masked_trading.networks import perceptron
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import Layers

LEARNER_STREAM = 1  # runners' seeds use 0


@dataclass(frozen=True)
class Plan:
    """What a trainer is to do, and its place among the learners."""

    algorithm: AlgorithmSettings
    reward: RewardSettings = field(default_factory=RewardSettings)
    total_steps: int = 1_000_000  # where the schedules end
    seed: int = 0
    rank: int = 0
    learners: int = 1
    average: Callable[[Tensor], None] | None = None  # in place, over the learners


class Trainer(ABC):
    """Every learner sees every rollout, so all hold the same clamp; each learns from its shard."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.plan, self.settings = network, plan, plan.algorithm
        self.device = network.weights.device
        self.seed = np.random.SeedSequence([plan.seed, LEARNER_STREAM, plan.rank])
        self.generator = new_generator(self.seed, self.device)
        self.adam = Adam(network.weights.data, self.settings.grad_clip, plan.average)
        self._forecaster_adam = Adam(network.forecaster.data, None, plan.average)
        self.clamp = None
        if plan.reward.clamp:
            self.clamp = RewardClamp(
                plan.reward.clamp_alpha, plan.reward.clamp_moving_win_bound, self.device
            )
        self.progress = 0.0
        self._logged: dict[str, list[Tensor]] = {}

    @abstractmethod
    def learn(self, shards: list[Rollout], sampled: int, steps: int) -> None:
        """Learn from this learner's part of `sampled` new steps, which make `steps` in all."""

    @torch.no_grad()
    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        """Learn from rollouts that bring the run to `steps`, and return what was logged."""
        sampled = sum(rollout.steps for rollout in rollouts)
        self.progress = min((steps - sampled) / self.plan.total_steps, 1)
        good = {name: tensor.clone() for name, tensor in self.network.acting_weights().items()}
        clamped = self._clamped([rollout.to(self.device) for rollout in rollouts])
        self.learn([r.shard(self.plan.rank, self.plan.learners) for r in clamped], sampled, steps)
        metrics = self._drain()
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            self.network.load_acting_weights(good)
            raise NonFiniteError(
                f"training stopped at step {steps:,} because {', '.join(broken)} is not finite; "
                "check the rewards and observations, or lower the learning rate"
            )
        return metrics | {"lr": self.lr(self.settings.lr)}

    def lr(self, initial: float) -> float:
        return initial * lr_share(self.settings, self.progress)

    def descend(self, adam: Adam, initial_lr: float, *networks: Layers) -> None:
        lr = self.lr(initial_lr)
        adam.step(lr)
        if amount := lr * self.settings.input_decay:
            for layers in networks:
                shrink_inputs(layers[0][0], amount)

    def log(self, metrics: dict[str, Tensor]) -> None:
        for name, value in metrics.items():
            self._logged.setdefault(name, []).append(value)

    def loss_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function) if self.settings.compile else function

    def forecaster_is_due(self) -> bool:
        """Ask after the main network's step."""
        return self.network.forecasts and self.adam.steps % self.settings.forecaster.every == 0

    def train_forecaster(self, observations: Tensor, labels: Tensor) -> None:
        """One step on the plain mean squared error, over the rows that have a label."""
        network, adam = self.network, self._forecaster_adam
        layers = network.forecaster_layers(adam.weights)
        forecast, inputs = perceptron.forward(layers, observations, network.tanh)
        known = ~labels.isnan()
        error, count = torch.where(known, forecast - labels, 0.0), known.sum().clamp(min=1)
        into = network.forecaster_layers(adam.gradient)
        perceptron.backward(layers, inputs, 2 * error / count, network.tanh, into)
        self.descend(adam, self.settings.forecaster.lr, layers)
        self.log({"forecast_loss": error.square().sum() / count})

    def _clamped(self, rollouts: list[Rollout]) -> list[Rollout]:
        if not self.clamp:
            return rollouts
        rewards = self.clamp(join([rollout.reward for rollout in rollouts], 1))
        self.log(self.clamp.metrics())
        parts = rewards.split([rollout.reward.shape[1] for rollout in rollouts], 1)
        return [replace(r, reward=part) for r, part in zip(rollouts, parts, strict=True)]

    def _drain(self) -> dict[str, float]:
        """The mean of each logged value, in one read from the device."""
        self.log({"weight_norm": torch.linalg.vector_norm(self.adam.weights)})
        logged, self._logged = self._logged, {}
        means = torch.stack([torch.stack(values).mean() for values in logged.values()])
        if self.plan.average:
            self.plan.average(means)  # so that all learners stop together
        return dict(zip(logged, means.tolist(), strict=True))

    def parts(self) -> dict[str, Any]:
        """The members that have state of their own."""
        parts = {"adam": self.adam, "forecaster_adam": self._forecaster_adam}
        return parts | ({"clamp": self.clamp} if self.clamp else {})

    def get_state(self) -> dict[str, Any]:
        own = {"network": dict(self.network.state_dict()), "random": self.generator.get_state()}
        return snapshot(own | {name: part.get_state() for name, part in self.parts().items()})

    def set_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict({k: torch.tensor(v) for k, v in state["network"].items()})
        restore_generator(self.generator, state["random"])
        for name, part in self.parts().items():
            part.set_state(state[name])
