"""A forecast of the return that an order meets, from what the policy sees.

It is a regression, on a few inputs or on all with a ridge penalty, plus boosted trees for whatever
that leaves. Each part must show its skill on times that it was not fitted on.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

FOLDS = 5
SKILL = 3.0  # the t-statistic that a part needs
PENALTIES = tuple(10.0**power for power in range(-3, 2))  # for each row
MAX_CHOSEN = 16  # inputs of the sparse regression
MAX_INPUTS = 1024  # the latest bars of the window that fit
MAX_NUMBERS = 24_000_000  # in the examples; beyond that, a sample of them
MAX_ROWS = 1_000_000  # that are looked at, where a sample will do
MIN_ROWS, MIN_TREE_ROWS, MAX_TREE_ROWS = 200, 5_000, 100_000
OUTLIER = 5.0  # standard deviations at which a return is clipped
BLOCK = 1 << 16  # rows whose windows are held at once


class Forecast(NamedTuple):
    weights: np.ndarray  # [lags, width], oldest bar first
    intercept: float
    trees: Any = None
    tree_unit: float = 0.0

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """float32 `[bars]`, from `features [bars, width]`."""
        values = lagged_sum(features, self.weights) + np.float32(self.intercept)
        if self.trees:
            rows, lags = np.arange(len(values)), len(self.weights)
            values += self.tree_unit * tree_forecast(self.trees, features, rows, lags)
        return values


def fit_forecast(
    features: np.ndarray, lags: int, rows: np.ndarray, returns: np.ndarray, times: np.ndarray
) -> Forecast | None:
    """Of `returns [n]`, from the `lags` bars of `features` that end at `rows [n]`. None if nothing
    predicts them. Rows of the same `times [n]` count as one piece of evidence."""
    width = features.shape[1]
    if len(rows) < MIN_ROWS or not width or not returns.std():
        return None
    lags = min(lags, max(MAX_INPUTS // width, 1))
    kept = sample(len(rows), MAX_NUMBERS // max(lags * width, 24))
    kept = kept[np.argsort(times[kept], kind="stable")]
    x, y, times = windows(features, rows[kept], lags), returns[kept], times[kept]
    y = y.clip(y.mean() - OUTLIER * y.std(), y.mean() + OUTLIER * y.std())
    centre, mean, unit = x.mean(0, dtype=np.float64), y.mean(), y.std()
    centred, y = x - centre.astype(np.float32), ((y - mean) / unit).astype(np.float32)

    weights = _regression(centred, y, times)
    left = y - centred @ weights.astype(np.float32)
    trees = _trees(x, left, times)
    if not (weights.any() or trees):
        return None
    # A drift that is only chance would tilt every position, so it must stand out to count.
    drift = mean - unit * centre @ weights
    drift *= 1 - 4 / max(t_statistic(left + drift / unit, times) ** 2, 4)
    return Forecast((unit * weights).reshape(lags, width), float(drift), trees, float(unit))


def _regression(x: np.ndarray, y: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The weights of the candidate that best predicts each stretch of time from the others, or
    zeros if it has no skill. `x [n, inputs]` and `y [n]` are centred, and in order of time."""
    folds = list(zip(np.array_split(x, FOLDS), np.array_split(y, FOLDS), strict=True))
    grams = np.array([a.T @ a for a, _ in folds], np.float64)
    sums = np.array([a.T @ b for a, b in folds], np.float64)
    gram, total, count = grams.sum(0), sums.sum(0), len(y)
    held_out = np.array(
        [
            list(_candidates(gram - own, total - part, count - count // FOLDS))
            for own, part in zip(grams, sums, strict=True)
        ]
    )  # [folds, candidates, inputs]
    errors = ((held_out @ grams - 2 * sums[:, None]) * held_out).sum((0, 2))
    best = int(errors.argmin())
    parts = zip(folds, held_out[:, best].astype(np.float32), strict=True)
    predicted = np.concatenate([a @ weights for (a, _), weights in parts])
    skilled = t_statistic(predicted * y, times) > SKILL
    return list(_candidates(gram, total, count))[best] * skilled


def _candidates(gram: np.ndarray, total: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """From XᵀX and Xᵀy of `count` rows, where y has a variance of 1."""
    yield _forward_selection(gram, total, count)
    variances, axes = np.linalg.eigh(gram)
    for penalty in PENALTIES:
        yield axes @ (axes.T @ total / (variances + penalty * count))


def _forward_selection(gram: np.ndarray, total: np.ndarray, count: int) -> np.ndarray:
    """Add the input that explains most, while that is more than the best of so many would by
    chance: the extended BIC of Chen and Chen (2008)."""
    chosen: list[int] = []
    left, unexplained = gram.copy(), total.copy()
    for _ in range(MAX_CHOSEN):
        gains = unexplained**2 / np.maximum(left.diagonal(), 1e-4 * count)
        best = int(gains.argmax())
        if gains[best] < math.log(count * len(gram)):
            break
        chosen.append(best)
        along = left[best] / left[best, best]
        unexplained -= along * unexplained[best]
        left -= np.outer(along, left[best])
    weights = np.zeros(len(gram))
    weights[chosen] = np.linalg.solve(gram[np.ix_(chosen, chosen)], total[chosen])
    return weights


def _trees(x: np.ndarray, y: np.ndarray, times: np.ndarray) -> Any:
    """Fitted on the first three quarters of the time. None unless they predict the last."""
    if len(y) < MIN_TREE_ROWS:
        return None
    early, late = np.split(kept := sample(len(y), MAX_TREE_ROWS), [3 * len(kept) // 4])
    trees = boosted_trees(x[early], y[early], x[late], y[late])
    with one_thread():
        predicted = trees.predict(x[late])
    agreement = (predicted - predicted.mean()) * y[late]
    return trees if t_statistic(agreement, times[late]) > SKILL else None


def boosted_trees(x: np.ndarray, y: np.ndarray, later_x: np.ndarray, later_y: np.ndarray) -> Any:
    """As many small ones as lower the squared error on the later examples."""
    from sklearn.ensemble import HistGradientBoostingRegressor  # a second to import

    trees = HistGradientBoostingRegressor(
        learning_rate=0.15,
        max_iter=200,
        max_leaf_nodes=8,
        min_samples_leaf=max(len(y) // 500, 20),
        max_bins=32,
        early_stopping=True,
        n_iter_no_change=5,
        random_state=0,
    )
    with one_thread():
        return trees.fit(x, y, X_val=later_x, y_val=later_y)


def tree_forecast(trees: Any, features: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
    """At each of `rows`, from its window."""
    values = np.empty(len(rows))
    with one_thread():
        for block in (slice(first, first + BLOCK) for first in range(0, len(rows), BLOCK)):
            values[block] = trees.predict(windows(features, rows[block], lags))
    return values


def one_thread() -> Any:
    """The trees' threads spin, and would slow every other trial on the machine."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "openmp")


def t_statistic(values: np.ndarray, times: np.ndarray) -> float:
    """mean / its standard error, over the sums of `values` at each of the sorted `times`."""
    starts = np.flatnonzero(np.diff(times, prepend=times[0] - 1))
    sums = np.add.reduceat(values.astype(np.float64), starts)
    return float(sums.mean() / (sums.std() or math.inf) * math.sqrt(len(sums)))


def windows(features: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
    """`[n, lags × width]`, oldest bar first."""
    taken = np.maximum(rows[:, None] + np.arange(1 - lags, 1), 0)
    return features.take(taken, 0).reshape(len(rows), -1)


def lagged_sum(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each bar's window times `weights [lags, width]`, with no copy of the windows."""
    total = np.zeros(len(features), np.float32)
    for lag, own in enumerate(weights[::-1].astype(np.float32)):
        if own.any():
            total[lag:] += features[: len(features) - lag] @ own
    return total


def sample_rows(periods: np.ndarray, horizon: int, most: int) -> np.ndarray:
    """The rows of `periods [symbols, 2]` that over `horizon` more follow, or `most` of them."""
    first, last = periods[periods[:, 0] >= 0].T
    ends = np.cumsum(np.maximum(last - horizon - first, 0))
    places = sample(int(ends[-1]) if len(ends) else 0, most)
    return places + (last - horizon - ends)[np.searchsorted(ends, places, "right")]


def sample(count: int, most: int) -> np.ndarray:
    """All of `range(count)`, or `most` of it, in order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))
