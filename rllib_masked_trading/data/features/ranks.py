"""A feature's rank across the symbols that have it at the same time."""

import numpy as np


def ranks(values: np.ndarray, time: np.ndarray, members: np.ndarray | None) -> np.ndarray:
    """The share of the members below each value, with ties as half, less a half. NaN stays so.

    Only members count, since a symbol that joins later must not move a rank now.
    """
    rows = np.flatnonzero(~np.isnan(values))
    rows = rows[np.lexsort((values[rows], time[rows]))]
    counts = np.ones(len(rows)) if members is None else members[rows] != 0
    before = np.append(0, np.cumsum(counts))
    new_time = np.diff(time[rows], prepend=time[rows[:1]] - 1) != 0
    new_value = new_time | (np.diff(values[rows], prepend=np.nan) != 0)
    first, last = (before[ends] for ends in _runs(new_time))
    below, up_to = (before[ends] for ends in _runs(new_value))
    result = np.full(len(values), np.nan)
    result[rows] = ((below - first) - (last - up_to)) / (2 * np.maximum(last - first, 1))
    return result


def _runs(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each place, where its run starts, and where the next does."""
    edges, own = np.append(np.flatnonzero(starts), len(starts)), np.cumsum(starts)
    return edges[own - 1], edges[own]
