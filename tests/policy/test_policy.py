"""`Policy.act`: parity with the backtest, the rules it names, the gate and the order."""

import math
import subprocess
import sys

import numpy as np
import pytest

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.market.orders import Order
from rllib_masked_trading.market.rules.blocking import BOOK_LIMITS, LEAVING, RULES
from rllib_masked_trading.policy.decide.decision import Blocked
from rllib_masked_trading.policy.request.inputs import InputError
from tests.policies import random_policy
from tests.serving import (
    backtest_requests,
    exchange_bars,
    fixed_policy,
    flat_account,
    hourly,
    long_account,
    other_env_policy,
    strict_policy,
)

NETWORKS = {
    "ppo": {},
    "a2c with a forecaster": {"algorithm": "a2c", "forecaster": True},
    "dueling dqn": {"algorithm": "dqn", "dueling": True},
    "dueling c51": {"algorithm": "dqn", "dueling": True, "atoms": 11, "forecaster": True},
}
BARS = hourly(100, 100)
FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}


def assert_parity(policy, dataset, bars, split="test"):
    steps, requests = backtest_requests(policy, dataset, bars, split)
    decisions = policy.act_many(requests)
    assert [d for d in decisions if isinstance(d, InputError)] == []
    assert [d.action for d in decisions] == steps["action"].tolist()
    assert [d.target for d in decisions] == steps["target"].tolist()
    assert [d.action_mask for d in decisions] == [list(mask) for mask in steps["action_mask"]]
    assert steps["action"].nunique() > 1
    return steps, requests, decisions


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_decides_as_the_backtest_under_every_rule(network):
    bars = exchange_bars()
    policy, dataset = strict_policy(bars, **NETWORKS[network])
    _, requests, decisions = assert_parity(policy, dataset, bars)
    for request, decision in list(zip(requests, decisions, strict=True))[::25]:
        assert policy.act_many([request]) == [decision]  # every score, whatever the batch


def test_decides_as_the_backtest_when_it_observes_its_limits():
    bars = exchange_bars()
    assert_parity(*strict_policy(bars, {"observe_limits": True}), bars)


def test_the_parity_cases_meet_every_rule_and_the_gate():
    bars, named, gates = exchange_bars(), set(), set()
    for rules in ({"max_leverage": 2}, {"long_only": True, "max_drawdown": 0.01, "lot_size": 100}):
        *_, decisions = assert_parity(*strict_policy(bars, rules), bars)
        named |= {rule for d in decisions for blocked in d.blocked for rule in blocked.rules}
        gates |= {d.gate for d in decisions}
    apart = {"client", "no_bar", "positions", "target_volatility", *LEAVING, *BOOK_LIMITS}
    assert named == set(RULES) - apart
    assert gates == {"open", "held"}


def test_decides_as_the_backtest_for_several_symbols_of_closes_alone():
    source = load_bars("synthetic:random-walk?bars=300&symbols=3")[["timestamp", "symbol", "close"]]
    policy, dataset = random_policy({"data": {"source": source}, "rules": {"stop_loss": 0.003}})
    assert policy.columns == ["timestamp", "close"]
    *_, from_closes = assert_parity(policy, dataset, source)
    assert assert_parity(policy, dataset, load_bars(source))[2] == from_closes


def test_a_ruined_account_is_answered_as_in_the_backtest():
    source = "synthetic:random-walk?bars=300&volatility=0.05"
    account = {"positions": [-50, 0, 50]}
    policy, dataset = random_policy({"data": {"source": source}, "account": account})
    steps, _, decisions = assert_parity(policy, dataset, load_bars(source), "all")
    assert steps["equity"].iloc[-1] <= 0
    assert decisions[-1].action_mask == [False, True, False]


def test_names_every_rule_behind_each_blocked_action():
    rules = {"long_only": True, "min_hold_bars": 3, "max_step": 1.5}
    decision = fixed_policy([9, 0, 0, 0, 0], rules=rules).act(BARS, long_account())
    assert decision.blocked == [
        Blocked(0, -1, ("min_hold_bars", "long_only", "max_step")),
        Blocked(1, -0.5, ("min_hold_bars", "long_only")),
        Blocked(2, 0, ("min_hold_bars",)),
        Blocked(3, 0.5, ("min_hold_bars",)),
    ]
    assert (decision.action, decision.scores) == (4, [0, 0, 0, 0, 1])


def test_scores_are_the_softmax_over_legal_actions():
    logits = [99, 99, 0, math.log(3), math.log(4)]
    decision = fixed_policy(logits, rules={"long_only": True}).act(BARS)
    assert decision.scores == pytest.approx([0, 0, 1 / 8, 3 / 8, 4 / 8])
    assert decision.confidence == pytest.approx(0.5)
    assert decision.q_values is None


def test_a_q_network_gives_its_values_beside_a_tempered_softmax():
    values = [99, 99, 0, 0, 0.5 * math.log(2)]
    rules = {"long_only": True, "confidence_temperature": 0.5}
    decision = fixed_policy(values, "dqn", rules=rules).act(BARS)
    assert decision.scores == pytest.approx([0, 0, 0.25, 0.25, 0.5])
    assert decision.q_values == pytest.approx(values)


@pytest.mark.parametrize(
    ("best", "account", "allowed", "target", "gate"),
    [
        (4, flat_account(), None, 0, "held"),
        (0, long_account(), None, 1, "held"),  # a flip opens a position
        (2, long_account(), None, 0, "open"),  # exits are exempt
        (3, long_account(), None, 0.5, "open"),
        (4, flat_account(), [1, 1, 0, 1, 1], 1, "no_hold"),
        (4, flat_account(), [0, 0, 1, 0, 1], 1, "open"),  # e / (e + 1) is over the threshold
    ],
)
def test_the_gate_holds_unsure_entries_only(best, account, allowed, target, gate):
    policy = fixed_policy(np.eye(5)[best], rules={"min_confidence": 0.6})
    decision = policy.act(BARS, account, action_mask=allowed)
    assert (decision.target, decision.gate) == (target, gate)
    assert decision.action_mask[decision.action]


def test_a_client_narrows_the_mask_and_never_widens_it():
    policy = fixed_policy([5, 4, 1, 2, 3], rules={"long_only": True})
    decision = policy.act(BARS, action_mask=[True, False, True, True, False])
    assert decision.action_mask == [False, False, True, True, False]
    assert decision.target == 0.5
    rules = [blocked.rules for blocked in decision.blocked]
    assert rules == [("long_only",), ("long_only", "client"), ("client",)]
    with pytest.raises(InputError, match=r"action_mask: every action .* by long_only"):
        policy.act(BARS, action_mask=[1, 1, 0, 0, 0])


def test_the_order_is_sized_after_costs_with_its_stop_and_target():
    account = {"fee_bps": 0, "slippage_bps": 100, "cash": 101_000}
    rules = {"stop_loss": 0.1, "take_profit": 0.2}
    order = fixed_policy([0, 0, 0, 0, 1], account=account, rules=rules).act(BARS).order
    assert order.side == "buy"
    assert (order.quantity, order.stop_price, order.target_price) == pytest.approx(
        (1000, 101 * 0.9, 101 * 1.2)
    )


@pytest.mark.parametrize(
    ("best", "order"),
    [
        (0, Order("sell", 2000, 125, 50, target=-1)),
        (2, Order("sell", 1000, None, None)),
        (4, Order("hold", 0, 90, 150, target=1)),  # the trailing stop follows the best price, 120
    ],
)
def test_the_order_describes_the_position_that_follows(best, order):
    rules = {"trailing_stop": 0.25, "take_profit": 0.5}
    policy = fixed_policy(np.eye(5)[best], account=FREE, rules=rules)
    assert policy.act(BARS, long_account(best_price=120)).order == order


def test_the_order_makes_an_exit_that_is_due_and_a_cut_of_leverage():
    account = FREE | {"positions": [0, 1, 3]}
    policy = fixed_policy([0, 1, 0], account=account, rules={"stop_loss": 0.1})
    stopped = Order("sell", 1000, None, None, target=0, reason="stop_loss")
    assert policy.act(BARS, long_account(exit_due=1)).order == stopped
    halted = [BARS[0], BARS[1] | {"can_sell": 0}]
    assert policy.act(halted, long_account(exit_due=1)).order.side == "hold"
    policy = fixed_policy([0, 0, 1], account=account, rules={"max_real_leverage": 4})
    levered = long_account(cash=-200_000, quantity=3000, level=3)
    cut = Order("sell", 1500, None, None, target=3, reason="max_real_leverage")
    assert policy.act(hourly(100, 80), levered).order == cut


def test_a_bad_request_or_a_failing_mask_function_harms_no_other():
    bars = exchange_bars(200)
    policy, _ = strict_policy(bars)
    good = {"bars": bars[:50]}
    requests = [good, {"bars": bars[:5]}, 7, {"bars": bars[:50].assign(signal=13)}, good]
    first, *errors, last = policy.act_many(requests)
    assert first == last == policy.act(bars[:50])
    assert [error.field for error in errors] == ["bars", "body", "rules.mask_function"]
    assert "unlucky" in str(errors[-1])


def test_a_policy_of_another_env_takes_observations_only():
    policy = other_env_policy()
    choice = policy.act_on_observation([9, 1, 1 + math.log(3) / 2], [0, 1, 1])
    assert (choice.action, choice.scores) == (2, pytest.approx([0, 0.25, 0.75]))
    assert set(policy.describe()) == {"fingerprint", "algorithm", "observation_size", "actions"}
    with pytest.raises(InputError, match="not trained on bars"):
        policy.act(BARS)


@pytest.mark.parametrize(
    ("observation", "mask", "field"),
    [
        ([1, 2], [1, 1, 1], "observation"),
        ([1, [2], 3], [1, 1, 1], "observation"),
        ([1, None, 3], [1, 1, 1], "observation[1]"),
        ([1, 2, 1e39], [1, 1, 1], "observation[2]"),
        ([1, 2, 3e38], [1, 1, 1], "observation"),  # finite, but twice it is not
        ([1, 2, 3], [0, 0, 0], "action_mask"),
        ([1, 2, 3], [1, 1], "action_mask"),
        ([1, 2, 3], [[1, 1, 1]], "action_mask"),
        ([1, 2, 3], [1, 0.5, 1], "action_mask"),
        ([1, 2, 3], None, "action_mask"),
    ],
)
def test_a_bad_observation_or_mask_is_named(observation, mask, field):
    with pytest.raises(InputError) as error:
        other_env_policy().act_on_observation(observation, mask)
    assert error.value.field == field


@pytest.mark.slowest
def test_a_fresh_process_acts_without_torch_or_ray(tmp_path):
    fixed_policy([0, 0, 0, 1, 0]).save(tmp_path)
    script = (
        "import sys; from rllib_masked_trading import Policy;"
        f"decision = Policy.load({str(tmp_path)!r}).act({BARS});"
        "print(decision.target, {'torch', 'ray'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout == "0.5 set()\n", output.stderr


def no_shorts_on_a_rise(account, bar, positions):
    return ~((bar["close"] > bar["open"])[:, None] & (positions < 0))


def test_a_mask_function_is_never_shown_a_stand_in_for_a_missing_field():
    data = {"source": "synthetic:random-walk?bars=500", "features": ["returns"]}
    rules = {"mask_function": f"{__name__}:no_shorts_on_a_rise"}
    policy, _ = random_policy({"data": data, "rules": rules})
    with pytest.raises(InputError, match="open"):
        policy.act(load_bars(data["source"]).tail(30).drop(columns="open"))
