"""What a runner returns: `[T, N]` columns of steps that really happened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

Column = Any  # a tensor, or a NumPy array on its way between processes

# Some vector envs can reset a sub-env only by spending a call of `step` on it. That call is no
# step: its place holds this in `action`, which no env accepts, and learners leave it out.
NO_STEP = -1

CARRIED = ("observation", "mask", "label", "state")  # these have one more row than there are steps
FINAL = ("final_observation", "final_mask", "final_state")
_PER_STEP = (*CARRIED, "action", "log_p", "reward", "terminated", "truncated")


def is_step(action: Column, leading: int = 2) -> Column:
    """`[T, N]`, or as many `leading` dimensions. An action's first column is always discrete."""
    return (action if action.ndim == leading else action[..., 0]) != NO_STEP


@dataclass(frozen=True)
class Rollout:
    """Self-contained: it needs no earlier or later rollout to be learned from.

    The row after an episode's last starts from the reset observation and its mask. What the last
    step really led to is in `final_*`, which have a row for each ended step, in row-major order.
    """

    observation: Column  # [T + 1, N, D]
    mask: Column  # [T + 1, N, A]
    label: Column  # [T + 1, N]: the realised return for the forecaster, or NaN; never observed
    state: Column  # [T + 1, N, S]: a recurrent network's, before it reads the observation
    action: Column  # [T, N] for Discrete; else the layout's [T, N, columns]
    log_p: Column  # [T, N, A] of the policy that sampled, or a layout's parameters; DQN has 0
    reward: Column  # [T, N], shaped and scaled
    terminated: Column  # [T, N]
    truncated: Column  # [T, N]
    final_observation: Column  # [K, D]
    final_mask: Column  # [K, A]
    final_state: Column  # [K, S]
    steps: int  # T × N, less any NO_STEP
    stream: int = 0  # names the collector
    index: int = 0  # counts that collector's rollouts

    def env_steps(self) -> int:
        return self.steps

    def agent_steps(self) -> int:
        return self.steps

    @property
    def ended(self) -> Column:
        return self.terminated | self.truncated

    def map(self, function: Callable[[Column], Column]) -> Self:
        return replace(self, **{name: function(getattr(self, name)) for name in _PER_STEP + FINAL})

    def numpy(self) -> Self:
        return self.map(lambda c: c if isinstance(c, np.ndarray) else c.cpu().numpy())

    def to(self, device: torch.device) -> Self:
        # Arrays from Ray's object store are read-only, so they are copied.
        return self.map(lambda c: (torch.tensor(c) if isinstance(c, np.ndarray) else c).to(device))

    def shard(self, rank: int, count: int) -> Self:
        """Every `count`-th env, from `rank`. For tensors."""
        if count == 1:
            return self
        mine = self.ended.nonzero()[:, 1] % count == rank
        columns = {name: getattr(self, name)[:, rank::count] for name in _PER_STEP}
        columns |= {name: getattr(self, name)[mine] for name in FINAL}
        return replace(self, **columns, steps=int(is_step(columns["action"]).sum()))


def join(columns: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` that does not copy a lone tensor."""
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), dim)
