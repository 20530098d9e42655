"""How often `compare` tells two policies apart: `python -m benchmarks.comparisons`.

The market has a drift, fat tails and clusters of volatility. Each policy holds a random level for
10 bars on average, so the two are equally good until the second is given some skill.
"""

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.statistics import paired

LEVELS = (-0.5, 0, 0.5, 1)


def markets(bars: int, count: int, random: np.random.Generator) -> np.ndarray:
    """[count, bars] returns of a GARCH(1, 1) whose shocks are Student's t with 5 degrees."""
    shocks, variance = random.standard_t(5, (bars, count)) * 0.6**0.5, np.ones(count)
    for shock in shocks:
        shock *= np.sqrt(variance)
        variance = 0.02 + 0.08 * shock**2 + 0.9 * variance
    return np.clip(0.0004 + 0.01 * shocks.T, -0.5, 0.5)


def levels(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    since = np.maximum.accumulate(np.arange(shape[1]) * (random.random(shape) < 0.1), axis=1)
    return np.take_along_axis(random.choice(LEVELS, shape), since, axis=1)


def share_told_apart(bars: int, count: int, skill: float = 0) -> float:
    """The second policy knows the sign of a share `skill` of the returns."""
    random, time = np.random.default_rng(0), np.arange(bars + 1) * DAY
    market = markets(bars, count, random)
    first, second = levels(market.shape, random), levels(market.shape, random)
    second = np.where(random.random(market.shape) < skill, np.sign(market), second)
    alarms = 0
    for pair in zip(first * market, second * market, strict=True):
        found = paired.differences(*(Curve(time, np.cumprod(np.append(1, 1 + r))) for r in pair))
        alarms += bool(found and found["sharpe"].p <= paired.LEVEL)
    return alarms / count


if __name__ == "__main__":
    print("| shared bars | equal | knows 5% of the signs |")
    for bars in (30, 250, 750, 5000):
        shares = (share_told_apart(bars, 5000, skill) for skill in (0, 0.05))
        print(f"| {bars} |", *(f"{share:.1%} |" for share in shares))
