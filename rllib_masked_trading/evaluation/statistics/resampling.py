"""The stationary bootstrap.

It is ours because importing `arch`'s would add over a second to every backtest, many times what the
resampling takes (`benchmarks/bootstrap.py`). The tests hold it to the same draws as `arch`'s.
"""

import math

import numpy as np


def resample(count: int, block: int, random: np.random.Generator) -> np.ndarray:
    """`[count]` indices in runs whose mean length is `block` (Politis and Romano 1994).

    With probability 1 / block, i[t] is drawn anew; otherwise it is (i[t − 1] + 1) mod count.
    """
    jumps, place = random.integers(count, size=count), np.arange(count)
    start = np.maximum.accumulate(place * (random.random(count) <= 1 / block))
    return (jumps[start] + place - start) % count


def block_length(series: np.ndarray) -> float:
    """The best mean length (Politis and White 2004; Patton, Politis and White 2009), or 0 for a
    series that never varies.

    For `[n]` values with autocovariances R, it is (n (Σ w |k| R(k) / Σ w R(k))²)^(1/3) over lags k
    of both signs, where w is the flat-top window. It is at most min(3 √n, n / 3).
    """
    n, x = len(series), series - series.mean()
    run = max(5, int(math.log10(n)))
    lags = np.arange(math.ceil(math.sqrt(n)) + run + 1)
    products = np.array([x[lag:] @ x[: n - lag] for lag in lags])
    with np.errstate(all="ignore"):
        scales = np.sqrt([(x[k:] @ x[k:]) * (x[:-k] @ x[:-k]) for k in lags + 1])
        small = np.abs(products) / scales < 2 * math.sqrt(math.log10(n) / n)
        # The lag window is twice as wide as it takes for a run of correlations to be small.
        quiet = [lag for lag in lags[:-run] if small[lag : lag + run].all()]
        width = min(2 * max(quiet[0], 1), lags[-1]) if quiet else lags[-1]
        weighted = np.clip(2 - 2 * lags / width, 0, 1) * products * np.where(lags, 2, 1)
        best = (n * (weighted @ lags / weighted.sum()) ** 2) ** (1 / 3)
    return 0 if math.isnan(best) else float(min(best, math.ceil(min(3 * math.sqrt(n), n / 3))))
