"""A replay buffer in arrays."""

from typing import Any

import numpy as np

from rllib_masked_trading.learning.priorities import Priorities
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.transitions import Transitions


class Replay:
    """A ring of transitions. Memory is claimed from the system only as rows arrive."""

    def __init__(
        self, capacity: int, settings: AlgorithmSettings, seed: np.random.SeedSequence
    ) -> None:
        self.capacity, self.added = capacity, 0
        self.columns: Transitions | None = None
        uniform = settings.replay == "uniform"
        self.priorities = None if uniform else Priorities(capacity, settings)
        self._stratified = settings.stratified
        self._random = np.random.default_rng(seed)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, new: Transitions) -> None:
        count = len(new.action)
        kept = min(count, self.capacity)
        self.added += count
        rows = np.arange(self.added - kept, self.added) % self.capacity
        self._store(rows, Transitions(*(column[count - kept :] for column in new)))
        if self.priorities and kept:
            self.priorities.add(rows, len(self))

    def sample(self, count: int, beta: float) -> tuple[Transitions, np.ndarray, np.ndarray]:
        """Transitions, their importance weights, and their tickets for `update_priorities`."""
        assert self.columns is not None
        points = self._random.random(count)
        if self._stratified:
            points = (points + np.arange(count)) / count
        if self.priorities:
            rows, weights = self.priorities.draw(points, beta)
        else:
            rows = np.minimum((points * len(self)).astype(np.int64), len(self) - 1)
            weights = np.ones(count, np.float32)
        # A ticket is the row's place among all that were ever added.
        tickets = rows + (self.added - 1 - rows) // self.capacity * self.capacity
        return Transitions(*(column.take(rows, 0) for column in self.columns)), weights, tickets

    def update_priorities(self, tickets: np.ndarray, td_errors: np.ndarray) -> None:
        """A row overwritten since it was drawn keeps its newcomer's priority."""
        if self.priorities:
            present = tickets >= self.added - self.capacity
            self.priorities.update(tickets[present] % self.capacity, td_errors[present])

    def _store(self, rows: np.ndarray, new: Transitions) -> None:
        if self.columns is None:
            self.columns = Transitions(
                *(np.zeros((self.capacity, *column.shape[1:]), column.dtype) for column in new)
            )
        for mine, column in zip(self.columns, new, strict=True):
            mine[rows] = column

    def get_state(self) -> dict[str, Any]:
        columns = self.columns._asdict() if self.columns else {}
        return {
            "added": self.added,
            "random": self._random.bit_generator.state,
            "columns": {name: column[: len(self)] for name, column in columns.items()},
            "priorities": self.priorities.get_state() if self.priorities else None,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self._random.bit_generator.state = state["random"]
        if state["columns"]:
            self._store(np.arange(len(self)), Transitions(**state["columns"]))
        if self.priorities:
            self.priorities.set_state(state["priorities"])
