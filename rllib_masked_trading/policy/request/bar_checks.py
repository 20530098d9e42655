"""The checks and the stand-ins for absent prices of `load_bars`, for one window of live bars."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import PRICES, iso_time
from rllib_masked_trading.data.reading.cleaning.validation import PRICE_RANGE, ROUNDING

FIELDS = (*PRICES, "volume")
OPEN, HIGH, LOW, CLOSE, VOLUME = range(len(FIELDS))
SOUND, UNORDERED, UNUSABLE, OUTSIDE = range(4)


@compiled
def check_bars(
    time: np.ndarray,
    values: np.ndarray,
    optional: np.ndarray,
    lookback: int,
    any_sign: bool,
    tolerant: bool,
    flatten_if_outside: bool,
    flatten: bool,
) -> tuple[int, int, int]:
    """Complete `values` in place. Returns the first fault, with its column and row."""
    count = len(time)
    for t in range(1, count):
        if time[t] <= time[t - 1]:
            return UNORDERED, 0, t
    opens, high, low, close = values[OPEN], values[HIGH], values[LOW], values[CLOSE]
    for column in (CLOSE, OPEN, HIGH, LOW, VOLUME):
        absent = optional[column] and np.isnan(values[column]).all()
        for t in range(count):
            if absent:
                ends = opens[t], close[t]
                values[column, t] = (close[t], max(ends), min(ends), close[t], 0.0)[column]
            value = abs(values[column, t]) if any_sign else values[column, t]
            may_be_zero = any_sign or column == VOLUME
            if not (PRICE_RANGE[0] < value < PRICE_RANGE[1] or (may_be_zero and value == 0)):
                return UNUSABLE, column, t
    for column in range(VOLUME + 1, len(values)):
        for t in range(max(count - lookback, 0), count):  # earlier, an indicator may be warming up
            if not abs(values[column, t]) < PRICE_RANGE[1]:
                return UNUSABLE, column, t
    for t in range(0 if any_sign else count):
        for column in (CLOSE, OPEN):
            if not low[t] * (1 - ROUNDING) <= values[column, t] <= high[t] * (1 + ROUNDING):
                if not tolerant:
                    return OUTSIDE, column, t
                flatten |= flatten_if_outside
        high[t], low[t] = max(high[t], opens[t], close[t]), min(low[t], opens[t], close[t])
    if flatten or any_sign:
        for t in range(count):
            opens[t] = high[t] = low[t] = close[t]
    return SOUND, 0, 0


def describe(fault: int, column: int, times: np.ndarray, bar: np.ndarray) -> str:
    if fault == UNORDERED:
        relation = "repeats" if times[0] == times[1] else "is earlier than"
        return f"{iso_time(times[1])} {relation} the time before it; send bars once, oldest first"
    if fault == OUTSIDE:
        return (
            f"{bar[column]:.10g} is outside its bar, low {bar[LOW]:.10g} to high {bar[HIGH]:.10g}"
        )
    wanted = "positive" if column < VOLUME else "0 or more" if column == VOLUME else "a number"
    found = "is missing or NaN" if np.isnan(bar[column]) else f"is {bar[column]:.10g}"
    return f"{found}; it must be {wanted}, and under {PRICE_RANGE[1]:g} in size"
