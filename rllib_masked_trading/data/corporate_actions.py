"""Splits and dividends, from how the adjusted close moves against the traded one.

Each follows from two neighbouring bars alone, so a live account finds what a backtest does,
unless a column of the source says otherwise.
"""

import math

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, Bars, within_symbol

SMALLEST_SPLIT = 1.19  # 6-for-5. A smaller change is paid in cash, unless it is
BONUSES = (11 / 10, 23 / 20)  # exactly one of these, which few dividends are as large as
FRACTIONS = tuple(new / old for old in range(2, 6) for new in range(old + 1, 13))
SAME_DAY_DIVIDEND = 0.03  # the largest, as a share of the price
NOISE = 1e-5  # of vendors' factors, which are kept in 32 bits
NEAR_A_RATIO = 1e-4
TOO_COARSE = 0.01  # rounding, to tell a bonus from a dividend
TICKS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)  # that vendors round adjusted closes to


def find_actions(bars: Bars) -> tuple[np.ndarray, np.ndarray]:
    """From each bar to its symbol's next: the new shares for one old, and the cash that one old
    share is paid. Together they are worth what the adjustment is."""
    close, adjusted = bars.traded["close"], bars.traded[ADJUSTED]
    factor = adjusted / close
    change = factor[1:] / factor[:-1]
    rows = np.flatnonzero(within_symbol(bars.offsets) & (np.abs(change - 1) > NOISE))
    rows = rows[np.abs(change[rows] - 1) > _noise(close, adjusted, rows)]
    change, noise = change[rows], _noise(close, adjusted, rows)
    ratio = np.ones(len(rows))
    for i in np.flatnonzero(np.maximum(change, 1 / change) >= SMALLEST_SPLIT):
        noise[i] = max(noise[i], NEAR_A_RATIO)
        ratio[i] = usual_ratio(change[i], noise[i])
    for bonus in BONUSES:
        ratio[(np.abs(change / bonus - 1) <= noise) & (noise < TOO_COARSE)] = bonus
    if bars.splits is not None:
        stated = bars.splits[rows + 1]
        ratio = np.where(np.isnan(stated), ratio, stated)
    paid = 1 - ratio / change
    split, dividend = np.ones(len(bars)), np.zeros(len(bars))
    split[rows], dividend[rows] = ratio, np.where(np.abs(paid) > noise, paid * close[rows], 0)
    return split, dividend


def _noise(close: np.ndarray, adjusted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far rounding alone could move the factor from each of `rows` to the next."""
    pairs, tick = np.stack([rows, rows + 1]), np.zeros(len(rows))
    for size in TICKS:
        ticks = adjusted[pairs] / size
        tick[(np.abs(ticks - ticks.round()) < 1e-6).all(0)] = size
    return NOISE + tick / 2 * (1 / adjusted[pairs] + 1 / close[pairs]).sum(0)


def usual_ratio(change: float, noise: float) -> float:
    """A usual ratio that is `change`, or that leaves a dividend over; or else `change` itself."""
    power = 1 if change > 1 else -1
    plain = (math.floor(change**power), math.ceil(change**power), 3 / 2)
    for ratio in (*plain, *FRACTIONS):
        if abs(ratio**power / change - 1) <= noise:
            return ratio**power
    with_dividend = (r**power for r in plain if 0 < 1 - r**power / change <= SAME_DAY_DIVIDEND)
    return max(with_dividend, default=change)
