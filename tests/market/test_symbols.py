"""Several symbols: their own intervals, their share of the cash, and their ends."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import Policy, TradingEnv, load_bars
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.request.inputs import InputError
from tests.evaluation.markets import trade
from tests.market.helpers import FREE, LONG, frame, random_frame, sections
from tests.policies import random_policy
from tests.serving import as_json, backtest_requests, flat_account


def beside_daily_bars(hourly):
    return pd.concat([frame([100] * 300, symbol="DAILY"), hourly.assign(symbol="HOURLY")])


def test_trades_a_day_are_limited_for_an_hourly_symbol_beside_a_daily_one():
    bars = beside_daily_bars(frame([100] * 24, freq="1h"))
    result = trade(bars, [None] * 300 + [1, 0] * 12, rules={"max_trades_per_day": 2})
    assert len(result.trades_frame()) == 2
    assert result.log.blocked.any()


def test_the_daily_loss_is_limited_for_an_hourly_symbol_beside_a_daily_one():
    closes = 100 * 0.99 ** np.arange(24)
    bars = beside_daily_bars(frame(list(closes), freq="1h"))
    result = trade(bars, [None] * 300 + [1, 0] * 12, rules={"daily_loss_limit": 0.025})
    assert result.log.equity[-1] == approx(50_000 * 0.99**3)


def test_daily_rules_hold_at_the_fill_when_bars_come_sooner_than_their_interval():
    bars = pd.concat([frame([100] * 99, "2023-01-01"), frame([100] * 24, freq="1h")])
    result = trade(bars, [None] * 99 + [1, 0] * 12, rules={"max_trades_per_day": 2})
    assert result.trades_frame()["filled"].sum() == 2


def test_training_masks_by_each_symbols_interval():
    bars = beside_daily_bars(frame([100] * 24, freq="1h"))
    env = TradingEnv(sections(bars, rules={"max_trades_per_day": 1}), episode_length=0)
    bound = {}
    for seed in range(100):
        env.reset(seed=seed)
        hourly = _row(env) >= 300
        env.step(3)
        bound[hourly] = env.blocked_by(LONG)
    assert bound == {True: ["max_trades_per_day"], False: []}


def test_a_symbol_that_trading_hours_never_let_trade_is_named():
    bars = beside_daily_bars(frame([100] * 24, freq="1h"))
    result = trade(bars, [1] * 324, rules={"trading_hours": ["09:00", "17:00"]})
    assert set(result.trades_frame()["symbol"]) == {"HOURLY"}
    assert any("trading_hours" in text and "DAILY" in text for text in result.warnings)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    rng = np.random.default_rng(0)
    daily = random_frame(rng, 400, freq="1D").assign(symbol="DAILY")
    bars = load_bars(pd.concat([daily, random_frame(rng, 200).assign(symbol="HOURLY")]))
    data = {"source": bars, "jumps": "real", "features": ["returns"], "window": 5}
    policy, dataset = random_policy({"data": data, "rules": {"max_trades_per_day": 1}})
    policy.save(folder := tmp_path_factory.mktemp("policy"))
    return Policy.load(folder), dataset, bars


def test_a_saved_policy_serves_each_symbol_as_its_backtest_did(mixed):
    policy, dataset, bars = mixed
    steps, requests = backtest_requests(policy, dataset, bars, "all")
    masks = [list(mask) for mask in steps["action_mask"]]
    assert [decision.action_mask for decision in policy.act_many(requests)] == masks
    bound = steps["action_mask"].map(all).groupby(steps["symbol"]).all()
    assert bound.to_dict() == {"DAILY": True, "HOURLY": False}
    unnamed = policy.act_many(request | {"symbol": None} for request in requests)
    assert [decision.action_mask for decision in unnamed] == masks


def test_bars_that_fit_several_intervals_must_say_which(mixed):
    policy, _, bars = mixed
    spec = {"features": [], "window": 1, "source": bars}
    policy, _ = random_policy({"data": spec, "rules": {"max_trades_per_day": 1}})
    request = {"bars": as_json(bars[400:401]), "account": flat_account(trades_today=1)}
    unsure, named, told = policy.act_many(
        [request, request | {"symbol": "DAILY"}, request | {"interval_seconds": 3600}]
    )
    assert isinstance(unsure, InputError) and unsure.field == "interval_seconds"
    assert (sum(named.action_mask), sum(told.action_mask)) == (5, 1)


def test_a_policy_that_stored_one_interval_for_mixed_bars_binds_the_daily_rules(mixed):
    policy, dataset, bars = mixed
    data = policy.manifest.data.model_copy(update={"spacings": (), "odd_runs": (199, 2)})
    first_format = Policy(policy.manifest.model_copy(update={"data": data}), policy.tensors)
    account = flat_account(trades_today=1)
    assert sum(first_format.act(bars[400:406], account).action_mask) == 1
    assert run_policy(first_format, dataset, "all").log.blocked.any()


def test_training_gives_each_account_the_backtests_share_of_the_cash():
    bars = pd.concat(frame([100] * 3, symbol=name) for name in "ABCD")
    account, rules = FREE | {"fee_fixed": 100}, {"lot_size": 100}
    env = TradingEnv(sections(bars, account, rules), episode_length=0)
    assert env.reset(seed=0)[1]["equity"] == 25_000
    backtest = trade(bars, [1] * 12, account, rules)
    assert env.step(LONG)[4]["equity"] == backtest.log.equity[1] == 24_900


def ends_early(resumes=False, days=40):
    gone = frame([100, 100, 80], symbol="GONE")
    back = frame([200] * 9, "2024-02-01", symbol="GONE")
    return pd.concat([gone, *[back] * resumes, frame([10] * days, symbol="LASTS")])


def hold(bars, **account):
    return trade(bars, [1] + [None] * (len(bars) - 1), FREE | account)


def test_a_symbol_whose_bars_end_is_closed_after_a_time_at_a_loss():
    result = hold(ends_early(), delist_after_days=5, delist_loss=0.25)
    declared = pd.Timestamp("2024-01-09", tz="UTC")  # its last bar ended as the 4th began
    row = result.trades_frame().iloc[-1]
    assert (row["reason"], row["timestamp"], row["price"]) == ("delisted", declared, 60)
    assert (row["position"], row["profit"]) == (0, -20_000)
    assert result.curve.equity[2:].tolist() == [90_000] * 6 + [80_000] * 32
    assert result.symbol_curves()["GONE"].total_return == approx(-0.4)
    assert result.delistings[["symbol", "loss", "resumed"]].to_numpy().tolist() == [
        ["GONE", 10_000, False]
    ]
    assert any("GONE" in text and "2024-01-09" in text for text in result.warnings)


def test_by_default_it_is_closed_at_its_last_price():
    result = hold(ends_early())
    assert result.trades_frame()[["reason", "price"]].iloc[-1].tolist() == ["delisted", 80]
    assert result.curve.equity[-1] == 90_000


def test_a_delisting_does_not_know_whether_the_bars_come_back():
    account = {"delist_after_days": 5, "delist_loss": 0.25, "borrow_rate": 0.1}
    gone, back = hold(ends_early(), **account), hold(ends_early(resumes=True), **account)
    assert back.curve.equity.tolist() == gone.curve.equity.tolist()
    pd.testing.assert_frame_equal(back.trades_frame(), gone.trades_frame())
    assert back.delistings["resumed"].tolist() == [True]
    patient = hold(ends_early(resumes=True), delist_after_days=60)
    assert patient.delistings.empty and patient.curve.equity[-1] == 150_000


def test_a_debt_that_a_delisting_leaves_does_not_grow_when_the_bars_come_back():
    bars, account = ends_early(resumes=True), {"borrow_rate": 0.1, "delist_loss": 1}
    result = trade(bars, [2] + [None] * (len(bars) - 1), FREE | account | {"positions": [0, 2]})
    debt = result.trades_frame().set_index("reason")["cash"]["delisted"]
    assert result.symbol_curves()["GONE"].equity[-1] == debt < 0


def back_after_a_delisting(levels, rules=None):
    """Hourly bars that stop on one day, and are delisted and come back on the next."""
    gone, back = (
        frame([100] * 4, at, "1h", symbol="A") for at in ("2024-01-01", "2024-01-02 06:00")
    )
    bars = pd.concat([gone, back, frame([10] * 48, freq="1h", symbol="B")])
    account = FREE | {"delist_after_days": 1, "delist_loss": 0.25}
    return trade(bars, levels + [None] * (len(bars) - len(levels)), account, rules).trades_frame()


@pytest.mark.parametrize("rules", [{"daily_loss_limit": 0.2}, {"max_trades_per_day": 1}])
def test_a_delisting_counts_toward_the_daily_rules_when_the_bars_come_back(rules):
    levels = [1, None, None, None, 1]
    assert back_after_a_delisting(levels)["reason"].tolist() == ["order", "delisted", "order"]
    assert back_after_a_delisting(levels, rules)["reason"].tolist() == ["order", "delisted"]


def test_the_order_that_a_delisting_cancels_is_from_level_0():
    row = back_after_a_delisting([1, None, None, 0.5]).iloc[-1]
    assert row[["filled", "target", "previous_level", "position"]].tolist() == [False, 0.5, 0, 0]


def test_bars_that_stop_just_before_the_end_keep_their_value_with_a_word():
    result = hold(ends_early(days=8), delist_loss=1)
    assert result.delistings.empty and result.curve.equity[-1] == 90_000
    assert any("GONE" in text and "last price" in text for text in result.warnings)


def test_a_hole_in_every_symbols_bars_is_no_delisting():
    bars = pd.concat([frame([100] * 3), frame([120] * 3, "2024-06-01")])
    assert hold(bars, delist_loss=1).curve.equity[-1] == 120_000


@pytest.mark.parametrize("resumes", [False, True])
def test_training_feels_the_loss_of_a_delisting(resumes):
    values = sections(ends_early(resumes), FREE | {"delist_loss": 0.25})
    env = TradingEnv(values, episode_length=0)
    seed = next(seed for seed in range(99) if env.reset(seed=seed) and _row(env) == 0)
    env.reset(seed=seed)
    rewards = [env.step(LONG)[1] for _ in range(2 + resumes)]
    assert sum(rewards) == approx(np.log(0.6))


def _row(env):
    return env._vector._simulator.state.rows[0, 0]
