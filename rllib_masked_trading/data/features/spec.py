"""What the policy sees of each bar.

Every value is computed afresh from a fixed number of earlier bars, never from a running sum, so a
server that holds only the last `lookback` bars gets bit for bit the observation of the backtest.
"""

import math
from collections.abc import Iterator
from typing import Self

import numba
import numpy as np
from pydantic import Field, model_validator

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.settings import MAX_WINDOW, SPAN, Feature, history
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

CLIP = 5.0  # standard deviations


class FeatureSpec(Section):
    """The features of a policy and their scaling. Built-in features come first, then columns."""

    features: list[Feature]
    columns: list[str]
    window: int = Field(ge=1, le=MAX_WINDOW)
    mean: list[float]
    scale: list[float]

    @model_validator(mode="after")
    def _one_scale_for_each_feature(self) -> Self:
        if not len(self.mean) == len(self.scale) == self.width or min(self.scale, default=1) <= 0:
            raise ValueError("each feature needs one mean and one positive scale")
        return self

    @property
    def width(self) -> int:
        """Features of one bar."""
        return len(self.features) + len(self.columns)

    @property
    def lookback(self) -> int:
        """Bars that one observation needs."""
        return history(self.features) + self.window

    @classmethod
    def unscaled(cls, features: list[Feature], columns: list[str], window: int) -> Self:
        width = len(features) + len(columns)
        return cls(
            features=features, columns=columns, window=window, mean=[0] * width, scale=[1] * width
        )

    def fit(self, bars: Bars, rows: np.ndarray) -> Self:
        """A copy that standardises each feature over `rows` (bool [bars])."""
        mean, scale = [], []
        for raw in self._raw(bars):
            values = raw[rows]
            centre, spread = float(values.mean()), float(values.std())
            mean.append(centre)
            scale.append(spread if spread > 1e-12 * abs(centre) else 1.0)  # else it is constant
        return self.model_copy(update={"mean": mean, "scale": scale})

    def compute(self, bars: Bars) -> np.ndarray:
        """float32 [bars, width], scaled and clipped. Rows without enough history are zero."""
        result = np.zeros((len(bars), self.width), np.float32)
        warm_up = history(self.features)
        for i, raw in enumerate(self._raw(bars)):
            _standardise(raw, self.mean[i], self.scale[i], bars.offsets, warm_up, result, i)
        return result

    def _raw(self, bars: Bars) -> Iterator[np.ndarray]:
        """One feature at a time, to bound memory. A symbol's warm-up rows are garbage."""
        for name in self.features:
            if name == "returns":
                yield _returns(bars.close)
            elif name == "volatility":
                yield _volatility(_returns(bars.close))
            elif name == "range":
                yield _range(bars.high, bars.low)
            else:
                yield _relative_volume(bars.volume)
        for column in self.columns:
            if column not in bars.columns:
                raise UserError(f"the bars have no column {column!r}, which is a feature; add it")
            yield np.asarray(bars.columns[column], np.float64)


@numba.njit(cache=True)
def _returns(close: np.ndarray) -> np.ndarray:
    result = np.zeros(len(close))
    for t in range(1, len(close)):
        result[t] = math.log(close[t] / close[t - 1])
    return result


@numba.njit(cache=True)
def _volatility(returns: np.ndarray) -> np.ndarray:
    result = np.zeros(len(returns))
    for t in range(SPAN, len(returns)):
        total = 0.0
        for back in range(SPAN):
            total += returns[t - back] * returns[t - back]
        result[t] = math.sqrt(total / SPAN)
    return result


@numba.njit(cache=True)
def _range(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    result = np.empty(len(high))
    for t in range(len(high)):
        result[t] = math.log(high[t] / low[t])
    return result


@numba.njit(cache=True)
def _relative_volume(volume: np.ndarray) -> np.ndarray:
    result = np.zeros(len(volume))
    for t in range(SPAN - 1, len(volume)):
        total = 0.0
        for back in range(SPAN):
            total += volume[t - back]
        if total > 0:
            result[t] = math.log1p(volume[t] / total * SPAN)
    return result


@numba.njit(cache=True)
def _standardise(
    raw: np.ndarray,
    mean: float,
    scale: float,
    offsets: np.ndarray,
    warm_up: int,
    out: np.ndarray,
    column: int,
) -> None:
    for symbol in range(len(offsets) - 1):
        for t in range(offsets[symbol] + warm_up, offsets[symbol + 1]):
            out[t, column] = min(max((raw[t] - mean) / scale, -CLIP), CLIP)
