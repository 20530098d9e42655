"""A book is an edge for picking names or timing, and not for holding the market."""

import numpy as np
import pytest
from pytest import approx

from benchmarks import book_edges
from benchmarks.book_edges import BARS, RISE, frame, rising, trade
from rllib_masked_trading.evaluation.baselines import passive
from rllib_masked_trading.evaluation.statistics.book_sources import sources
from rllib_masked_trading.evaluation.statistics.evidence import LEVEL, weigh
from rllib_masked_trading.evaluation.statistics.summary import analyse
from tests.evaluation import markets


@pytest.fixture(autouse=True)
def one_random_play(monkeypatch):
    monkeypatch.setattr(passive, "MAX_RANDOM_PLAYS", 1)


@pytest.mark.slowest
def test_at_most_one_of_twenty_panels_of_correlated_walks_is_an_edge():
    summaries = [analyse(book_edges.signal(seed, "edge=0")).summary for seed in range(20)]
    assert min(summary["trades"] for summary in summaries) > 100
    assert sum(summary["edge"] for summary in summaries) <= 1


@pytest.mark.parametrize("name", list(book_edges.FALSE)[1:])
def test_holding_a_rising_market_is_no_edge(name):
    found = [weigh(book_edges.FALSE[name](seed)) for seed in range(3)]
    assert np.median([evidence.p_profit for evidence in found]) <= LEVEL
    assert np.median([evidence.p_timing for evidence in found]) > 2 * LEVEL


@pytest.mark.parametrize("name", book_edges.REAL)
def test_a_real_edge_is_found_and_named(name):
    summary = analyse(book_edges.REAL[name](1)).summary
    found, timed = summary["book"]["sources"], "timing" in name
    assert summary["edge"]
    assert (found["p_timing"] <= LEVEL, found["p_picking"] <= LEVEL) == (timed, not timed)


def test_the_profit_of_high_betas_is_put_down_to_the_market():
    summary = analyse(book_edges.high_betas(1)).summary
    assert not summary["edge"] and "explained by the market's own drift" in summary["reason"]
    found = summary["book"]["sources"]
    assert found["beta"] == approx(1.8 / 1.1, abs=0.1)
    assert found["market"] == approx(1.8 * RISE * 365, rel=0.5)


def test_copies_of_a_name_are_no_more_evidence_than_one():
    rng = np.random.default_rng(3)
    returns, side = rng.normal(0, 0.01, (1, BARS)), rng.choice([-1.0, 1.0], BARS)
    one, many = (
        weigh(trade(frame(returns.repeat(count, 0)), lambda b: np.resize(side, len(b)), count))
        for count in (1, 16)
    )
    assert 0.05 < one.p_timing < 0.95
    assert (many.p_timing, many.p_profit) == approx((one.p_timing, one.p_profit), abs=0.002)


def test_missing_bars_do_not_pass_for_a_low_beta():
    rng = np.random.default_rng(0)
    bars = frame(rising(rng, np.ones((10, 1))) + 0.005)
    bars = bars[(bars["symbol"] > "N003") | (rng.random(len(bars)) < 0.65)]
    bars = (
        bars.assign(open=bars.groupby("symbol")["close"].shift())
        .dropna()
        .drop(columns=["high", "low"])
    )
    levels = np.where(bars["symbol"] > "N003", 0, 0.25).tolist()
    account = markets.FREE | {"positions": [0, 0.25], "delist_after_days": 99}
    found = weigh(markets.trade(bars, levels, account, book={}))
    assert found.p_profit < 0.001 and found.p_timing > 0.1


def test_low_betas_are_not_blamed_for_lagging_a_rising_market():
    rng, betas = np.random.default_rng(0), np.linspace(0.2, 2, 20)[:, None]
    found = sources(trade(frame(rising(rng, betas)), lambda _: (1 / betas).repeat(BARS)))
    assert found.beta == approx(0.34 / 1.1, abs=0.1)
