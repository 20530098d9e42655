"""The baseline that can win: a ridge regression on the policy's own features.

It forecasts the return from the next open, and takes the legal level with the highest
    level × forecast − caution × level² / 2 − hurdle × |level − present level|,
with the forecast in units of its own size in training, and levels as shares of the largest.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.periods import decision_rows
from rllib_masked_trading.evaluation.backtest.engine import replay
from rllib_masked_trading.evaluation.backtest.run import (
    Backtest,
    data_of,
    features_of,
    relay,
    scenario_of,
)
from rllib_masked_trading.evaluation.backtest.scenario import Scenario, shortened
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.policy.decide.scoring import Perceptron
from rllib_masked_trading.policy.policy import Policy

HORIZONS = (1, 4, 16)  # bars
PENALTIES = tuple(10.0**power for power in range(-4, 3))  # for each row
HURDLES, CAUTIONS = (0.3, 0.0, 1.0, 2.0), (1.0, 0.0)  # horizons are compared at the first of each
MAX_INPUTS = 1024  # the latest bars of the window that fit
MAX_NUMBERS = 8_000_000  # in the rows of one period; beyond that, a sample of them
MIN_ROWS = 30
OUTLIER = 5.0  # standard deviations at which a return is clipped
SPARE = 0.2  # of the training period, to tune on if there is no validation period
TUNING_BARS, SLOW_TUNING_BARS = 100_000, 2_000  # the latter with a mask function
TUNING_STEPS = 2_000  # of a book


class Ridge(NamedTuple):
    weights: np.ndarray  # of the window's last features
    intercept: float
    horizon: int
    penalty: float
    hurdle: float = HURDLES[0]
    caution: float = CAUTIONS[0]

    def settings(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("horizon", "penalty", "hurdle", "caution")}

    def trader(self, policy: Policy, features: np.ndarray) -> Trader:
        """As a perceptron of the policy's observation, which every loop can already trade."""
        assert policy.manifest.features
        size, end = policy.manifest.network.observation_size, features.shape[1]
        end *= policy.manifest.features.window  # where the present level is observed
        levels = np.array(policy.positions) / policy.terms["leverage"][0]
        # Each of the forecast and the distances to the levels is two rectified halves.
        first = np.zeros((size, 1 + len(levels)))
        first[end - len(self.weights) : end, 0], first[end, 1:] = self.weights, 1
        bias = np.append(self.intercept, -levels)
        apart = -self.hurdle * np.eye(len(levels))
        layers = (
            *(np.hstack([first, -first]), np.append(bias, -bias)),
            *(np.vstack([levels, apart, -levels, apart]), -self.caution * levels**2 / 2),
        )
        weights = np.concatenate([layer.ravel() for layer in layers]).astype(np.float32)
        scorer = Perceptron(weights, np.array([size, 2 * len(bias), len(levels)]))
        return Trader.of(policy, features)._replace(scorer=scorer)


def run_ridge(
    backtest: Backtest, training_bars: Bars | None = None
) -> tuple[Backtest, list[Ridge]] | None:
    """Over the same bars, rules and costs, with a regression for each policy that traded.
    None if the `training_bars`, by default the backtest's own, lack their training dates."""
    bars, ridges = backtest.scenario.bars, []
    for policy in backtest.policies:
        if not (ridge := fit_ridge(policy, training_bars or bars)):
            return None
        ridges.append(ridge)
    traders = (
        ridge.trader(policy, features_of(policy, bars))
        for ridge, policy in zip(ridges, backtest.policies, strict=True)
    )
    scenario = _ungated(backtest.scenario)
    return Backtest(scenario, relay(scenario, backtest.policies, traders), "baseline"), ridges


def fit_ridge(policy: Policy, bars: Bars) -> Ridge | None:
    """Fitted on the policy's training dates. Its validation dates choose the penalty by squared
    error, and the rest by the Sharpe ratio of trading them."""
    spec, spans = policy.manifest.features, data_of(policy).periods
    assert spec
    lookbacks, (start, end) = spec.lookbacks(bars), spans["train"]
    train, check = (decision_rows(bars, spans[name], lookbacks) for name in ("train", "validation"))
    if check.max() < 0:
        cut = end - round(SPARE * (end - start))
        train, check = (decision_rows(bars, span, lookbacks) for span in ((start, cut), (cut, end)))
    features = features_of(policy, bars)
    lags = min(spec.window, max(MAX_INPUTS // max(spec.width, 1), 1))
    fitted = list(_regressions(bars, features, lags, train, check))
    if not fitted:
        return None
    scenario = _ungated(scenario_of(policy, bars, check))
    most = SLOW_TUNING_BARS if policy.rules.mask_function else TUNING_BARS
    scenario = shortened(scenario, most, TUNING_STEPS)

    def sharpe(ridge: Ridge) -> float:
        log = replay(scenario, ridge.trader(policy, features))
        return Backtest(scenario, log, "baseline").curve.sharpe

    best = max(fitted, key=sharpe)
    ways = product(HURDLES, CAUTIONS)
    return max((best._replace(hurdle=h, caution=c) for h, c in ways), key=sharpe)


def _regressions(
    bars: Bars, features: np.ndarray, lags: int, train: np.ndarray, check: np.ndarray
) -> Iterator[Ridge]:
    """The best for each horizon that both periods have room for."""
    for horizon in HORIZONS:
        x, y = _examples(bars, features, lags, train, horizon)
        later_x, later_y = _examples(bars, features, lags, check, horizon)
        if len(y) < MIN_ROWS or not len(later_y):
            return
        y = y.clip(y.mean() - OUTLIER * y.std(), y.mean() + OUTLIER * y.std())
        centre = x.mean(0)
        x -= centre
        variances, axes = np.linalg.eigh(x.T @ x / len(y))
        along = axes.T @ (x.T @ (y - y.mean())) / len(y)
        weights = axes @ (along[:, None] / (variances[:, None] + PENALTIES))  # [inputs, penalties]
        errors = (later_x - centre) @ weights + y.mean() - later_y[:, None]
        best = int((errors**2).mean(0).argmin())
        chosen = weights[:, best]
        size = np.sqrt(np.mean((x @ chosen + y.mean()) ** 2)) or 1.0
        intercept = float((y.mean() - centre @ chosen) / size)
        yield Ridge(chosen / size, intercept, horizon, PENALTIES[best])


def _examples(
    bars: Bars, features: np.ndarray, lags: int, periods: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Windows, and the returns that an order at each would have met. None leaves the period."""
    spans = [np.arange(first, last - horizon) for first, last in periods if first >= 0]
    rows, inputs = np.concatenate([np.zeros(0, int), *spans]), lags * features.shape[1]
    if len(rows) > (most := MAX_NUMBERS // max(inputs, 8)):
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    windows = features[rows[:, None] + np.arange(1 - lags, 1)].reshape(len(rows), inputs)
    return windows.astype(np.float64), bars.open[rows + 1 + horizon] / bars.open[rows + 1] - 1


def _ungated(scenario: Scenario) -> Scenario:
    """A regression has no confidence for `min_confidence` to judge."""
    if not scenario.rules.min_confidence:
        return scenario
    return replace(scenario, rules=scenario.rules.model_copy(update={"min_confidence": 0.0}))
