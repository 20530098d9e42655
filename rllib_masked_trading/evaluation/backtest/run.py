"""A policy, or a file of targets, traded over a period."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.data.bars import Bars, symbol_intervals
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.periods import Span, decision_rows
from rllib_masked_trading.data.settings import MAX_WINDOW
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest import tables, warnings
from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.backtest.trader import SPARE_LEVELS, Trader
from rllib_masked_trading.evaluation.backtest.trades import trades_frame
from rllib_masked_trading.evaluation.settings import METRICS
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import DataSpec


@dataclass(frozen=True)
class Backtest(Simulation):
    kind: Literal["policy", "targets", "walk-forward"]
    split: str = "all"
    held_out: bool = True  # False if any bar lies in the training or validation period
    policies: tuple[Policy, ...] = ()  # those that traded, in turn
    targets: np.ndarray | None = None  # or else the levels that were asked for, as in `Trader`
    known_features: np.ndarray | None = None  # of its one policy
    notes: tuple[str, ...] = ()

    @cached_property
    def features(self) -> list[np.ndarray]:
        """As each of its policies sees the bars. They are not to be changed."""
        if self.known_features is not None:
            return [self.known_features]
        return [features_of(policy, self.scenario.bars) for policy in self.policies]

    @property
    def spec(self) -> FeatureSpec | None:
        return self.policies[0].manifest.features if self.policies else None

    def again(self, scenario: Scenario | None = None, without: str | None = None) -> Simulation:
        """Its policies or targets, deciding anew, with a brief log. They see the feature `without`
        at its training mean on every bar."""
        scenario = scenario or self.scenario
        if self.targets is not None:
            return simulate(scenario, [Trader(targets=self.targets)], brief=True)
        seen: Iterable[np.ndarray] = self.features
        if self.spec and without is not None:
            seen = (_blanked(own, self.spec.labels.index(without), scenario) for own in seen)
        return relay(scenario, self.policies, seen, brief=True)

    @property
    def delistings(self) -> pd.DataFrame:
        """A row for each: its `symbol`, `last_bar` and `timestamp`, the `quantity` that was closed,
        at what `price` and `loss`, and whether its bars `resumed`."""
        return tables.delistings_frame(self)

    @property
    def warnings(self) -> list[str]:
        return [*warnings.about_symbols(self), *warnings.about_rules(self)]

    @property
    def returns(self) -> np.ndarray:
        """Simple returns of the whole account, after costs, from each time to the next."""
        return self.curve.returns

    def score(self, metric: str) -> float:
        """Always finite. With no losing bar Sortino has no value, and Sharpe stands in."""
        if metric not in METRICS:
            raise UserError(f"the metric must be one of {', '.join(METRICS)}, not {metric!r}")
        value = getattr(self.curve, metric)
        return self.curve.sharpe if value is None else value

    def steps_frame(self) -> pd.DataFrame:
        """steps.parquet, as pandas reads it."""
        return pa.concat_tables(tables.steps_tables(self)).to_pandas()

    def trades_frame(self) -> pd.DataFrame:
        """trades.parquet, as pandas reads it."""
        return trades_frame(self)


def run_policy(policy: Policy, dataset: Dataset, split: str) -> Backtest:
    """Trade a period greedily. `dataset` must carry the policy's own scaling."""
    if split not in dataset.periods:
        raise UserError(f"the split must be one of {', '.join(dataset.periods)}, not {split!r}")
    if dataset.spec != policy.manifest.features:
        raise ValueError("prepare the dataset with spec=policy.manifest.features")
    if dataset.periods[split].max() < 0:
        raise UserError(f"the {split} period has no bars to trade; change data.split")
    scenario = scenario_of(policy, dataset.bars, dataset.periods[split])
    features = dataset.features
    log = relay(scenario, [policy], [features]).log
    held_out = _unseen(policy, dataset.bars.time[log.row])
    return Backtest(scenario, log, "policy", split, held_out, (policy,), known_features=features)


def run_relay(policies: Sequence[Policy], bars: Bars, periods: np.ndarray) -> Backtest:
    """One account, handed to each policy in turn where that policy's test period starts."""
    scenario = scenario_of(policies[0], bars, periods)
    log = relay(scenario, policies, (features_of(policy, bars) for policy in policies)).log
    times = bars.time[log.row]
    turn = np.searchsorted(handovers(policies), times, "right")
    held_out = all(_unseen(policy, times[turn == i]) for i, policy in enumerate(policies))
    return Backtest(scenario, log, "walk-forward", "test", held_out, tuple(policies))


def _blanked(features: np.ndarray, column: int, scenario: Scenario) -> np.ndarray:
    """A copy with that column at its mean. Of each symbol's rows, it has only those that the
    windows of the period can reach: the rest are never written, and so take no memory."""
    copy = np.zeros(features.shape, features.dtype)
    for first, last in scenario.spans:
        rows = slice(max(first - MAX_WINDOW, 0), last + 1)
        copy[rows], copy[rows, column] = features[rows], 0
    return copy


def features_of(policy: Policy, bars: Bars) -> np.ndarray:
    assert policy.manifest.features
    return policy.manifest.features.compute(bars)


def relay(
    scenario: Scenario,
    policies: Sequence[Policy],
    features: Iterable[np.ndarray],
    *,
    brief: bool = False,
) -> Simulation:
    """Each policy trades in its turn, on its own features."""
    return simulate(scenario, map(Trader.of, policies, features), handovers(policies), brief=brief)


def handovers(policies: Sequence[Policy]) -> list[int]:
    return [data_of(policy).periods["test"][0] for policy in policies[1:]]


def run_targets(
    targets: np.ndarray,
    bars: Bars,
    account: AccountSettings,
    rules: RuleSettings,
    book: BookSettings | None = None,
    split: tuple[str, Span] | None = None,
) -> Backtest:
    """Trade a level for each bar, which may be any number. NaN keeps the present one.

    A `split` is a period's name and times. It starts flat, with the latest target that stands.
    """
    if targets.dtype.kind != "f":
        raise TypeError("targets are levels, as floats, and not the indices of actions")
    name, periods = "all", np.stack([bars.offsets[:-1], bars.offsets[1:] - 1], axis=1)
    if split:
        name, periods, targets = split[0], decision_rows(bars, split[1], 1), targets.copy()
        if periods.max() < 0:
            raise UserError(f"the {name} period has no bars to trade; change data.split")
        for start, first in zip(bars.offsets, periods[:, 0], strict=False):
            for row in np.flatnonzero(~np.isnan(targets[start : first + 1]))[-1:]:
                targets[first] = targets[start + row]
    spare = SPARE_LEVELS * (not np.isin(targets[~np.isnan(targets)], account.levels).all())
    scenario = Scenario(bars, periods, account, rules, symbol_intervals(bars), book, 1, spare)
    log = simulate(scenario, [Trader(targets=targets)]).log
    return Backtest(scenario, log, "targets", name, targets=targets)


def data_of(policy: Policy) -> DataSpec:
    if not (policy.manifest.data and policy.manifest.features):
        raise UserError("this policy was not trained on bars, so it cannot be backtested")
    return policy.manifest.data


def scenario_of(policy: Policy, bars: Bars, periods: np.ndarray) -> Scenario:
    manifest, trained = policy.manifest, data_of(policy)
    # The policy's own, where a symbol's is near one: the server knows only those.
    own, which = np.unique(symbol_intervals(bars), return_inverse=True)
    intervals = np.array([trained.matching(interval) or interval for interval in own])[which]
    return Scenario(bars, periods, manifest.account, manifest.rules, intervals, manifest.book)


def _unseen(policy: Policy, times: np.ndarray) -> bool:
    """By time, not by symbol: markets move together, so another's bars of those days leak too."""
    return not data_of(policy).has_seen(times)
