"""Futures and currencies, traded live."""

import json

import pytest

from rllib_masked_trading import LiveAccount, LiveBook, Policy, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.request.inputs import InputError
from tests.live.books import made, records
from tests.live.client import client_of
from tests.market.futures import OWN, account_of, world

SIZED = {"target_volatility": 0.05, "volatility_bars": 5, "positions": [-1, 0, 1]}


def with_rates(bars, rates):
    """As a feed sends them."""
    for symbol, own in bars.groupby("symbol"):
        if (currency := OWN[symbol].get("currency")) in rates:
            bars.loc[own.index, "fx_rate"] = rates[currency].asof(own["timestamp"]).to_numpy()
    return bars.astype(object).where(bars.notna(), None)


@pytest.mark.slowest
@pytest.mark.parametrize("lots", [{}, {"lot_size": 1}])
def test_a_served_book_makes_the_backtests_decisions_rolls_and_equity(lots, tmp_path):
    bars, rates = world(4, days=45)
    account, book = account_of(bars, rates, interest_rate=0.03, **SIZED), {"min_cash": 0.5}
    policy, dataset = made(bars, account, book, stop_loss=0.03, **lots)
    result = run_policy(policy, dataset, "all")
    steps = dict(list(result.steps_frame().groupby("timestamp")))
    policy.save(tmp_path / "policy")
    client = client_of(Policy.load(tmp_path / "policy"))
    about, past, live, targets, rolls = client.get("/v1/policy").json(), {}, None, {}, 0
    for time, table in with_rates(bars, rates).groupby("timestamp"):
        now = {bar["symbol"]: bar for bar in records(table)}
        if live:
            live.update(now, targets, live.paper_fills(now, targets))
        past |= {symbol: [*past.get(symbol, []), bar] for symbol, bar in now.items()}
        if time not in steps:
            continue
        live = LiveBook(about, past, live and json.loads(json.dumps(live.state)))
        response = client.post("/v1/book", json={"bars": past, "book": live.state})
        assert response.status_code == 200, response.text
        decisions, expected = response.json()["decisions"], steps[time]
        assert [one["action"] for one in decisions.values()] == expected["action"].tolist()
        assert live.equity == pytest.approx(expected["equity"].iloc[0], rel=1e-10)
        assert live.state["cash"] == pytest.approx(expected["account"].iloc[0]["cash"], rel=1e-9)
        targets = {symbol: one["target"] for symbol, one in decisions.items()}
        for symbol, one in decisions.items():
            named = now[symbol]["contract"]
            assert one["order"]["contract"] == (named and str(int(named)))
            assert not lots or one["order"]["quantity"] % 1 == 0
            rolls += bool(one["order"]["roll"])
    assert 3 <= rolls <= (result.log.fills["roll"] > 0).sum()


@pytest.fixture(scope="module")
def always_long():
    """A policy, and bars of which the third from last is of a contract that is 10 lower."""
    bars, _ = world(0, days=40, symbols=["CORN"], opens=False)
    bars = bars.assign(close=100.0, adj_close=-5.0, contract="H")
    bars.loc[bars.index[-3:], ["close", "contract"]] = 90.0, "M"
    account = {"future": True, "multiplier": 10, "cash": 4100, "fee_bps": 0, "slippage_bps": 0}
    account |= {"fee_per_share": 1, "positions": [0, 1]}
    policy, _ = made(bars, account, None, ["returns"], lot_size=1)
    policy.scorer.weights[-1] = 50
    return policy, records(bars)


def test_a_roll_is_ordered_until_it_is_filled_and_no_gap_is_profit(always_long):
    policy, bars = always_long
    live = LiveAccount(policy, bars[-4])
    order = policy.act(bars[:-3], live.state).order
    assert (order.contract, order.signed, order.roll) == ("H", 4, ())
    live.update(bars[-3], [order.fill(101, fee=4)])  # a point over its mark
    assert live.equity == live.state["cash"] == pytest.approx(4100 - 40 - 4)
    live.update(bars[-2])
    order = policy.act(bars[:-1], live.state).order
    legs = [(leg.contract, leg.signed, leg.reason) for leg in order.legs]
    assert legs == [("H", -4, "roll"), ("M", 4, "roll")]
    with pytest.raises(UserError, match="closed 4 and opened 0"):
        live.update(bars[-1], [order.roll[0].fill(100)])
    live.update(bars[-1], [order.roll[0].fill(100), order.roll[1].fill(90)], cash=4048)
    assert (live.equity, live.state["contract"], live.state["quantity"]) == (4048, "M", 4)
    assert policy.act(bars, live.state).order.legs == ()


def test_a_snapshots_cash_is_its_equity_and_its_contract_that_of_the_bar_before(always_long):
    policy, bars = always_long
    assert policy.act(bars, {"cash": 9100, "quantity": 0}).order.signed == 10
    held = {"cash": 3600, "quantity": 4, "entry_price": 90, "bars_in_position": 3}
    assert [leg.contract for leg in policy.act(bars[:-2], held).order.legs] == ["H", "M"]
    assert policy.act(bars[:-2], held | {"contract": "M"}).order.legs == ()


@pytest.mark.parametrize("column", ["adj_close", "contract"])
def test_bars_without_what_shows_a_roll_are_refused(always_long, column):
    policy, bars = always_long
    assert column in policy.columns
    with pytest.raises(InputError, match=column):
        policy.act([bar | {column: None} for bar in bars])
