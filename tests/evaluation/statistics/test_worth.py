"""The ridge baseline, and the features that a policy uses."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from scipy.linalg import lstsq

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.synthetic import expected_gain, optimal_levels
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_relay
from rllib_masked_trading.evaluation.baselines.ridge import fit_ridge, run_ridge
from rllib_masked_trading.evaluation.report import console
from rllib_masked_trading.evaluation.report.page import render_page
from rllib_masked_trading.evaluation.statistics import feature_importance
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.workflows.backtest import backtest
from tests.data.features.markets import session_hours, walk
from tests.policies import random_policy, wired

SOURCE = "synthetic:planted?bars=8000&seed=1"
SECTIONS = {"data": {"source": SOURCE, "window": 2}, "account": {"positions": [-1, 0, 1]}}


def follower(sections=SECTIONS):
    return wired(sections, [1, -1], [[0, 1, 0], [0, 0, 0.5], [1, 0, 0]])


@pytest.fixture(scope="module")
def followed():
    return run_policy(*follower(), "test")


def test_its_weights_solve_the_ridge_problem_on_the_training_period():
    policy, dataset = random_policy(SECTIONS)
    ridge, opens = fit_ridge(policy, dataset.bars), dataset.bars.open
    first, last = dataset.periods["train"][0]
    rows = np.arange(first, last - ridge.horizon)
    x = np.hstack([dataset.features[rows - 1], dataset.features[rows], np.ones((len(rows), 1))])
    y = opens[rows + 1 + ridge.horizon] / opens[rows + 1] - 1
    penalty = np.sqrt(ridge.penalty * len(rows)) * np.eye(11)[:10]
    expected = lstsq(np.vstack([x, penalty]), np.append(y, np.zeros(10)))[0]
    expected /= np.sqrt(np.mean((x @ expected) ** 2))
    np.testing.assert_allclose([*ridge.weights, ridge.intercept], expected, atol=1e-6)


def test_it_comes_near_the_optimum_of_a_planted_signal(followed):
    ridge, _ = run_ridge(followed)
    signal = ridge.scenario.bars.columns["signal"][ridge.log.row]
    levels = np.array([-1, 0, 1])[ridge.log.action]
    best = optimal_levels(signal, [-1, 0, 1], 2e-4, SOURCE)
    gains = [expected_gain(signal, each, 2e-4, SOURCE) for each in (levels, best)]
    assert gains[0] > 0.9 * gains[1]


def test_the_test_period_has_no_say_in_it():
    policy, dataset = random_policy(SECTIONS)
    bars, start = dataset.bars, dataset.periods["test"][0, 0]
    factor = np.where(np.arange(len(bars)) >= start, np.linspace(9, 1, len(bars)), 1)
    moved = replace(
        bars, **{k: getattr(bars, k) * factor for k in ("open", "high", "low", "close")}
    )
    np.testing.assert_equal(tuple(fit_ridge(policy, moved)), tuple(fit_ridge(policy, bars)))


def test_it_obeys_the_rules_and_pays_the_costs():
    def traded(account, rules):
        sections = SECTIONS | {"account": SECTIONS["account"] | account, "rules": rules}
        return run_ridge(run_policy(*random_policy(sections), "test"))[0].trades_frame()

    trades = traded({}, {"long_only": True, "min_hold_bars": 6, "min_confidence": 0.99})
    assert trades["quantity"].cumsum().min() > -1e-6 and len(trades) > 20
    held = trades["timestamp"].diff()[trades["quantity"] < 0]
    assert held.min() >= pd.Timedelta("6h") and (trades["fee"] > 0).all()
    assert len(traded({"fee_bps": 60}, {})) < len(traded({}, {})) / 3


def test_the_report_says_when_learning_adds_nothing(followed):
    analysis = analyse(followed)
    summary, said = analysis.summary, "adds nothing over a ridge regression"
    assert summary["edge"] and summary["ridge"]["beaten"] is False
    assert summary["baselines"]["ridge"]["sharpe"] > summary["sharpe"] / 2
    page, terminal = render_page(analysis, learning={}), Console(width=500)
    with terminal.capture() as printed:
        terminal.print(console.render(summary))
    assert said in page and said in printed.get()
    assert "Which features the policy uses" in page and "is blanked: signal " in printed.get()


def test_a_signal_that_no_line_can_use_beats_it():
    frame = load_bars(SOURCE)
    signs = np.random.default_rng(0).choice([-1, 1], len(frame))
    frame = frame.assign(size=(frame["signal"] + 1) * signs)  # 0 is down, and ±2 is up
    data = {"source": frame, "features": [], "columns": ["size"], "window": 1}
    output = [[-1, -1, 0.4], [0, 0, 0], [1, 1, -1.1]]
    result = run_policy(*wired(SECTIONS | {"data": data}, [1, -1], output), "test")
    _, found = feature_importance.against_ridge(result)
    assert found["beaten"] and "does better than a ridge" in found["verdict"]
    _, found = feature_importance.against_ridge(replace(result, held_out=False))
    assert found["beaten"] is None and "cannot be judged against" in found["verdict"]


def test_on_other_data_it_is_still_fitted_on_the_policys_own():
    policy, _ = follower()
    later = load_bars("synthetic:planted?bars=900&seed=2")
    later["timestamp"] += pd.Timedelta("4000D")
    assert backtest(policy, data=later).summary["baselines"]["ridge"]["total_return"] > 0
    lost = {"source": load_bars(SOURCE), "columns": ["signal"]}
    summary = backtest(follower(SECTIONS | {"data": lost})[0], data=later).summary
    assert (
        summary["ridge"]["verdict"] == feature_importance.NO_RIDGE
        and "ridge" not in summary["baselines"]
    )


def test_each_fold_has_a_regression_of_its_own():
    splits = ({"validation": 0.2, "test": 0.5}, {"validation": 0, "test": 0.2})
    made = [follower(SECTIONS | {"data": SECTIONS["data"] | {"split": s}}) for s in splits]
    policies, dataset = [policy for policy, _ in made], made[0][1]
    joined, ridges = run_ridge(run_relay(policies, dataset.bars, dataset.periods["test"]))
    alone = run_ridge(run_policy(*made[0], "test"))[0]
    assert not np.allclose(ridges[0].weights, ridges[1].weights)
    np.testing.assert_array_equal(joined.log.action[:2400], alone.log.action[:2400])
    assert (joined.log.action != alone.log.action).any()


def test_only_a_feature_that_the_policy_reads_costs_it_anything(followed):
    use = feature_importance.feature_use(followed)
    (label, signal), *others = use["features"].items()
    assert label == "signal" and signal["total_return"] == 0  # it stays flat
    assert signal["return_lost"] == followed.curve.total_return > 0
    assert signal["decisions_changed"] == np.mean(followed.log.action != 1)
    assert [(row["return_lost"], row["decisions_changed"]) for _, row in others] == [(0, 0)] * 4


def test_blanking_one_feature_leaves_the_others_as_they_were():
    policy, dataset = random_policy(SECTIONS)
    found = feature_importance.feature_use(run_policy(policy, dataset, "test"))["features"]
    for i, label in enumerate(dataset.spec.labels):
        features = dataset.features * (np.arange(5) != i)
        expected = run_policy(policy, replace(dataset, features=features), "test").curve
        assert found[label]["total_return"] == expected.total_return


def test_a_long_period_is_measured_on_its_first_bars(followed, monkeypatch):
    monkeypatch.setattr(feature_importance, "BUDGET", 1)
    use = feature_importance.feature_use(followed)
    assert use["bars"] == feature_importance.FEWEST_BARS + 1 < len(followed.log.row)
    equity = followed.curve.equity
    assert use["features"]["signal"]["return_lost"] == equity[use["bars"] - 1] / equity[0] - 1


def test_a_context_that_is_stamped_too_early_rules_out_an_edge():
    bars = walk(session_hours(500))
    daily = bars.groupby(bars["timestamp"].dt.floor("D"))[["close"]].last()

    def suspects(stamped):
        data = {"source": bars, "features": [{"name": "returns", "of": "own"}]}
        data["context"] = {"own": {"source": daily, "stamped": stamped}}
        policy, _ = follower(SECTIONS | {"data": data})
        return analyse(run_policy(policy, prepare(DataSettings(**data)), "test")).summary

    assert suspects("start")["suspect_columns"] == {}
    assert "'own_returns' predicts" in suspects("end")["reason"]


def test_both_work_for_a_book_within_its_limits():
    data = {"source": "synthetic:planted?bars=1500&symbols=5", "window": 1}
    sections = {"data": data, "account": {"positions": [-0.3, 0, 0.3]}, "book": {"max_names": 2}}
    result = run_policy(*follower(sections), "test")
    ridge, _ = run_ridge(result)
    held = np.bincount(ridge.timeline[1], ridge.log.account["quantity"] != 0)
    assert held.max() == 2 and ridge.curve.total_return > result.curve.total_return / 2 > 0
    lost = {
        k: row["return_lost"]
        for k, row in feature_importance.feature_use(result)["features"].items()
    }
    assert lost.pop("signal") == result.curve.total_return and not any(lost.values())
