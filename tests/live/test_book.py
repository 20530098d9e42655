"""A book traded live, in the process and over HTTP, beside its backtest."""

import pytest
from jsonschema import Draft202012Validator

from rllib_masked_trading import Fill, LiveAccount, LiveBook, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.request.inputs import InputError
from tests.live.books import ACCOUNT, LEVELS, made, ragged, records, recurrent, trade_live
from tests.live.client import client_of
from tests.market.panels import panel


@pytest.mark.slowest
@pytest.mark.parametrize("kind", ["plain", "costs and ranks", "gru"])
def test_live_trading_makes_the_backtests_decisions_and_equity(kind):
    bars, rules = ragged(), {"stop_loss": 0.03, "cooldown_bars": 2, "min_hold_bars": 2}
    if kind == "costs and ranks":
        account = ACCOUNT | {"spread_column": "spread", "by_symbol": {"N1": {"multiplier": 5}}}
        policy, dataset = made(bars, account, features=[{"name": "returns", "rank": True}])
    else:
        policy, dataset = made(bars, **rules)
    policy = recurrent(policy) if kind == "gru" else policy
    result, client = run_policy(policy, dataset, "all"), client_of(policy)
    steps = dict(list(result.steps_frame().groupby("timestamp")))

    def ask(request):
        response = client.post("/v1/book", json=request)
        assert response.status_code == 200, response.text
        return response.json()

    waited = 0
    for time, answer, live in trade_live(policy, bars, list(steps), ask):
        now, decisions = steps[time], answer["decisions"]
        assert live.equity == pytest.approx(now["equity"].iloc[0], rel=1e-10)
        assert list(decisions) == now["symbol"].tolist()
        assert [one["action"] for one in decisions.values()] == now["action"].tolist()
        assert [one["action_mask"] for one in decisions.values()] == now["action_mask"].map(
            list
        ).tolist()
        waited += any("waiting" in name for name in live.state["names"].values())
    assert waited > 5
    assert result.trades_frame()["filled"].sum() > 15


@pytest.fixture(scope="module")
def still():
    """A policy, and three names whose last bar repeats the close before it."""
    bars = panel(A=[10, 11, 9, 10] * 3 + [10], B=[5, 4, 6, 5] * 3 + [5], C=[7, 7, 8, 9] * 3 + [9])
    policy, _ = made(bars, {"positions": LEVELS, "fee_bps": 100}, {"max_names": 2}, ["returns"])
    policy.scorer.weights[-1] = 50  # the bias of the long level
    return policy, bars[bars.groupby("symbol").cumcount() < 12], bars.groupby("symbol").tail(1)


def test_orders_are_sized_together_as_they_would_fill(still):
    policy, bars, following = still
    answer = policy.act_book(bars)
    assert (
        answer
        == policy.act_book(records(bars))
        == policy.act_book(dict(list(bars.groupby("symbol"))))
    )
    live = LiveBook(policy, {bar["symbol"]: bar for bar in records(bars)})
    fills = live.paper_fills({bar["symbol"]: bar for bar in records(following)}, answer.targets)
    assert len(fills) == 2
    for symbol, (fill,) in fills.items():
        assert answer.decisions[symbol].order.quantity == pytest.approx(fill.quantity, rel=1e-8)
    (left_out,) = answer.decisions.keys() - fills.keys()
    assert answer.decisions[left_out].blocked[-1].rules == ("max_names",)


def test_a_request_that_cannot_be_decided_names_the_cause(still):
    policy, bars, following = still
    live = LiveBook(policy, {bar["symbol"]: bar for bar in records(bars)})
    now = {bar["symbol"]: bar for bar in records(following)}
    before = live.state
    for wrong in ({"Z": [Fill(1, 1, 0.25)]}, {"A": [Fill(1, 10, 0.25)], "B": [Fill(1, 5, -0.25)]}):
        with pytest.raises(UserError, match=r"'Z', of which|would leave"):
            live.update(now, {}, wrong)
        assert live.state == before
    live.update(now, {"A": 0.25}, {"A": [Fill(100, 10, 0.25)]}, cash=99_500)
    assert live.equity == 100_500
    book = {key: own for key, own in live.state.items() if key not in ("last_bar", "present")}
    others = bars[bars["symbol"] != "A"]
    short = dict(list(bars.groupby("symbol"))) | {"A": records(bars)[:1]}
    for given, state, message in (
        (others, book, "bars.A: is missing, but the book holds this name"),
        (short, book, "bars.A: the policy needs the last 3 bars, and got 1, but the book holds"),
        (bars.assign(close=-1), None, r"bars.A\[0\].close: is -1"),
        (bars, book | {"names": {"A": book["names"]["A"] | {"level": 0.3}}}, "book.names.A.level"),
        (bars, {"cash": 1}, "book.names: is missing"),
        (bars.assign(in_universe="yes"), None, "bars.A.in_universe: must be 0 or 1"),
        (bars.drop(columns="symbol"), None, "bars: give each symbol's bars by name"),
    ):
        with pytest.raises(InputError, match=message):
            policy.act_book(given, state)
    assert list(policy.act_book(short | {"A": []}).skipped) == ["A"]
    with pytest.raises(InputError, match="though this name has earlier ones"):
        policy.act_book(short | {"A": records(bars)[10:12]})


def test_a_name_that_is_back_when_its_wait_ends_is_not_delisted():
    bars = panel(A=[10, 11, 10, 11, None, 10, 11], B=[30, 30, None, None, None, 30, 30])
    policy, _ = made(panel(A=[10, 11] * 20), ACCOUNT, {}, [])
    first, *others = ({b["symbol"]: b for b in records(t)} for _, t in bars.groupby("timestamp"))
    live, targets = LiveBook(policy, first), {"B": 0.25}
    for now in others:
        live.update(now, targets, live.paper_fills(now, targets), previous=live.state["last_bar"])
        assert live.state["names"]["B"]["quantity"] > 0
        targets = {}


def test_membership_is_required_of_a_request_if_training_had_it():
    bars = ragged()
    policy, _ = made(bars)
    assert "in_universe" in policy.columns
    with pytest.raises(InputError, match=r"in_universe: is missing"):
        policy.act_book(bars.drop(columns="in_universe"))


def test_a_book_and_an_account_each_point_to_the_others_calls(still):
    policy, bars, _ = still
    plain, one = made(bars, book=None, features=["returns"])[0], bars[bars["symbol"] == "A"]
    for call, message in (
        (lambda: policy.act(one), "act_book or POST /v1/book"),
        (lambda: LiveAccount(policy, records(one)[-1]), "use LiveBook"),
        (lambda: plain.act_book(bars), "send each symbol to act"),
        (lambda: LiveBook(plain, {"A": records(one)[-1]}), "in a LiveAccount"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_the_route_describes_itself_and_needs_each_names_sector():
    client = client_of(made(ragged())[0])
    paths = client.get("/openapi.json").json()["paths"]
    assert "/v1/act" not in paths
    schema = paths["/v1/book"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    (example,) = schema["examples"]
    Draft202012Validator(schema).validate(example)
    assert list(client.post("/v1/book", json=example).json()["decisions"]) == ["ABC"]
    del example["bars"]["ABC"][-1]["sector"]
    assert client.post("/v1/book", json=example).json()["field"] == "bars.ABC.sector"
    assert client.get("/v1/policy").json()["book"]["max_names"] == 4
