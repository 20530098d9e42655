"""Which features a policy sees of each bar, and how they are scaled."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import Bars, Timing
from rllib_masked_trading.data.features.context import Join, join
from rllib_masked_trading.data.features.entries import MAX_WINDOW, Entries, Feature, read_features
from rllib_masked_trading.data.features.series import Calendar, Series, rows_behind
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

CLIP = 5.0  # standard deviations


class ContextSpec(Section):
    """A context series, as it was in training."""

    calendar: Calendar
    timing: Timing
    lookback: int = Field(ge=1)  # of its latest rows, enough for any observation in that data
    fields: list[str]  # that it really had
    steps: tuple[int, int]  # the shortest and the longest between its rows
    timezone: str = "UTC"  # of times that carry none
    outside_range: str = "error"


class FeatureSpec(Section):
    """The features of a policy and their scaling. Declared features come first, then columns."""

    features: Entries
    columns: list[str]
    window: int = Field(ge=1, le=MAX_WINDOW)
    mean: list[float]
    scale: list[float]
    least_bars: int = Field(0, ge=0)  # that the account needs, for its volatility
    # The rest are unset while every feature is one of the first release's.
    calendar: Calendar | None = None
    fields: list[str] | None = None  # that the training bars really had
    context: dict[str, ContextSpec] = Field(default={})
    # With a rank: each symbol's first bar, and its last if the others went on without it.
    universe: dict[str, tuple[int, int | None]] = Field(default={})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not len(self.mean) == len(self.scale) == self.width or min(self.scale, default=1) <= 0:
            raise ValueError("each feature needs one mean and one positive scale")
        for feature in self.declared:
            if feature.of and not (self.calendar and feature.of in self.context):
                raise ValueError(f"{feature.label} lacks its context")
            calendar = self._calendar(feature.of)
            if feature.interval and not (calendar and feature.interval in calendar.most_rows):
                raise ValueError(f"{feature.label} lacks its calendar")
        return self

    @cached_property
    def declared(self) -> list[Feature]:
        return read_features(self.features, self.columns)

    @property
    def labels(self) -> list[str]:
        return [*(feature.label for feature in self.declared), *self.columns]

    @property
    def width(self) -> int:
        """Features of one bar."""
        return len(self.features) + len(self.columns)

    @cached_property
    def lookback(self) -> int:
        """Bars that one decision needs."""
        return max(self.history() + self.window, self.least_bars)

    def history(self, of: str | None = None) -> int:
        """Earlier rows that the features of one bar read: of the traded bars, or `of` a context."""
        own = (feature for feature in self.declared if feature.of == of)
        return max((rows_behind(feature, self._calendar(of)) for feature in own), default=0)

    def joins(self, bars: Bars) -> dict[str, Join]:
        step = self.calendar.step if self.calendar else 0
        return {name: join(name, bars, step) for name in self.context}

    def lookbacks(self, bars: Bars) -> np.ndarray:
        """int64 [symbols]: the bars up to each one's first decision, which waits for contexts."""
        counts = np.full(len(bars.symbols), self.lookback)
        for name, joined in self.joins(bars).items():
            early = np.add.reduceat(joined.rows < self.history(name), bars.offsets[:-1], dtype=int)
            counts = np.maximum(counts, early + self.window)
        return counts

    def check_functions(self, bars: Bars) -> None:
        """Refuse one of the user's that looks ahead, or further back than it says."""
        series = self._series(bars, self.joins(bars))
        for feature in self.declared:
            if feature.is_function:
                series[feature.of].function(feature).check()

    def fit(self, bars: Bars, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """A copy that standardises each feature over `rows` (bool [bars]), and what it computes."""
        mean, scale, result = [], [], np.zeros((len(bars), self.width), np.float32)
        for i, raw in enumerate(self.raw(bars)):
            values = raw[rows]
            centre, spread = float(values.mean()), float(values.std())
            mean.append(centre)
            scale.append(spread if spread > 1e-12 * abs(centre) else 1.0)  # else it is constant
            _standardise(raw, centre, scale[i], bars.offsets, self.history(), result, i)
        return self.model_copy(update={"mean": mean, "scale": scale}), result

    def compute(self, bars: Bars) -> np.ndarray:
        """float32 [bars, width], scaled and clipped. Rows without enough history are zero."""
        result = np.zeros((len(bars), self.width), np.float32)
        warm_up = self.lookback - self.window
        for i, raw in enumerate(self.raw(bars)):
            _standardise(raw, self.mean[i], self.scale[i], bars.offsets, warm_up, result, i)
        return result

    def raw(self, bars: Bars) -> Iterator[np.ndarray]:
        """Unscaled, and NaN until known. One feature at a time, to bound memory."""
        joins = self.joins(bars)
        for joined in joins.values():
            joined.check_age(self.lookback - self.window)
        series = self._series(bars, joins)
        for feature in self.declared:
            values = series[feature.of].values(feature)
            yield joins[feature.of].of(values) if feature.of else values
        for column in self.columns:
            if column not in bars.columns:
                raise UserError(f"the bars have no column {column!r}, which is a feature; add it")
            yield np.asarray(bars.columns[column], np.float64)

    def _calendar(self, of: str | None) -> Calendar | None:
        return self.context[of].calendar if of else self.calendar

    def _series(self, bars: Bars, joins: dict[str, Join]) -> dict[str | None, Series]:
        series: dict[str | None, Series] = {None: Series(bars, self.calendar, self.columns)}
        for name, joined in joins.items():
            series[name] = Series(joined.context.bars, self._calendar(name))
        return series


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
            if not np.isnan(raw[t]):
                out[t, column] = min(max((raw[t] - mean) / scale, -CLIP), CLIP)
