"""Each cost by hand, through the env that training steps. tests/audit checks them at random."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import Experiment, TradingEnv, UserError
from rllib_masked_trading.market.kernel.records import BAR
from tests.market.helpers import FLAT, FREE, HALF, LONG, SHORT, Game, frame, random_frame, sections

STILL = [100] * 4


@pytest.mark.parametrize(
    ("costs", "shares", "fee"),
    [
        ({"fee_per_share": 0.25}, 100_000 / 100.25, 25_000 / 100.25),
        ({"fee_per_share": 0.005, "fee_min": 20}, 999.8, 20),
        ({"fee_per_share": 0.25, "fee_fixed": 5, "fee_max": 30}, 999.7, 30),
        ({"fee_min": 500, "fee_max_bps": 10}, 1000 / 1.001, 100 / 1.001),
        ({"buy_tax_bps": 50, "sell_tax_bps": 900, "fee_max": 1}, 1000 / 1.005, 500 / 1.005),
        ({"spread": 0.5}, 100_000 / 100.25, 0),
    ],
)
def test_a_purchase_spends_exactly_the_cash(costs, shares, fee):
    game = Game(frame(STILL), FREE | costs).play(LONG)
    assert (game.account.quantity, game.fills.order_fee) == approx((shares, fee), 1e-12)
    assert game.account.cash == 0


def test_a_fill_pays_the_spread_of_the_last_closed_bar():
    bars = frame(STILL, gap=[0.2, 0.6, 5, 5])
    game = Game(bars, FREE | {"spread_column": "gap"})
    assert game.play(LONG).fills.order_price == approx(100.1)
    assert game.play(FLAT).fills.order_price == approx(99.7)


def test_impact_is_the_root_of_the_share_of_past_volume_times_past_volatility():
    bars = frame([100, 102, 99.96, 99.96, 50], volume=[1, 3e4, 5e4, 1, 1])
    game = Game(bars, FREE | {"impact": 0.5, "impact_bars": 2}).play(FLAT, FLAT, LONG)
    moved = 0.5 * 0.02 * (game.account.quantity / 4e4) ** 0.5
    assert game.fills.order_price == approx(99.96 * (1 + moved), 1e-12)
    assert game.account.cash == 0


def test_funding_is_paid_at_the_open_on_what_was_carried_in():
    bars = frame([100, 100, (110, 120, 110, 120), 120], paid=[0.3, 0.2, 0.01, None])
    for action, sign in ((LONG, 1), (SHORT, -1)):
        game = Game(bars, FREE | {"funding_column": "paid"}).play(action)
        assert game.equity == approx(100_000)
        assert game.play(FLAT, FLAT).equity == approx(100_000 + sign * (10_000 - 1100))


def test_cash_earns_interest_and_a_short_pays_its_own_rate():
    account = FREE | {"interest_rate": 0.0365, "borrow_column": "hard", "borrow_rate": 9}
    game = Game(frame(STILL, hard=[5, 0.73, 5, 5]), account).play(SHORT)
    assert game.equity == approx(100_010)
    assert game.play(SHORT).equity == approx(100_010 * (1 + 2e-4 - 2e-3))


def test_a_contract_is_worth_its_multiplier_and_pays_one_fee():
    costs = {"by_symbol": {"bars": {"multiplier": 50, "lot_size": 1, "fee_per_share": 2}}}
    game = Game(frame([100, 100, 101]), FREE | costs).play(HALF, HALF)
    assert game.equity == approx(100_000 - 9 * 2 + 9 * 50)


@pytest.mark.parametrize("cash", [300, 1e5])
def test_random_legal_play_lands_on_its_level_and_never_overdraws(cash):
    rng = np.random.default_rng(0)
    bars = random_frame(rng, 600, price=3, volatility=0.005)
    account = {"cash": cash, "positions": [0, 0.5, 1], "fee_per_share": 0.005, "fee_min": 1}
    account |= {"fee_max": 90, "sell_tax_bps": 10, "buy_tax_bps": 5, "impact": 1, "spread": 0.004}
    game, opens, orders = Game(bars, account), iter(bars["open"][1:]), 0
    while not game.done:
        game.play(rng.choice(np.flatnonzero(game.env.action_masks())))
        value, left = game.account.quantity * next(opens), game.account.cash
        assert left >= 0
        if game.fills.order_quantity:
            assert value == approx(game.account.level * (left + value), 1e-12)
            orders += 1
    assert orders > 100
    assert (game.blocked.get(2) == ["affordability"]) == (cash == 300)


@pytest.mark.parametrize(
    ("costs", "column", "message"),
    [
        ({"spread_column": "x"}, [0, 0.1, -0.01, 0], r"bars\.csv, row 4: x is negative, -0\.01"),
        ({"spread_column": "x"}, [0, 150, 0, 0], r"row 3: x is 150, but account\.spread_column"),
        ({"spread_column": "x"}, [0, 0, None, 0], "row 4: the column 'x' is empty"),
        ({"spread_column": "y"}, 0, r"'y'.*account\.spread_column"),
        ({"borrow_column": "x"}, [0, -1, 0, 0], r"row 3: x is negative.*account\.borrow_column"),
        ({"funding_column": "x"}, [0, 0, 0, 1], r"row 5: x is 1, but account\.funding_column"),
        ({"impact": 1}, 0, "needs volume, and the bars of bars have none"),
        ({"by_symbol": {"bar": {"fee_min": 1}}}, 0, "'bar', which these bars lack; did you mean"),
        ({"by_symbol": {"bars": {"fee_mn": 1}}}, 0, "did you mean 'fee_min'"),
        ({"by_symbol": {7203: {"fee_max": 1}}, "fee_min": 2}, 0, "7203: fee_min, 2, is over"),
        ({"spread": -1}, 0, r"account\.spread: .* greater than or equal to 0"),
        ({"spread": 1, "spread_column": "x"}, 0, "not both"),
    ],
)
def test_a_bad_cost_is_refused_by_name_and_row(costs, column, message, tmp_path):
    frame(STILL, volume=0, x=column).to_csv(tmp_path / "bars.csv", index=False)
    with pytest.raises(UserError, match=message):
        TradingEnv(sections(str(tmp_path / "bars.csv"), costs))


def test_a_cost_column_is_no_feature_and_no_stored_setting():
    bars = frame(STILL, gap=0.1)
    with_cost, without = (Game(bars, costs) for costs in ({"spread_column": "gap"}, {}))
    assert with_cost.observation["observations"].shape == without.observation["observations"].shape
    experiment = Experiment(data={"source": pd.DataFrame(bars)}, account={"spread_column": "gap"})
    assert "cost_columns" not in experiment.data.shareable()


def test_a_bar_is_one_cache_line():
    assert BAR.itemsize == 64
