"""How much of a sweep's best result is the luck of having tried many."""

import itertools
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from rllib_masked_trading.evaluation.statistics.curve import sharpe_per_bar

_NORMAL = NormalDist()
BLOCKS = 16

# From the count, the sum and the sum of squares of a trial's returns.
Score = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def expected_best_sharpe(variance: float, tries: int) -> float:
    """The best Sharpe ratio to expect from so many tries with no skill and this variance."""
    if tries < 2:
        return 0.0
    low, high = _NORMAL.inv_cdf(1 - 1 / tries), _NORMAL.inv_cdf(1 - 1 / (tries * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * low + np.euler_gamma * high)


def probabilistic_sharpe(
    sharpe: float, threshold: float, count: int, skew: float, kurtosis: float
) -> float:
    """The confidence that the true Sharpe ratio is above `threshold`.

    Both ratios are per bar, and `kurtosis` is raw: 3 for normal returns.
    """
    variance = max(1 - skew * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1e-12)
    return _NORMAL.cdf((sharpe - threshold) * math.sqrt((count - 1) / variance))


def deflated_sharpe(returns: np.ndarray, winner: int, tries: int) -> tuple[float, float]:
    """Bailey and López de Prado's ratio for a column of `[bars, trials]`, and its threshold."""
    sharpes = np.array([sharpe_per_bar(column) for column in returns.T])
    # One trial, or PBT's copies of one, have no spread, yet chance alone gives a variance of 1 / T.
    variance = max(float(sharpes.var(ddof=1)) if len(sharpes) > 1 else 0, 1 / len(returns))
    threshold = expected_best_sharpe(variance, tries)
    best = returns[:, winner].astype(np.float64)
    if sharpes[winner] == 0:  # it never traded, and has no moments
        return 0.0, threshold
    standard = (best - best.mean()) / best.std()
    skew, kurtosis = float(np.mean(standard**3)), float(np.mean(standard**4))
    return probabilistic_sharpe(sharpes[winner], threshold, len(best), skew, kurtosis), threshold


def _sharpe(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return np.divide(total / count, spread, out=np.zeros(total.shape), where=spread > 1e-15)


def overfitting_probability(
    returns: np.ndarray, blocks: int = BLOCKS, score: Score = _sharpe
) -> float | None:
    """How often the best trial on half of the blocks is no better than the median on the rest.

    Taken over every way to halve them. `returns` is `[bars, trials]`. None if there are too few
    bars, or no two trials that differ.
    """
    blocks = min(blocks, len(returns) // 2 * 2)
    if blocks < 2 or (returns == returns[:, :1]).all():
        return None
    parts = np.array_split(returns, blocks)
    sums = [
        np.array([[len(part)] for part in parts]),
        np.array([part.sum(axis=0, dtype=np.float64) for part in parts]),
        np.array([np.square(part, dtype=np.float64).sum(axis=0) for part in parts]),
    ]
    halves = list(itertools.combinations(range(blocks), blocks // 2))
    inside = np.zeros((len(halves), blocks))
    np.put_along_axis(inside, np.array(halves), 1, axis=1)
    chosen = score(*(inside @ values for values in sums)).argmax(axis=1)
    later = score(*((1 - inside) @ values for values in sums))
    own = np.take_along_axis(later, chosen[:, None], axis=1)
    rank = (later < own).sum(axis=1) + ((later == own).sum(axis=1) + 1) / 2
    return float(np.mean(rank / (returns.shape[1] + 1) <= 0.5))
