"""`account.traded_prices`: what is read from an adjusted close, and that training, the backtest and
a live client agree on it. tests/audit/test_traded.py checks the shares and the cash."""

import json

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment, LiveAccount, TradingEnv, UserError, backtest, load_bars
from rllib_masked_trading.data.corporate_actions import find_actions
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.evaluation.backtest.round_trips import round_trips, splits_so_far
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_targets
from rllib_masked_trading.evaluation.statistics.evidence import timing_returns
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.step import label
from rllib_masked_trading.policy.request.inputs import InputError
from tests.audit.cases import as_traded
from tests.live import books as book_live
from tests.policies import random_policy
from tests.serving import backtest_requests, ledger_of

ACCOUNT = {"traded_prices": True, "fee_per_share": 0.01, "impact": 0.1, "borrow_rate": 0.1}
RULES = {"lot_size": 10, "stop_loss": 0.01, "trailing_stop": 0.012}


def daily(close, adjusted):
    times = pd.date_range("2024-01-01", periods=len(close))
    return pd.DataFrame({"timestamp": times, "close": close, "adj_close": adjusted})


@pytest.fixture(scope="module")
def bars():
    adjusted = load_bars("synthetic:random-walk?bars=220").assign(volume=1e6)
    return as_traded(np.random.default_rng(1), adjusted, 0.04).drop(columns=["split", "dividend"])


@pytest.mark.parametrize(
    ("adjusted", "split", "dividend"),
    [
        (np.pi / 7, 7, 0),
        (np.pi * 3 / 4 * 1.00002, 4 / 3, 0),
        (np.pi * 10, 0.1, 0),
        (np.pi * 0.99, 1, 0.8),
        (np.pi * 0.9, 1, 8),
        (np.pi * 0.99 / 2, 2, 0.8),
        (np.pi * 0.99 * 8, 1 / 8, 0.8),
        (np.pi / 1.86, 1.86, 0),
        (np.pi * (1 - 1e-6), 1, 0),
    ],
)
def test_a_change_of_the_adjustment_is_a_split_or_a_dividend(adjusted, split, dividend):
    read = read_bars(DataSettings(source=daily([80, 80], [adjusted, np.pi]), jumps="real"))
    assert np.array(find_actions(read)) == pytest.approx(np.array([[split, 1], [dividend, 0]]))


@pytest.mark.parametrize(("scale", "digits"), [(0.21, 2), (0.0051, 5), (0.00051, 6)])
def test_adjusted_closes_that_are_rounded_pay_only_the_real_dividend(scale, digits):
    close = (30 + np.random.default_rng(0).normal(0, 0.3, 200).cumsum()).round(2)
    factor = np.where(np.arange(200) < 120, scale * 0.98, scale)
    read = read_bars(DataSettings(source=daily(close, (close * factor).round(digits))))
    dividend = find_actions(read)[1]
    assert np.flatnonzero(dividend).tolist() == [119]
    assert dividend[119] == pytest.approx(0.02 * close[119], rel=0.1)


def test_nor_does_rounding_pass_for_a_split_where_they_are_a_few_cents():
    close = np.array([34.9, 35.1, 34.8, 35.2])
    read = read_bars(DataSettings(source=daily(close, (close / 1000).round(2))))
    assert np.array(find_actions(read)).tolist() == [[1] * 4, [0] * 4]


def test_a_backtest_records_them_and_shows_a_round_trip_in_its_last_shares(tmp_path):
    frame = daily([100, 100, 98, 49, 55, 55], [49, 49, 49, 49, 55, 55])
    account = {"traded_prices": True, "cash": 1000, "fee_bps": 0, "slippage_bps": 0}
    targets = frame[["timestamp"]].assign(target=[1, 1, 1, 0, 0, 0])
    experiment = Experiment(data={"source": frame}, account=account)
    summary = backtest(experiment, targets=targets, out=tmp_path).summary
    actions = pd.read_parquet(tmp_path / "corporate_actions.parquet")
    columns = ["split", "dividend_per_share", "quantity", "dividend"]
    assert actions[columns].to_numpy() == pytest.approx(np.array([[1, 2, 0, 20], [2, 0, 10, 0]]))
    assert (summary["dividends"], summary["total_return"]) == pytest.approx((20, 0.12))
    assert summary["exposure"] == pytest.approx((1 + 0.98 + 0.98) / 5)
    fills = pd.read_parquet(tmp_path / "trades.parquet")
    trip = round_trips(fills, splits_so_far(fills, actions))[0].iloc[0]
    assert trip[["size", "entry", "exit", "profit"]].tolist() == pytest.approx([20, 50, 55, 120])


def test_the_setting_is_refused_without_both_kinds_of_price(bars):
    for data in ({"source": bars.drop(columns="adj_close")}, {"source": bars, "adjust": False}):
        with pytest.raises(UserError, match=r"account\.traded_prices needs traded prices and"):
            TradingEnv({"data": data | {"jumps": "real"}, "account": ACCOUNT})


def test_without_costs_a_split_changes_neither_equity_nor_timing_nor_the_forecasters_label():
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.02, 80).cumsum())
    frame = daily(close / np.where(np.arange(80) < 30, 1, 4), close / 4)
    results = []
    for traded in (False, True):
        account = {"traded_prices": traded, "fee_bps": 0, "slippage_bps": 0}
        sections = {"data": {"source": frame, "features": []}, "account": account}
        settings = MarketSettings.parse(sections | {"rules": {"trailing_stop": 0.05}})
        dataset = prepare(settings.data)
        targets = np.resize([1, 0.5, 0.5, -1, -1, -1, -1], 80)
        result = run_targets(targets, dataset.bars, settings.account, settings.rules)
        market = Market.build(settings, dataset, horizon=3).arrays()
        labels = [label(row, 79, market) for row in range(70)]
        results.append([*result.curve.equity, *timing_returns(result), result.largest_leverage])
        results[-1] += labels
    assert results[1] == pytest.approx(results[0], rel=1e-9, abs=1e-12)


@pytest.mark.slow
def test_at_adjusted_prices_a_live_client_pays_for_the_traded_shares_too(bars):
    account = ACCOUNT | {"traded_prices": False, "spread": 0.02, "impact_bars": 10}
    sections = {"data": {"source": bars}, "account": account, "rules": {"max_volume_share": 0.003}}
    policy, dataset = random_policy(sections)
    feed = load_bars(bars)
    steps, requests = backtest_requests(policy, dataset, feed, "all")
    masks = [made.action_mask for made in policy.act_many(requests)]
    assert masks == steps["action_mask"].map(list).tolist() and not all(map(all, masks))
    *earlier, first = requests[0]["bars"]
    live = LiveAccount(policy, first, earlier=earlier)
    for target, request in zip(steps["target"], requests[1:], strict=False):
        live.update(bar := request["bars"][-1], live.paper_fills(bar, target))
        assert ledger_of(live) == pytest.approx(request["account"], rel=1e-10, abs=1e-8)


@pytest.mark.slow
def test_training_the_backtest_and_a_live_client_agree(bars):
    sections = {"data": {"source": bars}, "account": ACCOUNT, "rules": RULES}
    policy, dataset = random_policy(sections)
    feed = load_bars(bars, traded_prices=True)
    assert feed["close"].tolist() == bars["close"].tolist()
    steps, requests = backtest_requests(policy, dataset, feed, "all")
    env = TradingEnv(sections | {"split": "all", "episode_length": 0})
    env.reset(seed=0)
    earlier = requests[0]["bars"]
    account = LiveAccount(policy, earlier[-1], earlier=earlier[:-1])
    for i, request in enumerate(requests[:-1]):
        assert ledger_of(account) == pytest.approx(steps["account"][i], rel=1e-10, abs=1e-8)
        made = policy.act(request["bars"], json.loads(json.dumps(account.state)))
        assert (made.action, made.action_mask) == (steps["action"][i], [*steps["action_mask"][i]])
        bar = requests[i + 1]["bars"][-1]
        account.update(bar, account.paper_fills(bar, made.target))
        assert env.step(made.action)[4]["equity"] == pytest.approx(account.equity, rel=1e-10)
    fills = run_policy(policy, dataset, "all").log.fills
    assert all(fills[name].any() for name in ("dividend", "split_quantity", "exit"))
    with pytest.raises(InputError, match=r"adj_close: is missing"):
        policy.act(feed.drop(columns="adj_close"))
    with pytest.raises(InputError, match=r"bars\[0\]\.adj_close: must be a positive"):
        policy.act(feed.assign(adj_close=0))


@pytest.mark.slow
def test_so_does_a_live_book():
    bars = book_live.ragged().groupby("symbol").head(45).drop(columns="spread")
    bars = as_traded(np.random.default_rng(0), bars, 0.15).drop(columns=["split", "dividend"])
    account = book_live.ACCOUNT | {"traded_prices": True, "fee_per_share": 1e-5}
    policy, dataset = book_live.made(bars, account, stop_loss=0.03, lot_size=1)
    result = run_policy(policy, dataset, "all")
    steps = dict(list(result.steps_frame().groupby("timestamp")))

    def ask(request):
        made = policy.act_book(request["bars"], request["book"]).decisions
        return {"decisions": {symbol: {"target": one.target} for symbol, one in made.items()}}

    for time, answer, live in book_live.trade_live(policy, bars, list(steps), ask):
        assert live.equity == pytest.approx(steps[time]["equity"].iloc[0], rel=1e-10)
        assert [one["target"] for one in answer["decisions"].values()] == [*steps[time]["target"]]
    book, fills = result.log.book, result.log.fills
    assert all(fills[name].any() for name in ("dividend", "split_quantity"))
    assert book.profit.sum() == pytest.approx(book.closes["equity"][-1] - 100_000)
