from dataclasses import replace

import pytest

from rllib_masked_trading.live.account import LiveAccount
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS
from rllib_masked_trading.policy.decide.decision import Blocked
from rllib_masked_trading.policy.request.holdings import Account
from rllib_masked_trading.policy.request.inputs import InputError
from tests.serving import fixed_policy, flat_account, hourly, long_account

BARS = hourly(100, 100)


@pytest.fixture(scope="module")
def policy():
    return fixed_policy([0, 0, 0, 0, 1], account={"cash": 500})


def test_the_accounts_fields_are_the_ledgers():
    kept = {"owed", "owed_level", "contract", "tolerance", "format_version", "last_bar", "gaps"}
    assert Account.__annotations__.keys() == {*ACCOUNT_FIELDS, *kept}


def test_no_account_is_a_new_flat_one(policy):
    given = policy.act(BARS, flat_account(500))
    assert policy.act(BARS) == replace(given, assumed={"cash": 500, "quantity": 0})
    assert given != policy.act(BARS, flat_account(600))


@pytest.mark.parametrize(
    ("account", "field"),
    [
        ({}, "cash"),
        (flat_account(equity=5), "equity"),
        (flat_account(float("nan")), "cash"),
        (flat_account(1e200), "cash"),
        (flat_account() | {"cash": -1}, "cash"),
        (flat_account(level=0.3), "level"),
        (flat_account(level=1), "quantity"),
        (flat_account(entry_price=100), "entry_price"),
        (flat_account(bars_held=-1), "bars_held"),
        (flat_account(bars_held=1.5), "bars_held"),
        (flat_account(cooldown=2**70), "cooldown"),
        (flat_account(peak_equity=0), "peak_equity"),
        (flat_account(day_start_equity=0), "day_start_equity"),
        (flat_account(max_drawdown=-0.1), "max_drawdown"),
        (long_account(level=0), "quantity"),
        (long_account(level=-1), "quantity"),
        (long_account(entry_price=0), "entry_price"),
        (long_account(best_price=0), "best_price"),
        (long_account(bought_today=1001), "bought_today"),
        (flat_account(exit_due=1), "exit_due"),
        (long_account(exit_due=3), "exit_due"),
    ],
)
def test_an_impossible_account_is_named(policy, account, field):
    with pytest.raises(InputError) as error:
        policy.act(BARS, account)
    assert error.value.field == f"account.{field}"
    assert len(str(error.value)) < 150


@pytest.mark.parametrize(
    ("account", "rules"),
    [
        (flat_account() | {"cash": 40_000}, {"max_drawdown": 0.3}),
        (flat_account() | {"cash": 40_000}, {"daily_loss_limit": 0.3}),
        (flat_account(40_000, day_start_equity=100_000), {"max_drawdown": 0.3}),
        (flat_account(day_loss=0.4), {"max_drawdown": 0.3}),
        (long_account(cash=-60_000), {"max_drawdown": 0.3}),
        (long_account(), {"max_trades_per_day": 1}),  # it was filled during the last bar
        (long_account(), {"t_plus_one": True}),
    ],
)
def test_what_follows_from_the_other_fields_is_recomputed(account, rules):
    policy = fixed_policy([9, 0, 0, 0, 0], rules=rules)
    assert policy.act(BARS, account).blocked[0] == Blocked(0, -1, tuple(rules))
    restarted = LiveAccount(policy, BARS[-1], account).state
    assert restarted != account | {"exit_due": 0}
    assert policy.act(BARS, restarted) == policy.act(BARS, account)


def test_the_trailing_stop_follows_the_last_close_if_the_best_price_lags():
    policy = fixed_policy([0, 0, 0, 0, 1], rules={"trailing_stop": 0.1})
    assert policy.act(hourly(100, 200), long_account()).order.stop_price == 180


def test_a_live_position_that_has_lost_everything_can_still_be_closed(policy):
    decision = policy.act(hourly(100, 40), long_account(cash=-50_000, max_drawdown=1.1))
    assert decision.action_mask[2]


def test_a_misspelt_key_is_not_taken_for_a_flat_account(policy):
    (error,) = policy.act_many([{"bars": BARS, "acount": long_account()}])
    assert str(error) == "acount: is not a known field; check its name"
