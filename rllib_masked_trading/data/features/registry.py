"""The built-in features. To add one, write its formula here under `@feature`.

A formula's positional parameters name what it reads: fields of `Bars`, each float64 [bars], or
`clock`, the exchange's time at which each bar begins. Its keyword parameters are the user's, with
their defaults, which saved policies rely on. It returns a new float64 [bars], and need not mind
where a symbol starts: each one's first `history` rows are discarded.

Build it from `rolling` and plain arithmetic, never from a running sum. A server that holds only
the last few bars then gets the backtest's observation bit for bit. An exponential average takes a
`lookback`, which defaults to its `history`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.clock import weekday
from rllib_masked_trading.data.features.rolling import (
    earlier,
    fading_mean,
    highest,
    log,
    log1p,
    lowest,
    ratio,
    standard_score,
    total,
)

# Periods after which the weight that an average has left is under exp(-10).
WILDER, EMA = 10, 5

Compute = Callable[..., Array]


class Formula(NamedTuple):
    compute: Compute
    inputs: tuple[str, ...]
    defaults: Mapping[str, float]
    history: Callable[..., int]  # earlier bars that one value reads, given the parameters
    fewest: int  # the least that `bars` may be
    any_sign: bool  # whether closes may be 0 or negative, as a rate's are


FEATURES: dict[str, Formula] = {}


def feature(
    name: str, *, history: int | Callable[..., int], fewest: int = 1, any_sign: bool = False
) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        given = inspect.signature(compute).parameters.values()
        FEATURES[name] = Formula(
            compute,
            tuple(each.name for each in given if each.kind != each.KEYWORD_ONLY),
            {each.name: each.default for each in given if each.kind == each.KEYWORD_ONLY},
            history if callable(history) else lambda **_: history,
            fewest,
            any_sign,
        )
        return compute

    return register


def _changes(bars: int, **_: float) -> int:
    """The history of so many changes from one bar to the next."""
    return bars


def _values(bars: int, **_: float) -> int:
    return bars - 1


@feature("returns", history=_changes)
def log_return(close: Array, *, bars: int = 1) -> Array:
    return log(close / earlier(close, bars))


@feature("momentum", history=_changes)
def momentum(close: Array, *, bars: int = 20) -> Array:
    return log_return(close, bars=bars)


@feature("volatility", history=_changes)
def realised_volatility(close: Array, *, bars: int = 20) -> Array:
    returns = log_return(close)
    return np.sqrt(total(returns * returns, bars) / bars)


@feature("trend", history=_changes, fewest=2)
def trend(close: Array, *, bars: int = 252) -> Array:
    """The return in its own standard deviations, and so alike for calm and wild markets."""
    returns = log_return(close)
    return ratio(log_return(close, bars=bars), np.sqrt(total(returns * returns, bars)))


@feature("carry", history=_changes, fewest=2)
def carry(close: Array, contract_close: Array, *, bars: int = 252) -> Array:
    """The part of `trend` that came from rolling into cheaper contracts. A share has none."""
    returns, rolled = log_return(close), log_return(close / contract_close, bars=bars)
    return ratio(rolled, np.sqrt(total(returns * returns, bars)))


@feature("range", history=0)
def log_range(high: Array, low: Array) -> Array:
    return log(high / low)


@feature("volume", history=_values, fewest=2)
def relative_volume(volume: Array, *, bars: int = 20) -> Array:
    return log1p(ratio(volume, total(volume, bars)) * bars)


@feature("ma_distance", history=_values, fewest=2)
def distance_from_mean(close: Array, *, bars: int = 20) -> Array:
    return log(close / (total(close, bars) / bars))


@feature("ema_distance", history=lambda bars: EMA * bars, fewest=2)
def distance_from_fading_mean(close: Array, *, bars: int = 20, lookback: int = 0) -> Array:
    return log(close / _ema(close, bars, lookback + 1))


@feature("rsi", history=lambda bars: WILDER * bars, fewest=2, any_sign=True)
def relative_strength(close: Array, *, bars: int = 14, lookback: int = 0) -> Array:
    """Wilder, New Concepts in Technical Trading Systems (1978), as are `atr` and `adx`."""
    moves = close - earlier(close)
    gains, both = (fading_mean(x, 1 / bars, lookback) for x in (np.maximum(moves, 0), abs(moves)))
    return 100 * ratio(gains, both, 0.5)


@feature("macd_line", history=lambda fast, slow: EMA * slow)
def macd_line(close: Array, *, fast: int = 12, slow: int = 26, lookback: int = 0) -> Array:
    return (_ema(close, fast, lookback + 1) - _ema(close, slow, lookback + 1)) / close


@feature("macd", history=lambda fast, slow, signal: EMA * (slow + signal))
def macd_histogram(
    close: Array, *, fast: int = 12, slow: int = 26, signal: int = 9, lookback: int = 0
) -> Array:
    own = lookback * slow // (slow + signal)  # the rest goes to the signal line
    line = _ema(close, fast, own + 1) - _ema(close, slow, own + 1)
    return (line - _ema(line, signal, lookback - own + 1)) / close


@feature("bollinger", history=_values, fewest=2, any_sign=True)
def bollinger_position(close: Array, *, bars: int = 20, deviations: float = 2.0) -> Array:
    return 0.5 + standard_score(close, bars) / (2 * deviations)


@feature("atr", history=lambda bars: WILDER * bars)
def average_true_range(
    high: Array, low: Array, close: Array, *, bars: int = 14, lookback: int = 0
) -> Array:
    before = earlier(close)
    true_range = np.maximum(high, before) - np.minimum(low, before)
    return fading_mean(true_range, 1 / bars, lookback) / close


@feature("stochastic", history=lambda bars, smooth: bars + smooth - 2, any_sign=True)
def stochastic(high: Array, low: Array, close: Array, *, bars: int = 14, smooth: int = 1) -> Array:
    floor = lowest(low, bars)
    return total(ratio(close - floor, highest(high, bars) - floor, 0.5), smooth) * (100 / smooth)


@feature("adx", history=lambda bars: 2 * WILDER * bars, fewest=2, any_sign=True)
def directional_index(high: Array, low: Array, *, bars: int = 14, lookback: int = 0) -> Array:
    own = lookback // 2  # the rest goes to the average of the index
    up, down = high - earlier(high), earlier(low) - low
    rises = fading_mean(np.maximum(up, 0) * (up > down), 1 / bars, own)
    falls = fading_mean(np.maximum(down, 0) * (down > up), 1 / bars, own)
    return 100 * fading_mean(ratio(abs(rises - falls), rises + falls), 1 / bars, lookback - own + 1)


@feature("zscore", history=_values, fewest=2, any_sign=True)
def price_score(close: Array, *, bars: int = 20) -> Array:
    return standard_score(close, bars)


@feature("volume_zscore", history=_values, fewest=2, any_sign=True)
def volume_score(volume: Array, *, bars: int = 20) -> Array:
    return standard_score(volume, bars)


@feature("vwap_distance", history=_values)
def distance_from_vwap(
    high: Array, low: Array, close: Array, volume: Array, *, bars: int = 20
) -> Array:
    paid = total((high + low + close) / 3 * volume, bars)
    return log(ratio(close * total(volume, bars), paid, 1.0))


@feature("high_distance", history=_values)
def distance_from_high(high: Array, close: Array, *, bars: int = 20) -> Array:
    return log(close / highest(high, bars))


@feature("low_distance", history=_values)
def distance_from_low(low: Array, close: Array, *, bars: int = 20) -> Array:
    return log(close / lowest(low, bars))


@feature("gap", history=1)
def overnight_gap(open: Array, close: Array, clock: Array) -> Array:
    day = clock // DAY
    return log(np.where(day != earlier(day), open / earlier(close), 1.0))


@feature("time_of_day", history=0, any_sign=True)
def time_of_day(clock: Array) -> Array:
    return clock % DAY / DAY


@feature("day_of_week", history=0, any_sign=True)
def day_of_week(clock: Array) -> Array:
    return weekday(clock).astype(np.float64)


@feature("level", history=0, any_sign=True)
def level(close: Array) -> Array:
    return close.copy()


@feature("change", history=_changes, any_sign=True)
def change(close: Array, *, bars: int = 1) -> Array:
    return close - earlier(close, bars)


def _ema(values: Array, span: int, bars: int) -> Array:
    return fading_mean(values, 2 / (span + 1), bars)
