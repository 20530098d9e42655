"""Chronological periods, cut at the same times for every symbol."""

import numpy as np

from rllib_masked_trading.data.bars import Bars

PERIODS = ("train", "validation", "test")

Span = tuple[int, int]  # start and end in microseconds, half-open


def decision_rows(bars: Bars, span: Span, lookback: int | np.ndarray) -> np.ndarray:
    """int64 [symbols, 2]: the first row in `span` that can decide and the last row in it, or
    (-1, -1). Observations may look back before the span; no fill or reward lies after it."""
    result = np.full((len(bars.symbols), 2), -1, np.int64)
    for symbol, needed in enumerate(np.broadcast_to(lookback, len(bars.symbols))):
        rows = bars.rows(symbol)
        first, stop = np.searchsorted(bars.time[rows], span)
        first = max(first, needed - 1)
        if stop - first >= 2:
            result[symbol] = rows.start + first, rows.start + stop - 1
    return result
