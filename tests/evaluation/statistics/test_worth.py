"""The features that a policy uses."""

from dataclasses import replace

import numpy as np
import pytest

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.statistics import what_if
from rllib_masked_trading.evaluation.statistics.summary import analyse
from tests.data.features.markets import session_hours, walk
from tests.evaluation.statistics.following import SECTIONS, follower
from tests.policies import random_policy


@pytest.fixture(scope="module")
def followed():
    return run_policy(*follower(), "test")


def test_only_a_feature_that_the_policy_reads_costs_it_anything(followed):
    use = what_if.feature_use(followed)
    (label, signal), *others = use["features"].items()
    assert label == "signal" and signal["total_return"] == 0  # it stays flat
    assert signal["return_lost"] == followed.curve.total_return > 0
    assert signal["decisions_changed"] == np.mean(followed.log.action != 1)
    assert [(row["return_lost"], row["decisions_changed"]) for _, row in others] == [(0, 0)] * 4


def test_blanking_one_feature_leaves_the_others_as_they_were():
    policy, dataset = random_policy(SECTIONS)
    found = what_if.feature_use(run_policy(policy, dataset, "test"))["features"]
    for i, label in enumerate(dataset.spec.labels):
        features = dataset.features * (np.arange(5) != i)
        expected = run_policy(policy, replace(dataset, features=features), "test").curve
        assert found[label]["total_return"] == expected.total_return


def test_a_long_period_is_measured_on_its_first_bars(followed, monkeypatch):
    monkeypatch.setattr(what_if, "BUDGET", 1)
    use = what_if.feature_use(followed)
    assert use["bars"] == what_if.FEWEST_BARS + 1 < len(followed.log.row)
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


def test_a_book_loses_its_return_with_its_signal():
    data = {"source": "synthetic:planted?bars=1500&symbols=5", "window": 1}
    sections = {"data": data, "account": {"positions": [-0.3, 0, 0.3]}, "book": {"max_names": 2}}
    result = run_policy(*follower(sections), "test")
    lost = {k: row["return_lost"] for k, row in what_if.feature_use(result)["features"].items()}
    assert lost.pop("signal") == result.curve.total_return and not any(lost.values())
