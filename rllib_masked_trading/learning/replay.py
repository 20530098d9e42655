"""A replay buffer in arrays."""

from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.learning.priorities import Priorities
from rllib_masked_trading.learning.rollout import NO_STEP, Column
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.transitions import NO_ROW, Steps, Transitions, follow, n_step


class Unrolled(NamedTuple):
    """M sequences for a recurrent network to read, and where in them B transitions lie."""

    observation: Column  # [T, M, D]
    state: Column  # [M, S], as it was stored before the first
    positions: Column  # [2 × B] among the T × M: of each observation, then of each next one


class Draw(NamedTuple):
    rows: np.ndarray  # [B]: where each transition begins
    transitions: Transitions
    weights: np.ndarray  # [B], for importance sampling
    unrolled: Unrolled | None = None
    scale: float = 1  # what the weights were divided by, to make the largest 1


class Replay:
    """A ring of steps. Memory is claimed from the system only as rows arrive."""

    def __init__(
        self, capacity: int, settings: AlgorithmSettings, seed: np.random.SeedSequence
    ) -> None:
        self.capacity, self.added, self._settings = capacity, 0, settings
        self.columns: Steps | None = None
        self.priorities = None if settings.replay == "uniform" else Priorities(capacity, settings)
        self._next, self._previous = np.empty((2, capacity), np.int32)  # rows, within an episode
        # By collector: its last rollout's index, and each env's last step, if its episode goes on.
        self._open: dict[str, dict[str, Any]] = {}
        self._random = np.random.default_rng(seed)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, steps: Steps, ended: np.ndarray, stream: int = 0, index: int = 0) -> None:
        """Add `[T, N]` steps: the rollout with this `index`, of the collector named `stream`."""
        real = steps.action != NO_STEP
        serial = self.added - 1 + real.cumsum().reshape(real.shape)  # among all ever added
        open_ends = np.where(real & ~ended, serial, NO_ROW)
        last = self._open.get(str(stream))
        before = open_ends[np.arange(-1, len(real) - 1)]
        if last and last["index"] + 1 == index and len(last["ends"]) == real.shape[1]:
            before[0] = last["ends"]
        else:  # a rollout was lost, or the runner restarted
            before[0] = NO_ROW
        self._open[str(stream)] = {"index": index, "ends": open_ends[-1]}

        held = len(self)
        self.added += int(real.sum())
        oldest = self.added - len(self)
        kept = real & (serial >= oldest)
        rows, before = serial[kept] % self.capacity, before[kept]
        orphans = self._next[rows[rows < held]]  # of the rows that are overwritten
        self._previous[orphans[orphans != NO_ROW]] = NO_ROW
        if len(rows) == kept.size:  # as nearly always, and then nothing need be copied twice
            self._store(rows, Steps._make(c.reshape(len(rows), *c.shape[2:]) for c in steps))
        else:
            self._store(rows, Steps._make(column[kept] for column in steps))
        linked = before >= oldest
        self._next[rows], self._previous[rows] = NO_ROW, NO_ROW
        self._previous[rows[linked]] = before[linked] % self.capacity
        self._next[before[linked] % self.capacity] = rows[linked]
        if self.priorities and len(rows):
            self.priorities.add(rows, len(self))

    def sample(self, count: int, beta: float) -> Draw:
        rows, weights = self._draw(count, beta)
        return Draw(rows, self.transitions(rows)[0], weights, None, self._scale(rows, beta))

    def sample_sequences(self, count: int, beta: float) -> Draw:
        """The `sequence_length` steps around each of `count` rows, as far as its episode goes.

        As in R2D2 (Kapturowski et al. 2019), a sequence starts from a stored state, which the
        `burn_in` steps before it bring up to date with the weights.
        """
        assert self.columns is not None
        settings, columns, half = self._settings, self.columns, self._settings.sequence_length // 2
        centres, weights = self._draw(count, beta)
        back, centre = follow(self._previous, centres, settings.burn_in + half)
        reach = settings.burn_in + settings.sequence_length + settings.n_step - 2
        path, end = follow(self._next, back[-1], reach)
        path = path[: end.max() + 1]
        step = np.arange(len(path))[:, None]
        offset = step - (centre - half)
        t, m = np.nonzero((offset >= 0) & (offset < settings.sequence_length) & (step <= end))
        transitions, span = self.transitions(path[t, m])
        unrolled = Unrolled(
            np.concatenate([columns.observation[path[:1]], columns.next_observation[path]]),
            columns.state[path[0]],
            np.concatenate([t * count + m, (t + span) * count + m]),
        )
        return Draw(path[t, m], transitions, weights[m], unrolled, self._scale(centres, beta))

    def transitions(self, rows: np.ndarray) -> tuple[Transitions, np.ndarray]:
        """Those that begin at `rows`, and the steps that each spans."""
        assert self.columns is not None
        path, taken = follow(self._next, rows, self._settings.n_step - 1)
        return n_step(self.columns, path, taken, self._settings.gamma), taken + 1

    def _draw(self, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        points = self._random.random(count)
        if self._settings.stratified:
            points = (points + np.arange(count)) / count
        if self.priorities:
            return self.priorities.draw(points, beta)
        rows = np.minimum((points * len(self)).astype(np.int64), len(self) - 1)
        return rows, np.ones(count, np.float32)

    def _scale(self, rows: np.ndarray, beta: float) -> float:
        return float(self.priorities.masses[rows].min() ** -beta) if self.priorities else 1

    def _store(self, rows: np.ndarray, new: Steps) -> None:
        if self.columns is None:
            self.columns = Steps._make(
                np.zeros((self.capacity, *column.shape[1:]), column.dtype) for column in new
            )
        for mine, column in zip(self.columns, new, strict=True):
            mine[rows] = column

    def get_state(self) -> dict[str, Any]:
        columns = self.columns._asdict() if self.columns else {}
        return {
            "added": self.added,
            "random": self._random.bit_generator.state,
            "columns": {name: column[: len(self)] for name, column in columns.items()},
            "next": self._next[: len(self)],
            "open": self._open,
            "priorities": self.priorities.get_state() if self.priorities else None,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.added, self._open = state["added"], dict(state["open"])
        self._random.bit_generator.state = state["random"]
        rows = np.arange(len(self))
        if state["columns"]:
            self._store(rows, Steps(**state["columns"]))
        self._next[rows], self._previous[rows] = state["next"], NO_ROW
        linked = rows[state["next"] != NO_ROW]
        self._previous[self._next[linked]] = linked
        if self.priorities:
            self.priorities.set_state(state["priorities"])

    def set_state_of_format_1(self, state: dict[str, Any], waiting: dict[str, Any]) -> None:
        """Its rows were whole n-step transitions, which stay as they are, with no links. Each
        collector's last n - 1 steps were `waiting` for the next rollout."""

        def steps(columns: dict[str, np.ndarray]) -> Steps:
            kept = {name: column for name, column in columns.items() if name != "discount"}
            continuation = columns["discount"] / np.float32(self._settings.gamma or 1)
            state = np.zeros((*continuation.shape, 0), np.float32)
            return Steps(**kept, continuation=continuation, state=state)

        columns = steps(state["columns"])._asdict() if state["columns"] else {}
        unlinked = np.full(min(state["added"], self.capacity), NO_ROW)
        self.set_state(state | {"columns": columns, "next": unlinked, "open": {}})
        for stream, held in waiting.items():
            self.add(steps(held["steps"]), held["ended"], int(stream), held["index"])
