"""Replay's store for the trading env's windows. They overlap, so each bar is held once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rllib_masked_trading.compiled import compiled, copy
from rllib_masked_trading.envs.source import Windows
from rllib_masked_trading.learning.dqn.transitions import Steps
from rllib_masked_trading.learning.rollout.batch import Column

State = dict[str, Any]
_OBSERVED = ("observation", "next_observation")


@compiled(allocates=False)
def _keep(values: np.ndarray, row: np.ndarray, later: int, shape: tuple, seen: np.ndarray) -> None:
    size, width = shape
    for i, bar in enumerate(row.flat):
        copy(seen, i * seen.shape[-1], values, max((bar + later + 1) * width - size, 0), size)


class WindowTable:
    """A copy of the market's features, filled in from the windows that arrive. So a learner needs
    no market, and a checkpoint is whole."""

    def __init__(self, shape: Windows, values: Column) -> None:
        self.shape, self.values = shape, values  # [bars × width]
        if isinstance(values, np.ndarray):
            self._windows = sliding_window_view(values, shape.size, writeable=True)
        else:
            self._windows = values.unfold(0, shape.size, 1)

    def take(self, steps: Steps) -> Steps:
        """Keep the windows of `steps`, and return the rest."""
        size, rest = self.shape.size, {}
        for later, name in enumerate(_OBSERVED):
            seen = getattr(steps, name)
            if isinstance(seen, np.ndarray):
                _keep(self.values, steps.row, later, self.shape[:2], np.ascontiguousarray(seen))
            else:
                self._windows[self._start(steps.row + later)] = seen[..., :size]
            rest[name] = seen[..., size:]
        return steps._replace(**rest)

    def at(self, row: Column) -> Column:
        return self._windows[self._start(row)]

    def _start(self, row: Column) -> Column:
        start = (row + 1) * self.shape.width - self.shape.size
        return start * (start > 0)


def saves_memory(shape: Windows, rows: int) -> bool:
    return 0 < shape.bars * shape.width < 2 * rows * shape.size


def with_whole_observations(state: State) -> State:
    """A buffer's state that needs no table."""
    if not state.get("windows"):
        return state
    table = WindowTable(Windows(*state["windows"]), np.array(state["bars"]))
    columns = dict(state["columns"])
    row = columns.pop("row")
    for later, name in enumerate(_OBSERVED):
        columns[name] = np.concatenate([table.at(row + later), columns[name]], 1)
    return state | {"columns": columns, "windows": None, "bars": None}


def with_one_table(states: Sequence[State]) -> list[State]:
    """The states of several buffers, such that rows can move between them."""
    shape = states[0].get("windows")
    if not shape or any(state.get("windows") != shape for state in states):
        return list(map(with_whole_observations, states))
    bars = states[0]["bars"]
    for state in states[1:]:  # each has 0 for the bars that it has not seen
        bars = np.where(bars == 0, state["bars"], bars)
    return [state | {"bars": bars} for state in states]
