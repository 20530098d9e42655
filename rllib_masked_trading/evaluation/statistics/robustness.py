"""What a result rests on: columns that may see the future, and how promptly it trades."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.leaks import TARGETS, Leak, LeakTest
from rllib_masked_trading.evaluation.backtest.replay import Trader, replay
from rllib_masked_trading.evaluation.backtest.run import Backtest, without_column
from rllib_masked_trading.evaluation.backtest.tables import owners
from rllib_masked_trading.evaluation.report.wording import Summary


def suspect_columns(backtest: Backtest) -> dict[str, Summary]:
    """Those that fail the leak test, trusted or not. The levels asked for count as a column."""
    bars = backtest.scenario.bars
    columns = bars.columns | _outside_features(backtest)
    # Decisions can know more than any one column does: from a file, a mask function or a pair of
    # columns. Where a column is suspect or trusted, they stand or fall with it.
    outside = columns or backtest.scenario.rules.mask_function
    test_decisions = backtest.kind == "targets" or (outside and set(bars.trusted) <= {TARGETS})
    if not (columns or test_decisions):
        return {}
    tests = [LeakTest(bars, periods) for periods in _places_to_look(backtest)]

    def find(values: np.ndarray) -> Leak | None:
        return next(filter(None, (test.find(values) for test in tests)), None)

    leaks = {name: leak for name, values in columns.items() if (leak := find(values))}
    if test_decisions and not leaks and (leak := find(_chosen_levels(backtest))):
        leaks[TARGETS] = leak
    return {
        name: {
            "trusted": name in bars.trusted,
            "finding": str(leak),
            "correlation": leak.correlation,
            **leak.stretch._asdict(),
        }
        for name, leak in leaks.items()
    }


def _outside_features(backtest: Backtest) -> dict[str, np.ndarray]:
    """Those of a context, whose stamps may be wrong, and of a function, which may read a file."""
    spec = backtest.policies[0].manifest.features if backtest.policies else None
    if not (spec and any(feature.of or feature.is_function for feature in spec.declared)):
        return {}
    values = zip(spec.declared, spec.raw(backtest.scenario.bars), strict=False)
    return {feature.label: raw for feature, raw in values if feature.of or feature.is_function}


def _places_to_look(backtest: Backtest) -> Iterator[np.ndarray]:
    """All the bars, and where a leak in only some of them would have paid: in the period that was
    traded, and in the symbol that earned most."""
    scenario, log = backtest.scenario, backtest.log
    offsets = scenario.bars.offsets
    whole = np.stack([offsets[:-1], offsets[1:] - 1], axis=1)
    yield whole
    if not np.array_equal(scenario.periods, whole):
        yield scenario.periods
    if len(whole) > 1:
        last = np.flatnonzero(np.append(log.first[1:], True))
        earned = np.bincount(owners(log), log.book.profit) if log.book else log.equity[last]
        yield whole[scenario.periods[:, 0] >= 0][[earned.argmax()]]


def _chosen_levels(backtest: Backtest) -> np.ndarray:
    levels = np.full(len(backtest.scenario.bars), np.nan)
    levels[backtest.log.row] = backtest.scenario.levels["value"][backtest.log.action]
    return levels


def what_is_left(backtest: Backtest) -> Summary:
    """The figures with every decision one bar late, and with each column blanked in turn."""
    spec = backtest.policies[0].manifest.features if backtest.policies else None
    return {
        "one_bar_late": one_bar_late(backtest).curve.figures(),
        "blanked": {
            name: without_column(backtest, name).curve.figures()
            for name in (spec.columns if spec else ())
        },
    }


def one_bar_late(backtest: Backtest) -> Backtest:
    """The same decisions, each sent at the symbol's next close, under the same rules and costs."""
    scenario, log = backtest.scenario, backtest.log
    later = np.flatnonzero(~log.first)
    decided = log.action[later - 1]
    # Sent late, a decision to hold would buy back what a stop has closed in the meantime.
    held = scenario.levels["value"][decided] == log.account["level"][later - 1]
    stopped = log.fills["exit_quantity"][later] != 0
    targets = np.full(len(scenario.bars), -1, np.int64)
    targets[log.row[later]] = np.where(held & stopped, -1, decided)
    late = replay(scenario, Trader(targets=targets), scenario.new_log())
    return replace(backtest, log=late)
