"""A broker's snapshot in place of a whole account or book."""

import numpy as np
import pytest

from rllib_masked_trading import LiveAccount
from rllib_masked_trading.policy.request.inputs import InputError
from tests.policies import random_policy
from tests.serving import fixed_policy, hourly, long_account, whole_bars

FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
LEVELS = [-1, -0.5, 0, 0.5, 1]
BARS = hourly(100, 100)
HALF = {"cash": 50_000, "quantity": 500}


def wanting(level, account=FREE, **sections):
    return fixed_policy([5 * (each == level) for each in LEVELS], account=account, **sections)


def holding(quantity, **more):
    """An equity of 100,000 at a price of 100."""
    return {"cash": 100_000 - 100 * quantity, "quantity": quantity, **more}


def signed(decision):
    return {"buy": 1, "sell": -1, "hold": 0}[decision.order.side] * decision.order.quantity


@pytest.mark.parametrize("level", LEVELS)
def test_the_order_is_the_targets_quantity_less_that_held_beyond_the_tolerance(level):
    policy, wanted = wanting(level), 1000 * level
    held = [0, 2, -2, 50, 300, 497, 520, 993, 1000, 1300, -120, -503, -800]
    answers = policy.act_many({"bars": BARS, "account": holding(q, tolerance=0.01)} for q in held)
    for quantity, answer in zip(held, answers, strict=True):
        dust = abs(wanted - quantity) <= 0.01 * (abs(wanted) or 500)
        assert answer.target == level
        assert signed(answer) == pytest.approx(0 if dust else wanted - quantity), quantity


def test_without_a_tolerance_a_hold_leaves_what_prices_can_explain():
    assert [signed(wanting(0.5).act(BARS, holding(q))) for q in (600, 400, 300)] == [0, 0, 200]


@pytest.mark.parametrize(
    ("rules", "held", "level"),
    [({"max_leverage": 0.5}, 800, 0.5), ({"allowed_positions": [0, 1]}, 600, 1)],
)
def test_a_position_is_never_taken_for_a_level_that_the_rules_forbid(rules, held, level):
    policy = fixed_policy([0, 0, 0, 4, 5], account=FREE, rules=rules)
    answer = policy.act(BARS, holding(held))
    assert (answer.assumed["level"], signed(answer)) == (level, 1000 * level - held)
    account = LiveAccount(policy, BARS[-1])
    account.reconcile(held)
    assert account.state["level"] == level


def test_a_tolerance_a_multiplier_and_lots_are_honoured():
    assert signed(wanting(0.5).act(BARS, holding(470, tolerance=0.1))) == 0
    policy = wanting(0.5, FREE | {"multiplier": 10}, rules={"lot_size": 1})
    assert signed(policy.act(BARS, {"cash": 70_300, "quantity": 30})) == 20


def test_the_answer_says_what_was_assumed_and_is_that_of_such_an_account():
    data = {"source": "synthetic:random-walk?bars=200", "features": ["returns"], "window": 1}
    policy, _ = random_policy({"data": data})
    policy.scorer.weights[-1] = 9  # so that no history changes its target
    answer = policy.act(BARS, holding(950))
    assert answer.assumed == {"level": 1, "entry_price": 100, "bars_in_position": 1}
    whole = policy.act(BARS, long_account(**holding(950)))
    assert (answer.scores, whole.assumed) == (whole.scores, {})
    more = policy.act(BARS, holding(950, entry_price=90, bars_in_position=9))
    assert more.assumed == {"level": 1} and more.scores != answer.scores
    assert policy.act(BARS, holding(0)).scores == policy.act(BARS).scores


NEEDS = [
    ({"min_hold_bars": 3}, {"bars_held": 5}),
    ({"stop_loss": 0.1}, {"entry_price": 99}),
    ({"take_profit": 0.1}, {"entry_price": 99}),
    ({"trailing_stop": 0.1}, {"best_price": 101}),
    ({"max_hold_bars": 9}, {"bars_in_position": 2}),
    ({"cooldown_bars": 2}, {"cooldown": 0}),
    ({"max_trades_per_day": 1}, {"trades_today": 0}),
    ({"t_plus_one": True}, {"bought_today": 0}),
    ({"daily_loss_limit": 0.1}, {"day_start_equity": 1e5, "day_loss": 0}),
    ({"max_drawdown": 0.1}, {"peak_equity": 1e5, "max_drawdown": 0}),
]


@pytest.mark.parametrize(("rules", "fields"), NEEDS, ids=str)
def test_a_rule_that_needs_more_names_the_field_and_is_content_with_it(rules, fields):
    policy = wanting(1, rules=rules)
    assert policy.describe()["snapshot_fields"] == ["cash", "quantity", *fields]
    for field in fields:
        with pytest.raises(InputError, match=f"rules.{next(iter(rules))} needs it") as refusal:
            policy.act(BARS, HALF | {k: v for k, v in fields.items() if k != field})
        assert refusal.value.field == f"account.{field}"
    answer = policy.act(BARS, HALF | fields)
    assert all(answer.action_mask[2:]) and signed(answer) == pytest.approx(500)


def test_a_rule_that_needs_nothing_now_refuses_nothing():
    stateless = {"long_only": True, "lot_size": 1, "max_step": 1, "min_hold_bars": 1}
    assert signed(wanting(1, rules=stateless).act(BARS, HALF)) == 500
    (warning,) = wanting(1, rules={"stop_loss": 0.1}).act(BARS, holding(0)).warnings
    assert "rules.stop_loss will need account.entry_price" in warning
    data = {"source": "synthetic:random-walk?bars=200&interval=1d", "features": [], "window": 1}
    daily, _ = random_policy({"data": data, "rules": {"t_plus_one": True}})
    assert daily.act(BARS[:1], HALF | {"entry_price": 99, "bars_in_position": 3}).assumed == {
        "level": 0.5
    }


def test_a_hold_orders_nothing_that_a_rule_forbids():
    halted = holding(300, peak_equity=2e5, max_drawdown=0.5)
    assert signed(wanting(0.5, rules={"max_drawdown": 0.1}).act(BARS, halted)) == 0
    assert signed(wanting(0.5).act([BARS[0], BARS[1] | {"can_buy": 0}], holding(300))) == 0
    locked = wanting(0.5, rules={"min_hold_bars": 3})
    assert [signed(locked.act(BARS, holding(700, bars_held=n))) for n in (2, 3)] == [0, -200]


def reads_equity(account, bar, positions):
    return np.ones(len(positions), bool) & (account["equity"] > 0)[:, None]


def reads_trades(account, bar, positions):
    return np.ones(len(positions), bool) & (account.get("trades_today") < 9)[:, None]


def test_a_mask_function_needs_just_the_fields_that_it_reads():
    content, wants = (
        wanting(1, rules={"mask_function": f"{__name__}:{name}"})
        for name in ("reads_equity", "reads_trades")
    )
    bars = whole_bars(100, 100)
    assert signed(content.act(bars, HALF)) == 500
    accounts = HALF, HALF | {"trades_today": 0}
    lacking, given = wants.act_many({"bars": bars, "account": each} for each in accounts)
    assert (lacking.field, signed(given)) == ("account.trades_today", 500)


@pytest.mark.parametrize(
    ("account", "message"),
    [
        ({}, "account.cash: is missing"),
        ({"cash": 1}, "account.quantity: is missing"),
        (HALF | {"entry": 3}, "account.entry: is not a known field"),
        ({"cash": 100, "quantity": -5}, "account.cash: gives an equity of -400"),
        (HALF | {"level": -1}, "account.quantity: 500 contradicts"),
        (holding(float("nan")), "account.cash: .*finite"),
    ],
)
def test_a_snapshot_that_cannot_be_is_refused(account, message):
    with pytest.raises(InputError, match=message):
        wanting(1).act(BARS, account)


def test_a_short_position_needs_a_short_level():
    policy = fixed_policy([0, 1], account={"positions": [0, 1]})
    with pytest.raises(InputError, match=r"account.quantity: the position is short"):
        policy.act(BARS, holding(-300))


def book_wanting(level, book, **rules):
    levels = [0, 0.2, 0.4]
    values = [5 * (each == level) for each in levels]
    return fixed_policy(values, account=FREE | {"positions": levels}, book=book, rules=rules)


def test_a_books_snapshot_orders_each_name_to_its_target_within_the_limits():
    bars, held = dict.fromkeys("ABCD", BARS), {"A": 199, "B": 100, "C": 390}
    policy = book_wanting(0.2, {})
    answer = policy.act_book(bars, {"cash": 31_100, "quantity": held})
    names = {symbol: {"quantity": quantity} for symbol, quantity in held.items()}
    assert answer == policy.act_book(bars, {"cash": 31_100, "names": names})
    orders = [signed(made) for made in answer.decisions.values()]
    assert orders == pytest.approx([0, 100, -190, 200])
    assert answer.decisions["C"].assumed["level"] == 0.4
    assert answer.decisions["D"].assumed == {"peak_equity": 100_000}

    book = {"cash": 70_000, "quantity": dict.fromkeys("ABC", 100)}
    made = book_wanting(0.2, {"max_gross": 0.45}).act_book(dict.fromkeys("ABC", BARS), book)
    assert 300 < 300 + sum(map(signed, made.decisions.values())) <= 450


@pytest.mark.parametrize(
    ("held", "flags", "order"),
    [
        (1, {}, 0),
        (1, {"must_exit": 1}, -1),
        (-1, {"must_exit": 1}, 1),
        (1, {"must_exit": 1, "can_sell": 0}, 0),
    ],
)
def test_a_rule_that_wants_a_name_flat_leaves_no_dust(held, flags, order):
    bars = [BARS[0], BARS[1] | flags]
    assert signed(wanting(0).act(bars, holding(held))) == order
    book = {"cash": 1e5, "quantity": {"A": held, "B": held}}
    made = book_wanting(0, {}).act_book({"A": BARS, "B": bars}, book)
    assert list(map(signed, made.decisions.values())) == [0, order]


def test_a_books_snapshot_names_what_a_rule_needs():
    bars, book = dict.fromkeys("AB", BARS), {"cash": 8e4, "quantity": {"A": 200}}
    for rules, given, field in (
        ({"stop_loss": 0.1}, book, "book.names.A.entry_price"),
        ({"max_drawdown": 0.1}, book, "book.peak_equity"),
        ({}, {"cash": 1}, "book.names"),
        ({}, book | {"quantity": {"Z": 1}}, "bars.Z"),
    ):
        with pytest.raises(InputError) as refusal:
            book_wanting(0.2, {}, **rules).act_book(bars, given)
        assert refusal.value.field == field


@pytest.mark.parametrize(
    ("rules", "quantity", "past", "short_of_it"),
    [
        ({"stop_loss": 0.1}, 300, {"entry_price": 120}, {"entry_price": 111}),
        ({"stop_loss": 0.1}, -300, {"entry_price": 90}, {"entry_price": 91}),
        ({"trailing_stop": 0.1}, 300, {"best_price": 112}, {"best_price": 111}),
        ({"max_hold_bars": 9}, 300, {"bars_in_position": 9}, {"bars_in_position": 8}),
    ],
)
def test_a_position_past_its_exit_is_closed_and_not_added_to(rules, quantity, past, short_of_it):
    policy = wanting(np.sign(quantity), rules=rules)
    answer = policy.act(BARS, holding(quantity, **past))
    assert signed(answer) == -quantity and f"past rules.{min(rules)}" in answer.warnings[0]
    answer = policy.act(BARS, holding(quantity, **short_of_it))
    assert signed(answer) == pytest.approx(quantity * 7 / 3) and not answer.warnings


def test_a_stop_that_is_touched_exactly_is_reached():
    snapshot = {"cash": 50_000, "quantity": 5000, "entry_price": 12}
    answer = wanting(0.5, rules={"stop_loss": 0.05}).act(hourly(12, 11.4), snapshot)
    assert signed(answer) == -5000  # though 12 × 0.95 is 11.399999999999999


def test_a_take_profit_that_filled_in_part_is_not_bought_back():
    policy = wanting(0.5, rules={"take_profit": 0.1})
    assert signed(policy.act(BARS, holding(300, entry_price=90))) == 0
    assert signed(policy.act(BARS, holding(300, entry_price=91))) == pytest.approx(200)


def test_a_step_that_counts_from_a_far_level_is_told():
    policy = wanting(1, rules={"max_step": 0.5})
    assert "max_step counts from level 0.5" in policy.act(BARS, holding(10)).warnings[0]
    assert not policy.act(BARS, holding(480)).warnings
