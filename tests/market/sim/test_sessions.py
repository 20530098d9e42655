"""Where bars overlap, no order depends on a price that comes after its fill."""

import numpy as np
import pandas as pd
import pytest

from tests.market.panels import FREE, START, asking, panel, random_panel, trade

LEVELS = [-0.5, -0.2, 0, 0.2, 0.5]


def test_an_order_is_sized_at_the_open_of_a_name_whose_bar_has_not_ended():
    bars = asking(
        panel(A=[10] * 4, B=[100, 100, (120, 200, 120, 200), 200]), A=[0, 0, 0.25], B=[0.5]
    )
    bars.loc[bars["symbol"] == "B", "timestamp"] += pd.Timedelta(hours=8)
    bought = trade(bars, {}).trades.query("symbol == 'A'")
    # At A's last open, B's third bar has 8 hours to run: its 500 shares are worth 120, not 200.
    assert bought["quantity"].item() == pytest.approx(0.25 * 110_000 / 10)


def test_an_order_at_the_open_does_not_know_the_close_of_a_name_that_has_no_open():
    bars = asking(panel(A=[10] * 3, B=[100, 100, 200]), A=[0, 0.25], B=[0.5])
    bars["has_open"] = 1 * (bars["symbol"] == "A")
    assert trade(bars, {}, FREE).trades["quantity"].tolist() == pytest.approx([2500, 500])


@pytest.mark.slowest
@pytest.mark.parametrize("seed", range(6))
def test_changing_what_is_not_yet_known_changes_no_order(seed):
    rng = np.random.default_rng(seed)
    bars = random_panel(rng, 6, 60, hours=24)
    number = bars["symbol"].str[1:].astype(int)
    bars["timestamp"] = bars["timestamp"].dt.floor("D") + pd.to_timedelta(number % 3 * 7, "h")
    bars["has_open"] = 1 * (number != 3)
    bars["target"] = np.where(rng.random(len(bars)) < 0.6, rng.choice(LEVELS, len(bars)), np.nan)
    book = {"max_gross": 1.2, "max_net": 0.6, "max_names": 4}
    account = {"positions": LEVELS, "borrow_rate": 0.5, "interest_rate": 0.2}
    rules = {"stop_loss": 0.05, "max_drawdown": 0.25, "daily_loss_limit": 0.03}

    def at_opens(trades, now):
        ordered = trades["reason"].isin(["order", *book]) & (trades["symbol"] != "N3")
        return trades[ordered & (trades["timestamp"] == now)][["symbol", "quantity", "reason"]]

    same = bars.assign(open=bars["open"].where(bars["has_open"] == 1, bars["close"]))
    usual, compared = trade(same, book, account, rules).trades, 0
    for day in range(5, 40, 3):
        now = START + pd.Timedelta(days=day, hours=7 * rng.integers(3))
        later = bars["timestamp"] + pd.Timedelta(days=1) > now
        changed = bars.assign(close=bars["close"] * rng.lognormal(0, 0.08, len(bars)) ** later)
        changed["open"] = changed["open"].where(bars["has_open"] == 1, changed["close"])
        changed["high"] = changed[["high", "close"]].max(axis=1)
        changed["low"] = changed[["low", "close"]].min(axis=1)
        trades = trade(changed, book, account, rules).trades
        one, other = (at_opens(each, now).reset_index(drop=True) for each in (usual, trades))
        pd.testing.assert_frame_equal(one, other, rtol=1e-11)
        compared += len(one)
    assert compared
