"""With a desk's costs and forced exits, a live decision and a live account are the backtest's."""

import json

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.live.account import LiveAccount
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.inputs import InputError
from tests.policies import random_policy
from tests.serving import backtest_requests, exchange_bars, ledger_of

ACCOUNT = {
    **{"fee_per_share": 0.01, "fee_min": 7, "sell_tax_bps": 3, "impact": 0.5, "impact_bars": 30},
    **{"spread_column": "gap", "funding_column": "paid", "borrow_column": "hard"},
    **{"interest_rate": 0.05, "by_symbol": {"B": {"multiplier": 0.3, "lot_size": 0.7}}},
}
RULES = {"flat_during": [["Fri 15:00", "Sun 19:00"]], "timezone": "America/New_York"}


@pytest.fixture(scope="module")
def traded(tmp_path_factory):
    rng = np.random.default_rng(0)
    bars = pd.concat([exchange_bars(400, i).assign(symbol=s) for i, s in enumerate("AB")])
    bars[["gap", "paid", "hard"]] = rng.random((len(bars), 3)) * [0.05, 1e-4, 0.5]
    bars["paid"] = bars["paid"].where(rng.random(len(bars)) < 0.5)
    bars["must_exit"] = 1 * (rng.random(len(bars)) < 0.03)
    data = {"source": bars, "window": 2, "split": {"validation": 0, "test": 0.6}}
    rules = RULES | {"min_hold_bars": 3, "stop_loss": 0.01}
    policy, dataset = random_policy({"data": data, "account": ACCOUNT, "rules": rules})
    policy.save(folder := tmp_path_factory.mktemp("costs") / "policy")
    policy = Policy.load(folder)
    return policy, *backtest_requests(policy, dataset, bars)


def test_decisions_are_the_backtests_and_name_the_rule_that_sends_them_out(traded):
    policy, steps, requests = traded
    decisions, reasons = policy.act_many(requests), set()
    for decision, step in zip(decisions, steps.itertuples(), strict=True):
        assert (decision.action, decision.action_mask) == (step.action, step.action_mask.tolist())
        for hold in [b for b in decision.blocked if b.target == step.account["level"]]:
            reasons.update(hold.rules)
            assert decision.order.quantity == pytest.approx(abs(step.account["quantity"]), 1e-12)
    assert reasons == {"flat_during", "must_exit"}


@pytest.mark.parametrize("symbol", "AB")
@pytest.mark.slow
def test_a_live_account_follows_the_backtest_and_fills_what_was_ordered(traded, symbol):
    policy, steps, requests = traded
    about, own = json.loads(json.dumps(policy.describe())), steps[steps["symbol"] == symbol]
    *earlier, first = requests[own.index[0]]["bars"]
    account, orders = LiveAccount(about, first, cash=50_000, earlier=earlier), 0
    for i in own.index[:-1]:
        *earlier, bar = requests[i + 1]["bars"]
        unmoved = bar | dict.fromkeys(("open", "high", "low", "close"), earlier[-1]["close"])
        unmoved |= {"paid": 0, "must_exit": 0, "can_buy": 1, "can_sell": 1, "can_short": 1}
        order = policy.act(**requests[i]).order
        if order.quantity and symbol == "A":  # it differs by what accrues in one bar
            made = account.paper_fills(unmoved, steps["target"][i])
            assert abs(made[0].quantity) == pytest.approx(order.quantity, 3e-4)
        orders += order.quantity > 0
        account.update(bar, account.paper_fills(bar, steps["target"][i]))
        assert ledger_of(account) == pytest.approx(steps["account"][i + 1], rel=1e-11, abs=1e-8)
        if i % 50 == 0:
            account = LiveAccount(about, bar, account.state, earlier=earlier)
    assert orders > 20


def test_a_request_must_bring_what_the_costs_need(traded):
    policy, _, (request, *_) = traded
    bars = request["bars"]
    assert (policy.lookback, policy.columns[-1]) == (31, "gap")
    for change, message in [
        ({"symbol": None}, "symbol: is missing"),
        ({"bars": bars[1:]}, "needs the last 31 bars"),
        ({"bars": [*bars[:-1], bars[-1] | {"gap": -1}]}, r"bars\[30\]\.gap: is negative"),
        ({"bars": [*bars[:-1], bars[-1] | {"must_exit": 2}]}, r"bars\[30\]\.must_exit: must be 0"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(**request | change)
