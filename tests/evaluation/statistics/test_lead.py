"""The tuned baselines, and whether a policy beats them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.linear_model import Ridge

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.synthetic import Optimum, expected_gain
from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_relay
from rllib_masked_trading.evaluation.backtest.trades import trades_frame
from rllib_masked_trading.evaluation.baselines import forecasts
from rllib_masked_trading.evaluation.baselines.tuned import fit, run_tuned
from rllib_masked_trading.evaluation.report import console
from rllib_masked_trading.evaluation.report.page import render_page
from rllib_masked_trading.evaluation.statistics import lead
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.workflows.backtest import backtest
from tests.evaluation.statistics.following import SECTIONS, SOURCE, follower
from tests.policies import random_policy, wired


def tuned(sections, name):
    return run_tuned(run_policy(*random_policy(sections), "test"), only=[name])[name]


def bars_of(returns):
    """Daily, from `returns [names, bars]`. Each opens at the close before it."""
    closes = 100 * np.cumprod(1 + returns, 1)
    days = pd.date_range("2000", periods=returns.shape[1], tz="UTC")
    frame = pd.concat(
        pd.DataFrame({"timestamp": days, "symbol": f"S{i}", "open": c / (1 + r), "close": c})
        for i, (c, r) in enumerate(zip(closes, returns, strict=True))
    )
    prices = frame[["open", "close"]]
    return frame.assign(high=prices.max(axis=1), low=prices.min(axis=1))


def test_the_regression_is_scikit_learns_ridge_on_the_training_period():
    policy, dataset = random_policy(SECTIONS)
    result, opens = run_policy(policy, dataset, "test"), dataset.bars.open
    inputs = forecasts.Inputs(result.scenario, dataset.features, 2, neutral=False)
    found = list(forecasts.ridges(inputs, *(dataset.periods[k] for k in ("train", "validation"))))
    assert len(found) == 3
    for forecast in found:
        horizon, penalty, window = forecast.settings.values()
        first, last = dataset.periods["train"][0]
        rows, later = np.arange(first, last - horizon), result.log.row
        x = np.hstack([np.roll(dataset.features, lag, 0) for lag in range(window)])
        y = opens[rows + 1 + horizon] / opens[rows + 1] - 1
        expected = Ridge(penalty * len(rows)).fit(x[rows], y).predict(x[later])
        np.testing.assert_allclose(forecast.predict(inputs, later), expected, atol=1e-6)


@pytest.mark.parametrize(("persistence", "fee"), [(0.9, 12), (0.99, 36)])
def test_under_costs_its_band_comes_near_the_optimum(persistence, fee):
    source = f"synthetic:costly?persistence={persistence}&bars=100000"
    account = {"fee_bps": fee, "slippage_bps": 0}
    ridge = tuned({"data": {"source": source}, "account": account}, "ridge").backtest
    columns = {k: v[ridge.log.row] for k, v in ridge.scenario.bars.columns.items()}
    best = Optimum(source, ridge.scenario.account.positions, fee / 1e4).levels(columns)
    gains = [expected_gain(columns, each, fee / 1e4, source) for each in (ridge.log.target, best)]
    assert gains[0] > 0.93 * gains[1]


@pytest.mark.parametrize("book", [None, {"max_net": 0.3}])
def test_the_test_period_has_no_say_in_them(book):
    data = {"source": "synthetic:planted?bars=2700&symbols=3", "window": 2}
    account = {"positions": [-0.3, 0, 0.3]}
    policy, dataset = random_policy({"data": data, "account": account, "book": book})
    bars = dataset.bars
    noise = np.random.default_rng(0).uniform(0.5, 2, len(bars))
    factor = np.where(bars.time >= dataset.spans["test"][0], noise, 1)
    moved = replace(
        bars, **{k: getattr(bars, k) * factor for k in ("open", "high", "low", "close")}
    )
    before, after = (
        [
            (rule.settings(), rule.unit)
            for rule in fit(policy, b, ["ridge", "trees", "trend"]).values()
        ]
        for b in (bars, moved)
    )
    assert before == after and len(before) == 3


def test_they_obey_the_rules_and_pay_the_costs(monkeypatch):
    with_fills = lambda *given, brief: simulate(*given)  # noqa: E731
    monkeypatch.setattr(f"{run_tuned.__module__}.simulate", with_fills)

    def traded(account, rules):
        sections = SECTIONS | {"account": SECTIONS["account"] | account, "rules": rules}
        return trades_frame(tuned(sections, "ridge").backtest)

    trades = traded({}, {"long_only": True, "min_hold_bars": 6, "min_confidence": 0.99})
    assert trades["quantity"].cumsum().min() > -1e-6 and len(trades) > 20
    held = trades["timestamp"].diff()[trades["quantity"] < 0]
    assert held.min() >= pd.Timedelta("6h") and (trades["fee"] > 0).all()
    assert len(traded({"fee_bps": 60}, {})) < len(traded({}, {})) / 3


def test_the_trend_rule_finds_how_long_trends_last():
    def found(bars):
        rng = np.random.default_rng(0)
        drift = rng.choice([-1, 1], (1, 6000 // bars)).repeat(bars, 1) * 0.02 / bars**0.5 * 2
        frame = bars_of(drift + rng.normal(0, 0.01, drift.shape))
        baseline = tuned({"data": {"source": frame}}, "trend")
        assert baseline.backtest.curve.sharpe > 1
        return baseline.rules[0].settings()["lookback"]

    assert found(20) == 5 < found(300)


@pytest.mark.parametrize("name", ["ridge", "momentum"])
def test_a_neutral_book_buys_the_strong_and_sells_the_weak_in_a_rising_market(name):
    drifts = np.array([[0.001], [0.002], [0.004], [0.005]])
    frame = bars_of(drifts + np.random.default_rng(0).normal(0, 0.004, (4, 600)))
    sections = {"data": {"source": frame}, "account": {"positions": [-0.2, 0, 0.2]}}
    log = tuned(sections | {"book": {"max_net": 0.25}}, name).backtest.log
    held = log.target.reshape(4, -1).mean(1)
    assert (
        held[0] < -0.15 and held[3] > 0.15 and np.abs(log.target.reshape(4, -1).sum(0)).max() < 0.25
    )


def test_the_report_names_the_best_when_learning_adds_nothing():
    analysis = analyse(run_policy(*follower(), "test"))
    summary = analysis.summary
    best = summary["best_baseline"]
    assert summary["edge"] and summary["ridge"]["beaten"] is best["beaten"] is False
    assert summary["trend"]["beaten"] and best["name"] in ("ridge", "trees")
    assert summary["baselines"]["ridge"]["sharpe"] > summary["sharpe"] / 2

    def shown(summary):
        terminal = Console(width=500)
        with terminal.capture() as printed:
            terminal.print(console.render(summary))
        return printed.get(), render_page(replace(analysis, summary=summary))

    for text in shown(summary):
        assert "does not beat the tuned baselines" in text and lead.PHRASES[best["name"]] in text
    stored = {k: v for k, v in summary.items() if k not in ("best_baseline", "trees", "trend")}
    assert all("adds nothing over a ridge regression" in text for text in shown(stored))


@pytest.mark.parametrize("bars", [4000, 8000])
def test_a_signal_that_no_line_can_use_beats_all_but_the_trees(bars):
    frame = load_bars(SOURCE)[:bars]
    signs = np.random.default_rng(0).choice([-1, 1], len(frame))
    frame = frame.assign(size=(frame["signal"] + 1) * signs)  # 0 is down, and ±2 is up
    data = {"source": frame, "features": [], "columns": ["size"], "window": 1}
    output = [[-1, -1, 0.4], [0, 0, 0], [1, 1, -1.1]]
    result = run_policy(*wired(SECTIONS | {"data": data}, [1, -1], output), "test")
    _, found = lead.against_baselines(result)
    best = found["best_baseline"]
    assert found["ridge"]["beaten"] and "does better than a ridge" in found["ridge"]["verdict"]
    if bars < 5000:
        assert best["beaten"] and lead.NO_TREES in best["verdict"]
    else:
        assert (best["name"], best["beaten"]) == ("trees", False)
    best = lead.against_baselines(replace(result, held_out=False))[1]["best_baseline"]
    assert best["beaten"] is None and "cannot be compared with" in best["verdict"]


def test_on_other_data_they_are_still_fitted_on_the_policys_own():
    policy, _ = follower()
    later = load_bars("synthetic:planted?bars=900&seed=2")
    later["timestamp"] += pd.Timedelta("4000D")
    assert backtest(policy, data=later).summary["baselines"]["ridge"]["total_return"] > 0
    lost = {"source": load_bars(SOURCE), "columns": ["signal"]}
    summary = backtest(follower(SECTIONS | {"data": lost})[0], data=later).summary
    assert "no tuned baseline to compare with" in summary["best_baseline"]["verdict"]
    assert summary["ridge"]["beaten"] is None and "ridge" not in summary["baselines"]


def test_each_fold_has_baselines_of_its_own():
    splits = ({"validation": 0.2, "test": 0.5}, {"validation": 0, "test": 0.2})
    made = [follower(SECTIONS | {"data": SECTIONS["data"] | {"split": s}}) for s in splits]
    policies, dataset = [policy for policy, _ in made], made[0][1]
    found = run_tuned(run_relay(policies, dataset.bars, dataset.periods["test"]))
    assert list(found) == ["ridge", "trend"]  # the first fold is too short for trees
    joined, rules = found["ridge"]
    first, second = (run_tuned(run_policy(*own, "test"))["ridge"].backtest.log for own in made)
    assert rules[0].unit != rules[1].unit
    np.testing.assert_array_equal(joined.log.action[:2400], first.action[:2400])
    np.testing.assert_array_equal(joined.log.action[-1500:], second.action[-1500:])
