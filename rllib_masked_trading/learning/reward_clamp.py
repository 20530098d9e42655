"""An adaptive clamp on scaled rewards. Tensor operations only, so a device never waits."""

from typing import Any

import torch
from torch import Tensor

from rllib_masked_trading.learning.peers import ALONE, Peers

MIN_WEIGHT = 0.4
LOSS_BOUNDS, LOSS_HEADROOM = (1.0, 3.0), 1.1
CLIP_TARGET, CLIP_TOLERANCE, CLIP_WEIGHT = 0.05, 1.5, 0.05
MARGIN_START, MARGIN_BOUNDS, MARGIN_FACTOR = 1.5, (1.0, 5.0), 1.2
SUPPORT_WEIGHT = 0.001


class RewardClamp:
    """Each pair below is (win, loss), both positive. An average of 0 has seen nothing yet."""

    def __init__(self, alpha: float, moving_win_bound: bool, device: torch.device) -> None:
        self._weight = max(alpha, MIN_WEIGHT)
        self._moving_win_bound = moving_win_bound
        self.averages = torch.zeros(2, device=device)
        self.bounds = torch.tensor([1.0, LOSS_BOUNDS[1]], device=device)
        self.support = torch.ones(2, device=device)  # follows `bounds`, for C51
        self.clip_rate = torch.tensor(CLIP_TARGET, device=device)
        self.margin = torch.tensor(MARGIN_START, device=device)

    def __call__(self, rewards: Tensor, peers: Peers = ALONE) -> Tensor:
        """Clamp `[T, N]` rewards. Each step first moves the bounds, then is held to them.

        The bounds follow the rewards of all `peers`, who tell each other only extremes and counts.
        """
        extremes = peers.max(torch.stack([rewards.amax(1), -rewards.amin(1)], 1))
        counts = peers.sum(torch.stack([(rewards > 0).sum(1), (rewards > 1).sum(1)], 1))
        clamped = []
        for step, extreme, (wins, clipped) in zip(rewards, extremes, counts, strict=True):
            self._move_bounds(extreme)
            if self._moving_win_bound:  # or else it is 1
                clipped = peers.sum((step > self.bounds[0]).sum())
            self._track_clipping(clipped, wins)
            clamped.append(step.clamp(-self.bounds[1], self.bounds[0]))
        return torch.stack(clamped)

    def _move_bounds(self, extreme: Tensor) -> None:
        moved = torch.where(self.averages > 0, self.averages.lerp(extreme, self._weight), extreme)
        self.averages.copy_(torch.where(extreme > 0, moved, self.averages))
        win, loss = self.averages
        ratio = (LOSS_HEADROOM * loss / win).clamp(*LOSS_BOUNDS)
        ratio = torch.where((self.averages > 0).all(), ratio, LOSS_BOUNDS[1])
        top = (self.margin * win).clamp(min=1) if self._moving_win_bound else torch.ones_like(win)
        self.bounds.copy_(torch.stack([top, top * ratio]))
        self.support.copy_(self.support.lerp(self.bounds, SUPPORT_WEIGHT).clamp(min=1))

    def _track_clipping(self, clipped: Tensor, wins: Tensor) -> None:
        rate = self.clip_rate.lerp(clipped / wins.clamp(min=1), CLIP_WEIGHT)
        margin = torch.where(
            rate > CLIP_TARGET * CLIP_TOLERANCE, self.margin * MARGIN_FACTOR, self.margin
        )
        margin = torch.where(rate < CLIP_TARGET / CLIP_TOLERANCE, margin / MARGIN_FACTOR, margin)
        self.clip_rate.copy_(torch.where(wins > 0, rate, self.clip_rate))
        self.margin.copy_(torch.where(wins > 0, margin.clamp(*MARGIN_BOUNDS), self.margin))

    def atoms(self, count: int, scale: float) -> Tensor:
        """A C51 support that spans `scale` times the slowly followed bounds."""
        high, low = self.support * scale
        return torch.linspace(0, 1, count, device=high.device) * (high + low) - low

    def metrics(self) -> dict[str, Tensor]:
        return {
            "clamp_win_bound": self.bounds[0],
            "clamp_loss_bound": self.bounds[1],
            "clamp_clip_rate": self.clip_rate,
            "clamp_margin": self.margin,
        }

    def get_state(self) -> dict[str, Any]:
        names = ("averages", "bounds", "support", "clip_rate", "margin")
        return {name: getattr(self, name) for name in names}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, mine in self.get_state().items():
            mine.copy_(torch.tensor(state[name]).view_as(mine))
