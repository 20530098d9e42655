import json

import pandas as pd
import pytest

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.live.account import LiveAccount
from rllib_masked_trading.market.orders import Fill
from tests.serving import (
    backtest_requests,
    exchange_bars,
    fixed_policy,
    hourly,
    ledger_of,
    strict_policy,
)

BARS = hourly(100, 100, 110, 90)
RULES = {"stop_loss": 0.1, "take_profit": 0.5, "cooldown_bars": 3, "max_hold_bars": 3}


@pytest.fixture
def account():
    return LiveAccount(fixed_policy([0] * 5, rules=RULES), BARS[0], cash=10_000)


def part(account, *names):
    return tuple(account.state[name] for name in names)


LOOSE = {"t_plus_one": False, "max_drawdown": None}


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("rules", "missing"),
    [({}, []), (LOOSE, []), ({}, ["open"]), (LOOSE, ["open", "high", "low"])],
)
def test_follows_the_backtests_account_on_every_bar_through_restarts(rules, missing):
    bars = exchange_bars(1000).drop(columns=missing)
    policy, dataset = strict_policy(bars, rules)
    steps, requests = backtest_requests(policy, dataset, bars)
    about = json.loads(json.dumps(policy.describe()))
    first, *later = (request["bars"][-1] for request in requests)
    account, fills = LiveAccount(about, first), []
    for i, bar in enumerate(later):
        made = account.paper_fills(bar, steps["target"][i])
        account.update(bar, made)
        assert ledger_of(account) == pytest.approx(steps["account"][i + 1], rel=1e-12, abs=1e-8)
        assert account.equity == pytest.approx(steps["equity"][i + 1], rel=1e-12)
        if i % 50 == 0:
            account = LiveAccount(about, bar, json.loads(json.dumps(account.state)))
        fills += made
    assert len(fills) > 20 and any(fill.stop for fill in fills)
    assert steps["account"].str["exit_due"].any()


def test_partial_fills_of_one_order_are_one_trade_at_their_mean_price(account):
    account.update(BARS[1], [Fill(30, 100, target=0.5, fee=1), Fill(10, 104, target=0.5, fee=2)])
    assert part(account, "cash", "quantity", "entry_price") == (10_000 - 4040 - 3, 40, 101)
    assert part(account, "level", "trades_today", "bars_held") == (0.5, 1, 1)
    assert (account.stop_price, account.target_price) == pytest.approx((90.9, 151.5))


def test_a_bar_may_be_a_row_of_a_frame(account):
    account.update(pd.Series(BARS[1]), [Fill(30, 90, target=0.5)])
    assert account.equity == 10_300


def test_an_exit_filled_in_part_keeps_its_level_until_the_rest_is_sold(account):
    account.update(BARS[1], [Fill(0.3, 100, target=1)])
    account.update(BARS[2], [Fill(-0.1, 100, target=0)])
    assert part(account, "level", "quantity") == (1, pytest.approx(0.2))
    account.update(BARS[3], [Fill(-0.2, 90, target=0, stop=True)])
    assert part(account, "level", "quantity", "entry_price", "cooldown") == (0, 0, 0, 3)
    assert (account.stop_price, account.target_price) == (None, None)


def test_a_stop_that_a_halt_held_up_is_due_and_then_starts_the_cooldown(account):
    account.update(BARS[1], [Fill(10, 100, target=0.5)])
    account.update(BARS[2] | {"close": 80, "can_sell": 0})
    assert account.exit_due == "stop_loss"
    account.update(BARS[3] | {"close": 100}, [Fill(-10, 100, target=0)])
    assert (account.exit_due, account.state["cooldown"]) == (None, 3)


def test_a_cut_of_leverage_is_filled_on_paper_and_restarts_no_hold():
    terms = {"positions": [0, 3], "fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
    policy = fixed_policy([0, 0], account=terms, rules={"max_real_leverage": 3.2})
    account = LiveAccount(policy, BARS[0])
    account.update(BARS[1], [Fill(3000, 100, target=3)])
    (cut,) = account.paper_fills(BARS[3], 3)
    assert (cut.quantity, cut.target) == pytest.approx((3 * 70_000 / 90 - 3000, 3))
    account.update(BARS[3], [cut], previous=BARS[1]["timestamp"])
    assert part(account, "level", "bars_held") == (3, 2)


@pytest.mark.parametrize(("volume", "fills"), [(1000, 0), (0, 1)])
def test_nothing_fills_on_a_suspended_bar_unless_the_symbol_never_has_volume(volume, fills):
    source = load_bars("synthetic:random-walk?bars=200").assign(volume=volume)
    policy = fixed_policy([0] * 5, data={"source": source, "features": ["returns"], "window": 1})
    idle = [bar | {"volume": 0} for bar in BARS]
    account = LiveAccount(policy, idle[0])  # as after a restart in the suspension
    assert len(account.paper_fills(idle[1], 1)) == fills
    assert account.paper_fills(BARS[1], 1) and account.paper_fills(idle[1] | {"close": 101}, 1)


def test_nothing_fills_on_a_bar_that_was_filled_forward():
    first = BARS[0] | {"open": 99, "low": 99}
    account = LiveAccount(fixed_policy([0] * 5), first)
    assert not account.paper_fills(first | {"timestamp": BARS[1]["timestamp"]}, 1)


def test_says_when_the_holding_time_runs_out(account):
    account.update(BARS[1], [Fill(-10, 100, target=-0.5)])
    assert not account.exit_at_close
    account.update(BARS[2])
    assert account.exit_at_close


def test_the_brokers_cash_replaces_the_computed_one(account):
    account.update(BARS[1] | {"close": 110}, [Fill(10, 100, target=0.5)], cash=9050)
    assert account.equity == 9050 + 1100


@pytest.mark.parametrize(
    ("bar", "fills", "message"),
    [
        (BARS[0], [], "is not after"),
        (BARS[1] | {"close": None}, [], "close: is missing"),
        (BARS[1], [Fill(10, 100, target=0.7)], "not among the positions"),
        (BARS[1], [Fill(10, 100, target=1), Fill(-30, 100, target=0)], "would leave .* -20"),
        (BARS[1], [Fill(10, 100, target=-1)], "a sale a negative one"),
    ],
)
def test_a_mistake_leaves_the_account_as_it_was(account, bar, fills, message):
    before = account.state
    with pytest.raises(UserError, match=message):
        account.update(bar, fills)
    assert account.state == before
    account.update(BARS[1])  # still the next bar


@pytest.mark.parametrize(("quantity", "price"), [(1, 0), (float("nan"), 1), (1, float("inf"))])
def test_a_fill_needs_real_numbers(quantity, price):
    with pytest.raises(UserError, match="finite"):
        Fill(quantity, price, target=1)
