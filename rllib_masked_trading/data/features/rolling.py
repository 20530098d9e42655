"""Statistics of the last few values, which do not depend on where the data starts.

TA-Lib, pandas and Bottleneck carry a running total from the first bar, so its rounding, or its
seed, stays in every later value. Here a window is merged from two of half its length. Each value
is then the same arithmetic on the same numbers wherever it stands, in about log2(bars) passes.

All take and give float64 [rows]. The first rows, whose window is not full, mean nothing.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

SHORT = 24  # windows up to this long are summed one value at a time

# Joins the newer and the older part of each window, given the bars in each.
Merge = Callable[[np.ndarray, np.ndarray, int, int], np.ndarray]


def earlier(values: np.ndarray, bars: int = 1) -> np.ndarray:
    return np.concatenate([values[:bars], values[:-bars]])


def log(values: np.ndarray) -> np.ndarray:
    """The C library's. NumPy's own differs from one processor to the next."""
    return _written_by(_log, values, False)


def log1p(values: np.ndarray) -> np.ndarray:
    return _written_by(_log, values, True)


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    return _written_by(_ratio, top, bottom, otherwise)


def total(values: np.ndarray, bars: int) -> np.ndarray:
    if bars <= SHORT:
        return _written_by(_short_total, values, bars)
    return _fold(values, bars, lambda newer, older, *_: newer + older)


def highest(values: np.ndarray, bars: int) -> np.ndarray:
    return _fold(values, bars, lambda newer, older, *_: np.maximum(newer, older))


def lowest(values: np.ndarray, bars: int) -> np.ndarray:
    return _fold(values, bars, lambda newer, older, *_: np.minimum(newer, older))


def fading_mean(values: np.ndarray, alpha: float, bars: int) -> np.ndarray:
    """An exponential average of the last `bars` values alone, with weights that sum to 1."""
    keep = 1 - alpha
    summed = _fold(values, bars, lambda newer, older, count, _: newer + keep**count * older)
    return summed * (alpha / (1 - keep**bars))


def standard_score(values: np.ndarray, bars: int) -> np.ndarray:
    """By the window's own mean and population deviation; 0 where it is constant."""
    mean, squares = _fold(np.stack([values, np.zeros(len(values))]), bars, _merge_moments)
    return ratio(values - mean, np.sqrt(squares / bars))


def _merge_moments(newer: np.ndarray, older: np.ndarray, count: int, more: int) -> np.ndarray:
    """Means and sums of squared deviations, pooled as by Chan, Golub and LeVeque (1979)."""
    merged, apart, share = np.empty(newer.shape), older[0] - newer[0], more / (count + more)
    np.add(newer[0], apart * share, out=merged[0])
    np.add(newer[1] + older[1], apart * apart * (count * share), out=merged[1])
    return merged


def _fold(values: np.ndarray, bars: int, merge: Merge) -> np.ndarray:
    """Along the last axis. A window doubles, or doubles and gains one, for each bit of `bars`."""
    result = values.copy()  # so that the first rows divide nothing by 0
    if values.shape[-1] < bars:
        return result
    windows, size = values, 1  # only those that are full
    for bit in f"{bars:b}"[1:]:
        windows = merge(windows[..., size:], windows[..., :-size], size, size)
        size *= 2
        if bit == "1":
            windows = merge(windows[..., 1:], values[..., :-size], size, 1)
            size += 1
    result[..., bars - 1 :] = windows
    return result


def _written_by(loop: Callable[..., None], *given: Any) -> np.ndarray:
    """NumPy makes the result, which Numba would take longer to compile, and to return."""
    result = np.empty(len(given[0]))
    _compiled(loop)(result, *given)
    return result


@cache
def _compiled(loop: Callable[..., None]) -> Callable[..., None]:
    """On first use, so that reading settings does not import Numba."""
    from rllib_masked_trading.compiled import compiled

    return compiled(allocates=False)(loop)


def _log(result: np.ndarray, values: np.ndarray, plus_one: bool) -> None:
    for t in range(len(values)):
        result[t] = math.log1p(values[t]) if plus_one else math.log(values[t])


def _ratio(result: np.ndarray, top: np.ndarray, bottom: np.ndarray, otherwise: float) -> None:
    for t in range(len(top)):
        result[t] = top[t] / bottom[t] if bottom[t] > 0 else otherwise


def _short_total(result: np.ndarray, values: np.ndarray, bars: int) -> None:
    """Newest first: saved policies depend on that order, to the last bit."""
    result[:] = 0
    for back in range(min(bars, len(values))):
        later = result[back:]
        for t in range(len(later)):
            later[t] += values[t]
