"""A replay buffer in arrays: NumPy's on the CPU, or torch's on a GPU."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_masked_trading.envs.source import NO_STEP, Windows
from rllib_masked_trading.learning.dqn.device_priorities import DevicePriorities
from rllib_masked_trading.learning.dqn.feature_store import (
    WindowTable,
    saves_memory,
    with_whole_observations,
)
from rllib_masked_trading.learning.dqn.fused import gather, link
from rllib_masked_trading.learning.dqn.memory_limit import check_room
from rllib_masked_trading.learning.dqn.priorities import Priorities
from rllib_masked_trading.learning.dqn.transitions import NO_ROW, Steps, Transitions, follow, n_step
from rllib_masked_trading.learning.rollout.batch import Column, Rollout
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.networks.devices import Dial

_NO_BARS, _NO_ROWS = np.zeros(0, np.float32), np.zeros(0, np.int64)


class Unrolled(NamedTuple):
    """M sequences for a recurrent network to read, and where in them B transitions lie."""

    observation: Column  # [T, M, D]
    state: Column  # [M, S], as it was stored before the first
    positions: Column  # [2 × B] among the T × M: of each observation, then of each next one


class Draw(NamedTuple):
    rows: Column  # [B]: where each transition begins
    transitions: Transitions
    weights: Column  # [B], for importance sampling
    unrolled: Unrolled | None = None
    scale: Any = 1  # what the weights were divided by, to make the largest 1


def single_steps(rollout: Rollout) -> Steps:
    """`[T, N, ...]`, as arrays or tensors like the rollout's."""
    next_mask = rollout.following(rollout.mask, rollout.final_mask)
    goes_on = ~rollout.terminated & next_mask.any(-1)  # with no legal action, nothing is gained
    return Steps(
        observation=rollout.observation[:-1],
        mask=rollout.mask[:-1],
        action=rollout.action,
        reward=rollout.reward,
        continuation=goes_on.astype(np.float32) if type(goes_on) is np.ndarray else goes_on.float(),
        next_observation=rollout.following(rollout.observation, rollout.final_observation),
        next_mask=next_mask,
        label=rollout.label[:-1],
        state=rollout.state[:-1],
        guide=rollout.guide[:-1],
        row=rollout.row,
    )


class Replay:
    """A ring of steps. On the CPU, memory is claimed from the system only as rows arrive.

    Given a `generator`, all is on its device, where adding and drawing keep fixed shapes and read
    nothing back. To that end each array has one more row, the last, for writes to NO_ROW.
    """

    buffers = 1  # like this one in its process, as in an ensemble

    def __init__(
        self,
        capacity: int,
        settings: AlgorithmSettings,
        seed: np.random.SeedSequence,
        generator: torch.Generator | None = None,
        steps_to_come: int | None = None,
    ) -> None:
        self.capacity, self._settings, self._generator = capacity, settings, generator
        self._expected = min(steps_to_come or capacity, capacity)
        self._xp: Any = torch if generator else np
        self._device: Any = generator.device if generator else "cpu"
        self.columns: Steps | None = None
        self.table: WindowTable | None = None
        self.priorities: Any = None
        if settings.replay != "uniform" and generator:
            self.priorities = DevicePriorities(capacity, settings, generator.device)
        elif settings.replay != "uniform":
            self.priorities = Priorities(capacity, settings)
        self.beta = Dial(torch.device(self._device))
        self._added = self._zeros((), self._xp.int64)
        self._next, self._previous = self._zeros((2, capacity + 1), self._xp.int32)  # in episodes
        # By collector: its last rollout's index, and each env's last step, if its episode goes on.
        self._open: dict[str, dict[str, Any]] = {}
        self._random = np.random.default_rng(seed)

    @property
    def on_device(self) -> bool:
        return self._generator is not None

    @property
    def added(self) -> int:
        return int(self._added)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self,
        steps: Steps,
        ended: Column,
        stream: int = 0,
        index: int = 0,
        windows: Windows | None = None,
    ) -> None:
        """Add `[T, N]` steps: the rollout with this `index`, of the collector named `stream`."""
        steps, real = self._as_stored(steps, windows), steps.action != NO_STEP
        last = self._open.get(str(stream))
        if not (last and last["index"] + 1 == index and len(last["ends"]) == real.shape[1]):
            last = {"ends": self._zeros(real.shape[1], self._xp.int64) + NO_ROW}  # one was lost
        last["index"], self._open[str(stream)] = index, last
        linked = self._link_on_device if self.on_device else self._link
        rows, place, size = linked(real, ended, last["ends"])
        for mine, column in zip(self._columns_for(steps, 2), steps, strict=True):
            if column is not None:
                mine[place] = column.reshape(len(rows), *column.shape[2:])
        if self.priorities:
            self.priorities.add(rows, size)

    def _link(self, real: Column, ended: Column, ends: Column) -> tuple[Column, Any, Any]:
        """Give each `real` step a row, after its env's last step in `ends`, and move those on.
        Returns the rows, the same as an index, and how many are then held."""
        added, count = self.added, int(np.count_nonzero(real))
        rows, ring = np.empty(real.size, np.int64), (self._next, self._previous)
        real, ended = np.ascontiguousarray(real), np.ascontiguousarray(ended)
        link(real, ended, ends, (added, added + count), ring, rows)
        self._added[...], start = added + count, added % self.capacity
        in_a_run = count == len(rows) <= self.capacity - start  # which is far faster to write
        return rows, slice(start, start + count) if in_a_run else rows, len(self)

    def _link_on_device(self, real: Column, ended: Column, ends: Column) -> tuple[Column, Any, Any]:
        capacity = self.capacity
        serial = self._added - 1 + real.reshape(-1).cumsum(0).reshape(real.shape)  # among all ever
        open_ends = torch.where(real & ~ended, serial, NO_ROW)
        before = torch.cat([ends[None], open_ends[:-1]]).reshape(-1)
        ends[:] = open_ends[-1]

        self._added += real.sum()
        size = self._added.clamp(max=capacity)
        oldest, serial = self._added - size, serial.reshape(-1)
        kept = real.reshape(-1) & (serial >= oldest)
        rows = torch.where(kept, serial % capacity, NO_ROW)
        before = torch.where(kept & (before >= oldest), before % capacity, NO_ROW)
        orphans = torch.where(serial >= capacity, self._next[rows], NO_ROW)  # of overwritten rows
        nowhere = torch.full_like(orphans, NO_ROW)
        self._previous[orphans], self._next[rows] = nowhere, nowhere
        self._previous[rows], self._next[before] = before.int(), rows.int()
        return rows, rows, size

    def sample(self, count: int, beta: float) -> Draw:
        rows, weights, scale = self._draw(count, beta)
        return Draw(rows, self.transitions(rows)[0], weights, None, scale)

    def sample_sequences(self, count: int, beta: float) -> Draw:
        """The `sequence_length` steps around each of `count` rows, as far as its episode goes.

        As in R2D2 (Kapturowski et al. 2019), a sequence starts from a stored state, which the
        `burn_in` steps before it bring up to date with the weights. For the CPU alone.
        """
        assert self.columns is not None
        settings, columns, half = self._settings, self.columns, self._settings.sequence_length // 2
        centres, weights, scale = self._draw(count, beta)
        back, centre = follow(self._previous, centres, settings.burn_in + half)
        reach = settings.burn_in + settings.sequence_length + settings.n_step - 2
        path, end = follow(self._next, back[-1], reach)
        path = path[: end.max() + 1]
        step = np.arange(len(path))[:, None]
        offset = step - (centre - half)
        t, m = np.nonzero((offset >= 0) & (offset < settings.sequence_length) & (step <= end))
        transitions, span = self.transitions(path[t, m])
        unrolled = Unrolled(
            np.concatenate([self._observations(path[:1], 0), self._observations(path, 1)]),
            columns.state[path[0]],
            np.concatenate([t * count + m, (t + span) * count + m]),
        )
        return Draw(path[t, m], transitions, weights[m], unrolled, scale)

    def transitions(self, rows: Column) -> tuple[Transitions, Column]:
        """Those that begin at `rows`, and the steps that each spans."""
        columns, settings, table = self.columns, self._settings, self.table
        assert columns is not None
        if self.on_device:
            path, taken = follow(self._next, rows, settings.n_step - 1, torch)
            found = n_step(columns, path, taken, settings.gamma)
            now, then = self._observations(path[0], 0), self._observations(path[-1], 1)
            return found._replace(observation=now, next_observation=then), taken + 1
        count, size = len(rows), columns.observation.shape[1] + (table.shape.size if table else 0)
        now, then = np.empty((2, count, size), np.float32)
        mask, next_mask = np.empty((2, count, columns.mask.shape[1]), bool)
        reward, discount, label = np.empty((3, count), np.float32)
        action, spans = np.empty((2, count), np.int64)
        guide = np.empty((count, columns.guide.shape[1]), np.float32)
        batch = (now, mask, action, reward, discount, then, next_mask, label, guide)
        stored = (*columns[:-1], columns.row if table else _NO_ROWS)
        bars = (table.values, table.shape.width) if table else (_NO_BARS, 0)
        summing = (settings.n_step, np.float32(settings.gamma))
        gather(stored, self._next, bars, rows, summing, (batch, spans))
        return Transitions(*batch), spans

    def _observations(self, rows: Column, later: int) -> Column:
        """Those before the steps at `rows`, or if 1 step `later`, those after them."""
        assert self.columns is not None
        kept = (self.columns.next_observation if later else self.columns.observation)[rows]
        if not self.table:
            return kept
        return self._xp.concatenate([self.table.at(self.columns.row[rows] + later), kept], -1)

    def _draw(self, count: int, beta: Any) -> tuple[Column, Column, Any]:
        xp, device = self._xp, self._device
        points: Any
        if self._generator:
            points = torch.rand(count, generator=self._generator, device=device, dtype=xp.float64)
            beta = self.beta.set(beta)
        else:
            points = self._random.random(count)
        if self._settings.stratified:
            points = (points + xp.arange(count, device=device)) / count
        if self.priorities:
            return self.priorities.draw(points, beta)
        size = xp.where(self._added < self.capacity, self._added, self.capacity)
        rows = xp.minimum(xp.asarray(points * size, dtype=xp.int64), size - 1)
        return rows, xp.ones_like(points, dtype=xp.float32), 1

    def _as_stored(self, steps: Steps, windows: Windows | None) -> Steps:
        if self.table and self.table.shape != windows:  # a restored buffer meets other bars
            self.set_state(with_whole_observations(snapshot(self.get_state())))
        if self.columns is None and windows and saves_memory(windows, self.capacity):
            values = self._zeros(windows.bars * windows.width, self._xp.float32)
            self.table = WindowTable(windows, values)
        return self.table.take(steps) if self.table else steps._replace(row=None)

    def _columns_for(self, steps: Steps, leading: int) -> Steps:
        """Made on first use, for rows like these, which have so many `leading` dimensions."""
        if self.columns is None:
            given = [column for column in steps if column is not None]
            each = sum(int(np.prod(c.shape[leading:])) * c.dtype.itemsize for c in given)
            # A GPU's memory is claimed at once.
            rows = self.capacity if self.on_device else self._expected
            learners = round(self._settings.replay_capacity / self.capacity)
            check_room(rows, each, learners, torch.device(self._device), self.buffers)
            try:
                self.columns = Steps(
                    *(self._zeros((self.capacity + 1, *c.shape[leading:]), c.dtype) for c in given)
                )
            except MemoryError:
                check_room(self.capacity, each, learners, torch.device(self._device))
                raise
        return self.columns

    def _zeros(self, shape: Any, dtype: Any) -> Column:
        return self._xp.zeros(shape, dtype=dtype, device=self._device)

    def _own(self, array: np.ndarray) -> Column:
        return torch.tensor(array, device=self._device) if self.on_device else array

    def _restored(self, columns: dict[str, np.ndarray]) -> Steps:
        unguided = {"guide": np.zeros((*columns["reward"].shape, 0), np.float32)}
        return Steps(**{name: self._own(c) for name, c in (unguided | columns).items()})

    def get_state(self) -> dict[str, Any]:
        columns, size = self.columns._asdict() if self.columns else {}, len(self)
        return {
            "added": self.added,
            "random": self._random.bit_generator.state,
            "columns": {name: c[:size] for name, c in columns.items() if c is not None},
            "windows": self.table and list(self.table.shape),
            "bars": self.table and self.table.values,
            "next": self._next[:size],
            "open": self._open,
            "priorities": self.priorities.get_state() if self.priorities else None,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._added[...], self._random.bit_generator.state = state["added"], state["random"]
        self._open = {
            stream: last | {"ends": self._own(np.array(last["ends"]))}
            for stream, last in state["open"].items()
        }
        self.columns = self.table = None
        if state.get("windows"):
            self.table = WindowTable(Windows(*state["windows"]), self._own(np.array(state["bars"])))
        size, onward = len(self), np.asarray(state["next"], np.int32)
        if state["columns"]:
            steps = self._restored(state["columns"])
            for mine, column in zip(self._columns_for(steps, 1), steps, strict=True):
                if column is not None:
                    mine[:size] = column
        back = np.full(size + 1, NO_ROW, np.int32)
        back[onward] = np.arange(size)
        self._next[:size], self._previous[:size] = self._own(onward), self._own(back[:size])
        if self.priorities:
            self.priorities.set_state(state["priorities"])

    def set_state_of_format_1(self, state: dict[str, Any], waiting: dict[str, Any]) -> None:
        """Its rows were whole n-step transitions, which stay as they are, with no links. Each
        collector's last n - 1 steps were `waiting` for the next rollout."""

        def steps(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            kept = {name: column for name, column in columns.items() if name != "discount"}
            continuation = columns["discount"] / np.float32(self._settings.gamma or 1)
            state = np.zeros((*continuation.shape, 0), np.float32)
            return kept | {"continuation": continuation, "state": state}

        columns = steps(state["columns"]) if state["columns"] else {}
        unlinked = np.full(min(state["added"], self.capacity), NO_ROW)
        self.set_state(state | {"columns": columns, "next": unlinked, "open": {}})
        for stream, held in waiting.items():
            last = self._restored(steps(held["steps"]))
            self.add(last, self._own(held["ended"]), int(stream), held["index"])
