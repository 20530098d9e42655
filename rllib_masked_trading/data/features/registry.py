"""The built-in features. To add one, write its formula here under `@feature`.

A formula is a loop that Numba can compile. Its parameters name the fields of `Bars` that it reads,
each float64 [bars], and it returns float64 [bars]. It need not mind where a symbol starts: each
one's first `history` rows are discarded.

Compute every value afresh from its `history` earlier bars, never from a running sum. A server that
holds only the last few bars then gets the backtest's observation bit for bit.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator

SPAN = 20  # bars behind `volatility` and `volume`

Formula = Callable[..., np.ndarray]


class Feature(NamedTuple):
    formula: Formula
    inputs: tuple[str, ...]  # fields of `Bars`
    history: int  # earlier bars that one value reads


FEATURES: dict[str, Feature] = {}


def feature(name: str, *, history: int) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FEATURES[name] = Feature(formula, tuple(inspect.signature(formula).parameters), history)
        return formula

    return register


def history(names: Iterable[str]) -> int:
    """Earlier bars that these features of one bar read."""
    return max((FEATURES[name].history for name in names), default=0)


def _registered(name: str) -> str:
    if name not in FEATURES:
        raise ValueError(
            f"{name!r} is not one of the built-in features, {', '.join(FEATURES)}. A column of "
            "your own goes in data.columns"
        )
    return name


FeatureName = Annotated[str, AfterValidator(_registered)]


@feature("returns", history=1)
def log_return(close: np.ndarray) -> np.ndarray:
    result = np.zeros(len(close))
    for t in range(1, len(close)):
        result[t] = math.log(close[t] / close[t - 1])
    return result


@feature("volatility", history=SPAN)
def realised_volatility(close: np.ndarray) -> np.ndarray:
    returns, result = np.zeros(len(close)), np.zeros(len(close))
    for t in range(1, len(close)):
        returns[t] = math.log(close[t] / close[t - 1])
    for t in range(SPAN, len(close)):
        total = 0.0
        for back in range(SPAN):
            total += returns[t - back] * returns[t - back]
        result[t] = math.sqrt(total / SPAN)
    return result


@feature("range", history=0)
def log_range(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    result = np.empty(len(high))
    for t in range(len(high)):
        result[t] = math.log(high[t] / low[t])
    return result


@feature("volume", history=SPAN - 1)
def relative_volume(volume: np.ndarray) -> np.ndarray:
    result = np.zeros(len(volume))
    for t in range(SPAN - 1, len(volume)):
        total = 0.0
        for back in range(SPAN):
            total += volume[t - back]
        if total > 0:
            result[t] = math.log1p(volume[t] / total * SPAN)
    return result
