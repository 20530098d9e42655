import json
import math
import re

import numpy as np
import pytest

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.evaluation.markets import FREE, frame, trade
from tests.policies import random_policy, wired


def follow(bars):
    return bars.columns["signal"]


def test_ratios_on_a_literal_curve():
    curve = Curve(np.array([0, 30, 31, 60]) * DAY, np.array([100, 120, 90, 99.0]))
    mean, per_year = (0.2 - 0.25 + 0.1) / 3, 3 / (60 / 365.25)
    variance = sum((r - mean) ** 2 for r in (0.2, -0.25, 0.1)) / 2
    assert curve.figures() == pytest.approx(
        {
            "total_return": -0.01,
            "sharpe": mean / math.sqrt(variance) * math.sqrt(per_year),
            "sortino": mean / math.sqrt(0.25**2 / 3) * math.sqrt(per_year),
            "max_drawdown": 0.25,
        }
    )
    assert curve.monthly_returns() == pytest.approx(
        {"1970-01": 0.2, "1970-02": -0.25, "1970-03": 0.1}
    )


@pytest.mark.parametrize(("source", "per_year"), [("sample:sp500", 252), (None, 24 * 365.25)])
def test_a_year_has_as_many_bars_as_the_data_says(source, per_year):
    result = trade(source or frame([1.0] * 99, freq="h"), lambda bars: [0] * len(bars))
    assert result.curve.bars_per_year == pytest.approx(per_year, rel=0.005)


def test_trade_figures_on_a_literal_market():
    result = trade(frame([100, 110, 110, 104.5, 104.5]), [1, 0, 1, 0, None])
    summary = analyse(result).summary
    assert (summary["trades"], summary["round_trips"], summary["win_rate"]) == (4, 2, 0.5)
    assert (summary["mean_win"], summary["mean_loss"]) == pytest.approx((0.1, -0.05))
    assert summary["exposure"] == pytest.approx(0.5)
    assert summary["turnover"] == pytest.approx(365.25)  # all its equity, once a day


def test_at_a_flat_price_the_loss_is_the_costs():
    account = {"fee_bps": 10, "fee_fixed": 5, "slippage_bps": 20, "borrow_rate": 0.1}
    summary = analyse(trade(frame([100] * 6), [1, -1, None, -0.5, 0, None], account)).summary
    assert min(summary["costs"].values()) > 0
    assert summary["costs"]["total"] == pytest.approx(-100_000 * summary["total_return"])
    assert summary["break_even_fee_bps"] is None


def test_at_the_break_even_fee_the_profit_is_gone():
    source = "synthetic:planted?bars=3000"
    cheap = analyse(trade(source, follow, {"fee_bps": 1})).summary
    dear = trade(source, follow, {"fee_bps": cheap["break_even_fee_bps"]})
    assert cheap["total_return"] > 2
    assert dear.curve.total_return == pytest.approx(0, abs=0.01)


def test_baselines_pay_costs_and_one_obeys_the_stop():
    closes, fee = [100, 100, 90, 120], FREE | {"fee_bps": 100}
    found = analyse(trade(frame(closes), [0] * 4, fee, {"stop_loss": 0.05})).summary["baselines"]
    assert found["buy_and_hold"]["total_return"] == pytest.approx(1.2 / 1.01 - 1)
    stopped_and_back = 0.95 * 0.99 / 1.01 * (120 / 90) / 1.01
    assert found["long_under_rules"]["total_return"] == pytest.approx(stopped_and_back - 1)
    assert found["flat"]["total_return"] == 0
    without_rules = analyse(trade(frame(closes), [0] * 4, fee)).summary["baselines"]
    assert set(without_rules) == {"buy_and_hold", "flat", "random_legal"}


def test_random_play_obeys_the_rules():
    falling = frame(100 * 0.99 ** np.arange(60))
    equity = analyse(trade(falling, [0] * 60, rules={"long_only": True})).baselines["random_legal"]
    assert equity.returns.max() <= 1e-12 and equity.total_return < -0.1


@pytest.mark.parametrize("bars", [1, 2, 40])
def test_the_summary_of_an_idle_account_is_strict_json(bars):
    summary = analyse(trade(frame([5.0] * bars), [None] * bars)).summary
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert (summary["edge"], summary["sharpe"], summary["total_return"]) == (False, 0, 0)


def wanting(preference, market="costly?", split=None, **sections):
    data = {"source": f"synthetic:{market}bars=9000", "window": 1, "split": split or {}}
    policy, dataset = random_policy({"data": data, **sections})
    tensors = {name: 0 * tensor for name, tensor in policy.tensors.items()}
    tensors["policy.2.bias"] = np.array(preference, np.float32)
    return Policy(policy.manifest, tensors), dataset


FLAT = [0, 0, 1, 0, 0]


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("preference", "sections", "words"),
    [
        ([1, 0, 0.5, 0, 0], {"rules": {"long_only": True}}, "stays flat. long_only blocked"),
        ([0, 0, 0, 0, 0.1], {"rules": {"min_confidence": 0.9}}, "rules.min_confidence"),
        # 2.58 deviations of 3 bp that fade by a tenth a bar are worth 77 bp; by a half, 15.
        (FLAT, {"account": {"fee_bps": 12}}, r"Training missed .* about [6-9]\d.* costs 26\."),
        (FLAT, {"account": {"fee_bps": 12}, "market": "costly?persistence=0.5&"}, "Costs are abo"),
        (FLAT, {"account": {"fee_bps": 50}, "market": "random-walk?"}, "flat. No signal was found"),
        ([0, 0, 0, 0, 1], {}, "stays at level 1. Training missed"),
        ([0, 0, 0, 0, 1], {"market": "costly?drift=0.002&"}, "drift outweighs"),
    ],
)
def test_a_constant_policy_is_flagged_with_its_cause(preference, sections, words):
    summary = analyse(run_policy(*wanting(preference, **sections), "test")).summary
    assert summary["constant_policy"] and not summary["edge"]
    assert re.search(words, summary["warnings"][0])


def test_a_policy_that_hardly_trades_is_flagged_too():
    data = {"source": "synthetic:costly?bars=9000&edge=0", "window": 1}
    rare = wired({"data": data, "account": {"positions": [0, 1]}}, [1], [[0, 2.3], [1, 0]])
    summary = analyse(run_policy(*rare, "test")).summary
    assert summary["trades"] > 2 and not summary["constant_policy"]
    assert summary["warnings"][0].startswith("Nearly constant policy: it stays flat on 9")


def test_a_run_with_no_test_period_is_warned_of_its_collapse(tmp_path):
    policy, dataset = wanting(FLAT, split={"validation": 0, "test": 0})
    with pytest.warns(UserWarning, match="it stays flat. Training missed"):
        assert MarketTask(Experiment.load("costly"), dataset).test(policy, tmp_path) is None


def test_a_policy_that_trades_gets_no_such_warning():
    policy, dataset = random_policy({"data": {"source": "synthetic:planted?bars=900"}})
    summary = analyse(run_policy(policy, dataset, "test")).summary
    assert not summary["constant_policy"] and not summary["warnings"]
