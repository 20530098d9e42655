import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rllib_masked_trading import UserError
from rllib_masked_trading.errors import IllegalActionError
from tests.market.helpers import (
    FLAT,
    FREE,
    HALF,
    HALF_SHORT,
    LONG,
    SHORT,
    Game,
    frame,
    random_frame,
)

STILL = [100] * 8
ENTRIES = [SHORT, HALF_SHORT, HALF, LONG]


@pytest.mark.parametrize(
    ("rules", "played", "blocked"),
    [
        ({"long_only": True}, [], [SHORT, HALF_SHORT]),
        ({"allowed_positions": [0.5]}, [], [SHORT, HALF_SHORT, LONG]),
        ({"max_leverage": 0.5}, [], [SHORT, LONG]),
        ({"max_step": 0.5}, [], [SHORT, LONG]),
        ({"max_step": 0.5}, [HALF, LONG], [SHORT, HALF_SHORT]),  # flat is 1 away, but an exit
        ({"min_order_value": 60_000}, [], [HALF_SHORT, HALF]),
        ({"min_order_value": 60_000}, [LONG], []),
        ({"max_volume_share": 6e-7}, [], [SHORT, LONG]),  # 600 shares
        ({"min_hold_bars": 2}, [HALF], [SHORT, HALF_SHORT, FLAT, LONG]),
        ({"min_hold_bars": 2}, [HALF, HALF], []),
        ({"min_hold_bars": 2}, [HALF, HALF, FLAT], []),
        ({"max_trades_per_day": 2}, [LONG, HALF], [SHORT, HALF_SHORT, LONG]),
    ],
)
def test_each_rule_blocks_what_it_says_and_is_named(rules, played, blocked):
    game = Game(frame(STILL, freq="1h"), rules=rules).play(*played)
    assert game.blocked == {action: list(rules) for action in blocked}


def test_an_illegal_action_names_its_rule_and_changes_nothing():
    game = Game(frame(STILL), rules={"long_only": True})
    with pytest.raises(IllegalActionError, match=r"level -1\).* long_only"):
        game.play(SHORT)
    assert game.play(*[LONG] * 7).truncated


def test_lots_round_toward_flat_and_must_be_affordable_with_fees():
    account = FREE | {"cash": 1000, "fee_fixed": 1}
    assert Game(frame(STILL), account, {"lot_size": 3}).play(LONG).account.quantity == 9
    assert list(Game(frame(STILL), account, {"lot_size": 5}).blocked) == [HALF_SHORT, HALF]
    assert list(Game(frame(STILL), account, {"lot_size": 10}).blocked) == ENTRIES
    game = Game(frame(STILL), FREE | {"cash": 5, "fee_fixed": 5})
    assert game.blocked == {action: ["affordability"] for action in ENTRIES}


def test_a_cooldown_follows_a_stop_but_not_a_take_profit():
    rules = {"cooldown_bars": 2, "stop_loss": 0.05, "take_profit": 0.05}
    game = Game(frame([100, 100, 90, 90, 90, 90]), rules=rules).play(LONG, LONG)
    assert game.blocked == {action: ["cooldown_bars"] for action in ENTRIES}
    assert list(game.play(FLAT).blocked) == ENTRIES
    assert game.play(FLAT).blocked == {}
    assert Game(frame([100, 100, 110, 110]), rules=rules).play(LONG, LONG).blocked == {}


def test_the_daily_loss_limit_holds_through_a_recovery_until_the_exchanges_next_day():
    bars = frame([100, 100, 90, 100, 100, 100], start="2024-01-02 00:00", freq="1h")
    rules = {"daily_loss_limit": 0.04, "timezone": "America/New_York"}  # midnight is 05:00 UTC
    game = Game(bars, rules=rules).play(HALF, HALF)
    assert game.blocked == {a: ["daily_loss_limit"] for a in (SHORT, HALF_SHORT, LONG)}
    assert len(game.play(HALF).blocked) == 3
    assert game.play(HALF).blocked == {}


def test_the_maximum_drawdown_holds_for_good():
    game = Game(frame([100, 100, 200, 170, 400, 400]), rules={"max_drawdown": 0.1})
    assert game.play(LONG, LONG).blocked == {}
    game.play(LONG, LONG, FLAT)
    assert game.blocked == {action: ["max_drawdown"] for action in ENTRIES}


@pytest.mark.parametrize(("day", "opens"), [("2024-01-02", 14), ("2024-07-02", 13)])
def test_trading_hours_follow_the_exchanges_clock(day, opens):
    rules = {"trading_hours": ["09:00", "11:00"], "timezone": "America/New_York"}
    game = Game(frame([100] * 24, start=day, freq="1h"), rules=rules)
    fills_at = [hour + 2 for hour in range(22) if not game.play(FLAT).blocked]
    assert fills_at == [opens, opens + 1]


def test_hours_may_span_midnight_and_need_intraday_bars():
    rules = {"trading_hours": ["23:00", "01:00"]}
    game = Game(frame([100] * 6, start="2024-01-01 20:00", freq="1h"), rules=rules)
    assert [not game.play(FLAT).blocked for _ in range(4)] == [False, True, True, False]
    with pytest.raises(UserError, match="intraday"):
        Game(frame(STILL), rules=rules)


def test_t_plus_one_holds_a_purchase_and_its_stop_until_the_next_day():
    bars = frame([100, 100, 90, 90, 80], start="2024-01-01 20:00", freq="1h")
    game = Game(bars, rules={"t_plus_one": True, "stop_loss": 0.05}).play(HALF)
    assert game.blocked == {a: ["t_plus_one"] for a in (SHORT, HALF_SHORT, FLAT)}
    assert game.play(HALF).account.level == 0.5
    # An order now would fill tomorrow, so only the stop that is due blocks any.
    assert game.play(HALF).blocked == {a: ["exit_due"] for a in (SHORT, HALF_SHORT, LONG)}
    assert game.play(HALF).fills.exit_price == 80


def test_t_plus_one_on_daily_bars_costs_no_extra_day():
    assert Game(frame(STILL), rules={"t_plus_one": True}).play(LONG, FLAT).account.level == 0


@pytest.mark.parametrize(
    ("column", "blocked"),
    [("can_buy", [LONG]), ("can_sell", [SHORT, HALF_SHORT, FLAT]), ("can_short", [0, 1])],
)
def test_a_bars_flags_mask_at_its_close_and_stop_a_fill_at_its_open(column, blocked):
    game = Game(frame([100] * 4, **{column: [1, 1, 0, 1]})).play(HALF)
    assert game.blocked == {}  # the mask cannot know of the halt to come
    game.play(blocked[0])
    assert game.fills.unfilled and game.account.level == 0.5
    assert game.blocked == {action: [column] for action in blocked}


def test_a_halt_delays_a_stop():
    bars = frame([100, 100, 90, 85], can_sell=[1, 1, 0, 1])
    game = Game(bars, rules={"stop_loss": 0.02}).play(LONG, LONG, LONG)
    assert game.equity == approx(85_000)


def block_everything(account, bar, positions):
    return np.zeros((len(account["level"]), len(positions)), bool)


def follow_the_signal(account, bar, positions):
    return positions * bar["signal"][:, None] >= 0


def wrong_shape(account, bar, positions):
    return np.ones(3)


def charge_for_exposure(reward, account, bar):
    return reward - abs(account["level"]) * bar["close"]


def not_finite(reward, account, bar):
    return reward + np.inf


HERE = "tests.market.rules.test_rules"


def test_a_mask_function_sees_the_bar_and_is_named():
    bars = frame([100] * 3, signal=[1, -1, 1])
    game = Game(bars, rules={"mask_function": f"{HERE}:follow_the_signal"}, columns=["signal"])
    assert game.blocked == {a: ["mask_function"] for a in (SHORT, HALF_SHORT)}
    assert game.play(LONG).blocked == {}  # holding and halving stay open
    with pytest.raises(IllegalActionError, match="mask_function"):
        game.env.reset()
        game.play(SHORT)


def test_a_reward_function_reshapes_only_what_the_learner_sees():
    game = Game(frame(STILL), reward={"function": f"{HERE}:charge_for_exposure"}).play(HALF)
    assert (game.reward, game.info["raw_reward"], game.equity) == (-50, 0, 100_000)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"rules": {"mask_function": f"{HERE}:wrong_shape"}}, r"shape \(3,\)"),
        ({"rules": {"mask_function": f"{HERE}:absent"}}, "no function absent"),
        ({"rules": {"mask_function": "no_such_module:f"}}, "cannot import"),
        ({"reward": {"function": f"{HERE}:not_finite"}}, "finite"),
    ],
)
def test_a_faulty_function_is_refused(section, message):
    with pytest.raises(UserError, match=message):
        Game(frame(STILL), **section).play(FLAT)


POSITIONS = np.array([-2, -1, -0.5, 0, 0.5, 1, 2])
ANY_RULES = st.fixed_dictionaries(
    {},
    optional={
        "min_hold_bars": st.integers(0, 5),
        "stop_loss": st.floats(0.005, 0.1),
        "take_profit": st.floats(0.005, 0.1),
        "trailing_stop": st.floats(0.005, 0.1),
        "max_hold_bars": st.integers(1, 9),
        "long_only": st.booleans(),
        "allowed_positions": st.lists(st.sampled_from(POSITIONS.tolist()), unique=True),
        "max_leverage": st.floats(0.1, 2),
        "max_real_leverage": st.floats(0.5, 2),
        "lot_size": st.sampled_from([1, 100, 700]),
        "min_order_value": st.floats(1, 2e5),
        "max_step": st.floats(0.1, 3),
        "max_volume_share": st.floats(0.01, 1),
        "cooldown_bars": st.integers(0, 5),
        "max_trades_per_day": st.integers(1, 5),
        "daily_loss_limit": st.floats(0.005, 0.1),
        "max_drawdown": st.floats(0.01, 0.3),
        "trading_hours": st.just(["02:00", "20:00"]),
        "t_plus_one": st.booleans(),
        "mask_function": st.just(f"{HERE}:block_everything"),
    },
)


@pytest.mark.slowest
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(ANY_RULES, st.integers(0, 1000))
def test_no_mask_is_empty_and_exits_stay_open_under_any_rules(rules, seed):
    rng = np.random.default_rng(seed)
    account = {"positions": POSITIONS.tolist(), "fee_fixed": 20, "borrow_rate": 0.1}
    bars, row = random_frame(rng, 60, flags=True), 0
    game = Game(bars, account, rules)
    may_block_exits = {"min_hold_bars", "t_plus_one", "trading_hours", "can_buy", "can_sell"}
    while not game.done:
        level, blocked = game.account.level, game.blocked
        assert POSITIONS.tolist().index(level) not in blocked
        for action, names in blocked.items():
            shares = POSITIONS[action] * game.equity / bars["close"][row]
            smaller = min(0, level) <= POSITIONS[action] <= max(0, level)
            if smaller and abs(shares) < abs(game.account.quantity):
                assert set(names) <= may_block_exits
        game.play(rng.choice(np.flatnonzero(game.env.action_masks())))
        row += 1
        assert np.isfinite(game.account.tolist()).all()
        assert (game.account.level == 0) == (game.account.quantity == 0)
        if "lot_size" in rules:
            assert game.account.quantity % rules["lot_size"] == 0
