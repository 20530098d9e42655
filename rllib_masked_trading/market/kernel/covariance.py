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
    scale, same, other = times * amount / math.sqrt(returns[row].count), 0.0, 0.0
    for earlier in range(row - returns[row].count + 1, row + 1):
        gain, slot = scale * returns[earlier].value, returns[earlier].slot
        same += gain * (2 * past[slot, part] + gain)
        other += gain * past[slot, 1 - part]
        past[slot, part] += gain
    added = (1 - SHRINKAGE) * same + SHRINKAGE * times * amount * amount * returns[row].variance
    total.variance_first += added * (1 - part)
    total.variance_second += added * part
    total.covariance += (1 - SHRINKAGE) * other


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
