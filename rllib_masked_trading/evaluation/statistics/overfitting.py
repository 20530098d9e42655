"""How much of a sweep's best result is the luck of having tried many."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from rllib_masked_trading.evaluation.curve import sharpe_of_sums, sharpe_per_bar

_NORMAL = NormalDist()
BLOCKS = 16

BlockSums = list[list[float]]  # [3, blocks]: the count, the sum and the sum of squares of returns
TrialSums = Sequence[Sequence[BlockSums]]  # of each seed's scored checkpoints

# From the count, the sum and the sum of squares of a trial's returns.
Score = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def expected_best_sharpe(variance: float, tries: int) -> float:
    """The best Sharpe ratio to expect from so many tries with no skill and this variance.

    √variance × ((1 − γ) Φ⁻¹(1 − 1/N) + γ Φ⁻¹(1 − 1/(N e))), for N tries and Euler's γ.
    """
    if tries < 2:
        return 0.0
    low, high = _NORMAL.inv_cdf(1 - 1 / tries), _NORMAL.inv_cdf(1 - 1 / (tries * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * low + np.euler_gamma * high)


def probabilistic_sharpe(
    sharpe: float, threshold: float, count: int, skew: float, kurtosis: float
) -> float:
    """The confidence that the true Sharpe ratio is above `threshold`.

    Φ((SR − threshold) √(count − 1) / √(1 − skew × SR + (kurtosis − 1) / 4 × SR²))

    Both ratios are per bar, and `kurtosis` is raw: 3 for normal returns.
    """
    variance = max(1 - skew * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1e-12)
    return _NORMAL.cdf((sharpe - threshold) * math.sqrt((count - 1) / variance))


def deflated_sharpe(returns: np.ndarray, winner: int, tries: int) -> tuple[float, float]:
    """Bailey and López de Prado's ratio for a column of `[bars, trials]`, and its threshold.

    It is `probabilistic_sharpe` of that column, at the threshold `expected_best_sharpe(V, tries)`,
    where V = max(the variance of the columns' Sharpe ratios, 1 / bars).
    """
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


def block_sums(returns: np.ndarray, blocks: int = BLOCKS) -> BlockSums:
    """From `[bars]` returns r to `[3, blocks]`: Σ 1, Σ r and Σ r² in each block, ready for JSON."""
    parts = np.array_split(np.asarray(returns, np.float64), blocks)
    return [[float(np.sum(part**power)) for part in parts] for power in range(3)]


def overfitting_probability(
    trials: Sequence[TrialSums], score: Score = sharpe_of_sums
) -> float | None:
    """How often the winner on half of the blocks is no better than the median on the rest.

    For `[trials][seeds][checkpoints, 3, blocks]` sums, it is the mean over halves of
    1[rank < (trials + 1) / 2], where rank is the winner's on the other half, 1 being the worst.

    This is the cross-validation of Bailey, Borwein, López de Prado and Zhu, over every way to halve
    the blocks. Each half makes all of the sweep's choices again: a seed's best checkpoint, a
    trial's median seed, the best trial. A checkpoint chosen on all the blocks would do badly on
    one half wherever it did well on the other, and noise would score about 0.75 instead of 0.5.

    None if no two trials differ.
    """
    if all(trial == trials[0] for trial in trials):
        return None
    # Each is [halves, trials].
    inside, outside = np.stack([_median_seed(trial, score) for trial in trials], axis=2)
    own = np.take_along_axis(outside, inside.argmax(axis=1)[:, None], axis=1)
    rank = (outside < own).sum(axis=1) + ((outside == own).sum(axis=1) + 1) / 2
    # The very middle, of an odd number of trials, is as much above as below.
    return float(np.mean(np.sign((len(trials) + 1) / 2 - rank) + 1) / 2)


def _median_seed(trial: TrialSums, score: Score) -> np.ndarray:
    """[2, halves]: on each half, the score of what it chooses, and the same on the other half."""
    seeds = np.stack([_best_checkpoint(np.array(sums), score) for sums in trial])
    median = seeds[:, :1].argsort(axis=0)[[(len(trial) - 1) // 2]]
    return np.take_along_axis(seeds, median, axis=0)[0]


def _best_checkpoint(sums: np.ndarray, score: Score) -> np.ndarray:
    """From `[checkpoints, 3, blocks]` to `[2, halves]`, as above."""
    halves = _halves(sums.shape[2])
    scores = score(*(halves @ sums.transpose(1, 2, 0)))  # [halves, checkpoints]
    best = np.arange(len(halves)), scores.argmax(axis=1)
    return np.stack([scores[best], scores[::-1][best]])


@cache
def _halves(blocks: int) -> np.ndarray:
    """0 or 1 [halves, blocks]. Read backwards, the rows are their own complements."""
    return np.eye(blocks)[np.array([*itertools.combinations(range(blocks), blocks // 2)])].sum(1)
