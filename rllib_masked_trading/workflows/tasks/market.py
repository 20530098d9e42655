"""The task of an experiment with `data`: trade its bars."""

import gc
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from gymnasium.spaces import Box

from rllib_masked_trading.data.bars import duration, iso_time, symbol_intervals
from rllib_masked_trading.data.dataset import Dataset, prepare
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.periods import Span, decision_rows
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import Backtest, relay, run_policy, scenario_of
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.tables import timestamps
from rllib_masked_trading.evaluation.report import backtest_history, output
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.statistics import collapse, selection, verdict
from rllib_masked_trading.evaluation.statistics.summary import Analysis, analyse, json_ready
from rllib_masked_trading.evaluation.tuning_dates import after_a_sweep
from rllib_masked_trading.evaluation.wording import History, Summary
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.market.envs import trading_spaces
from rllib_masked_trading.market.guide.building import guided, order_returns
from rllib_masked_trading.market.guide.luck import forecast_luck
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.masking.spaces import OBSERVATIONS
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec, trading_manifest
from rllib_masked_trading.settings import Flat
from rllib_masked_trading.workflows.tasks.protocol import MisfitError, Scored, Search

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig

LARGE = 1_000_000  # bars
LATEST_BARS = 200_000  # of all the symbols together


@dataclass(frozen=True)
class TestBacktest:
    analysis: Analysis

    def write(self, folder: Path, history: History, origin: Origin) -> Summary:
        output.write_analysis(self.analysis, folder, history=history, origin=origin)
        return self.analysis.summary

    def write_sweep(self, folder: Path, search: Search, origin: Origin) -> None:
        own, winner = self.analysis.summary, str(search.figures["best_trial"])
        luck = selection.luck_figures(search.returns, winner, search.tries, search.blocks)
        figures = search.figures | luck
        summary = own | verdict.judge_sweep(own, figures) | {"sweep": figures}
        summary["warnings"] = [*summary["warnings"], *search.warnings]
        output.write_report(
            replace(self.analysis, summary=json_ready(summary)),
            folder,
            histories=search.histories,
            trials=search.trials,
            origin=origin,
        )


@dataclass(frozen=True)
class MarketTask:
    KIND: ClassVar[str] = "bars"
    experiment: Experiment
    dataset: Dataset
    has_rivals: bool = False  # in a sweep, whose scores must not rest on each trial's own forecast

    @classmethod
    def load(cls, experiment: Experiment) -> Self:
        bars = read_bars(experiment.data)
        experiment = experiment.suited_to(bars)
        return cls(experiment, prepare(experiment.data, bars))

    @classmethod
    def load_for_sweep(cls, experiment: Experiment, trials: Sequence[Experiment]) -> Self:
        """The bars are read once, with every column that a trial may ask for."""
        reads = (bool(experiment.book), experiment.account.columns)
        if any((bool(trial.book), trial.account.columns) != reads for trial in trials):
            raise UserError(
                "a sweep reads its bars once, so `book` and the account's columns must be in its "
                "experiment, and not only in its space; to search limits, add `book: {}` there"
            )
        columns = dict.fromkeys(name for trial in trials for name in trial.data.feature_columns)
        every = {"columns": list(columns)}
        bars = read_bars(experiment.data.model_copy(update=every))
        experiment = experiment.suited_to(bars)
        task = cls(experiment, prepare(experiment.data.model_copy(update=every), bars))
        for name in ("validation", "test"):
            if not task._has(name):
                raise UserError(
                    "a sweep ranks trials on validation and evaluates the winner on test; give "
                    f"data.split.{name} a fraction above 0"
                )
        for trial in {_what_is_checked(trial): trial for trial in trials}.values():
            task.for_trial(trial.suited_to(bars)).check()
        return task

    @cached_property
    def market(self) -> Market:
        """Of the training period alone."""
        length = self.experiment.algorithm.episode_length
        return Market.build(self.experiment, self.dataset, "train", length)

    @cached_property
    def guided_market(self) -> Market:
        algorithm, reward = self.experiment.algorithm, self.experiment.reward
        if not reward.may_guide:
            return self.market
        remembered = algorithm.sequence_length if algorithm.recurrent else 0
        return guided(self.market, self.dataset, max(self.market.window, remembered), reward.scale)

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    @property
    def fingerprinted(self) -> str:
        return f"the data in {self.experiment.data.source_name}"

    @property
    def notes(self) -> tuple[str, ...]:
        return self.dataset.bars.notes

    @property
    def names(self) -> int:
        return self.market.names

    def for_trial(self, experiment: Experiment, periods: Mapping[str, Span] | None = None) -> Self:
        data, spec, bars = experiment.data, self.dataset.spec, self.dataset.bars
        same = (data.features, data.feature_columns, data.window, data.least_bars)
        if periods is None and same == (spec.features, spec.columns, spec.window, spec.least_bars):
            return replace(self, experiment=experiment, has_rivals=True)
        if not data.source_name.startswith("synthetic:"):  # as if only its own had been read
            unused = set(spec.columns) - set(data.feature_columns)
            bars = replace(bars, columns={k: v for k, v in bars.columns.items() if k not in unused})
        dataset = prepare(data, bars, periods=periods)
        return replace(self, experiment=experiment, dataset=dataset, has_rivals=periods is None)

    def continued_from(self, parent: Manifest) -> Self:
        """It takes the parent's scaling. What the features need of a calendar, of contexts and of
        a universe is still that of the new bars."""
        old, data, new = parent.features, parent.data, self.dataset
        assert old and data
        if data.matching(new.interval) is None:
            then, now = duration(data.interval), duration(new.interval)
            raise MisfitError(f"it learned on bars {then} apart, and data.source's are {now}")
        if _zone(old) and _zone(new.spec) not in (None, _zone(old)):
            then, now = str(_zone(old)), str(_zone(new.spec))
            raise MisfitError(f"data.exchange_timezone was {then} and is now {now}")
        spec = new.spec.model_copy(update={"mean": old.mean, "scale": old.scale})
        new = replace(new, spec=spec, features=spec.compute(new.bars), volatility=data.volatility)
        return replace(self, dataset=new)

    def test_seen_by(self, parent: Manifest) -> str | None:
        (start, end), times, data = self.dataset.spans["test"], self.dataset.bars.time, parent.data
        if not (data and data.has_seen(times[(times >= start) & (times < end)])):
            return None
        return (
            f"was trained or chosen on bars up to {iso_time(data.seen[-1][1])}, so this run's test "
            f"period, from {iso_time(start)}, is not held out; give data.split.test a later date"
        )

    def check(self) -> None:
        market = self.market  # which refuses too few bars, or a wrong rule
        if "algorithm.network" in self.experiment.imports:
            from rllib_masked_trading.networks.network import Network  # torch is slow to import

            space = trading_spaces(market)[0][OBSERVATIONS]
            assert isinstance(space, Box)
            Network(space, len(market.levels), self.experiment.algorithm.architecture())

    def share(self) -> None:
        """Bars hold none of the user's code."""

    def configure(self, config: "ArrayConfig") -> None:
        config.environment("MaskedTrading-v0", env_config={"market": self.guided_market})

    def validate(self, policy: Policy) -> Scored | None:
        if not self._has("validation"):
            return None
        done = relay(self._validation(policy), [policy], [self.dataset.features], brief=True)
        result = Backtest(done.scenario, done.log, "policy", "validation")
        metric = self.experiment.run.metric
        score = self._objective(result) if metric == "objective" else result.score(metric)
        times = timestamps(result.curve.time[1:]).rename("timestamp")
        return Scored(score, pd.Series(result.curve.excess, times, name="return"))

    def _validation(self, policy: Policy) -> Scenario:
        """Made once, since a task's policies differ only in their weights. It trades on the
        training market's tape, unless it has delistings to mark there."""
        if "_scenario" not in vars(self):
            bars, periods = self.dataset.bars, self.dataset.periods["validation"]
            most, (first, last) = self.experiment.run.validation_bars, periods.T
            if most and (long := last - first >= most).any():
                span = bars.time[last[long] - most + 1].max(), self.dataset.spans["validation"][1]
                periods = decision_rows(bars, span, self.dataset.spec.lookbacks(bars))
            made = vars(self)["_scenario"] = scenario_of(policy, bars, periods)
            alike = np.array_equal(made.intervals, symbol_intervals(bars))
            if alike and "market" in vars(self) and not len(made.delistings.row):
                vars(made)["tape"] = self.market.tape
        return vars(self)["_scenario"]

    def test(self, policy: Policy, run: Path, doubt: str | None = None) -> TestBacktest | None:
        if not self._has("test"):
            self._warn_of_collapse(policy)
            return None
        for name in ("market", "guided_market", "_scenario"):  # their tapes are large
            vars(self).pop(name, None)
        if len(self.dataset.bars) > LARGE:
            gc.collect()  # RLlib's objects hold them in cycles
        result = run_policy(policy, self.dataset, "test")
        return TestBacktest(analyse(result, look=backtest_history.record(run, result), doubt=doubt))

    def describe(self, network: NetworkSpec) -> Manifest:
        return trading_manifest(network, self.experiment, self.dataset)

    def seen_by_a_sweep(self) -> Flat:
        return {"run.tuned_on": after_a_sweep(self.experiment.run.tuned_on, self.dataset.spans)}

    def _objective(self, result: Backtest) -> float:
        """What was trained, for a year. Squared returns stand in for their predicted variance."""
        curve, risk = result.curve, 0.0
        if aversion := self.experiment.reward.risk_aversion:
            curves = [curve] if result.log.book else result.symbol_curves().values()
            risk = aversion / 2 * float(np.mean([own.returns @ own.returns for own in curves]))
        if self.guided_market.guided and not self.has_rivals and curve.equity[-1] > 0:
            return (float(curve.returns.sum()) - self._luck_and_drag(result) - risk) / curve.years
        return curve.objective - risk / curve.years

    def _luck_and_drag(self, result: Backtest) -> float:
        """Σ weight × (return − forecast), which is 0 on average and most of a result's noise; and
        the drag on growth of weights beyond 1, as the guide counts it."""
        log, market = result.log, self.guided_market
        known = ~(result.last | np.roll(result.last, -1))
        rows, weights = log.row[known], (log.target * result.level_weights)[known]
        returns = order_returns(market, self.dataset, rows)
        luck = weights @ (returns - market.outlook["forecast"][rows])
        luck += forecast_luck(market, rows, log.action[known])
        drag = np.maximum(weights**2 - 1, 0) @ returns**2 / 2
        return float(luck + drag) / (1 if market.universe else log.first.sum())

    def _warn_of_collapse(self, policy: Policy) -> None:
        """With no test period there is no report to say so. The latest bars tell."""
        first, last = self.dataset.periods["all"].T
        latest = np.stack([np.maximum(first, last - LATEST_BARS // len(last) - 1), last], 1)
        result = run_policy(policy, replace(self.dataset, periods={"all": latest}), "all")
        if found := collapse.warning(result):
            warnings.warn(found, stacklevel=4)

    def _has(self, period: str) -> bool:
        return self.dataset.periods[period].max() >= 0


def _what_is_checked(experiment: Experiment) -> str:
    sections = dict.fromkeys(("data", "account", "rules", "reward", "book"), True)
    network = {"algorithm": {"network", "network_options", "noisy"}}
    return experiment.model_dump_json(include={**sections, **network})


def _zone(spec: FeatureSpec) -> str | None:
    return spec.calendar.timezone if spec.calendar else None
