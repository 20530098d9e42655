"""Checked bars of one or many symbols, as flat arrays."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Bars:
    """Rows are grouped by symbol and oldest first: symbol `i` owns `offsets[i]:offsets[i + 1]`."""

    symbols: tuple[str, ...]
    offsets: np.ndarray  # int64 [symbols + 1]
    time: np.ndarray  # int64 microseconds since 1970, UTC
    open: np.ndarray  # float64, as are the next four
    high: np.ndarray
    low: np.ndarray
    close: np.ndarray
    volume: np.ndarray  # zeros when the source has none
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # the user's own, and can_*
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.time)
