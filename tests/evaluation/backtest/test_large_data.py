"""What saves time and memory on millions of bars changes no result. Here the pieces are small."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import load_bars
from rllib_masked_trading.evaluation.backtest import scenario as scenarios
from rllib_masked_trading.evaluation.backtest import tables
from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.market import tape
from rllib_masked_trading.market.guide.forecast import sample_rows
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.policies import random_policy

RULES = {"flat_during": [["20:00", "23:00"]], "stop_loss": 0.004}


def sections(lasting):
    """Of three symbols, the last of which has only its first bars."""
    bars = load_bars("synthetic:planted?bars=900&symbols=3")[: 1800 + lasting]
    account = {"delist_after_days": 1, "delist_loss": 0.3}
    return {"data": {"source": bars, "columns": ["signal"]}, "rules": RULES, "account": account}


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [900, 820], ids=["all last", "one is delisted"])
def test_pieces_brief_logs_and_shared_tapes_give_the_same_report(lasting, monkeypatch):
    policy, dataset = random_policy(sections(lasting))

    def report():
        backtest = run_policy(policy, dataset, "test")
        return analyse(backtest).summary, backtest.steps_frame(), backtest.scenario.tape

    with monkeypatch.context() as plainly:
        plainly.setattr(scenarios.Scenario, "varied", replace)
        summary, steps, whole = report()
    monkeypatch.setattr(tape, "BLOCK", 16)
    monkeypatch.setattr(tables, "PIECE", 50)
    in_pieces = report()
    assert in_pieces[0] == summary and len(summary["delistings"]) == (lasting < 900)
    pd.testing.assert_frame_equal(in_pieces[1], steps)
    assert whole["close"].all() and in_pieces[2]["close"].astype(bool).mean() < 0.25

    full = run_policy(policy, dataset, "test")
    brief = simulate(full.scenario, [Trader.of(policy, dataset.features)], brief=True).log
    assert (replace(full, log=brief).curve.equity == full.curve.equity).all()
    assert len(brief.fills) == (0 if lasting == 900 else len(full.log.row))


@pytest.mark.parametrize(("lasting", "tapes"), [(900, 0), (700, 1)])
def test_validations_make_a_tape_only_to_mark_a_delisting(lasting, tapes, monkeypatch):
    given = sections(lasting) | {"run": {"metric": "sharpe"}}
    policy, dataset = random_policy(sections(lasting))
    expected = run_policy(policy, dataset, "validation").score("sharpe")
    task, made = MarketTask(Experiment(**given), dataset), []
    task.check()
    monkeypatch.setattr(scenarios, "make_tape", lambda *a: made.append(1) or tape.make_tape(*a))
    assert [task.validate(policy)[0] for _ in range(3)] == [expected] * 3
    assert len(made) == tapes


def test_a_long_validation_period_is_scored_on_its_latest_bars():
    data = {"data": {"source": "synthetic:planted?bars=8000"}}
    policy, dataset = random_policy(data)
    tasks = (
        Experiment(**data, run={"metric": "sharpe", "validation_bars": n}) for n in (None, 1000)
    )
    whole, latest = (MarketTask(each, dataset).validate(policy)[1] for each in tasks)
    assert len(whole) > 1100 and list(latest.index) == list(whole.index[-999:])


def test_sampled_rows_leave_room_for_their_returns():
    periods = np.array([[2, 7], [-1, -1], [10, 11], [20, 24]])
    assert sample_rows(periods, 2, 100).tolist() == [2, 3, 4, 20, 21]
    assert len({*sample_rows(periods, 2, 3)} & {2, 3, 4, 20, 21}) == 3
