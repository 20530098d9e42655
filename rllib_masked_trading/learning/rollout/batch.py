"""What a runner returns: `[T, N]` columns of steps that really happened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from rllib_masked_trading.envs.source import Windows, is_step

Column = Any  # a tensor, or a NumPy array

CARRIED = ("observation", "mask", "label", "guide", "state")  # with a row more than there are steps
FINAL = ("final_observation", "final_mask", "final_state")
_PER_STEP = (*CARRIED, "action", "log_p", "reward", "terminated", "truncated")


@dataclass(frozen=True)
class Rollout:
    """Self-contained: it needs no earlier or later rollout to be learned from.

    The row after an episode's last starts from the reset observation and its mask. What the last
    step really led to is in `final_*`, which have a row for each ended step, in row-major order.
    On a GPU they are `[T, N, ...]` instead, so that no shape depends on what happened.
    """

    observation: Column  # [T + 1, N, D]
    mask: Column  # [T + 1, N, A]
    label: Column  # [T + 1, N]: the realised return for the forecaster, or NaN; never observed
    guide: Column  # [T + 1, N, A], or [T + 1, N, 0] from a source that is not `guided`
    state: Column  # [T + 1, N, S]: a recurrent network's, before it reads the observation
    action: Column  # [T, N] for Discrete; else the layout's [T, N, columns]
    log_p: Column  # [T, N, A] of the policy that sampled, or a layout's parameters; DQN has 0
    reward: Column  # [T, N], shaped and scaled
    terminated: Column  # [T, N]
    truncated: Column  # [T, N]
    final_observation: Column  # [K, D]
    final_mask: Column  # [K, A]
    final_state: Column  # [K, S]
    steps: int  # T × N / names, less any NO_STEP
    stream: int = 0  # names the collector
    index: int = 0  # counts that collector's rollouts
    windows: Windows | None = None  # for DQN on the trading env, as is the next
    row: Column = None  # [T, N]: the bar at which the window ends. A step moves it on by one
    unused_inputs: tuple[int, ...] = ()  # the source's
    names: int = 1  # of a book, whose step fills that many columns, side by side

    def env_steps(self) -> int:
        return self.steps

    def agent_steps(self) -> int:
        return self.steps * self.names

    @property
    def ended(self) -> Column:
        return self.terminated | self.truncated

    def map(self, function: Callable[[Column], Column]) -> Self:
        names = self._per_step + FINAL
        return type(self)(**vars(self) | {name: function(getattr(self, name)) for name in names})

    def columns(self) -> list[Column]:
        return [getattr(self, name) for name in self._per_step + FINAL]

    @property
    def _per_step(self) -> tuple[str, ...]:
        return (*_PER_STEP, "row") if self.windows else _PER_STEP

    @property
    def has_fixed_shapes(self) -> bool:
        return self.final_mask.ndim == self.mask.ndim

    def compact(self) -> Self:
        """With `final_*` for the ended steps alone."""
        if not self.has_fixed_shapes:
            return self
        return replace(self, **{name: getattr(self, name)[self.ended] for name in FINAL})

    def following(self, values: Column, finals: Column) -> Column:
        """Of what each step led to, `[T, N, ...]`: from `values [T + 1, N, ...]` of the
        observations, and the same of the final ones."""
        if self.has_fixed_shapes:
            ended = self.ended.view(*self.ended.shape, *[1] * (values.ndim - 2))
            return torch.where(ended, finals, values[1:])
        after = values[1:].copy() if isinstance(values, np.ndarray) else values[1:].clone()
        after[self.ended] = finals
        return after

    def numpy(self) -> Self:
        if isinstance(self.reward, np.ndarray):
            return self
        return self.compact().map(lambda column: column.cpu().numpy())

    def to(self, device: torch.device) -> Self:
        if isinstance(self.reward, torch.Tensor):
            return self if self.reward.device == device else self.map(lambda c: c.to(device))
        # Arrays from Ray's object store are read-only, so they are copied.
        tensors = self.map(lambda c: torch.from_numpy(c if c.flags.writeable else c.copy()))
        return tensors.to(device)

    def shard(self, rank: int, count: int) -> Self:
        """Every `count`-th env, from `rank`. For tensors."""
        if count == 1:
            return self
        mine, compact = self.ended.nonzero()[:, 1] % count == rank, self.compact()
        columns = {name: getattr(self, name)[:, rank::count] for name in self._per_step}
        columns |= {name: getattr(compact, name)[mine] for name in FINAL}
        return replace(self, **columns, steps=int(is_step(columns["action"]).sum()) // self.names)


def join(columns: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` that does not copy a lone tensor."""
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), dim)
