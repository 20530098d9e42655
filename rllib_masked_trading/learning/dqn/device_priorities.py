"""`Priorities` on a GPU, where a running sum over all rows costs less than walking a tree.

Every shape is fixed and nothing is read back. Ranks are exact at each draw.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.dqn.priorities import MIN_PRIORITY
from rllib_masked_trading.learning.settings import AlgorithmSettings


class DevicePriorities:
    def __init__(self, capacity: int, settings: AlgorithmSettings, device: torch.device) -> None:
        self._settings = settings
        self.values = torch.zeros(capacity + 1, device=device)  # the last is for NO_ROW
        self._fresh = torch.zeros(capacity + 1, dtype=torch.bool, device=device)
        self._updates = torch.zeros((), dtype=torch.int64, device=device)

    def add(self, rows: Tensor, size: Any) -> None:
        top = self.values[:-1].max()
        self._set(rows, torch.where(top > 0, top, 1.0).expand(len(rows)))

    def update(self, rows: Tensor, td_errors: Tensor) -> None:
        self._set(rows, td_errors.abs() + MIN_PRIORITY)
        self._updates += 1
        if (decay := self._settings.priority_decay) < 1:
            due = self._updates % self._settings.priority_decay_after == 0
            stale = due & ~self._fresh & (self.values > 0)
            decayed = (self.values * decay).clamp_(min=MIN_PRIORITY)
            self.values.copy_(torch.where(stale, decayed, self.values))
            self._fresh &= ~due

    def restore(self, replaced: list[tuple[Tensor, Tensor]]) -> None:
        for rows, values in reversed(replaced):
            self._set(rows, values)
        self._updates -= len(replaced)

    def draw(self, points: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        masses = self._masses()
        total = masses.cumsum(0)
        # Rounding in a parallel sum may point past the rows, which fill the buffer from its start.
        rows = torch.searchsorted(total, points * total[-1], right=True)
        rows = rows.minimum((masses > 0).sum() - 1)
        drawn = masses[rows]
        return rows, ((drawn.min() / drawn) ** beta).float(), (drawn.min() ** -beta).float()

    def _masses(self) -> Tensor:
        values = self.values[:-1].double()
        base = values
        if self._settings.replay == "rank":
            ranks = torch.arange(len(values), 0, -1, dtype=values.dtype, device=values.device)
            base = torch.empty_like(values).scatter_(0, values.argsort(stable=True), 1 / ranks)
        return torch.where(values > 0, base**self._settings.replay_alpha, 0.0)

    def _set(self, rows: Tensor, values: Tensor) -> None:
        self.values[rows] = values
        self._fresh[rows] = torch.ones_like(rows, dtype=torch.bool)

    def get_state(self) -> dict[str, Any]:
        """As `Priorities` writes it, so that a run can move between a CPU and a GPU."""
        size = int((self.values[:-1] > 0).sum())
        arrays = {"masses": self._masses(), "values": self.values, "fresh": self._fresh}
        ranked = self.values[: size if self._settings.replay == "rank" else 0].sort().values
        counters = {"changed": 0, "updates": int(self._updates), "sorted": ranked}
        return {name: array[:size] for name, array in arrays.items()} | counters

    def set_state(self, state: dict[str, Any]) -> None:
        for name, mine in (("values", self.values), ("fresh", self._fresh)):
            mine.zero_()[: len(state[name])] = torch.tensor(np.array(state[name]))
        self._updates.fill_(state["updates"])
