"""The value of holding each level, by dynamic programming on a small Markov chain.

Prices do not depend on what is held, so the chain is only of the market: C classes of cost, by Z
bins of the forecast's outlook. A is the number of levels.
"""

from typing import NamedTuple

import numpy as np

DISCOUNT = 0.999  # only so that a chain which falls into parts still has values
MAX_LOCK = 64  # bars; a longer minimum hold is planned for as one of this length
MAX_SWEEPS, TOLERANCE = 3000, 1e-4  # the latter is a share of a bar's gain


class Chain(NamedTuple):
    costs: np.ndarray  # [C, C]: the chance of each class at the next bar
    outlooks: np.ndarray  # [Z, Z]: the same of each bin

    def expected(self, values: np.ndarray) -> np.ndarray:
        """Of `values [..., C, Z, A]` at the next bar, discounted."""
        return DISCOUNT * np.einsum("cd,...dza->...cza", self.costs, self.outlooks @ values)


class Problem(NamedTuple):
    """The arguments of `later_values`."""

    chain: Chain
    gain: np.ndarray
    cost: np.ndarray
    locks: np.ndarray
    lock_bars: int


def transitions(now: np.ndarray, then: np.ndarray, count: int) -> np.ndarray:
    """`[count, count]`: how often each state led to each. One that never occurred stays."""
    counts = np.bincount(now * count + then, minlength=count**2).reshape(count, count)
    weights = counts + 1e-9 * np.eye(count)
    return weights / weights.sum(1, keepdims=True)


def later_values(
    chain: Chain, gain: np.ndarray, cost: np.ndarray, locks: np.ndarray, lock_bars: int
) -> np.ndarray:
    """`[C, Z, 2, A]`: what a level is worth from the next close on, if it was held, and if it was
    just traded to. Only differences within a state have a meaning.

    `gain [C, Z, A]` is a bar's, and `cost [C, A, A]` that of going from a level to another, or
    infinity. A trade to a level that `locks [A]` must be held for `lock_bars`, or n. With k of
    them left, and s the market's state:

        V₀(s, l) = max(gain(s, l) + E V₀(s′, l),
                       max over a ≠ l of gain(s, a) − cost(s, l, a) + E Vₙ₋₁(s′, a))
        Vₖ(s, l) = gain(s, l) + E Vₖ₋₁(s′, l)
    """
    cost = (cost + np.diag(np.full(gain.shape[2], np.inf)))[:, None]
    value = np.zeros((min(max(lock_bars, 1), MAX_LOCK), *gain.shape))
    for _ in range(MAX_SWEEPS):
        later = chain.expected(value)
        held, traded = later[0], np.where(locks, later[-1], later[0])
        free = np.maximum(gain + held, ((gain + traded)[:, :, None] - cost).max(3))
        before, value = value, np.concatenate([free[None], gain + later[:-1]])
        if np.ptp(value - before, (0, 3)).max() <= TOLERANCE * np.abs(gain).mean():
            break
    return np.stack([held, traded], 2) - held.max(2)[..., None, None]
