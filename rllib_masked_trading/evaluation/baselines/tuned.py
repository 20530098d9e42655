"""The baselines that can win: a forecast, traded through a no-trade band.

Each name takes the legal level with the highest
    level × forecast − caution × level² / 2 − hurdle × |level − present level|,
with the forecast in units of its root mean square, and levels as shares of the largest. With no
caution, that goes to the end beyond ±hurdle, and holds between. Only dates before the policy's
test period fit and tune them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.periods import Span, decision_rows
from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.run import (
    Backtest,
    data_of,
    features_of,
    handovers,
    scenario_of,
)
from rllib_masked_trading.evaluation.backtest.scenario import Scenario, shortened
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.baselines import forecasts
from rllib_masked_trading.evaluation.baselines.forecasts import Forecast, Inputs
from rllib_masked_trading.policy.policy import Policy

FITTED = {"ridge": forecasts.ridges, "trees": forecasts.trees}
HURDLES = (0.3, 0.0, 0.15, 0.5, 0.7, 0.9, 1.15, 1.5, 2.0, 2.7)  # forecasts compete at the first
CAUTIONS = (0.0, 1.0)
TIE = 1e-9  # on top of the hurdle, so that a forecast of 0 holds
ALIKE = 0.03  # of the best growth
SPARE = 0.2  # of the training period, to tune on if there is no validation period
TUNING_BARS = 60_000


class Rule(NamedTuple):
    forecast: Forecast
    unit: float
    hurdle: float
    caution: float

    def settings(self) -> dict[str, float]:
        return self.forecast.settings | {"hurdle": self.hurdle, "caution": self.caution}

    def trader(self, scenario: Scenario, predicted: np.ndarray) -> Trader:
        levels = scenario.levels["value"]
        largest = float(np.abs(levels).max())
        forecast = np.zeros(len(predicted))  # which takes no memory where it is never written
        for rows in (slice(first, last + 1) for first, last in scenario.spans):
            forecast[rows] = predicted[rows] / (self.unit * largest)
        return Trader(
            preference=-self.caution * (levels / largest) ** 2 / 2,
            forecast=forecast,
            hurdle=(self.hurdle + TIE) / largest,
        )


class Baseline(NamedTuple):
    backtest: Simulation
    rules: list[Rule]  # one for each policy that traded


def names(scenario: Scenario) -> tuple[str, ...]:
    return (*FITTED, "momentum" if forecasts.compares_names(scenario) else "trend")


def run_tuned(
    backtest: Backtest, training_bars: Bars | None = None, only: Sequence[str] = ()
) -> dict[str, Baseline]:
    """By name, over the same bars, rules and costs, and fitted afresh for each policy that traded.
    One is left out if the `training_bars`, by default the backtest's own, are too few for it."""
    scenario, rows, changes = backtest.scenario, backtest.log.row, handovers(backtest.policies)
    turn = np.searchsorted(changes, scenario.bars.time[rows], "right")
    turns: dict[str, list[tuple[Rule, Trader]]] = {name: [] for name in only or names(scenario)}
    for i, policy in enumerate(backtest.policies):
        traded = _inputs(policy, scenario, backtest.features[i])
        with threadpool_limits(1, "blas"):  # its threads spin between products this small
            rules = fit(policy, training_bars or scenario.bars, list(turns), traded)
        for name, rule in rules.items():
            predicted = _predict(rule.forecast, traded, rows[turn == i])
            turns[name].append((rule, rule.trader(scenario, predicted)))
        turns = {name: own for name, own in turns.items() if len(own) > i}
    found = {}
    for name, own in turns.items():
        done = simulate(scenario, [trader for _, trader in own], changes, brief=True)
        found[name] = Baseline(done, [rule for rule, _ in own])
    return found


def fit(
    policy: Policy, bars: Bars, wanted: Sequence[str], known: Inputs | None = None
) -> dict[str, Rule]:
    """A regression and trees are fitted on the policy's training dates, and tuned on its validation
    dates. A trend has nothing to fit, so both tune it. `known` saves making the features again."""
    spec, spans = policy.manifest.features, data_of(policy).periods
    assert spec
    lookbacks, early, late = spec.lookbacks(bars), spans["train"], spans["validation"]
    if decision_rows(bars, late, lookbacks).max() < 0:
        cut = early[1] - round(SPARE * (early[1] - early[0]))
        early, late = (early[0], cut), (cut, early[1])
    train, check = (decision_rows(bars, span, lookbacks) for span in (early, late))
    if check.max() < 0 or np.diff(train).sum() < forecasts.MIN_ROWS:
        return {}

    @lru_cache(maxsize=1)  # each has a tape
    def trial(span: Span) -> Scenario:
        """Without a mask function, which is too slow to call in so many trials."""
        scenario = scenario_of(policy, bars, decision_rows(bars, _latest(bars, span), lookbacks))
        rules = scenario.rules.model_copy(update={"mask_function": None})
        steps = 2 * TUNING_BARS // len(scenario.symbols)
        return shortened(replace(scenario, rules=rules), 2 * TUNING_BARS, steps)

    inputs = (
        known
        if known and known.scenario.bars is bars
        else _inputs(policy, trial(late), features_of(policy, bars))
    )
    aversion = policy.manifest.reward.risk_aversion
    rules = {}
    for name in wanted:
        if candidates := list(FITTED.get(name, forecasts.trends)(inputs, train, check)):
            scenario = trial(late if name in FITTED else (early[0], late[1]))
            rules[name] = _tune(candidates, inputs, scenario, name in FITTED, aversion)
    return rules


def _latest(bars: Bars, span: Span) -> Span:
    """Its last dates, which hold about `TUNING_BARS`."""
    times = bars.time[(bars.time >= span[0]) & (bars.time < span[1])]
    most = max(TUNING_BARS, forecasts.MIN_ROWS * len(bars.symbols))
    return span if len(times) <= most else (int(np.partition(times, -most)[-most]), span[1])


def _inputs(policy: Policy, scenario: Scenario, features: np.ndarray) -> Inputs:
    assert policy.manifest.features
    return Inputs(scenario, features, policy.manifest.features.window, _is_neutral(scenario))


def _is_neutral(scenario: Scenario) -> bool:
    """`max_net` is at most half of what the book could hold, and it can sell short."""
    book, levels = scenario.book, scenario.levels["value"]
    if not (book and book.max_net) or levels.min() >= 0 or scenario.rules.long_only:
        return False
    gross = np.abs(levels).max() * min(len(scenario.bars.symbols), book.max_names or np.inf)
    return bool(2 * book.max_net <= min(gross, book.max_gross or np.inf))


def _predict(forecast: Forecast, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """`[bars]`, and 0 but at `rows`."""
    predicted, values = np.zeros(len(inputs.scenario.bars)), forecast.predict(inputs, rows)
    predicted[rows] = inputs.relative(values, rows) if inputs.neutral else values
    return predicted


def _tune(
    candidates: list[Forecast], inputs: Inputs, scenario: Scenario, fitted: bool, aversion: float
) -> Rule:
    """For the growth of equity, less any aversion to risk. Of bands that grow alike it takes the
    calmest, or a policy would lead it merely by leaving out risks that earn nothing."""
    rows = np.concatenate([np.arange(first, last + 1) for first, last in scenario.spans])
    predicted = [_predict(forecast, inputs, rows) for forecast in candidates]
    units = [float(np.sqrt(np.mean(values[rows] ** 2))) or 1.0 for values in predicted]
    surprise = _surprises(inputs, scenario, predicted[0])[rows] if fitted else np.zeros(len(rows))
    surprise *= scenario.term("level_weight", rows) / (1 if scenario.book else len(scenario.spans))

    @cache
    def tried(which: int, band: tuple[float, float]) -> tuple[float, float]:
        trader = Rule(candidates[which], units[which], *band).trader(scenario, predicted[which])
        trial = simulate(scenario, [trader], brief=True)
        curve, luck = trial.curve, trial.log.target @ surprise
        variance = float(np.sum(curve.excess**2))
        growth = curve.objective * curve.years - curve.interest.sum() - luck
        return growth - aversion / 2 * variance, variance

    bands = list(product(HURDLES, CAUTIONS))
    which, band = 0, bands[0]
    for _ in range(2):  # one at a time
        which = int(np.argmax([tried(i, band)[0] for i in range(len(candidates))]))
        growth, variance = np.transpose([tried(which, each) for each in bands])
        alike = growth >= growth.max() - ALIKE * abs(growth.max())
        band = bands[np.where(alike, growth / np.sqrt(variance + TIE), -np.inf).argmax()]
    return Rule(candidates[which], units[which], *band)


def _surprises(inputs: Inputs, scenario: Scenario, predicted: np.ndarray) -> np.ndarray:
    """`[bars]`: each return, less the multiple of its forecast that fits them best. Left in, that
    would choose among bands by luck."""
    (rows, returns), surprise = inputs.returns(scenario.periods, 1), np.zeros(len(scenario.bars))
    x = predicted[rows]
    surprise[rows] = returns - x * (x @ returns) / (x @ x or 1.0)
    return surprise
