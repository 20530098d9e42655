"""Splits and dividends that a file shows in a column other than an adjusted close.

A step is the log of what one share became between a bar and the one before: log 2 for a 2-for-1.
Vendors differ in what such a column means, and in whether their prices already allow for it, so
each reading is held against the prices.
"""

import re
from collections.abc import Iterator

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.corporate_actions import SMALLEST_SPLIT
from rllib_masked_trading.data.reading.columns.vendors import FACTORS, PREVIOUS_CLOSES, RETURNS
from rllib_masked_trading.data.reading.formats.cells import Column, numbers
from rllib_masked_trading.errors import UserError

HEADINGS = (*PREVIOUS_CLOSES, *FACTORS, *RETURNS)  # the most telling first
ROUNDING = 1e-3  # how far a previous close may be from the last close, and be the same
DOUBT = 9  # squared deviations by which a factor's unusual reading must fit better than its usual
_TERMS = re.compile(r"(\d+\.?\d*) ?(?::|/|-?for-?) ?([1-9]\d*\.?\d*)")


def read(column: Column, mark: str) -> np.ndarray:
    """Numbers, or terms such as 2:1. A column of other words shows nothing."""
    try:
        return numbers(column, mark)
    except UserError:
        texts, which = column.distinct()
        terms = (_TERMS.fullmatch(text) for text in texts)
        return np.array([float(t[1]) / float(t[2]) if t else np.nan for t in terms])[which]


def shown_steps(
    key: str, values: np.ndarray, time: np.ndarray, opens: np.ndarray, close: np.ndarray
) -> np.ndarray:
    """[bars - 1], of one symbol: the steps that the column headed `key` shows."""
    gaps = np.log(close[:-1] / opens[1:])
    with np.errstate(all="ignore"):
        if key in FACTORS:
            return _of_a_factor(values, gaps, FACTORS[key])
        readings = [np.log(close[:-1] / each[1:]) for each in _previous(key, values, close)]
    steps = max(readings, key=lambda steps: np.count_nonzero(np.abs(steps) < ROUNDING))
    return _of_previous_closes(steps, gaps, time, key in PREVIOUS_CLOSES)


def _previous(key: str, values: np.ndarray, close: np.ndarray) -> Iterator[np.ndarray]:
    """The previous closes that the column may mean."""
    if key in PREVIOUS_CLOSES:
        yield values
    else:
        yield from (close / (1 + values), close / (1 + values / 100), close / np.exp(values))
        yield close - values


def _of_previous_closes(
    steps: np.ndarray, gaps: np.ndarray, time: np.ndarray, named: bool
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
    return np.where(sound & (large | follows), steps, 0.0)


def _of_a_factor(values: np.ndarray, gaps: np.ndarray, usual: str) -> np.ndarray:
    logs = np.log(values)
    once, running = (np.nan_to_num(x, posinf=0, neginf=0) for x in (logs[1:], np.diff(logs)))
    readings = {
        "applied": np.zeros(len(gaps)),
        "ratio": once,
        "inverse ratio": -once,
        "multiplier": running,
        "divisor": -running,
    }
    variance = max(float(np.quantile(gaps**2, 0.68, method="lower")), 0.005**2)
    variance = min(variance, 0.03**2)  # a short file may have little but its jump
    misfit = {
        name: ((gaps - steps) ** 2).sum() / variance + DOUBT * (name != usual)
        for name, steps in readings.items()
        # A column that changes on most bars is a signal of the user's own.
        if np.count_nonzero(steps) <= max(len(gaps) / 3, 2)
    }
    return readings[min(misfit, key=misfit.__getitem__)]
