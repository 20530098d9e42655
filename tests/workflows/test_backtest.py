import json
import subprocess
import sys

import pandas as pd
import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.backtest import backtest
from tests.evaluation.markets import frame
from tests.policies import random_policy
from tests.workflows.helpers import walk


def test_by_default_it_trades_the_test_period(run, tmp_path):
    result = backtest(run, out=tmp_path / "out")
    assert result.steps["timestamp"][0] == pd.Timestamp("2025-05-01", tz="UTC")
    assert result.summary["held_out"] and result.summary["notes"] == []
    assert result.report == tmp_path / "out" / "report.html"
    assert json.loads((tmp_path / "out" / "summary.json").read_text()) == result.summary
    assert result.summary["trades"] == len(result.trades) > 0


def test_a_file_that_grew_keeps_its_periods_and_says_so(run, tmp_path):
    before = backtest(run)
    walk(800).to_csv(tmp_path / "bars.csv", index=False)
    after = backtest(run)
    assert after.steps.equals(before.steps)
    assert "not those that the policy was trained with" in after.summary["notes"][0]
    longer = backtest(run, data=tmp_path / "bars.csv", split="test")
    assert len(longer.steps) == len(before.steps) + 200 and longer.summary["held_out"]


def test_other_bars_of_the_training_dates_are_not_held_out(run):
    summary = backtest(run, data=walk(seed=1, symbol="B")).summary
    assert (summary["split"], summary["held_out"], summary["edge"]) == ("all", False, False)
    assert backtest(run, data=walk(seed=1, start="2030-01-01")).summary["held_out"]


def test_the_layout_of_the_training_file_is_not_forced_on_other_data(tmp_path):
    walk().to_csv(tmp_path / "a.csv", index=False, sep=";")
    walk(symbol="B").to_csv(tmp_path / "b.csv", index=False)
    data = {"source": str(tmp_path / "a.csv"), "separator": ";", "symbols": ["A"]}
    policy, _ = random_policy({"data": data})
    assert list(backtest(policy, data=tmp_path / "b.csv").summary["symbols"]) == ["B"]


def test_costs_and_rules_can_be_changed_and_are_noted(run):
    usual = backtest(run).summary
    dear = backtest(run, overrides={"account.fee_bps": 50}).summary
    assert dear["costs"]["fees"] > 20 * usual["costs"]["fees"]
    assert dear["notes"] == ["account.fee_bps is 50 here, not as in training"]
    assert backtest(run, overrides={"rules.long_only": True}).steps["target"].min() >= 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": walk(freq="h")}, "1h apart, but the policy learned on bars 1d"),
        ({"data": walk(20)}, "needs 29 bars"),
        ({"data": walk(100), "split": "test"}, "Use --split all"),
        ({"split": "holdout"}, "--split must be one of"),
        ({"overrides": {"account.positions": [0, 1]}}, "cannot change once"),
        ({"overrides": {"rules.observe_limits": True}}, "cannot change once"),
        ({"overrides": {"data.split.test": 0.5}}, "cannot change once"),
        ({"overrides": {"rules.stop_los": 0.1}}, "did you mean 'stop_loss'"),
    ],
)
def test_mistakes_are_named_and_write_nothing(run, tmp_path, options, words):
    with pytest.raises(UserError, match=words):
        backtest(run, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_policy_of_a_dataframe_needs_it_again():
    policy, _ = random_policy({"data": {"source": walk()}})
    with pytest.raises(UserError, match="DataFrame"):
        backtest(policy)
    assert backtest(policy, data=walk()).summary["split"] == "test"


@pytest.mark.slowest
def test_targets_on_a_handful_of_bars_need_neither_ray_nor_torch(tmp_path):
    frame([100, 110, 121, 100]).to_csv(tmp_path / "bars.csv", index=False)
    (tmp_path / "e.yaml").write_text("data: {source: bars.csv}\naccount: {slippage_bps: 0}\n")
    (tmp_path / "t.csv").write_text("timestamp,target\n2024-01-01,1\n2024-01-03,0\n")
    script = (
        "import sys; from rllib_masked_trading.workflows.backtest import backtest\n"
        "backtest('e.yaml', targets='t.csv', overrides={'account.fee_bps': 0}, out='out')\n"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    steps = pd.read_parquet(tmp_path / "out" / "steps.parquet")
    assert steps["equity"].tolist() == pytest.approx([100_000, 110_000, 121_000, 121_000])

    with pytest.raises(UserError, match="add --targets"):
        backtest(tmp_path / "e.yaml")


def test_what_a_policy_was_told_of_jumps_holds_for_its_own_bars_and_no_others():
    def halved(seed):
        bars = walk(seed=seed)
        bars.loc[300:, ["open", "high", "low", "close"]] /= 2
        return bars

    policy, _ = random_policy({"data": {"source": halved(0), "jumps": "real"}})
    close = backtest(policy, data=halved(0), split="all").steps["close"]
    assert close.pct_change().min() < -0.45
    with pytest.raises(UserError, match=r"data\.jumps"):
        backtest(policy, data=halved(1))
