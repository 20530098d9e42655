"""What a result rests on: each of its columns, and how promptly it trades."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.evaluation.backtest.engine import replay
from rllib_masked_trading.evaluation.backtest.run import Backtest, without_column
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.wording import Summary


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
    decided = log.target[later - 1]
    # Sent late, a decision to hold would buy back what a stop has closed in the meantime.
    held = decided == log.account["level"][later - 1]
    stopped = log.fills["exit_quantity"][later] != 0
    targets = np.full(len(scenario.bars), np.nan)
    targets[log.row[later]] = np.where(held & stopped, np.nan, decided)
    late = replay(scenario, Trader(targets=targets), brief=True)
    return replace(backtest, log=late)
