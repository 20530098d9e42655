"""Forced exits: ruin, margin, the cut of leverage, stops that wait, and missing prices."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import load_bars
from tests.evaluation.markets import trade
from tests.market.helpers import FLAT, FREE, HALF, HALF_SHORT, LONG, SHORT, Game, frame

TENFOLD = FREE | {"positions": [-10, 0, 10]}


def fills(result, *columns):
    trades = result.trades_frame()
    return [tuple(row) for row in trades.loc[trades["filled"], list(columns)].to_numpy()]


def test_a_tenfold_long_is_ruined_by_a_low_that_the_close_hides():
    game = Game(frame([100, (100, 105, 85, 105), 105]), TENFOLD).play(2)
    assert (game.terminated, game.equity, game.fills.exit_price) == (True, 0, 90)
    assert game.reward == approx(math.log(1e-6))


@pytest.mark.parametrize(
    ("level", "bar", "then", "price", "equity"),
    [
        (10, (100, 105, 85, 105), None, 90, 0),
        (-10, (100, 115, 95, 95), None, 110, 0),
        (10, (80, 105, 80, 105), None, 80, -100_000),
        (10, (80, 105, 80, 105), 0, 80, -100_000),  # the order comes too late
    ],
)
def test_ruin_comes_inside_the_bar_or_at_the_open_after_a_gap(level, bar, then, price, equity):
    bars = frame([100, 100, bar, 100], can_sell=[1, 1, 0, 1])
    result = trade(bars, [level, then, None, None], TENFOLD, {"take_profit": 0.04})
    assert fills(result, "reason", "price") == [("order", 100), ("ruin", price)]
    assert result.curve.equity[-1] == equity


def test_a_stop_before_ruin_saves_the_account_and_one_beyond_it_does_not():
    bars = frame([100, (100, 105, 85, 105)])
    assert Game(bars, TENFOLD, {"stop_loss": 0.05}).play(2).equity == approx(50_000)
    assert Game(bars, TENFOLD, {"stop_loss": 0.12}).play(2).equity == 0


@pytest.mark.parametrize(
    ("level", "bar", "price"),
    [
        (10, (100, 105, 85, 105), 900_000 / 9500),  # where equity is 5% of the position
        (-10, (100, 115, 95, 95), 1_100_000 / 10_500),
        (10, (92, 105, 92, 105), 92),
    ],
)
def test_the_maintenance_margin_liquidates_and_the_account_goes_on(level, bar, price):
    account = TENFOLD | {"maintenance_margin": 0.05}
    result = trade(frame([100, 100, bar, 100]), [level, None, level, None], account)
    assert [reason for (reason,) in fills(result, "reason")] == ["order", "liquidation", "order"]
    assert result.trades_frame()["price"][1] == approx(price)
    assert result.curve.equity[2] == approx(100_000 + level * 1000 * (price - 100))


def test_a_level_that_would_be_liquidated_at_once_is_blocked():
    game = Game(frame([100, 100]), TENFOLD | {"maintenance_margin": 0.1})
    assert game.blocked == {0: ["maintenance_margin"], 2: ["maintenance_margin"]}


def test_a_position_that_drifts_past_max_leverage_by_its_tolerance_is_cut_back():
    account, bars = FREE | {"positions": [0, 3]}, frame([100, 100, 99.5, 70, 70])
    targets = [3, None, None, None, None]
    result = trade(bars, targets, account, {"max_leverage": 3})
    # 3.03 times equity at 99.5, and 21 times at 70.
    assert fills(result, "reason", "position") == [
        ("order", 3000),
        ("max_leverage", approx(3 * 10_000 / 70)),
    ]
    assert result.largest_leverage == approx(298_500 / 98_500)
    drifting = trade(bars, targets, account, {"max_leverage": 3, "limit_tolerance": None})
    assert drifting.largest_leverage == approx(210_000 / 10_000)
    ruined = trade(frame([100, (100, 105, 85, 105)]), [10, None], TENFOLD)
    assert ruined.largest_leverage == approx(10)


def test_max_real_leverage_cuts_back_to_the_level_and_restarts_no_hold():
    account, rules = FREE | {"positions": [0, 3, 5]}, {"max_real_leverage": 4, "min_hold_bars": 3}
    result = trade(frame([100, 100, 90, 80, 80]), [3, None, None, 0, None], account, rules)
    # 3.86 times equity at 90, and 6 times at 80.
    assert fills(result, "reason", "position") == [
        ("order", 3000),
        ("max_real_leverage", 3 * 40_000 / 80),
        ("order", 0),
    ]
    assert Game(frame([100, 100]), account, rules).blocked == {2: ["max_real_leverage"]}


def test_leverage_is_cut_on_a_bar_whose_order_did_not_fill():
    bars = frame([100, 100, 70], can_short=[1, 1, 0])
    account = FREE | {"positions": [-2, 0, 2]}
    trades = trade(bars, [2, -2, None], account, {"max_real_leverage": 3}).trades_frame()
    assert trades["reason"].tolist() == ["order", "order", "max_real_leverage"]
    assert trades["position"].tolist() == approx([2000, 2000, 2 * 40_000 / 70])


DIP = [100, 100, (100, 100, 90, 100), 101, 102, 103]
BLOCKS = {
    "a halt": (frame(DIP, can_sell=[1, 1, 0, 0, 1, 1]), {}),
    "T+1": (frame(DIP, start="2024-01-01 20:00", freq="1h"), {"t_plus_one": True}),
    "closed hours": (frame(DIP, freq="1h"), {"trading_hours": ["04:00", "02:00"]}),
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("rule", ["stop_loss", "trailing_stop", "max_hold_bars"])
def test_an_exit_that_cannot_fill_stays_due_until_the_first_chance(block, rule):
    bars, rules = BLOCKS[block]
    bars = bars.assign(high=bars["high"] + [0, 0, 0, 0, 9, 0], close=[100, 100, 100, 101, 110, 103])
    rules = rules | {rule: 2 if rule == "max_hold_bars" else 0.05}
    result = trade(bars, [1] + [None] * 5, rules=rules)
    assert fills(result, "reason", "price") == [("order", 100), (rule, 102)]


def test_a_due_stop_blocks_entries_starts_its_cooldown_and_cancels_the_order():
    bars = frame(DIP, can_sell=[1, 1, 0, 1, 1, 1])
    game = Game(bars, rules={"stop_loss": 0.05, "cooldown_bars": 2}).play(HALF, HALF)
    assert game.blocked[LONG] == ["exit_due"]
    assert game.play(HALF).blocked[HALF_SHORT] == ["cooldown_bars"]
    assert (game.account.quantity, game.account.exit_due) == (0, 0)


def test_a_take_profit_that_could_not_fill_does_not_sell_lower_later():
    bars = frame([100, 100, (100, 110, 100, 100), 99], can_sell=[1, 1, 0, 1])
    assert Game(bars, rules={"take_profit": 0.05}).play(LONG, LONG, LONG).account.level == 1


def test_an_open_beyond_both_the_target_and_the_trailing_stop_is_the_stop():
    bars = frame([100, (100, 120, 100, 120), 110])
    rules = {"take_profit": 0.05, "trailing_stop": 0.05, "t_plus_one": True}
    result = trade(bars, [1, None, None], rules=rules)
    assert fills(result, "reason", "price") == [("order", 100), ("trailing_stop", 110)]


def test_a_margin_call_stays_due_through_a_halt():
    bars = frame([100, 100, (100, 100, 93, 100), 101], can_sell=[1, 1, 0, 1])
    result = trade(bars, [10, None, None, None], TENFOLD | {"maintenance_margin": 0.05})
    assert fills(result, "reason", "price") == [("order", 100), ("liquidation", 101)]


def without(bars, *names):
    return bars.drop(columns=list(names))


@pytest.mark.parametrize("rule", ["take_profit", "stop_loss", "trailing_stop"])
@pytest.mark.parametrize("action", [SHORT, LONG])
def test_without_an_open_no_exit_uses_the_range_before_its_fill(rule, action):
    bars = without(frame([100, (100, 150, 50, 100), 100]), "open")
    assert Game(bars, rules={rule: 0.02}).play(action).account.level != 0
    game = Game(bars, rules={rule: 0.02}).play(action, action)
    assert (game.fills.exit, game.fills.order_quantity) == (0, 0)


@pytest.mark.parametrize(
    ("missing", "bar", "price"),
    [
        (["open"], (100, 110, 100, 110), 105),  # never beyond the target
        (["open", "high", "low"], 110, 105),
        (["open"], (100, 101, 90, 92), 98),
        (["open"], (95, 95, 90, 92), 92),  # it never traded at the stop
        (["low"], (100, 101, 90, 92), 92),  # only the close shows that it fell
        (["open", "high", "low"], 92, 92),
    ],
)
def test_a_missing_price_is_never_a_gap_nor_a_touch(missing, bar, price):
    bars = without(frame([100, 100, bar]), *missing)
    game = Game(bars, rules={"stop_loss": 0.02, "take_profit": 0.05}).play(LONG, LONG)
    assert game.fills.exit_price == approx(price)


def test_without_an_open_the_stop_comes_before_the_order_at_the_close():
    bars = without(frame([100, 100, (100, 120, 90, 120)]), "open")
    for action in (FLAT, LONG):
        game = Game(bars, rules={"stop_loss": 0.02}).play(HALF, action)
        assert (game.equity, game.account.quantity) == (approx(99_000), 0)
        assert game.fills.unfilled == (action == LONG)


@pytest.fixture(scope="module")
def walk():
    """A fair game, seen through bars of 64 ticks, with a gap before each."""
    ticks = np.random.default_rng(0).choice([-1, 1], (6000, 64)) * 0.0005
    ticks[:, 0] *= 4
    path = 100 * np.cumprod(1 + ticks).reshape(ticks.shape)
    prices = zip(path[:, 0], path.max(1), path.min(1), path[:, -1], strict=True)
    return frame(list(prices), freq="1h")


def mean_gain(bars, exit):
    """Of coin flips, in standard errors."""
    rules, account = dict(exit), FREE | {"positions": [-1, 0, 1]}
    account["maintenance_margin"] = rules.pop("maintenance_margin", 0)
    flips = np.random.default_rng(1).choice([-1, 1], len(bars)).tolist()
    result = trade(bars, flips, account, rules)
    assert (result.log.fills["exit"] != 0).sum() > 200
    return result.returns.mean() / result.returns.std() * len(bars) ** 0.5


EXITS = [
    {"take_profit": 0.004},
    {"stop_loss": 0.003},
    {"trailing_stop": 0.003},
    {"max_hold_bars": 1},
    {"maintenance_margin": 0.996},
    {"take_profit": 0.004, "stop_loss": 0.003, "trailing_stop": 0.003},
]
SUBSETS = [names for n in range(4) for names in itertools.combinations(["open", "high", "low"], n)]


@pytest.mark.parametrize("missing", SUBSETS, ids="-".join)
def test_coin_flips_gain_nothing_whatever_prices_are_missing(walk, missing):
    assert max(mean_gain(without(walk, *missing), exit) for exit in EXITS) < 3


@pytest.mark.parametrize("missing", [("open",), ("high", "low")], ids="-".join)
def test_stand_ins_are_not_taken_for_prices_when_they_are_read_again(walk, missing):
    loaded = load_bars(without(walk, *missing))
    exit = {"take_profit": 0.004, "stop_loss": 0.003}
    bare = loaded[["timestamp", "open", "high", "low", "close"]]
    assert mean_gain(loaded, exit) == mean_gain(bare, exit)
    assert mean_gain(bare, exit) == mean_gain(without(walk, *missing), exit)


def test_each_symbol_has_its_own_missing_prices():
    whole = frame([100, (100, 110, 100, 100)], symbol="A")
    bars = pd.concat([whole, whole.assign(symbol="B", open=np.nan)])
    result = trade(bars, [1] * 4, rules={"take_profit": 0.05})
    assert fills(result, "symbol", "reason") == [
        ("A", "order"),
        ("A", "take_profit"),
        ("B", "order"),
    ]
