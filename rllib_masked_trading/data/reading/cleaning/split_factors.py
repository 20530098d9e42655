"""Splits and dividends that a file shows in a column other than an adjusted close.

A step is the log of what one share became between a bar and the one before: log 2 for a 2-for-1.
Vendors differ in what such a column means, and in whether their prices already allow for it, so
each reading is held against the prices.
"""

from collections.abc import Iterator

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.corporate_actions import NOISE, SMALLEST_SPLIT
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import RETURN
from rllib_masked_trading.data.reading.columns.vendors import FACTORS, PREVIOUS_CLOSES

ROUNDING = 1e-3  # how far a previous close may be from the last close, and be the same
DOUBT = 9  # squared deviations by which a factor's unusual reading must fit better than its usual


def shown_steps(rows: Rows, own: slice, key: str, close: np.ndarray, version: int) -> np.ndarray:
    """[bars - 1], of the symbol whose `close` was as traded: the steps that the column shows."""
    values, time = rows[key][own], rows["time"][own]
    opens = rows["open"][own] * close / rows["close"][own]
    gaps = np.log(close[:-1] / opens[1:])
    with np.errstate(all="ignore"):
        if key == RETURN:
            return _of_total_returns(np.log((1 + values[1:]) * close[:-1] / close[1:]), gaps, time)
        if key in FACTORS:
            return _of_a_factor(values, gaps, FACTORS[key])
        readings = [np.log(close[:-1] / each[1:]) for each in _previous(key, values, close)]
    steps = max(readings, key=lambda steps: np.count_nonzero(np.abs(steps) < ROUNDING))
    return _of_previous_closes(steps, gaps, time, key in PREVIOUS_CLOSES, version)


def _of_total_returns(steps: np.ndarray, gaps: np.ndarray, time: np.ndarray) -> np.ndarray:
    """After rows that were left out, a return is from another close than the last."""
    waits = np.diff(time)
    follows = waits <= max(1.5 * np.median(waits), 7 * DAY)
    splits = (np.abs(steps) >= np.log(SMALLEST_SPLIT)) & (np.abs(gaps - steps) < np.abs(gaps) / 2)
    return np.where((follows | splits) & (np.abs(steps) > NOISE) & np.isfinite(steps), steps, 0.0)


def dividend_steps(share: np.ndarray, gaps: np.ndarray, *, paid: bool) -> np.ndarray:
    """From each dividend as a share of the last close. `paid` is what is likelier beforehand: that
    the prices still fall by it."""
    steps = -np.log1p(-np.where((share > 0) & (share < 1), share, 0))
    return _likeliest({"paid": steps}, gaps, "paid" if paid else "applied", 1 / 2)


def _previous(key: str, values: np.ndarray, close: np.ndarray) -> Iterator[np.ndarray]:
    """The previous closes that the column may mean."""
    if key in PREVIOUS_CLOSES:
        yield values
    else:
        yield from (close / (1 + values), close / (1 + values / 100), close / np.exp(values))
        yield close - values


def _of_previous_closes(
    steps: np.ndarray, gaps: np.ndarray, time: np.ndarray, named: bool, version: int
) -> np.ndarray:
    """A real one is nearly always the last close, and else is lower or explains a jump."""
    differs = np.isfinite(steps) & (np.abs(steps) >= ROUNDING)
    large = np.abs(steps) >= np.log(SMALLEST_SPLIT)
    sound = differs & np.where(large, np.abs(gaps - steps) < np.abs(gaps), steps > 0)
    rare = differs.sum() <= max(np.isfinite(steps).sum() / 3, named)
    if not rare or sound.sum() < 0.8 * differs.sum():
        return np.zeros(len(steps))
    days = (time // DAY).astype("M8[D]")
    follows = np.busday_count(days[:-1], days[1:]) <= 1  # or it may be a missing row's close
    if version > 2 and (~follows & ~differs).sum() > 2 * (~follows & differs).sum():
        follows[:] = True  # its other gaps are holidays, or its bars are weeks
    return np.where(sound & (large | follows), steps, 0.0)


def _of_a_factor(values: np.ndarray, gaps: np.ndarray, usual: str) -> np.ndarray:
    logs = np.log(values)
    once, running = (np.nan_to_num(x, posinf=0, neginf=0) for x in (logs[1:], np.diff(logs)))
    readings = {"ratio": once, "inverse ratio": -once, "multiplier": running, "divisor": -running}
    return _likeliest(readings, gaps, usual, 1 / 3)


def _likeliest(
    readings: dict[str, np.ndarray], gaps: np.ndarray, usual: str, most: float
) -> np.ndarray:
    """A column that changes on over `most` of the bars is a signal of the user's own."""
    readings = {"applied": np.zeros(len(gaps))} | readings
    variance = max(float(np.quantile(gaps**2, 0.68, method="lower")), 0.005**2)
    variance = min(variance, 0.03**2)  # a short file may have little but its jump
    misfit = {
        name: ((gaps - steps) ** 2).sum() / variance + DOUBT * (name != usual)
        for name, steps in readings.items()
        if np.count_nonzero(steps) <= max(len(gaps) * most, 2)
    }
    return readings[min(misfit, key=misfit.__getitem__)]
