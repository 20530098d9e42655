"""Which features a policy sees of each bar, and how they are scaled."""

from collections.abc import Iterator
from functools import cache
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.features.registry import FEATURES, FeatureName, Formula, history
from rllib_masked_trading.data.settings import MAX_WINDOW
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

CLIP = 5.0  # standard deviations


class FeatureSpec(Section):
    """The features of a policy and their scaling. Built-in features come first, then columns."""

    features: list[FeatureName]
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
    def unscaled(cls, features: list[FeatureName], columns: list[str], window: int) -> Self:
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
            feature = FEATURES[name]
            yield _compiled(feature.formula)(*(getattr(bars, field) for field in feature.inputs))
        for column in self.columns:
            if column not in bars.columns:
                raise UserError(f"the bars have no column {column!r}, which is a feature; add it")
            yield np.asarray(bars.columns[column], np.float64)


@cache
def _compiled(formula: Formula) -> Formula:
    """Here, not in the registry, so that reading settings does not import Numba."""
    return compiled(formula)


@compiled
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
