"""A future's returns, from the points that its adjusted close gains and its contract's price."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import PRICES, Bars, iso_time, within_symbol
from rllib_masked_trading.errors import UserError

ROUNDING = 1e-13  # of the prices in a difference
SMALLEST_ROLL = 1e-4  # as a share of the price, where only a gap shows it


def roll_gaps(bars: Bars) -> np.ndarray:
    """`[bars]`: by how much the close falls to the next bar without any loss. At a roll that is the
    old contract's price less the new one's."""
    gaps, close = np.zeros(len(bars)), bars.unrolled.close
    if bars.futures:
        adjusted = bars.futures.adj_close
        gaps[:-1] = (np.diff(adjusted) - np.diff(close)) * within_symbol(bars.offsets)
        gaps *= bars.is_future & (np.abs(gaps) > ROUNDING * (np.abs(adjusted) + close))
    return gaps


def find_rolls(bars: Bars) -> np.ndarray:
    """bool `[bars]`: those of a new contract. Where none is named, a gap stands for one."""
    if not bars.futures:
        return bars.rolls
    gapped = np.roll(np.abs(roll_gaps(bars)) > SMALLEST_ROLL * bars.unrolled.close, 1)
    return bars.rolls | (gapped & (bars.futures.contract == 0))


def continuous(bars: Bars) -> Bars:
    """From the prices of the contracts held: the same, scaled so that each bar's return is its
    points over the last close. They stay positive, and no roll moves them.

    A symbol's first prices stay as they are, so no later roll changes a bar.
    """
    gaps = roll_gaps(bars)
    if not gaps.any():
        return bars
    steps = np.append(1, 1 + gaps[:-1] / bars.close[1:])
    for row in np.flatnonzero((steps[1:] <= 0) | (gaps >= bars.close)[:-1])[:1] + 1:
        symbol = bars.symbol_at(row)
        raise UserError(
            f"at {iso_time(bars.time[row])} the adj_close of {symbol or 'a future'} moves by "
            f"{bars.close[row] - bars.close[row - 1] + gaps[row - 1]:g}, which is more than its "
            "whole price. It must be back-adjusted by differences, in the units of the close"
        )
    factor = np.concatenate([np.cumprod(own) for own in np.split(steps, bars.offsets[1:-1])])
    held = {name: getattr(bars, name) for name in PRICES}
    return replace(bars, **{name: prices * factor for name, prices in held.items()}, held=held)
