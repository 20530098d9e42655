"""The forecasts that a sceptic would try before reinforcement learning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import MAX_BARS
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.baselines.equal_weight import membership
from rllib_masked_trading.market.guide import forecast as fitting
from rllib_masked_trading.market.guide.forecast import (
    MAX_ROWS,
    lagged_sum,
    sample,
    sample_rows,
    windows,
)

HORIZONS = (1, 4, 16)  # bars, of the regression
PENALTIES = tuple(10.0**power for power in range(-4, 3))  # for each row
LOOKBACKS = (5, 21, 63, 126, 252)  # bars, of the trend
MIN_ROWS = 30
# Beyond these, a fit takes a sample of the rows, and the trees take the window's latest bars.
MAX_NUMBERS, MAX_TREE_NUMBERS, MAX_TREE_INPUTS = 8_000_000, 1_200_000, 16


@dataclass(frozen=True)
class Inputs:
    """What forecasts are made from. In a neutral book, all is relative to the other names."""

    scenario: Scenario
    own_features: np.ndarray  # [bars, width], as the policy sees them
    window: int
    neutral: bool

    @cached_property
    def features(self) -> np.ndarray:
        features = self.own_features.copy() if self.neutral else self.own_features
        for column in features.T if self.neutral else ():
            column[:] = self.relative(column)
        return features

    @cached_property
    def _closes(self) -> np.ndarray:
        """For each bar, a number that it shares with the others of its time."""
        return np.unique(self.scenario.bars.time, return_inverse=True)[1]

    def relative(self, values: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The `values` of some `rows`, less their mean over the members at each close."""
        close, counts = self._closes[rows], membership(self.scenario)[rows] & ~np.isnan(values)
        total = np.bincount(close, np.where(counts, values, 0))
        return values - (total / np.maximum(np.bincount(close, counts), 1))[close]

    def by_risk(self, returns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Futures differ a hundredfold in size, so theirs are those of a position at level 1."""
        if not self.scenario.bars.futures:
            return returns
        return returns * self.scenario.term("level_weight", rows)

    def returns(
        self, periods: np.ndarray, horizon: int, most: int = MAX_BARS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and the returns that an order at each would have met. None leaves the period."""
        rows, opens = sample_rows(periods, horizon, most), self.scenario.bars.open
        return rows, opens[rows + 1 + horizon] / opens[rows + 1] - 1

    def examples(
        self, periods: np.ndarray, horizon: int, lags: int, numbers: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Windows of about `numbers` in all, and the returns that followed, less their outliers."""
        rows, y = self.returns(periods, horizon, MAX_BARS if self.neutral else MAX_ROWS)
        inputs = lags * self.features.shape[1]
        if not len(rows):
            return np.zeros((0, inputs), np.float32), y
        y = self.by_risk(y, rows)
        y = self.relative(y, rows) if self.neutral else y
        y = y.clip(y.mean() - fitting.OUTLIER * y.std(), y.mean() + fitting.OUTLIER * y.std())
        kept = sample(len(rows), numbers // max(inputs, 12))
        return windows(self.features, rows[kept], lags), y[kept]

    def lags(self, most_inputs: int) -> int:
        return min(self.window, max(most_inputs // max(self.features.shape[1], 1), 1))


class Forecast(NamedTuple):
    predict: Callable[[Inputs, np.ndarray], np.ndarray]  # at those rows, in any unit
    settings: dict[str, float]


def ridges(inputs: Inputs, train: np.ndarray, check: np.ndarray) -> Iterator[Forecast]:
    """For each horizon that both periods have room for: with the penalty that predicts `check`
    best, on the whole window or on its last bar."""
    lags, width = inputs.lags(fitting.MAX_INPUTS), inputs.features.shape[1]
    for horizon in HORIZONS:
        x, y = inputs.examples(train, horizon, lags, MAX_NUMBERS)
        later_x, later_y = inputs.examples(check, horizon, lags, MAX_NUMBERS)
        if len(y) < MIN_ROWS or not len(later_y):
            return
        centre = x.mean(0, np.float64).astype(np.float32)
        gram, moments = _moments(x, y - y.mean(), centre)
        later_gram, later_moments = _moments(later_x, later_y - y.mean(), centre)
        weights: np.ndarray = np.zeros((len(gram), 2, len(PENALTIES)))
        for i, used in enumerate((slice(len(gram) - width, None), slice(None))):
            variances, axes = np.linalg.eigh(gram[used, used])
            along = axes.T @ moments[used]
            weights[used, i] = axes @ (along[:, None] / (variances[:, None] + PENALTIES))
        weights = weights.reshape(len(gram), 2 * len(PENALTIES))
        best = int(((later_gram @ weights - 2 * later_moments[:, None]) * weights).sum(0).argmin())
        whole, penalty = divmod(best, len(PENALTIES))
        own = weights[:, best]
        yield Forecast(
            partial(_linear, own.reshape(lags, width), y.mean() - centre @ own),
            {"horizon": horizon, "penalty": PENALTIES[penalty], "window": lags if whole else 1},
        )


def _moments(x: np.ndarray, y: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """XᵀX / n and Xᵀy / n, once `x` is centred in place."""
    x -= centre
    return (x.T @ x).astype(np.float64) / len(y), x.T @ y.astype(np.float32) / len(y)


def _linear(weights: np.ndarray, intercept: float, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    first = max(rows.min(initial=len(inputs.features)) - len(weights), 0)
    stretch = inputs.features[first : max(rows.max(initial=0) + 1, first + len(weights))]
    return lagged_sum(stretch, weights)[rows - first] + intercept


def trees(inputs: Inputs, train: np.ndarray, check: np.ndarray) -> Iterator[Forecast]:
    """Of the next return: as many as predict `check` better. None on few bars."""
    lags = inputs.lags(MAX_TREE_INPUTS)
    if (
        len(inputs.returns(train, 1, fitting.MIN_TREE_ROWS)[0]) < fitting.MIN_TREE_ROWS
        or not inputs.features.shape[1]
    ):
        return
    x, y = inputs.examples(train, 1, lags, MAX_TREE_NUMBERS)
    later_x, later_y = inputs.examples(check, 1, lags, MAX_TREE_NUMBERS // 2)
    if len(later_y) and (unit := y.std()):  # the library's tolerances suit a variance of 1
        model = fitting.boosted_trees(x, y / unit, later_x, later_y / unit)
        yield Forecast(partial(_boosted, model, lags), {"trees": model.n_iter_, "window": lags})


def _boosted(model: Any, lags: int, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    return fitting.tree_forecast(model, inputs.features, rows, lags)


def trends(inputs: Inputs, train: np.ndarray, check: np.ndarray) -> Iterator[Forecast]:
    """The past return, over each lookback that some symbol's training period is twice as long as,
    and over the shortest. In a book of shares it is relative to the other names: momentum."""
    for lookback in LOOKBACKS:
        if lookback == LOOKBACKS[0] or 2 * lookback <= np.diff(train).max():
            yield Forecast(partial(_past_return, lookback), {"lookback": lookback})


def _past_return(lookback: int, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    bars = inputs.scenario.bars
    first = bars.offsets[np.searchsorted(bars.offsets, rows, "right") - 1]
    change = np.log(bars.close[rows] / bars.close[np.maximum(rows - lookback, first)])
    change[rows - lookback < first] = np.nan
    change = inputs.by_risk(change, rows)
    return np.nan_to_num(
        inputs.relative(change, rows) if compares_names(inputs.scenario) else change
    )


def compares_names(scenario: Scenario) -> bool:
    return bool(scenario.book and not scenario.bars.futures)
