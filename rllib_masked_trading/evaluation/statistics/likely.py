"""What results a test period made likely for a later stretch of bars."""

import numpy as np

from rllib_masked_trading.evaluation.statistics.resampling import block_length, resample

DRAWS, TAIL = 2000, 0.005  # on each side
FEWEST, MOST = 20, 10_000  # returns of the test period; of more, the latest are used


def likely_ranges(tested: np.ndarray, live: np.ndarray) -> dict[str, dict[str, float]]:
    """For each figure of the latest `live` returns, the range that holds 99 in 100 such stretches.

    Each is drawn in blocks from a redrawn test period, since that is a sample too.
    """
    tested = tested[-MOST:]
    live = live[-len(tested) :]
    if len(tested) < FEWEST or not len(live):
        return {}
    size, random = len(tested), np.random.default_rng(0)
    # Calm and wild spells last, even where returns themselves are uncorrelated.
    block = max(1, round(max(block_length(tested), block_length(np.abs(tested)))))
    draws = [
        _figures(tested[resample(size, block, random)[resample(size, block, random)[: len(live)]]])
        for _ in range(DRAWS)
    ]
    ranges = {}
    for key, value in _figures(live).items():
        low, high = np.quantile([draw[key] for draw in draws], [TAIL, 1 - TAIL]).tolist()
        low = 0.0 if key == "max_drawdown" else low
        inside = low - 1e-12 <= value <= high + 1e-12
        ranges[key] = {
            "live": value,
            "low": low,
            "high": high,
            "is_likely": inside,
            "bars": len(live),
        }
    return ranges


def _figures(returns: np.ndarray) -> dict[str, float]:
    equity = np.cumprod(np.append(1, 1 + returns))
    figures = {"total_return": float(equity[-1] - 1)}
    figures["max_drawdown"] = float((1 - equity / np.maximum.accumulate(equity)).max())
    return figures | ({"volatility": float(returns.std())} if len(returns) >= FEWEST else {})
