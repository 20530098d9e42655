"""A book's predicted variance, from its names' last returns. Scalar Python, like the ledger.

With r the n returns of each name, and w its weight:

    (1 − SHRINKAGE) × Σ over times (Σ over names w × r / √n)²
    + SHRINKAGE × Σ over names w² × mean r²

That is the sample covariance, shrunk toward its diagonal, but no matrix is made: the inner sums are
kept in `past [slots, 2]`, so a name joins or leaves in n steps whatever the size of the book. Each
column holds one of two parts of the book.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.records import Total

SHRINKAGE = 0.05  # so that no hedge looks perfect, as some must with more names than returns

Amounts = tuple[float, float]  # of a name, in the first part and in the second


@inlined
def clear_variance(total: Total, past: np.ndarray) -> None:
    total.variance_first = total.variance_second = total.covariance = 0.0
    for slot in range(len(past)):
        past[slot, 0] = past[slot, 1] = 0.0


@inlined
def count_variance(
    total: Total,
    past: np.ndarray,
    returns: np.ndarray,
    row: int,
    amount: float,
    part: int,
    times: int,
) -> None:
    """Add that much of the name whose latest bar is `row` to a part, or with `times` -1 take it
    out."""
    if amount == 0 or returns[row].count == 0:
        return
    own, none = (amount * (1 - part), amount * part), (0.0, 0.0)
    was, now = (none, own) if times > 0 else (own, none)
    shift_variance(total, past, returns, row, was, now)
    scale = times * amount / math.sqrt(returns[row].count)
    for earlier in range(row - returns[row].count + 1, row + 1):
        past[returns[earlier].slot, part] += scale * returns[earlier].value


@inlined
def shift_variance(
    total: Total, past: np.ndarray, returns: np.ndarray, row: int, was: Amounts, now: Amounts
) -> None:
    """Make `total` what it would be with other amounts of that name. `past` stays as it is."""
    count, with_first, with_second = returns[row].count, 0.0, 0.0
    for earlier in range(row - count + 1, row + 1):
        with_first += returns[earlier].value * past[returns[earlier].slot, 0]
        with_second += returns[earlier].value * past[returns[earlier].slot, 1]
    first, second, own = now[0] - was[0], now[1] - was[1], returns[row].variance
    shrunk = (1 - SHRINKAGE) / math.sqrt(max(count, 1))
    with_first, with_second = shrunk * with_first, shrunk * with_second
    total.variance_first += first * (2 * with_first + own * (first + 2 * SHRINKAGE * was[0]))
    total.variance_second += second * (2 * with_second + own * (second + 2 * SHRINKAGE * was[1]))
    total.covariance += first * with_second + second * with_first
    total.covariance += (1 - SHRINKAGE) * own * first * second


@inlined
def variance_of(total: Total, first: float, second: float) -> float:
    """Of the two parts together, each multiplied by so much."""
    own = first * first * total.variance_first + second * second * total.variance_second
    return own + 2 * first * second * total.covariance


@inlined
def covariance_with(past: np.ndarray, returns: np.ndarray, row: int, amount: float) -> float:
    """Of a unit of that name with the first part, which holds `amount` of it."""
    count, together = returns[row].count, 0.0
    for earlier in range(row - count + 1, row + 1):
        together += returns[earlier].value * past[returns[earlier].slot, 0]
    together /= math.sqrt(max(count, 1))
    return (1 - SHRINKAGE) * together + SHRINKAGE * amount * returns[row].variance
