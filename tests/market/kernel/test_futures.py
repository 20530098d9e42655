"""Futures and currencies, worked by hand."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment, UserError, load_bars
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.dataset.planning import plan_features
from rllib_masked_trading.data.inspection.template import starter_experiment
from rllib_masked_trading.data.reading.load import read_bars
from tests.market.panels import START, asking, panel, trade

FREE = {"cash": 1000, "fee_bps": 0, "slippage_bps": 0}
FUTURE = FREE | {"future": True}
MIXED = FREE | {"by_symbol": {"F": {"future": True}}}


def rolled(**levels):
    """It gains 10 points, rolls to a contract that is 60 lower, and loses 2 through zero."""
    bars = panel(F=[100, 100, 110, 50, 48])
    return asking(bars.assign(adj_close=[-9, -9, 1, 1, -1], contract=[*"HHHMM"]), **levels)


def rates(*values, start=START):
    return pd.DataFrame({"date": pd.date_range(start, periods=len(values)), "rate": values})


@pytest.mark.parametrize("book", [None, {}])
@pytest.mark.parametrize("level", [3, -3])
def test_profit_is_in_points_a_roll_pays_twice_and_nothing_is_borrowed(book, level):
    account = FUTURE | {"cash": 1010, "multiplier": 10, "fee_per_share": 2}
    traded = trade(rolled(F=[level]), book, account, {"lot_size": 1})
    assert traded.trades["quantity"].tolist() == [level]
    gains = [0, -6, level * 100, -12, level * -20]
    assert traded.steps["equity"].diff().fillna(0).tolist() == pytest.approx(gains)
    assert traded.steps["account"].str["cash"].tolist() == pytest.approx([*traded.steps["equity"]])
    assert traded.trades["cash"].tolist() == pytest.approx([1004])
    assert (traded.costs["rolls"], traded.costs["borrowing"]) == (12, 0)
    assert traded.rolls.iloc[0, 2:].tolist() == ["H", "M", level, 12]


@pytest.mark.parametrize("book", [None, {}])
def test_the_cash_after_a_fill_has_the_profit_up_to_its_price(book):
    bars = panel(F=[100, 100, 110, 120, 130]).assign(open=[100, 100, 100, 115, 128], low=100)
    traded = trade(asking(bars, F=[1, np.nan, -1, 0]), book, FUTURE, {"lot_size": 1})
    assert traded.trades["position"].tolist() == [10, -10, 0]
    assert traded.trades["cash"].tolist() == pytest.approx([1000, 1150, 1020])


def test_all_the_cash_earns_interest():
    traded = trade(rolled(F=[3]), {}, FUTURE | {"interest_rate": 0.365})
    assert traded.costs["interest"] == pytest.approx(0.001 * traded.steps["equity"][:-1].sum())


def test_a_roll_sets_off_no_stop_and_moves_it_in_proportion():
    assert trade(rolled(F=[1]), None, FUTURE, {"trailing_stop": 0.05}).trades["reason"].size == 1
    trades = trade(rolled(F=[1]), None, FUTURE, {"trailing_stop": 0.03}).trades
    assert trades.iloc[-1][["reason", "price", "profit"]].tolist() == ["trailing_stop", 48, 80]


def test_features_see_points_over_the_last_close():
    data = {"source": rolled().drop(columns="target")}
    close = read_bars(Experiment(data=data, account=FUTURE).data).close
    assert close[1:] / close[:-1] - 1 == pytest.approx([0, 10 / 100, 0, -2 / 50])
    data |= {"features": [{"name": name, "bars": 4} for name in ("trend", "carry")]}
    settings = Experiment(data=data, account=FUTURE).data
    bars, noise = read_bars(settings), np.hypot(np.log(1.1), np.log(0.96))
    found = [values[-1] for values in plan_features(settings, bars).raw(bars)]
    assert found == pytest.approx(np.log([1.1 * 0.96, 110 / 50]) / noise)


def price(bars):
    return bars["close"]


def test_a_feature_of_the_price_level_is_refused():
    features = [{"function": f"{__name__}:price", "lookback": 1}]
    data = {"source": "synthetic:futures?bars=300&symbols=1", "features": features}
    with pytest.raises(UserError, match="depends on the level of the price"):
        prepare(Experiment(data=data, account=FUTURE).data)


def test_min_cash_counts_shares_and_no_future():
    bars = asking(panel(F=[100] * 4, S=[10, 10, 30, 30]), F=[4], S=[0.5])
    trades = trade(bars, {"min_cash": 0.4}, MIXED).trades
    assert trades["reason"].tolist() == ["order", "order", "min_cash"]
    assert trades["position"].tolist() == pytest.approx([40, 50, 40])  # 60% of 2,000, at 30


def test_each_symbol_needs_its_own_margin():
    own = {"F": {"future": True, "maintenance_margin": 0.05}, "S": {"maintenance_margin": 0.5}}
    account, still = FREE | {"by_symbol": own, "borrow_rate": 0}, [10] * 4
    bars = panel(F=[100, 100, (100, 100, 90, 95), 95], S=still)
    assert trade(asking(bars, F=[12], S=[1]), {}, account).trades["symbol"].nunique() == 1
    trades = trade(asking(bars, F=[5], S=[1]), {}, account).trades.query("reason == 'liquidation'")
    # 1,000 + 50 × (price − 100) = 0.05 × 50 × price + 500
    assert trades["price"].tolist() == pytest.approx([4500 / 47.5, 10])


@pytest.mark.parametrize(("future", "equity", "effect"), [(False, 1650, 550), (True, 1150, 50)])
def test_a_rate_moves_the_whole_of_a_share_and_only_the_points_of_a_future(future, equity, effect):
    account = FREE | {"future": future, "currency": "EUR", "fx": {"EUR": rates(2, 2, 3)}}
    traded = trade(asking(panel(A=[100, 100, 110]), A=[1]), None, account)
    assert traded.steps["account"].str["quantity"].tolist() == pytest.approx([0, 5, 5])
    assert traded.steps["equity"].iloc[-1] == pytest.approx(equity)
    assert traded.currencies == pytest.approx({"EUR": effect})


@pytest.mark.parametrize(
    ("fx", "message"),
    [
        ({}, "A is in EUR, and the account in USD. Give account.fx.EUR"),
        ({"EUR": rates(2, 0, 2)}, "account.fx.EUR: .* is no positive rate"),
        ({"EUR": {"source": rates(2, 2, 2), "delay": "1d"}}, "account.fx.EUR has no rate yet"),
        ({"EUR": rates(2, 2, start=START - pd.Timedelta(days=9))}, "account.fx.EUR.max_age"),
    ],
)
def test_a_rate_that_is_not_known_is_refused(fx, message):
    account = {"by_symbol": {"A": {"currency": "EUR"}}, "fx": fx}
    with pytest.raises(UserError, match=message):
        read_bars(
            Experiment.load({"data": {"source": panel(A=[1, 2, 1])}, "account": account}).data
        )


def test_init_writes_an_experiment_that_trades_futures_on_their_own_defaults(tmp_path):
    load_bars("synthetic:futures?bars=2100&symbols=2").to_parquet(tmp_path / "bars.parquet")
    (path := tmp_path / "own.yaml").write_text(
        starter_experiment(f"{tmp_path}/bars.parquet", tmp_path)
    )
    experiment = Experiment.load(path)
    bars = read_bars(experiment.data)
    assert bars.futures.symbols.all()
    assert experiment.suited_to(bars).data.features == ["trend", "carry"]


def test_a_file_of_rates_counts_from_the_experiment_and_keeps_its_delay(tmp_path):
    path = tmp_path / "experiment.yaml"
    path.write_text("data: {source: bars.csv}\naccount: {currency: EUR, fx: {EUR: eur.csv}}")
    loaded = Experiment.load(path, {"account.fx.EUR.delay": "1d"}).with_overrides({"run.seed": 1})
    assert loaded.account.fx == {"EUR": {"source": str(tmp_path / "eur.csv"), "delay": "1d"}}
    assert loaded.sources["account.fx.EUR.source"] == str(tmp_path / "eur.csv")
