"""The example's broker must notice each rule that a client breaks, or its "none" means nothing."""

import runpy
from pathlib import Path

import pytest

BROKER = runpy.run_path(str(Path(__file__).parents[3] / "examples/simulated_broker.py"))
RULES = {"max_leverage": 0.6, "lot_size": 10, "min_order_value": 500, "min_hold_bars": 2}
RULES |= {"stop_loss": 0.02, "cooldown_bars": 2, "max_drawdown": 0.2}


def day(quantity=0, tag=0.3, stop_price=98, price=100, stop=False, withdrawn=0):
    return quantity, tag, stop_price, price, stop, withdrawn


@pytest.mark.parametrize(
    ("rule", "days"),
    [
        (None, [day(300), day(), day(-300, 0), day(withdrawn=50_000), day(100)]),
        (None, [day(300), day(-300, 0, stop=True), day(), day(), day(300)]),
        ("cooldown_bars", [day(300), day(-300, 0, stop=True), day(), day(300)]),
        ("min_hold_bars", [day(300), day(-300, 0)]),
        ("stop_loss", [day(300), day(stop_price=None)]),
        ("stop_loss", [day(300), day(stop_price=97)]),
        ("stop_loss", [day(300), day(-100, 0, stop=True), day()]),
        ("lot_size", [day(305)]),
        ("long_only", [day(-300)]),
        ("max_leverage", [day(700)]),
        ("min_order_value", [day(price=40), day(10, price=40)]),
        ("max_drawdown", [day(600), day(price=60), day(10, price=60)]),
    ],
)
def test_the_broker_finds_the_rule_that_was_broken(rule, days):
    statements = [BROKER["Statement"]({"timestamp": "", "close": 100}, 100_000, 0)]
    for quantity, tag, stop_price, price, stop, withdrawn in days:
        orders = [BROKER["Order"](quantity, tag, stop, [(quantity, price, 0)])] * bool(quantity)
        last, bar = statements[-1], {"timestamp": "", "close": price}
        balances = last.cash - quantity * price - withdrawn, last.quantity + quantity
        statements.append(BROKER["Statement"](bar, *balances, withdrawn, 0, stop_price, orders))
    assert BROKER["broken_rules"](statements, RULES) == [f": {rule}"] * bool(rule)
