"""What a level is worth: by volatility, by symbol, and as any number in a file of targets."""

import json

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment, LiveAccount, LiveBook, Policy, UserError, backtest
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.market.guide.building import guided
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.evaluation.markets import FREE, frame, trade
from tests.live.books import ACCOUNT, made, ragged, records
from tests.policies import random_policy

SIZED = {"target_volatility": 0.1, "volatility_bars": 4}


def walk(count, symbol="A", freq="D"):
    rng = np.random.default_rng(count)
    moves = rng.normal(0, 0.01, count) * np.exp(np.sin(np.arange(count) / 9))
    return frame(100 * np.cumprod(1 + moves), symbol, freq=freq)


def policy_on(bars, account, **rules):
    data = {"source": bars, "features": ["returns"], "window": 1}
    return random_policy({"data": data, "account": account, "rules": rules}, seed=1)


def test_level_one_has_the_target_volatility_and_a_hold_keeps_its_shares():
    closes = 100 * np.cumprod([1, 1.01, 0.99, 1.01, 0.99, 1.05, 0.95, 1, 1, 1, 1, 1, 1])
    account = FREE | SIZED | {"bars_per_year": 400}
    steps = trade(frame(closes), [1] * 10 + [0.5, 0, 1], account).steps_frame()
    # 1% a bar is 20% a year. Before there are four returns, and once they are all 0, it is unknown.
    unknown = [list(rules) == ["target_volatility"] for rules in steps["blocked_by"]]
    assert np.flatnonzero(unknown).tolist() == [0, 1, 2, 3, 10, 12]
    shares = [held["quantity"] for held in steps["account"]]
    assert shares == pytest.approx([0] * 5 + [50_000 / closes[4]] * 7 + [0])


def test_each_calendar_is_counted_in_training_and_kept(tmp_path):
    bars = pd.concat([walk(900, "COIN"), walk(640, "A", "B"), walk(641, "B", "B")])
    policy_on(bars, SIZED)[0].save(tmp_path / "policy")
    account = Policy.load(tmp_path / "policy").describe()["account"]
    assert account["bars_per_year"] == pytest.approx(261, abs=1)
    assert {s: own["bars_per_year"] for s, own in account["by_symbol"].items()} == {"COIN": 365.25}


def test_training_a_request_and_a_kept_account_trade_as_the_backtest_does():
    policy, dataset = policy_on(bars := walk(70), SIZED, max_leverage=0.4)
    result, rows = run_policy(policy, dataset, "all"), records(bars)
    steps = result.steps_frame()
    assert policy.describe()["lookback"] == 5 and len(steps) == 66
    assert len(result.trades_frame()) > 10 and "max_leverage" in set(steps["blocked_by"].explode())

    settings = Experiment(data={"source": bars}, account=SIZED, rules={"max_leverage": 0.4})
    books = Books(Market.build(settings, dataset, "all", 0), 1, np.random.SeedSequence(0))
    books.reset(out := books.market.new_step(1))
    live = LiveAccount(policy.describe(), rows[4], earlier=rows[:4])
    for now, step in enumerate(steps.iloc[:-1].itertuples(), 4):
        assert [live.equity, books.state.equity[0, 1]] == pytest.approx([step.equity] * 2, 1e-12)
        decision = policy.act(rows[now - 4 : now + 1], live.state)
        assert (decision.target, decision.action_mask) == (step.target, list(step.action_mask))
        fills = live.paper_fills(rows[now + 1], decision.target)
        assert decision.order.signed == pytest.approx(sum(fill.quantity for fill in fills), 1e-3)
        live.update(rows[now + 1], fills)
        books.step(np.array([step.action]), out.mask.copy(), out)

    with pytest.raises(InputError, match="needs the last 5 bars"):
        policy.act(rows[:4])
    with pytest.raises(UserError, match=r"last 5 bars.*`earlier`"):
        LiveAccount(policy, rows[9]).paper_fills(rows[10], 1)


def test_a_split_is_no_volatility_and_a_snapshot_is_read_in_levels():
    rows = records(bars := walk(30))
    policy, _ = policy_on(bars, FREE | SIZED)
    halved = [row | {k: row[k] / 2 for k in ("open", "high", "low", "close")} for row in rows]
    plain, split = (LiveAccount(policy, rows[9], earlier=rows[:9]) for _ in range(2))
    plain.update(rows[10])
    split.update(halved[10], split=2)
    (whole,), (half,) = plain.paper_fills(rows[11], 0.5), split.paper_fills(halved[11], 0.5)
    assert half.quantity == pytest.approx(2 * whole.quantity)

    for level in (0.5, 1):
        held = {"quantity": 2 * level * whole.quantity}
        held["cash"] = 100_000 - held["quantity"] * rows[10]["close"]
        stay = np.array(policy.positions) == level
        order = policy.act(rows[:11], held | {"entry_price": 100}, action_mask=stay).order
        assert order.side == "hold"


@pytest.mark.slowest
def test_a_kept_book_trades_as_its_backtest_does():
    own = {"N1": {"positions": [0, 0.4]}, "N2": {"target_volatility": 0.1}}
    account = ACCOUNT | SIZED | {"target_volatility": 0.5, "by_symbol": own}
    policy, dataset = made(bars := ragged(), account)
    steps = dict(list(run_policy(policy, dataset, "all").steps_frame().groupby("timestamp")))
    past, live, targets, orders = {}, None, {}, 0
    for time, table in bars.groupby("timestamp"):
        now = {bar["symbol"]: bar for bar in records(table)}
        past |= {symbol: [*past.get(symbol, []), bar] for symbol, bar in now.items()}
        if live:
            live.update(now, targets, fills := live.paper_fills(now, targets))
            targets, orders = {}, orders + len(fills)
        if time in steps:
            live = LiveBook(policy, past, live and json.loads(json.dumps(live.state)))
            targets = policy.act_book(past, live.state).targets
            assert live.equity == pytest.approx(steps[time]["equity"].iloc[0], 1e-10)
            assert targets == steps[time].set_index("symbol")["target"].to_dict()
    assert orders > 50


def test_each_symbol_trades_only_its_own_levels():
    own = {"B": {"positions": [-0.2, 0, 0.3]}}
    bars = pd.concat([walk(200), walk(201, "B")])
    policy, dataset = policy_on(bars, {"positions": [0, 1], "by_symbol": own})
    assert policy.positions == (-0.2, 0, 0.3, 1)
    steps = run_policy(policy, dataset, "all").steps_frame()
    masks = steps.groupby("symbol")["action_mask"].agg(lambda own: {tuple(1 * m) for m in own})
    assert masks.to_dict() == {"A": {(0, 1, 0, 1)}, "B": {(1, 1, 1, 0)}}
    blocked = policy.act(records(walk(9)), symbol="B").blocked
    assert [(one.target, one.rules) for one in blocked] == [(1, ("positions",))]


def test_targets_may_be_any_number_and_take_a_split():
    bars = walk(400)
    experiment = Experiment(data={"source": bars}, account=FREE, rules={"max_leverage": 2})
    asked = pd.Series(np.random.default_rng(0).uniform(-1.5, 1.5, 400), bars["timestamp"])
    asked.iloc[[100, 101]] = asked.iloc[99], 2.5
    steps = backtest(experiment, targets=asked).steps
    weights = [held["quantity"] for held in steps["account"]] * bars["open"]
    weights = (weights / steps["equity"].shift())[1:].to_numpy()
    assert np.delete(weights, [100, 101]) == pytest.approx(np.delete(asked[:-1], [100, 101]))
    assert steps["account"][100]["quantity"] == steps["account"][102]["quantity"]
    assert list(steps["blocked_by"][101]) == ["max_leverage"] and set(steps["action"]) == {-1}

    tested = backtest(experiment, targets=asked[:10], split="test")
    policy, dataset = policy_on(bars, FREE)
    times = run_policy(policy, dataset, "test").steps_frame()["timestamp"]
    assert tested.summary["split"] == "test" and tested.steps["timestamp"].equals(times)
    assert tested.trades[["timestamp", "target"]].to_numpy().tolist() == [[times[1], asked.iloc[9]]]


def test_a_guide_values_levels_by_their_weights():
    """A tenth of the size, at ten times the levels, is the same problem."""
    data = {"source": "synthetic:planted?bars=3000&edge=0.5", "features": [], "window": 1}
    regrets = []
    for times in (1, 10):
        account = {"positions": [-times, 0, times], "target_volatility": 0.1 / times, "fee_bps": 9}
        task = MarketTask.load(Experiment(data=data | {"columns": ["signal"]}, account=account))
        books = Books(guided(task.market, task.dataset, 1), 50, np.random.SeedSequence(0))
        books.reset(out := books.market.new_step(50))
        regrets.append(out.guide)
    assert np.ptp(regrets[0].argmax(1)) == 2
    np.testing.assert_allclose(*regrets, atol=1e-3)
