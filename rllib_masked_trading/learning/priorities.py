"""Which rows of a replay buffer to draw, by a compiled sum tree.

A tree is an array whose node i has the children 2i and 2i + 1. The root is node 1, and the leaves
are the second half.
"""

from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.learning.settings import AlgorithmSettings

MIN_PRIORITY = 1e-6


@compiled
def _write(
    sums: np.ndarray, maxima: np.ndarray, rows: np.ndarray, masses: np.ndarray, values: np.ndarray
) -> None:
    for i in range(len(rows)):
        node = rows[i] + len(sums) // 2
        total, top = masses[i], values[i]
        while node > 1:  # from the children each time, so that rounding never builds up
            sums[node], maxima[node] = total, top
            total, top = total + sums[node ^ 1], max(top, maxima[node ^ 1])
            node >>= 1
        sums[1], maxima[1] = total, top


@compiled
def _find(sums: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The leaf under each point of the cumulative mass. Rounding never leads to an empty one."""
    leaves = len(sums) // 2
    nodes, points = np.ones(len(points), np.int64), points.copy()
    while nodes[0] < leaves:  # a level at a time, so that cache misses overlap
        for i in range(len(nodes)):
            left = sums[2 * nodes[i]]
            right = (points[i] >= left) & (sums[2 * nodes[i] + 1] > 0)
            points[i] -= left * right
            nodes[i] = 2 * nodes[i] + right
    return nodes - leaves


class Priorities:
    """Probability ∝ priority^alpha, or in rank mode (1 / rank)^alpha (Schaul et al. 2016).

    Sorting at every step would cost more than learning. Ranks are exact after each sort, which
    comes once as many priorities have changed as there are rows; between sorts, a changed row
    takes the rank that its priority would have had at the last one.
    """

    def __init__(self, capacity: int, settings: AlgorithmSettings) -> None:
        self._settings = settings
        leaves = 1 << (capacity - 1).bit_length()
        self._sums, self._maxima = np.zeros(2 * leaves), np.zeros(2 * leaves, np.float32)
        self.masses, self.values = self._sums[leaves:], self._maxima[leaves:]
        self._fresh = np.zeros(capacity, bool)
        self._sorted = np.zeros(0, np.float32)
        self._size = self._changed = self._updates = 0

    def add(self, rows: np.ndarray, size: Any) -> None:
        """New rows, of which some may be NO_ROW, get the largest priority now held."""
        self._size, rows = int(size), rows[rows >= 0]
        self._set(rows, np.full(len(rows), self._maxima[1] or 1, np.float32))

    def update(self, rows: np.ndarray, td_errors: np.ndarray) -> None:
        self._set(rows, (np.abs(td_errors) + MIN_PRIORITY).astype(np.float32))
        self._updates += 1
        decay, period = self._settings.priority_decay, self._settings.priority_decay_after
        if decay < 1 and self._updates % period == 0:
            stale = np.flatnonzero(~self._fresh[: self._size])
            self._set(stale, np.maximum(self.values[stale] * decay, MIN_PRIORITY))
            self._fresh[:] = False

    def restore(self, replaced: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """Take back some updates, given the rows of each and their `values` before it."""
        for rows, values in reversed(replaced):
            self._set(rows, values)
        self._updates -= len(replaced)
        if replaced and self._settings.replay == "rank":
            self._rank()

    def draw(self, points: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray, float]:
        """The rows at `points` in [0, 1), their weights mass^-beta over the largest, and that."""
        rows = _find(self._sums, points * self._sums[1])
        weights = self.masses[rows] ** -beta
        scale = float(weights.max())
        return rows, (weights / scale).astype(np.float32), scale

    def _set(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._fresh[rows] = True
        base = values.astype(np.float64)
        if self._settings.replay == "rank":
            base = 1 / (1 + len(self._sorted) - np.searchsorted(self._sorted, values, "right"))
        _write(self._sums, self._maxima, rows, base**self._settings.replay_alpha, values)
        self._changed += len(rows)
        if self._settings.replay == "rank" and self._changed >= self._size:
            self._rank()

    def _rank(self) -> None:
        values = self.values[: self._size].copy()
        order = np.argsort(values, kind="stable")
        masses = np.empty(self._size)
        masses[order] = np.arange(self._size, 0, -1.0) ** -self._settings.replay_alpha
        _write(self._sums, self._maxima, np.arange(self._size), masses, values)
        self._sorted, self._changed = values[order], 0

    def get_state(self) -> dict[str, Any]:
        arrays: dict[str, np.ndarray] = {
            "masses": self.masses,
            "values": self.values,
            "fresh": self._fresh,
        }
        counters = {"changed": self._changed, "updates": self._updates, "sorted": self._sorted}
        return {name: array[: self._size] for name, array in arrays.items()} | counters

    def set_state(self, state: dict[str, Any]) -> None:
        self._size = len(state["values"])
        self._sums[:], self._maxima[:] = 0, 0
        masses, values = np.array(state["masses"]), np.array(state["values"])
        _write(self._sums, self._maxima, np.arange(self._size), masses, values)
        self._fresh[: self._size] = state["fresh"]
        self._sorted = np.array(state["sorted"])
        self._changed, self._updates = state["changed"], state["updates"]
