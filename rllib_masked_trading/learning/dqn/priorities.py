"""Which rows of a replay buffer to draw, by a compiled sum tree.

A node has eight children, side by side in one cache line, since cache misses are what a tree
costs. It is an array in which the root is node 7, and node i's children start at 8 (i - 6).
"""

import math
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.fused.lanes import aligned_zeros

MIN_PRIORITY = 1e-6
_ROOT = 7


@inlined
def _children(node: int) -> int:
    return 8 * (node - 6)


@compiled
def _write(
    trees: tuple, rows: np.ndarray, bases: np.ndarray, alpha: float, values: np.ndarray
) -> None:
    """The leaf of each row gets its value, and as its mass its base to the power `alpha`."""
    sums, maxima, leaves = trees
    nodes = rows + leaves
    for node in nodes:
        prefetch(sums, node)
        prefetch(maxima, node)
    mass = 0.0
    for i in range(len(nodes)):
        if not i or bases[i] != bases[i - 1]:  # new rows all have the same
            mass = bases[i] ** alpha
        sums[nodes[i]], maxima[nodes[i]] = mass, values[i]
    while len(nodes) and nodes[0] > _ROOT:  # a level at a time, so that cache misses overlap
        for i in range(len(nodes)):
            nodes[i] = node = (nodes[i] >> 3) + 6
            if i and node == nodes[i - 1]:
                continue
            total, top = 0.0, np.float32(0)
            for j in range(8):  # from the children each time, so that rounding never builds up
                child = np.uint64(_children(node) + j)
                total, top = total + sums[child], maxima[child] if maxima[child] > top else top
            sums[node], maxima[node] = total, top


@compiled(allocates=False)
def _draw(
    sums: np.ndarray, leaves: int, points: np.ndarray, beta: float, out: tuple[np.ndarray, ...]
) -> float:
    """The leaf under each share of the cumulative mass. Rounding never leads to an empty one."""
    (rows, weights), least = out, math.inf
    for i in range(len(rows)):
        rows[i], points[i] = _ROOT, points[i] * sums[_ROOT]
    while rows[0] < leaves:
        for i in range(len(rows)):
            first, point, through, chosen, passed = _children(rows[i]), points[i], 0.0, 0, 0.0
            for j in range(7):  # counted, as a branch would be mispredicted
                mass = sums[np.uint64(first + j)]
                through += mass
                chosen, passed = chosen + (through <= point), passed + mass * (through <= point)
            while chosen and sums[np.uint64(first + chosen)] == 0:
                chosen -= 1
                passed -= sums[np.uint64(first + chosen)]
            rows[i], points[i] = first + chosen, point - passed
            prefetch(sums, _children(rows[i]))
    for row in rows:
        least = sums[row] if sums[row] < least else least
    for i in range(len(rows)):
        weights[i] = np.float32(least / sums[rows[i]]) ** np.float32(beta)
        rows[i] -= leaves
    return least**-beta


class Priorities:
    """Probability ∝ priority^alpha, or in rank mode (1 / rank)^alpha (Schaul et al. 2016).

    Sorting at every step would cost more than learning. Ranks are exact after each sort, which
    comes once as many priorities have changed as there are rows; between sorts, a changed row
    takes the rank that its priority would have had at the last one.
    """

    def __init__(self, capacity: int, settings: AlgorithmSettings) -> None:
        self._settings = settings
        leaves = _children(_ROOT)  # where they start
        while _children(leaves) - leaves < capacity:
            leaves = _children(leaves)
        self._leaves, size = leaves, leaves + capacity + 8
        self._sums, self._maxima = aligned_zeros(size, np.float64), aligned_zeros(size, np.float32)
        self._trees = (self._sums, self._maxima, leaves)
        self.masses, self.values = (tree[leaves:][:capacity] for tree in self._trees[:2])
        self._fresh = np.zeros(capacity, bool)
        self._sorted = np.zeros(0, np.float32)
        self._size = self._changed = self._updates = 0

    def add(self, rows: np.ndarray, size: Any) -> None:
        """New rows, of which some may be NO_ROW, get the largest priority now held."""
        self._size, rows = int(size), rows[rows >= 0]
        self._set(rows, np.full(len(rows), self._maxima[_ROOT] or 1, np.float32))

    def update(self, rows: np.ndarray, td_errors: np.ndarray) -> None:
        self._set(rows, np.abs(td_errors, dtype=np.float32) + MIN_PRIORITY)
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
        rows, weights = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
        scale = _draw(self._sums, self._leaves, points.copy(), float(beta), (rows, weights))
        return rows, weights, scale

    def _set(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._fresh[rows] = True
        base = values.astype(np.float64)
        if self._settings.replay == "rank":
            base = 1 / (1 + len(self._sorted) - np.searchsorted(self._sorted, values, "right"))
        _write(self._trees, rows, base, float(self._settings.replay_alpha), values)
        self._changed += len(rows)
        if self._settings.replay == "rank" and self._changed >= self._size:
            self._rank()

    def _rank(self) -> None:
        values = self.values[: self._size].copy()
        order = np.argsort(values, kind="stable")
        masses = np.empty(self._size)
        masses[order] = np.arange(self._size, 0, -1.0) ** -self._settings.replay_alpha
        _write(self._trees, np.arange(self._size), masses, 1.0, values)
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
        _write(self._trees, np.arange(self._size), masses, 1.0, values)
        self._fresh[: self._size] = state["fresh"]
        self._sorted = np.array(state["sorted"])
        self._changed, self._updates = state["changed"], state["updates"]
