import math

import numpy as np
import pytest
from pytest import approx

from tests.market.helpers import (
    FLAT,
    FREE,
    HALF,
    LONG,
    SHORT,
    Game,
    PlainLedger,
    frame,
    random_frame,
)


@pytest.mark.parametrize("seed", range(12))
def test_random_legal_play_matches_an_independent_ledger(seed):
    rng = np.random.default_rng(seed)
    bars = random_frame(rng, price=[0.02, 100, 100_000][seed % 3])
    positions = [-2, -1, -0.3, 0, 0.5, 1, 3]
    account = {"cash": 50_000, "positions": positions, "fee_fixed": seed % 4, "borrow_rate": 0.3}
    account |= {"fee_bps": rng.uniform(0, 20), "slippage_bps": rng.uniform(0, 20)}
    rules = {"stop_loss": 0.03, "take_profit": 0.04, "min_hold_bars": seed % 4}
    game, ledger, rewards = Game(bars, account, rules), PlainLedger(account, rules), []
    rows = list(bars.itertuples())
    for last, bar in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        locked = ledger.level != 0 and ledger.held < rules["min_hold_bars"]
        legal = [level == ledger.level or not locked for level in positions]
        assert game.env.action_masks().tolist() == legal
        action = rng.choice(np.flatnonzero(legal))
        assert game.play(action).equity == approx(ledger.step(last, bar, positions[action]), 1e-9)
        assert game.account.quantity == approx(ledger.quantity, 1e-9)
        assert game.account.entry_price == approx(ledger.entry, 1e-9)
        assert (game.account.level, game.account.bars_held) == (ledger.level, ledger.held)
        rewards.append(game.reward)
    assert sum(rewards) == approx(math.log(game.equity / 50_000))
    assert game.truncated and not game.terminated


@pytest.mark.parametrize("price", [0.02, 100_000])
@pytest.mark.parametrize("lot", [None, 0.001])
def test_unlevered_play_never_overdraws(price, lot):
    rng = np.random.default_rng(1)
    account = {"positions": [0, 0.3, 1], "fee_bps": 25, "fee_fixed": 3, "slippage_bps": 10}
    game = Game(random_frame(rng, 400, price), account, {"lot_size": lot})
    while not game.done:
        game.play(rng.choice(np.flatnonzero(game.env.action_masks())))
        assert game.account.cash >= 0
        if game.account.level == 1 and not lot:
            assert game.account.cash == 0


def test_an_order_fills_at_the_next_open_against_the_account():
    bars = frame([100, (110, 125, 105, 120)])
    game = Game(bars, {"fee_bps": 10, "slippage_bps": 100, "fee_fixed": 5}).play(LONG)
    quantity = (100_000 - 5) / (111.1 * 1.001)
    assert game.account.entry_price == approx(111.1)
    assert game.equity == approx(quantity * 120)


def test_a_round_trip_at_a_flat_price_loses_both_fees():
    game = Game(frame([50, 50, 50]), FREE | {"fee_bps": 10}).play(LONG, FLAT)
    assert game.equity == approx(100_000 / 1.001 * 0.999)


def test_holding_keeps_the_quantity_and_the_end_sells_nothing():
    game = Game(frame([100, 100, 150, 200]), FREE | {"fee_fixed": 10}).play(HALF, HALF, HALF)
    assert game.truncated
    assert game.account.quantity == approx(99_990 / 2 / 100)


@pytest.mark.parametrize(
    ("action", "bar", "exit_price"),
    [
        (LONG, (99, 99, 97, 99), 98),
        (LONG, (101, 106, 101, 101), 105),
        (LONG, (100, 110, 90, 100), 98),  # both: the stop first
        (LONG, (95, 110, 95, 100), 95),  # a gap through the stop
        (LONG, (107, 107, 90, 100), 107),  # a gap through the target, before any stop
        (SHORT, (100, 110, 90, 100), 102),
        (SHORT, (99, 99, 94, 99), 95),
        (SHORT, (104, 104, 90, 100), 104),
    ],
)
def test_stops_and_targets_exit_even_inside_the_minimum_hold(action, bar, exit_price):
    rules = {"stop_loss": 0.02, "take_profit": 0.05, "min_hold_bars": 9}
    game = Game(frame([100, 100, bar]), rules=rules).play(action, action)
    assert game.fills.exit_price == approx(exit_price)
    assert game.account.level == game.account.quantity == 0


def test_a_stop_is_checked_on_the_bar_of_the_fill():
    game = Game(frame([100, (100, 100, 90, 100)]), rules={"stop_loss": 0.02}).play(LONG)
    assert game.equity == approx(98_000)


@pytest.mark.parametrize(
    ("action", "bars", "exit_price"),
    [
        # The second bar's own high of 120 must not raise the stop over its low of 105.
        (LONG, [(100, 120, 100, 105), (110, 150, 107, 110)], 108),
        (SHORT, [(100, 100, 80, 85), (85, 89, 50, 85)], 88),
    ],
)
def test_a_trailing_stop_follows_the_best_price_up_to_the_last_bar(action, bars, exit_price):
    rules = {"trailing_stop": 0.1, "stop_loss": 0.15}
    game = Game(frame([100, *bars]), rules=rules).play(action)
    assert game.account.quantity != 0
    assert game.play(action).fills.exit_price == approx(exit_price)


def test_the_maximum_holding_time_is_not_reset_by_resizing():
    game = Game(frame([100, 100, 100, (100, 103, 100, 103)]), rules={"max_hold_bars": 3})
    assert game.play(HALF, LONG).account.level == 1
    assert game.play(LONG).account.level == 0
    assert game.equity == approx(103_000)


def test_borrowing_accrues_by_calendar_time_on_what_was_carried():
    account = FREE | {"borrow_rate": 0.365, "positions": [-1, 0, 3]}
    bars = frame([100] * 3, start="2024-01-04", freq="B")  # Thursday, Friday, Monday
    assert Game(bars, account).play(0).equity == 100_000
    assert Game(bars, account).play(0, 1).equity == approx(100_000 - 3 * 100)
    assert Game(bars, account).play(2, 2).equity == approx(100_000 - 3 * 200)


def test_ruin_terminates_with_a_finite_reward():
    game = Game(frame([100, 100, 250, 100])).play(SHORT, SHORT)
    assert (game.terminated, game.truncated) == (True, False)
    assert game.equity == approx(-50_000)
    assert game.reward == approx(math.log(1e-6))


def test_the_drawdown_penalty_pulls_on_each_losing_step_and_spares_the_raw_reward():
    game = Game(frame([100, 100, 90, 90, 110]), reward={"drawdown_penalty": 0.5}).play(LONG)
    assert game.play(LONG).reward == approx(math.log(0.9) - 0.05)
    assert game.info["raw_reward"] == approx(math.log(0.9))
    assert game.play(LONG).reward == approx(-0.05)
    assert game.play(LONG).reward == approx(math.log(110 / 90))
