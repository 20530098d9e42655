"""What risk costs a learner, and the limit on a book's volatility."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import Experiment, LiveBook, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.market.envs import TradingEnv, build_market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.audit.book_auditor import audit_book
from tests.audit.covariance import Covariance
from tests.live.books import ACCOUNT, made, ragged, records
from tests.market.panels import FREE, asking, panel, trade
from tests.policies import random_policy

WHOLE = {"features": [], "window": 1, "split": {"validation": 0, "test": 0}, "jumps": "real"}
RISK = {"volatility_bars": 4, "bars_per_year": 400}


def swinging(days, **sizes):
    """Each close is that share over or under the last, in turn. Each open is the last close."""
    turns = (-1.0) ** np.arange(days)
    closes = {name: 100 * np.cumprod(1 + size * turns) for name, size in sizes.items()}
    bars = panel(**{name: own.tolist() for name, own in closes.items()})
    opens = bars.groupby("symbol")["close"].shift().fillna(bars["close"])
    return bars.assign(open=opens, high=103.0, low=97.0)


def test_a_step_of_the_gymnasium_env_loses_half_the_aversion_times_the_variance():
    config = {"data": WHOLE | {"source": swinging(60, A=0.01)}, "account": FREE | RISK}
    rewards = []
    for aversion in (0, 4):
        env = TradingEnv(config | {"reward": {"risk_aversion": aversion, "scale": 1}})
        env.reset(seed=0, options=None)
        rewards.append([env.step(action)[1] for action in (2, 4, 1, 2, 0)])
    assert np.subtract(*rewards) == approx(4 / 2 * 0.01**2 * np.array([0, 1, 0.25, 0, 1]))


def test_each_name_pays_its_share_of_its_books_variance():
    bars, rng = ragged().drop(columns="in_universe"), np.random.default_rng(0)
    config = {"data": WHOLE | {"source": bars}, "account": ACCOUNT | {"volatility_bars": 4}}
    market = build_market(config, book={}, reward={"risk_aversion": 6}, episode_length=0)
    books, out = Books(market, 1, np.random.SeedSequence(0)), market.new_step(7)
    books.reset(out)
    state, actions, known, earned = books.state, np.zeros(7, np.int64), Covariance(RISK), 0
    for (time, table), _ in zip(bars.groupby("timestamp"), range(100), strict=False):
        if time.value // 1000 > state.bars["time"][0, 0]:
            books.choose(rng.random((7, 3)), False, actions, out.mask)
            books.advance(actions, out.mask, out)
            weights = state.accounts["quantity"][0] * state.bars["open"][0] / state.equity[0, 0]
            shares = weights * (known.matrix(market.symbols) @ weights) * ~state.bars["absent"][0]
            assert out.raw_reward - out.reward == approx(6 / 2 * shares, 0.01, 1e-7)
            earned += (shares < 0).sum()
        for bar in table.itertuples():
            known.note(bar)
    assert earned > 5


def guide_of(source, **sections):
    data = {"source": source, "features": [], "columns": ["signal"], "window": 1}
    task = MarketTask.load(Experiment(data=data, **sections))
    market = task.guided_market
    books = Books(market, 400 // market.names, np.random.SeedSequence(0))
    books.reset(out := market.new_step(400))
    signal = task.dataset.bars.columns["signal"][books.state.rows.ravel()]
    return signal, market.levels["value"][out.guide.argmax(1)]


def test_the_guide_takes_the_expected_return_over_the_aversion_times_the_variance():
    source, levels = "synthetic:costly?bars=20000&edge=0.3", np.linspace(-1, 1, 21).round(1)
    account = FREE | {"positions": levels.tolist()}
    signal, best = guide_of(source, account=account, reward={"risk_aversion": 250})
    assert best == approx((signal * 0.3 / 0.003 / 250).clip(-1, 1), abs=0.15)
    signal, best = guide_of(source, account=account)
    assert best[abs(signal) > 0.1] == approx(np.sign(signal[abs(signal) > 0.1]))


def test_in_a_book_it_counts_little_on_what_all_names_share():
    source = "synthetic:costly?bars=3000&edge=0.3&symbols=10&market=2"
    account = FREE | {"positions": np.linspace(-0.2, 0.2, 21).round(2).tolist()}
    signal, best = guide_of(source, account=account, book={}, reward={"risk_aversion": 2000})
    signal, best = signal.reshape(-1, 10), best.reshape(-1, 10)
    assert best.mean(1).std() / best.std() < signal.mean(1).std() / signal.std() / 3


def test_checkpoints_are_scored_less_the_risk_that_they_took():
    sections = {"data": {"source": "synthetic:random-walk?bars=2000", "window": 1}}
    policy, dataset = random_policy(sections, seed=1)
    (plain, returns, _), (averse, *_) = (
        MarketTask(Experiment(**sections, reward={"risk_aversion": n}), dataset).validate(policy)
        for n in (0, 8)
    )
    years = run_policy(policy, dataset, "validation").curve.years
    assert plain - averse == approx(8 / 2 * (returns**2).sum() / years) and plain > averse


def test_a_hedge_makes_room_and_its_exit_takes_the_rest_with_it():
    """A and B are the same, at 20% a year."""
    bars, wait, limit = swinging(10, A=0.01, B=0.01), [None] * 4, {"max_volatility": 0.15}
    alone = trade(asking(bars, A=[0.5, *wait, 1, 0.5]), limit, FREE | RISK)
    blocked = alone.steps.query("symbol == 'A'")["blocked_by"].map(list).tolist()
    assert blocked[0] == blocked[5] == ["max_volatility"]  # unknown, and then too large
    assert alone.book["names"].tolist() == [0] * 7 + [1] * 3
    hedged = trade(asking(bars, A=[*wait, 1], B=[*wait, -1, None, 0]), limit, FREE | RISK)
    assert hedged.book["names"].tolist() == [0] * 5 + [2, 2] + [0] * 3


def test_a_rise_in_volatility_is_traded_back():
    closes = 100 * np.cumprod([1, 1.01, 0.99, 1.01, 0.99, 1.01, 1.05, 1, 1])
    bars = asking(panel(A=closes.tolist(), B=[9] * 9), A=[None] * 4 + [0.5])
    traded = trade(bars, {"max_volatility": 0.15}, FREE | RISK)
    assert traded.trades["reason"].tolist() == ["order", "max_volatility"]
    assert traded.book["gross"][7] == approx(0.15 / np.sqrt(400 * (3 * 0.01**2 + 0.05**2) / 4))


@pytest.mark.slowest
def test_a_kept_book_trades_as_its_backtest_does_and_no_batch_passes_the_limit():
    bars = ragged()
    policy, dataset = made(bars, ACCOUNT | RISK, {"max_volatility": 0.2})
    result = run_policy(policy, dataset, "all")
    steps = dict(list(result.steps_frame().groupby("timestamp")))
    assert "max_volatility" in set(result.steps_frame()["blocked_by"].explode())
    assert "max_volatility" in set(result.trades_frame()["reason"])
    past, live, targets, known, split = {}, None, {}, Covariance(RISK), 0
    for time, table in bars.groupby("timestamp"):
        now = {bar["symbol"]: bar for bar in records(table)}
        past |= {symbol: [*past.get(symbol, []), bar] for symbol, bar in now.items()}
        for bar in table.itertuples():
            known.note(bar)
        if live:
            live.update(now, targets, live.paper_fills(now, targets))
            targets = {}
        if time not in steps:
            continue
        live = LiveBook(policy, past, live and json.loads(json.dumps(live.state)))
        answer = policy.act_book(past, live.state)
        targets, split = answer.targets, split + (len(answer.batches) > 1)
        assert live.equity == approx(steps[time]["equity"].iloc[0], 1e-10)
        assert targets == steps[time].set_index("symbol")["target"].to_dict()
        closes = pd.Series({symbol: own[-1]["close"] for symbol, own in past.items()})
        held = pd.Series({symbol: live[symbol].state["quantity"] for symbol in past})
        for batch in answer.batches:
            ends = []
            for filled in itertools.product((0, 1), repeat=len(batch)):
                after = held.add(pd.Series(batch) * np.array(filled), fill_value=0)
                ends.append(known.volatility((after * closes / live.equity).to_dict()))
            assert len(batch) == 1 or max(ends) <= max(0.2 * 1.02, ends[0], ends[-1]) + 1e-6
            held = after
    assert split

    latest = {symbol: own[-1] for symbol, own in past.items()}
    later = {s: bar | {"timestamp": "2025-01-01"} for s, bar in latest.items()}
    with pytest.raises(UserError, match="the last 5 bars"):
        LiveBook(policy, latest).paper_fills(later, {"N0": 0.25})


def test_the_auditor_catches_a_book_that_passes_the_limit():
    bars = asking(swinging(10, A=0.01, B=0.01), A=[None] * 5 + [1]).assign(can_buy=1, can_sell=1)
    account = FREE | RISK | {"cash": 1e5, "fee_fixed": 0, "maintenance_margin": 0}
    trades = trade(bars, {}, account).trades
    found = [audit_book(bars, account, {}, {"max_volatility": v}, trades) for v in (0.21, 0.19)]
    assert [{name for name, *_ in own.violations} for own in found] == [set(), {"max_volatility"}]
