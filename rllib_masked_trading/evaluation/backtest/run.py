"""A policy, or a file of targets, traded over a period."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.data.bars import Bars, symbol_intervals
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.periods import Span, decision_rows
from rllib_masked_trading.data.settings import MAX_WINDOW
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest import delistings as ends
from rllib_masked_trading.evaluation.backtest import rule_warnings, tables
from rllib_masked_trading.evaluation.backtest.engine import replay, replay_in_turn
from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.trader import SPARE_LEVELS, Trader
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.settings import METRICS
from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import DataSpec


@dataclass(frozen=True)
class Backtest:
    scenario: Scenario
    log: Log
    kind: Literal["policy", "targets", "walk-forward", "baseline"]
    split: str = "all"
    held_out: bool = True  # False if any bar lies in the training or validation period
    notes: tuple[str, ...] = ()
    policies: tuple[Policy, ...] = ()  # those that traded, in turn
    targets: np.ndarray | None = None  # or else the levels that were asked for, as in `Trader`
    features: np.ndarray | None = None  # that its one policy saw

    def features_of(self, policy: Policy) -> np.ndarray:
        """As one of its policies sees the bars. They are not to be changed."""
        return features_of(policy, self.scenario.bars) if self.features is None else self.features

    @cached_property
    def timeline(self) -> tuple[np.ndarray, np.ndarray]:
        """Every time at which a symbol has a bar, and each log entry's place among them."""
        times = self.scenario.bars.time[self.log.row]
        if len(self.scenario.symbols) == 1:
            return times, np.arange(len(times))
        return np.unique(times, return_inverse=True)

    @cached_property
    def level_weights(self) -> np.ndarray:
        """For each entry, the weight of level 1 in the order behind the position that follows."""
        log = self.log
        if not self.scenario.account.is_sized:
            return np.ones(len(log.row))
        filled = (log.target != log.account["level"]) & ~np.roll(log.fills["unfilled"], -1)
        ordered = np.maximum.accumulate(np.arange(len(filled)) * (filled | log.first))
        return self.scenario.term("level_weight", log.row[ordered])

    @cached_property
    def curve(self) -> Curve:
        (time, place), rate = self.timeline, self.scenario.interest_rate
        if self.log.book:
            return self.scenario.curve(time, self.log.book.closes["equity"].copy(), rate)
        equity, closed = self.total(self.log.equity), ends.closures(self.scenario, self.log)
        if closed.loss.any():  # each counts from when it is declared until the log shows it
            changes = np.zeros(len(time))
            np.add.at(changes, np.searchsorted(time, closed.time), -closed.loss)
            np.add.at(changes, place[closed.entry[closed.resumed] + 1], closed.loss[closed.resumed])
            equity = equity + np.cumsum(changes)
        return self.scenario.curve(time, equity, rate)

    def symbol_curves(self) -> dict[str, Curve]:
        """Each account's equity at its own closes, and at the delisting that ends it.

        For a name in a book, it is the book's starting cash plus that name's profit so far.
        """
        closed, times = ends.closures(self.scenario, self.log), self.scenario.bars.time
        final = {closed.entry[i]: i for i in np.flatnonzero(~closed.resumed & (closed.loss != 0))}
        edges = pairwise([*np.flatnonzero(self.log.first), len(self.log.row)])
        curves = {}
        rates = self.scenario.term("interest_rate", self.log.row[self.log.first])
        for name, (start, stop), rate in zip(self.scenario.symbols, edges, rates, strict=True):
            time, equity = times[self.log.row[start:stop]], self.log.equity[start:stop]
            if self.log.book:
                equity = self.scenario.account.cash + np.cumsum(self.log.book.profit[start:stop])
            elif (i := final.get(stop - 1)) is not None:
                time = np.append(time, closed.time[i])
                equity = np.append(equity, equity[-1] - closed.loss[i])
            curves[name] = self.scenario.curve(time, equity, rate)
        return curves

    @cached_property
    def largest_leverage(self) -> float:
        """The most that any account held over its equity, at a close or just after an order.
        For a book, its largest gross weight at a close."""
        log, tape = self.log, self.scenario.tape
        if log.book:
            return float(log.book.closes["gross"].max())
        ordered = np.flatnonzero(log.fills["order_quantity"])
        before, fills = tables.opening_quantity(log, ordered), log.fills[ordered]
        value = (before + fills["order_quantity"]) * tape["open"][log.row[ordered]]
        paid = fills["order_quantity"] * fills["order_price"] + fills["order_fee"]
        equity = np.append(log.equity, tables.opening_cash(log, ordered) - paid + value)
        value = np.append(log.account["quantity"] * tape["close"][log.row], value)
        return float(np.max(np.abs(value[equity > 0]) / equity[equity > 0]))

    @property
    def delistings(self) -> pd.DataFrame:
        """A row for each: its `symbol`, `last_bar` and `timestamp`, the `quantity` that was closed,
        at what `price` and `loss`, and whether its bars `resumed`."""
        return ends.delistings_frame(self.scenario, self.log)

    @property
    def warnings(self) -> list[str]:
        """About symbols that were delisted, that stop just before the end, or that cannot trade;
        and about exits that did not come."""
        return [
            *ends.warnings(self.scenario, self.log),
            *rule_warnings.warnings(self.scenario, self.log),
        ]

    def total(self, values: np.ndarray) -> np.ndarray:
        """A value of each log entry, summed over the symbols at each time.

        A symbol counts with its first value before its first bar, and its latest between bars.
        """
        if len(self.scenario.symbols) == 1:
            return values
        changes = np.where(self.log.first, 0, np.diff(values, prepend=0))
        return values[self.log.first].sum() + np.cumsum(np.bincount(self.timeline[1], changes))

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
        return pa.concat_tables(tables.steps_tables(self.scenario, self.log)).to_pandas()

    def trades_frame(self) -> pd.DataFrame:
        """trades.parquet, as pandas reads it."""
        return tables.trades_frame(self.scenario, self.log)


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
    log = replay(scenario, Trader.of(policy, features))
    held_out = _unseen(policy, dataset.bars.time[log.row])
    return Backtest(scenario, log, "policy", split, held_out, policies=(policy,), features=features)


def run_relay(policies: Sequence[Policy], bars: Bars, periods: np.ndarray) -> Backtest:
    """One account, handed to each policy in turn where that policy's test period starts."""
    scenario = scenario_of(policies[0], bars, periods)
    log = relay(scenario, policies, (Trader.of(p, features_of(p, bars)) for p in policies))
    times = bars.time[log.row]
    turn = np.searchsorted(handovers(policies), times, "right")
    held_out = all(_unseen(policy, times[turn == i]) for i, policy in enumerate(policies))
    return Backtest(scenario, log, "walk-forward", "test", held_out, policies=tuple(policies))


def without_column(backtest: Backtest, column: str) -> Backtest:
    """The same backtest, but its policies see `column` at its training mean on every bar."""
    scenario, policies = backtest.scenario, backtest.policies
    place = policies[0].manifest.features.labels.index(column)  # type: ignore[union-attr]
    traders = (Trader.of(p, blanked(backtest.features_of(p), place, scenario)) for p in policies)
    return Backtest(scenario, relay(scenario, policies, traders, brief=True), "baseline")


def blanked(features: np.ndarray, column: int, scenario: Scenario) -> np.ndarray:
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
    traders: Iterable[Trader],
    *,
    brief: bool = False,
) -> Log:
    """Each trader takes the turn of its policy."""
    return replay_in_turn(scenario, traders, handovers(policies), brief=brief)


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
    log = replay(scenario, Trader(targets=targets))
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
