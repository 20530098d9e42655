"""Yearly figures of short samples, and ratios whose denominator is only rounding."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from benchmarks import book_edges
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.statistics.overfitting import (
    block_sums,
    overfitting_probability,
)
from rllib_masked_trading.evaluation.statistics.summary import analyse
from tests.evaluation.markets import frame, trade


def market(step, hours=None, week=range(5), zone="UTC"):
    """Its bars from a Monday on."""
    times = pd.date_range("2024-04-08", "2024-09-20", freq=step, tz=zone)
    times = times[times.day_of_week.isin(week)]
    return times[times.indexer_between_time(*hours)] if hours else times


MARKETS = {  # the bars, and how many a day has
    "shares": (market("30min", ("9:30", "15:30"), zone="America/New_York"), 13),
    "over midnight in UTC": (market("h", ("10:00", "15:00"), zone="Australia/Sydney"), 6),
    "from Sunday to Thursday": (market("15min", ("10:00", "14:45"), (6, 0, 1, 2, 3)), 20),
    "with a lunch break": (
        market("h", ("9:00", "11:00")).union(market("h", ("13:00", "14:00"))),
        5,
    ),
}


def yearly(times):
    return Curve(times.as_unit("us").asi8, np.ones(len(times))).bars_per_year


@pytest.mark.parametrize("name", MARKETS)
def test_a_few_sessions_stand_for_a_year_of_such_sessions(name):
    times, daily = MARKETS[name]
    for days in (1, 2, 3, 5, 6, 10, 19, 21, 23, 60):
        for first in range(0, 7 * daily, daily if days == 1 else 4):
            assert 251 < yearly(times[first : first + days * daily]) / daily < 262, (days, first)


def test_so_do_a_few_weeks_of_daily_bars():
    for days in (6, 10, 15, 20, 25, 61):
        for first in range(5):
            assert 251 < yearly(market("D")[first : first + days]) < 262


@pytest.mark.parametrize(("week", "days"), [(range(7), 365), (range(6), 313), (range(5), 256)])
def test_a_market_that_never_sleeps_has_the_days_that_its_week_shows(week, days):
    times = market("h", week=week).delete([30, 100])
    for count in (200, 400, 1000):
        assert yearly(times[:count]) == approx(24 * days, rel=0.03)


def test_a_change_to_summer_time_is_no_holiday():
    days = pd.bdate_range("2024-03-04", periods=10, tz="America/New_York")
    hours = pd.DatetimeIndex([day + pd.Timedelta(hours=h) for day in days for h in range(10, 16)])
    assert (yearly(days), yearly(hours)) == approx((252, 6 * 252), rel=0.02)


def test_two_days_round_the_clock_are_not_taken_for_sessions():
    assert yearly(market("h")[:48]) == approx(24 * 365.25)


def test_the_summary_of_one_week_is_in_years_of_trading():
    times = MARKETS["shares"][0][:65]
    bars = frame(100 + np.arange(65) % 2).assign(timestamp=times)
    result = trade(bars, [1] + [None] * 64)
    summary, returns = analyse(result).summary, result.returns
    assert summary["bars_per_year"] == 13 * 252
    assert summary["sharpe"] == approx(returns.mean() / returns.std(ddof=1) * (13 * 252) ** 0.5)
    assert summary["turnover"] == approx(13 * 252 / 64)


def test_rounding_is_neither_risk_nor_loss():
    time = np.arange(100) * 86_400_000_000
    wobble = 1 + 4e-15 * (np.arange(100) % 2)
    assert Curve(time, 1.001 ** np.arange(100) * wobble).sharpe == 0
    assert Curve(time, np.where(time > time[50], 1.1, 1) * wobble).sortino is None


def test_a_trial_whose_returns_never_vary_does_not_win_by_rounding():
    good = np.random.default_rng(0).normal(0.01, 0.01, 1600)
    steady = [np.full(1600, gain) for gain in np.linspace(-1e-3, -1e-4, 7)]
    trials = [[[block_sums(returns)]] for returns in (good, *steady)]
    assert overfitting_probability(trials[1:]) == 0.5 and overfitting_probability(trials) == 0


@pytest.mark.parametrize("digits", [15, 6])
def test_a_market_that_does_not_move_gives_no_absurd_beta(digits):
    moves = np.random.default_rng(0).normal(0, 0.01, 100)
    bars = book_edges.frame(np.stack([0.001 + moves, 0.001 - moves]))
    bars = bars.round(dict.fromkeys(["open", "high", "low", "close"], digits))
    result = book_edges.trade(bars, lambda _: np.repeat([1, 0], 100), places=1)
    assert analyse(result).summary["book"]["sources"]["beta"] == approx(1)
