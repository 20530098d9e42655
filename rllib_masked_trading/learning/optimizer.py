"""Adam (Kingma and Ba 2015) on one flat vector, and the schedules."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.settings import AlgorithmSettings, Schedule

BETAS, EPSILON = (0.9, 0.999), 1e-8


def scheduled(value: float | Schedule, steps: int) -> float:
    """A number, or a schedule's value after so many steps. It stays at its last."""
    if not isinstance(value, tuple):
        return value
    at, values = np.transpose(value)
    return float(np.interp(steps, at, values))


def lr_share(settings: AlgorithmSettings, progress: float) -> float:
    """The share of the initial learning rate to use when `progress` of the run is done."""
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[settings.lr_schedule]
    return settings.lr_final_share + (1 - settings.lr_final_share) * remaining


def epsilon(settings: AlgorithmSettings, steps: int) -> float:
    """DQN's chance of a random legal action."""
    if steps < settings.warmup_steps:
        return 1.0
    if settings.noisy:
        return 0.0
    return 1 - (1 - settings.epsilon_end) * min(steps / settings.epsilon_steps, 1)


def shrink_inputs(weight: Tensor, amount: float) -> None:
    """A group-lasso step on a first layer `[inputs, outputs]`: each row's RMS falls by `amount`."""
    norms = torch.linalg.vector_norm(weight, dim=1, keepdim=True)
    step = amount * math.sqrt(weight.shape[1])
    weight.addcdiv_(weight, norms.clamp_(min=step), value=-step)


class Adam:
    """The caller fills `gradient`. The state holds no learning rate, so a restore keeps its own.

    `torch.optim` would add seconds to every start, by importing the compiler.
    """

    def __init__(self, weights: Tensor, clip: float | None) -> None:
        self.weights, self._clip = weights, clip
        self.gradient, self._mean, self._square = weights.new_zeros((3, len(weights)))
        self.moments, self.steps = (self._mean, self._square), 0

    def step(self, lr: float) -> None:
        gradient = self.gradient
        if self._clip:
            gradient /= (torch.linalg.vector_norm(gradient) / self._clip).clamp_(min=1)
        self.steps += 1
        self._mean.lerp_(gradient, 1 - BETAS[0])
        # A dead unit's moments would decay into subnormal floats, which are very slow on a CPU.
        self._square.lerp_(gradient.square().add_(1e-30), 1 - BETAS[1])
        self._mean.add_(1e-30)
        root = math.sqrt(1 - BETAS[1] ** self.steps)
        size = lr * root / (1 - BETAS[0] ** self.steps)
        self.weights.addcdiv_(self._mean, self._square.sqrt().add_(EPSILON * root), value=-size)

    def get_state(self) -> dict[str, Any]:
        return {"mean": self._mean, "square": self._square, "steps": self.steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self._mean.copy_(torch.tensor(state["mean"]))
        self._square.copy_(torch.tensor(state["square"]))
        self.steps = state["steps"]
