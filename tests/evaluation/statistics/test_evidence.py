from dataclasses import replace

import numpy as np
import pytest

from rllib_masked_trading.evaluation.statistics import evidence
from rllib_masked_trading.evaluation.statistics.summary import analyse
from tests.evaluation.markets import frame, trade

COSTS = {"fee_bps": 1, "slippage_bps": 1}
RISING = "synthetic:random-walk?bars=3000&drift=0.001&seed={}"


def follow(bars):
    return bars.columns["signal"]


def test_following_a_planted_signal_is_an_edge_only_on_held_out_bars():
    result = trade("synthetic:planted?bars=2000", follow, COSTS)
    summary = analyse(result).summary
    assert summary["edge"] and summary["verdict"] == "There is evidence of an edge."
    assert 0 < summary["sharpe_interval"][0] < summary["sharpe"] < summary["sharpe_interval"][1]
    seen = analyse(replace(result, held_out=False)).summary
    assert not seen["edge"] and "overlap" in seen["reason"]


def test_timing_is_an_edge_in_a_rising_market_too():
    source = "synthetic:planted?bars=3000&drift=0.001"
    assert analyse(trade(source, lambda bars: follow(bars).clip(0), COSTS)).summary["edge"]


@pytest.mark.parametrize("seed", range(4))
def test_being_long_at_random_times_in_a_rising_market_is_no_edge(seed):
    summary = analyse(trade(RISING.format(seed), lambda bars: follow(bars).clip(0))).summary
    assert summary["evidence"]["p_profit"] < 0.001  # the profit itself is beyond doubt
    assert not summary["edge"] and "market's own drift" in summary["reason"]


@pytest.mark.parametrize("level", [0.5, 1, 3])
def test_holding_any_level_earns_nothing_from_timing(level):
    account = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0, "positions": [0, level]}
    result = trade(RISING.format(0), [level] * 3000, account)
    assert result.curve.total_return > 1
    assert evidence.timing_returns(result) == pytest.approx(0, abs=1e-12)
    assert not analyse(result).summary["edge"]


def test_holding_the_symbol_that_rose_is_no_timing():
    result = trade(RISING.format(0) + "&symbols=2", [1] * 3000 + [0] * 3000)
    assert evidence.timing_returns(result) == pytest.approx(0, abs=1e-12)


def test_timing_on_a_literal_market():
    result = trade(frame([100, 110, 99]), [1, 0, None])
    # The levels are 1 and 0 about a mean of 0.5, and the returns +10% and -10% about 0.
    assert evidence.timing_returns(result) == pytest.approx([0.05, 0.05])


def test_a_few_lucky_trades_are_no_edge():
    closes = 100 * np.cumprod([1.0] + [1.01] * 50 + [0.99] * 50)
    summary = analyse(trade(frame(closes), [1] * 50 + [-1] * 51)).summary
    assert max(summary["evidence"]["p_profit"], summary["evidence"]["p_timing"]) < 0.001
    assert not summary["edge"] and "fewer than 10 fills" in summary["reason"]


@pytest.mark.parametrize("count", [1000, 50_000])
def test_the_interval_of_independent_returns_is_the_textbook_one(count):
    returns = np.random.default_rng(0).normal(0, 0.01, count)
    low, high = evidence.bootstrap(returns, returns, bars_per_year=1).sharpe_interval
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(count), rel=0.15)


def test_returns_that_come_in_runs_get_a_wider_interval():
    returns = np.repeat(np.random.default_rng(0).normal(0, 0.01, 100), 16)
    low, high = evidence.bootstrap(returns, returns, bars_per_year=1).sharpe_interval
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(100), rel=0.25)  # not of 1,600
