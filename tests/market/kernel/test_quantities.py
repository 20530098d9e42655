"""An order is judged by the shares that it trades, whatever its level says."""

import numpy as np
import pytest
from pytest import approx

from tests.evaluation.markets import trade
from tests.market.helpers import FLAT, FREE, HALF, HALF_SHORT, LONG, SHORT, Game, frame
from tests.serving import fixed_policy, flat_account, hourly

LEVERED = FREE | {"positions": [0, 1, 2, 3]}
NO_ENTRIES = {"mask_function": f"{__name__}:while_at_100"}


def while_at_100(account, bar, positions):
    return np.repeat(bar["close"][:, None] == 100, len(positions), 1)


def short_account(cash, quantity, level):
    position = {"quantity": quantity, "level": level, "entry_price": 100, "best_price": 100}
    return flat_account(**position, bars_held=5, bars_in_position=5) | {"cash": cash}


def test_a_smaller_short_level_that_sells_more_shares_needs_a_borrow():
    game = Game(frame([100, 100, 50, 50], can_short=[1, 1, 0, 0])).play(SHORT, SHORT)
    assert game.account.quantity == -1000  # level -0.5 would be 1,500 shares
    assert game.blocked == {HALF_SHORT: ["can_short"]}


def test_a_smaller_long_level_that_buys_shares_meets_the_drawdown_limit():
    game = Game(frame([100, 100, 90, 160, 160]), LEVERED, {"max_drawdown": 0.2}).play(3, 3, 3)
    assert game.account.quantity == 3000  # level 2 would be 3,500 shares, and level 1 1,750
    assert game.blocked == {2: ["max_drawdown"]}
    assert game.play(1).account.quantity == 1750


def test_a_larger_level_that_buys_shares_back_is_an_exit():
    bars = frame([100, 100, 180, 180])  # short 500 of an equity of 60,000 is level -1.5
    game = Game(bars, rules={"max_drawdown": 0.2}).play(HALF_SHORT, HALF_SHORT)
    assert list(game.blocked) == [HALF, LONG]
    assert game.play(SHORT).account.quantity == approx(-60_000 / 180)
    game = Game(bars, rules={"max_leverage": 0.5}).play(HALF_SHORT, HALF_SHORT)
    assert list(game.blocked) == [SHORT, LONG]  # but never to a level that is not cleared


def test_the_mask_function_blocks_by_shares():
    gained = Game(frame([100, 100, 50, 50]), rules=NO_ENTRIES).play(SHORT, SHORT)
    assert list(gained.blocked) == [HALF_SHORT, HALF, LONG]
    lost = Game(frame([100, 100, 180, 180]), rules=NO_ENTRIES).play(HALF_SHORT, HALF_SHORT)
    assert list(lost.blocked) == [HALF, LONG]


@pytest.mark.parametrize(
    ("close", "account", "best", "target"),
    [
        (50, short_account(200_000, -1000, -1), HALF_SHORT, -1),
        (180, short_account(150_000, -500, -0.5), SHORT, -1),
    ],
)
def test_the_gate_holds_by_shares(close, account, best, target):
    policy = fixed_policy(np.eye(5)[best], rules={"min_confidence": 0.9})
    decision = policy.act(hourly(100, close), account)
    assert decision.target == target and decision.order.side != "sell"


@pytest.mark.parametrize("rules", [{}, {"max_trades_per_day": 1}])
def test_an_exit_adds_no_share_when_the_open_gaps(rules):
    game = Game(frame([100, 100, 50], freq="1h"), rules=rules).play(SHORT, HALF_SHORT)
    assert (game.account.quantity, game.account.level) == (-1000, -1)
    assert game.fills.unfilled


@pytest.mark.parametrize(("opens", "filled"), [(90, True), (80, False)])
def test_the_volume_limit_holds_for_the_shares_that_fill(opens, filled):
    rules = {"max_volume_share": 0.6}  # 600 shares, and half the cash buys 625 at 80
    game = Game(frame([100, opens], volume=[1000, 1e9]), rules=rules).play(HALF)
    assert (game.account.quantity > 0) == filled != game.fills.unfilled


def test_the_least_order_value_holds_for_the_cash_that_fills():
    rules = {"min_order_value": 45_000}
    game = Game(frame([100, 100, 80]), rules=rules).play(HALF)
    assert LONG not in game.blocked
    assert game.play(LONG).account.level == 1  # 50,000 in cash is still 50,000
    game = Game(frame([100, 100, 80]), LEVERED, rules).play(2, 3)
    assert game.fills.unfilled  # 100,000 at the close, but 20,000 at the open


def test_trades_say_which_orders_could_only_reduce():
    trades = trade(frame([100, 100, 50, 50]), [-1, -0.5, 0, None]).trades_frame()
    columns = ["filled", "side", "reduce_only", "previous_level", "position", "cash"]
    assert trades[columns].to_numpy().tolist() == [
        [True, "sell", False, 0, -1000, 200_000],
        [False, "buy", True, -1, -1000, 200_000],
        [True, "buy", True, -1, 0, 150_000],
    ]


def test_an_exit_to_flat_is_never_held_back_by_a_gap():
    assert Game(frame([100, 100, 50])).play(SHORT, FLAT).equity == 150_000
