"""What an account does with no setting: suspensions, real shares, loans and its clock."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import Experiment, UserError, backtest
from tests.market.panels import FREE, asking, panel, trade

BOTH = pytest.mark.parametrize("book", [None, {}], ids=["account", "book"])


def filled(traded, *columns):
    return traded.trades.query("filled")[list(columns)].values.tolist()


@BOTH
@pytest.mark.parametrize("copy", [10, (9.9, 10.1, 9.8, 10)], ids=["close", "whole bar"])
def test_an_order_waits_through_a_suspension(book, copy):
    bars = asking(panel(A=[(9.9, 10.1, 9.8, 10), copy, copy, 11]), A=[1])
    assert filled(trade(bars.assign(volume=[500, 0, 0, 800]), book), "price") == [[11]]


@BOTH
@pytest.mark.parametrize("volume", [0, 500])
def test_a_bar_that_was_filled_forward_does_not_sell_at_the_open_before(book, volume):
    bars = asking(panel(A=[(9, 10.1, 8.9, 10)] * 2 + [10.2]), A=[1])
    assert filled(trade(bars.assign(volume=volume), book), "price") == [[10.2]]


@BOTH
def test_an_exit_waits_too(book):
    bars = asking(panel(A=[10, 10, 10, 10, 7]), A=[1]).assign(volume=[5, 5, 0, 0, 5])
    traded = trade(bars, book, rules={"max_hold_bars": 2})
    assert filled(traded, "reason", "price") == [["order", 10], ["max_hold_bars", 7]]


@pytest.mark.parametrize(("closes", "volume"), [([10, 10, 11], 0), ([9, 10, 11], [5, 0, 5])])
def test_a_series_with_no_volume_trades_and_so_does_a_bar_that_moves(closes, volume):
    bars = asking(panel(A=closes, B=[1] * 3), A=[1])
    bars["volume"] = np.append(np.broadcast_to(volume, 3), [7, 7, 7])
    assert filled(trade(bars, None), "price") == [[10]]


def reverse_split():
    """A share at 2 becomes a twentieth of one at 40, before the sixth bar."""
    adjusted = np.array([40, 41, 40, 40, 42, 40, 40])
    shares = np.array([20] * 5 + [1] * 2)
    bars = panel(A=(adjusted / shares).tolist()).assign(adj_close=adjusted, volume=1e5 * shares)
    return asking(bars, A=[None, None, 1, 0, -1, 0]).assign(quoted=0.2 / shares)


@BOTH
@pytest.mark.parametrize("traded_prices", [False, True])
def test_a_fee_for_each_share_is_for_the_shares_that_were_traded(book, traded_prices):
    account = FREE | {"cash": 2005, "fee_per_share": 0.005, "traded_prices": traded_prices}
    fees = trade(reverse_split(), book, account).trades["fee"]
    # 1,000 shares at 2 leave 2,095 when they are sold at 2.10, which then shorts shares at 40.
    assert fees.tolist() == approx([5, 5, *[0.005 * 2095 / 40.005] * 2])


@BOTH
@pytest.mark.parametrize("cost", [{"spread": 0.01}, {"spread_column": "quoted"}, {"impact": 1}])
def test_adjusted_prices_cost_what_traded_prices_do(book, cost):
    adjusted, traded = (
        trade(reverse_split(), book, FREE | cost | extra) for extra in ({}, {"traded_prices": True})
    )
    name = next(iter(cost)).removesuffix("_column")
    assert adjusted.trades[name].tolist() == approx(traded.trades[name].tolist())
    assert adjusted.steps["equity"].tolist() == approx(traded.steps["equity"].tolist())
    if name == "spread":  # half a cent on each share at 2
        assert adjusted.trades["spread"][0] == approx(0.005 * 100_000 / 2.005)
    if "spread_column" in cost:  # the last cent before the split is 20 cents after it
        assert traded.trades["price"][2] == approx(39.9)


@pytest.mark.parametrize(("share", "fills"), [(0.024, False), (0.025, True)])
def test_the_volume_limit_counts_the_shares_that_were_traded(share, fills):
    traded = trade(reverse_split()[:4], None, rules={"max_volume_share": share})
    assert bool(len(traded.trades)) == fills  # 50,000 shares of 2 million


def test_lots_across_a_split_need_to_be_told_which_shares_they_count():
    with pytest.raises(UserError, match=r"A split on 2024-01-06.*account\.traded_prices"):
        trade(reverse_split(), None, rules={"lot_size": 100})
    traded = trade(reverse_split(), None, FREE | {"traded_prices": True}, {"lot_size": 100})
    assert traded.trades["quantity"][0] == 50_000


@BOTH
@pytest.mark.parametrize(
    ("level", "given", "yearly"),
    [
        (-1, {}, 500),
        (2, {}, 5000),
        (1, {}, 0),
        (2, {"interest_rate": 0.1}, 11_500),
        (-1, {"borrow_rate": 0}, 0),
        (2, {"borrow_rate": 0.02}, 2000),
    ],
)
def test_borrowing_is_paid_for_unless_its_rate_is_set(book, level, given, yearly):
    account = {"fee_bps": 0, "slippage_bps": 0} | given
    traded = trade(asking(panel(A=[10] * 3), A=[level]), book, account)
    assert traded.costs["borrowing"] == approx(yearly / 365, rel=1e-3)


@pytest.mark.parametrize(
    ("data", "rules", "zone"),
    [
        ({"timezone": "Asia/Tokyo"}, {}, "Asia/Tokyo"),
        ({"timezone": "Asia/Tokyo", "exchange_timezone": "Europe/Paris"}, {}, "Europe/Paris"),
        ({"timezone": "Asia/Tokyo"}, {"timezone": "UTC"}, "UTC"),
    ],
)
def test_the_rules_keep_the_time_of_the_data(data, rules, zone):
    times = pd.date_range("2024-01-01", periods=72, freq="h")
    bars = pd.DataFrame({"timestamp": times, "close": 10.0})
    rules = rules | {"flat_during": [["16:00", "18:00"]]}
    experiment = Experiment(data={"source": bars, **data}, rules=rules)
    steps = backtest(experiment, targets=pd.Series(1.0, times)).steps
    held = np.array([account["quantity"] != 0 for account in steps["account"]])
    hours = set(steps["timestamp"].dt.tz_convert(zone).dt.hour[held])
    assert hours == set(range(24)) - {14, 15, 16, 17}  # late from two bars before, until 18:00
    moved = experiment.with_overrides({"data.exchange_timezone": "Asia/Dubai"})
    assert moved.rules.timezone == rules.get("timezone", "Asia/Dubai")


@BOTH
@pytest.mark.parametrize("rule", ["stop_loss", "trailing_stop", "take_profit"])
@pytest.mark.parametrize("side", [1, -1])
def test_a_price_in_cents_that_touches_a_stop_or_a_target_exactly_sets_it_off(book, rule, side):
    up = side if rule == "take_profit" else -side
    for miss, expected in ((0, 40), (0.01, 0)):
        prices = {}
        for entry in range(1, 41):
            touch = round(entry * (1 + 0.05 * up) - miss * up, 2)
            prices[f"S{entry}"] = [
                entry,
                entry,
                (entry, max(entry, touch), min(entry, touch), entry),
            ]
        traded = trade(panel(**prices).assign(target=0.01 * side), book, rules={rule: 0.05})
        assert (traded.trades["reason"] == rule).sum() == expected


@pytest.mark.parametrize("rule", ["max_drawdown", "daily_loss_limit"])
def test_a_loss_of_exactly_the_limit_counts(rule):
    bars = asking(panel(A=[100, 100, 90, 90, 90]), A=[1, None, 0, 1])
    bars["timestamp"] = pd.date_range("2024-01-01", periods=5, freq="h", tz="UTC")
    assert len(trade(bars, None, rules={rule: 0.1}).trades) == 2  # 1 - 0.9 is 0.0999…
