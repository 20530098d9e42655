"""Adam (Kingma and Ba 2015) on one flat vector, Muon for its matrices, and the schedules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.fused_optimizer import BETAS, TINY, adam_step, blend, shrink
from rllib_masked_trading.learning.rollout.batch import Column
from rllib_masked_trading.learning.settings import AlgorithmSettings, Schedule
from rllib_masked_trading.networks import devices

EPSILON = 1e-8
MUON_SIZE = 0.3  # of a step, in learning rates for each weight: about what Adam's come to
MUON_DECAY = 0.1  # steps that never shrink would make the weights grow without end
MUON_MIN_WIDTH = 16  # a narrower layer, such as a head, is left to Adam
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5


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


def shrink_inputs(weight: Column, amount: float | Tensor, unused: Sequence[int] = ()) -> None:
    """A group-lasso step on a first layer `[inputs, outputs]`: each row's RMS falls by `amount`,
    and the `unused` rows' to 0."""
    step = amount * math.sqrt(weight.shape[1])
    if isinstance(weight, np.ndarray):
        shrink(weight, float(step), np.array(unused, np.int64))
        return
    for index in unused:
        weight[index].zero_()
    norms = torch.linalg.vector_norm(weight, dim=1, keepdim=True)
    weight.mul_(1 - step / norms.clamp_(min=step).clamp_(min=TINY))


def orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and all but its tiny singular values near 1."""
    tall = len(matrix) > matrix.shape[1]
    x, (a, b, c) = matrix.T if tall else matrix, _NEWTON_SCHULZ
    x = x / (torch.linalg.vector_norm(x) + 1e-12)
    for _ in range(_ROUNDS):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Adam:
    """The caller fills `gradient`. The state holds no learning rate, so a restore keeps its own.

    `torch.optim` would add seconds to every start, by importing the compiler.
    """

    def __init__(self, weights: Tensor, clip: float | None) -> None:
        self.weights, self._clip = weights, clip
        state = weights.new_zeros((3, len(weights)))
        self.gradient, self._mean, self._square = state
        self.moments = (self._mean, self._square)
        self._arrays = (weights.numpy(), state.numpy()) if devices.compiles(weights) else None
        self.gradient_column: Column = self._arrays[1][0] if self._arrays else self.gradient
        self._matrices: list[tuple[Tensor, Tensor]] = []  # Muon's: weights, and their momentum
        self.lr = devices.Dial(weights.device)
        self._steps, self._steps_on_device = 0, weights.new_zeros((), dtype=torch.float64)

    @property
    def steps(self) -> int:
        return self._steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._steps = count
        self._steps_on_device.fill_(count)

    def counted(self, steps: int) -> None:
        """Tell the host how many steps the device has taken."""
        self._steps = steps

    def use_muon(self, matrices: Callable[[Tensor], list[Tensor]]) -> None:
        """Move these views of a flat vector along their orthogonalised momentum (Jordan et al.
        2024), so that a layer's weak directions learn as fast as its strong ones."""
        pairs = zip(matrices(self.weights), matrices(self._mean), strict=True)
        self._matrices = [pair for pair in pairs if min(pair[0].shape) >= MUON_MIN_WIDTH]

    def step(self, lr: float) -> float | Tensor:
        """Returns `lr`, in the form that other work on the same device should take it."""
        before = [weight.clone() for weight, _ in self._matrices]
        rate = self._adam_step(lr)
        for (weight, momentum), old in zip(self._matrices, before, strict=True):
            size = MUON_SIZE * math.sqrt(max(weight.shape)) * rate
            weight.copy_(old * (1 - MUON_DECAY * rate) - orthogonalised(momentum) * size)
        return rate

    def _adam_step(self, lr: float) -> float | Tensor:
        self._steps += 1
        if not self._arrays:
            self._step_on_device(self.lr.set(lr))
            return self.lr.tensor
        root = math.sqrt(1 - BETAS[1] ** self._steps)
        size = lr * root / (1 - BETAS[0] ** self._steps)
        adam_step(*self._arrays, float(self._clip or math.inf), size, EPSILON * root)
        return lr

    def norm(self) -> float | Tensor:
        if not self._arrays:
            return torch.linalg.vector_norm(self.weights)
        return math.sqrt(np.vdot(self._arrays[0], self._arrays[0]))

    def pull(self, target: Tensor, share: float) -> None:
        """Move `target` that share of the way to the weights."""
        if self._arrays:
            blend(target.numpy(), self._arrays[0], float(share))
        else:
            target.lerp_(self.weights, share)

    def _step_on_device(self, lr: Tensor) -> None:
        gradient, steps = self.gradient, self._steps_on_device.add_(1)
        if self._clip:
            gradient /= (torch.linalg.vector_norm(gradient) / self._clip).clamp_(min=1)
        self._mean.lerp_(gradient, 1 - BETAS[0])
        self._square.lerp_(gradient.square(), 1 - BETAS[1])
        root = (1 - BETAS[1] ** steps).sqrt()
        size = lr * root / (1 - BETAS[0] ** steps)
        self.weights.addcdiv_(self._mean * size, self._square.sqrt() + EPSILON * root, value=-1)

    def get_state(self) -> dict[str, Any]:
        return {"mean": self._mean, "square": self._square, "steps": self.steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self._mean.copy_(torch.tensor(state["mean"]))
        self._square.copy_(torch.tensor(state["square"]))
        self.steps = state["steps"]
