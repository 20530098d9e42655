"""The risk that a guide plans for: as much of it as a policy could foresee."""

import numpy as np

from rllib_masked_trading.market.guide.forecast import OUTLIER, SKILL, t_statistic

MOST_CORRELATION = 0.95
HALVINGS = 30


def foreseeable(
    estimates: np.ndarray, rows: np.ndarray, returns: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """`[bars]`: each estimate of the variance, drawn toward their mean by a regression of the
    squared `returns [n]` on those at `rows [n]`. The rest of it is noise that no policy sees."""
    mean = estimates[rows].mean()
    apart, squares = estimates[rows] - mean, np.minimum(returns**2, OUTLIER**2 * returns.var())
    order, together = np.argsort(times, kind="stable"), apart * (squares - squares.mean())
    if t_statistic(together[order], times[order]) <= SKILL:
        return np.full(len(estimates), mean)
    return mean + min(together.sum() / (apart @ apart), 1) * (estimates - mean)


def share_risk(
    outlook: np.ndarray,
    times: np.ndarray,
    rows: np.ndarray,
    returns: np.ndarray,
    bounds: np.ndarray,
    aversion: float,
) -> None:
    """Split each name's variance in a book's `outlook [bars]` into its own part, and its
    covariance with the book that would be best at that time if trading were free.

    Any two names have the mean correlation ρ of the `returns` at `rows`. A weight w, within
    `bounds [2, bars]`, is then best at

        (forecast − aversion × ρ σ Σ σ w) / (aversion × (1 − ρ) σ²)

    and the sum is found by bisection. Were it that of the book as it stands, all names would
    answer the same excess at once, and overshoot.
    """
    moment, sigma = np.unique(times, return_inverse=True)[1], np.sqrt(outlook["variance"] + 1e-20)
    scores, names = returns / sigma[rows], np.bincount(moment[rows])
    pairs = (np.bincount(moment[rows], scores) ** 2).sum() - scores @ scores
    rho = np.clip(pairs / max(names @ (names - 1), 1) / np.mean(scores**2), 0, MOST_CORRELATION)
    wanted, bounds = outlook["forecast"] / (aversion * sigma), bounds * sigma
    low, high = (np.bincount(moment, bound) for bound in bounds)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        held = np.bincount(moment, ((wanted - rho * middle[moment]) / (1 - rho)).clip(*bounds))
        low, high = np.where(held > middle, middle, low), np.where(held > middle, high, middle)
    outlook["covariance"] = rho * sigma * low[moment]
    outlook["variance"] *= 1 - rho
