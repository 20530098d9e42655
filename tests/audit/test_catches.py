"""The auditor can fail: trades made with a rule off, and doctored ones, are caught by name."""

import numpy as np
import pandas as pd
import pytest

from tests.audit.auditor import audit
from tests.audit.cases import Case, no_shorts_after_a_rise, random_bars, random_targets, trade

FLAGS = ["can_buy", "can_sell", "can_short"]
ACCOUNT = {"cash": 1_200_000, "positions": [-10, -1, -0.5, 0, 0.5, 1, 3], "delist_after_days": 2}
STOPS = {"stop_loss": 0.02, "trailing_stop": 0.03, "take_profit": 0.03, "max_hold_bars": 8}
RULES = {
    **STOPS,
    "min_hold_bars": 2,
    "t_plus_one": True,
    "trading_hours": ["09:30", "16:00"],
    "lot_size": 1,
    "min_order_value": 40_000,
    "max_volume_share": 5,
    "max_trades_per_day": 2,
    "daily_loss_limit": 0.03,
    "max_drawdown": 0.3,
    "mask_function": f"{no_shorts_after_a_rise.__module__}:no_shorts_after_a_rise",
    "long_only": True,
    "allowed_positions": [-10, -1, 0, 0.5, 1, 3],
    "max_leverage": 5,
    "max_real_leverage": 11,
    "max_step": 12,
}


@pytest.fixture(scope="module")
def market():
    rng = np.random.default_rng(4)
    bars = random_bars(rng, symbols=12, length=150, cash=100_000)
    return bars, random_targets(rng, bars, ACCOUNT["positions"])


def run(bars, targets, account, rules, folder):
    case = Case(bars, account, rules, targets)
    trades, _ = trade(case, folder.mktemp("audit"))
    assert broken(case, trades) == set()
    return case, trades


@pytest.fixture(scope="module")
def lax(market, tmp_path_factory):
    """With no rule, and no halts."""
    return run(market[0].drop(columns=FLAGS), market[1], ACCOUNT, {}, tmp_path_factory)


@pytest.fixture(scope="module")
def strict(market, tmp_path_factory):
    """With every exit, and halts."""
    account = ACCOUNT | {"maintenance_margin": 0.09}
    return run(*market, account, STOPS | {"max_real_leverage": 10}, tmp_path_factory)


def broken(case, trades, **changes):
    case = case._replace(**changes)
    findings = audit(case.bars, case.account, case.rules, trades, case.targets)
    return {violation.promise for violation in findings.violations}


@pytest.mark.parametrize("rule", RULES)
def test_trades_made_with_a_rule_off(lax, rule):
    assert rule in broken(*lax, rules={rule: RULES[rule]})


@pytest.mark.parametrize("flag", FLAGS)
def test_trades_made_without_a_flag(lax, market, flag):
    assert flag in broken(*lax, bars=lax[0].bars.assign(**{flag: market[0][flag]}))


def test_trades_made_with_no_cooldown(strict):
    assert broken(*strict, rules=strict[0].rules | {"cooldown_bars": 1}) == {"cooldown_bars"}


@pytest.mark.parametrize(
    ("setting", "value", "promises"),
    [
        ("maintenance_margin", 0.1, {"maintenance_margin", "liquidation"}),
        ("fee_fixed", 50_000, {"affordability", "fee"}),
        ("fee_bps", 1.001, {"fee", "size"}),
        ("slippage_bps", 1.001, {"price", "size"}),
        ("borrow_rate", 0.01, {"cash"}),
        ("cash", 1_200_001, {"cash"}),
        ("delist_loss", 0.01, {"price"}),
        ("delist_after_days", 1, {"delisted"}),
    ],
)
def test_trades_made_on_other_terms(lax, setting, value, promises):
    assert promises <= broken(*lax, account=ACCOUNT | {setting: value})


@pytest.mark.parametrize("rule", [*STOPS, "max_real_leverage"])
def test_an_exit_that_nothing_called_for(strict, rule):
    assert rule in broken(*strict, rules=strict[0].rules | {rule: None})


@pytest.mark.parametrize("reason", [*STOPS, "liquidation", "max_real_leverage", "ruin", "delisted"])
def test_an_exit_that_is_left_out_or_priced_a_little_better(lax, strict, reason):
    case, trades = lax if reason in ("ruin", "delisted") else strict
    exits = trades["reason"] == reason
    assert reason in broken(case, trades[~exits])
    better = trades["price"] * (1 - 1e-7 * np.sign(trades["quantity"]) * exits)
    assert "price" in broken(case, trades.assign(price=better))


@pytest.mark.parametrize("price", ["open", "high", "low"])
def test_a_fill_that_used_a_price_which_the_bars_lack(strict, price):
    assert "price" in broken(*strict, bars=strict[0].bars.drop(columns=price))


def test_a_fill_outside_its_bar(lax):
    assert "outside_bar" in broken(lax[0], lax[1].assign(price=lax[1]["price"] * 1.1))


def story(closes, targets, rows, rules=None, **columns):
    """The promises broken by `rows` of (bar, reason, level, shares after), with 100,000 to start.

    None for the shares is an unfilled exit, and an order for a level on the same side is an exit.
    """
    times = pd.date_range("2024-01-01", periods=len(closes), freq="1D", tz="UTC")
    prices = dict.fromkeys(("open", "high", "low", "close"), np.array(closes, float))
    bars = pd.DataFrame({"timestamp": times, "symbol": "A", **prices, **columns})
    cash, shares, level, trades = 100_000, 0, 0, []
    for bar, reason, target, after in rows:
        quantity = 0 if after is None else after - shares
        row = {"timestamp": times[bar], "symbol": "A", "reason": reason, "target": target, "fee": 0}
        row |= {"previous_level": level, "reduce_only": abs(target) < abs(level)}
        price = bars["open"][bar]
        cash, shares = cash - quantity * price, shares + quantity
        level = target if quantity else level
        row |= {"filled": bool(quantity), "quantity": quantity, "price": price}
        trades.append(row | {"position": shares, "cash": cash})
    asked = bars[["timestamp", "symbol"]].assign(target=pd.Series(targets, dtype=float))
    account = {
        "positions": [-1, -0.5, 0, 1, 2, 10],
        "fee_bps": 0,
        "slippage_bps": 0,
        "borrow_rate": 0,
    }
    return broken(Case(bars, account, rules or {}, asked), pd.DataFrame(trades))


def test_an_exit_that_adds():
    rows = [(1, "order", -1, -1000), (2, "order", -0.5, -1500)]
    assert story([100, 100, 50], {0: -1, 1: -0.5}, rows) == {"exit_adds"}
    assert story([100, 100, 50], {0: -1, 1: -0.5}, [rows[0], (2, "order", -0.5, None)]) == set()


def test_an_order_that_adds_and_is_called_an_exit():
    rows = [(1, "order", -1, -1000), (3, "order", -0.5, -1500)]
    assert "reduce_only" in story([100, 100, 50, 50], {0: -1, 2: -0.5}, rows)


def test_an_exit_that_is_blocked_or_unfilled_for_no_cause():
    market, bought = ([100, 100, 100], {0: 1, 1: 0}), (1, "order", 1, 1000)
    assert story(*market, [bought]) == {"exits_stay_open"}
    assert story(*market, [bought], {"min_hold_bars": 2}) == set()
    refused = [bought, (2, "order", 0, None)]
    assert story(*market, refused, {"max_trades_per_day": 1}) == {"unfilled"}
    assert story(*market, refused, can_sell=[1, 1, 0]) == set()


def test_a_stop_that_is_forgotten_or_added_to_in_a_halt():
    closes, bought = [100, 100, 90, 100, 100], (1, "order", 1, 1000)
    halt = {"rules": {"stop_loss": 0.05}, "can_sell": [1, 1, 0, 0, 1]}
    assert story(closes, {0: 1}, [bought, (4, "stop_loss", 0, 0)], **halt) == set()
    assert story(closes, {0: 1}, [bought], **halt) == {"exit_due"}
    rows = [bought, (3, "order", 2, 2000), (4, "stop_loss", 0, 0)]
    assert story(closes, {0: 1, 2: 2}, rows, **halt) == {"exit_due"}


def test_ruin_inside_a_bar_that_is_survived():
    rows = [(1, "order", 10, 10_000)]
    assert story([100, 100, 105], {0: 10}, rows, low=[100, 100, 85]) == {"ruin"}
    assert story([100, 100, 105], {0: 10}, rows, low=[100, 100, 91]) == set()


def test_a_trade_after_ruin():
    rows = [(1, "order", 10, 10_000), (2, "ruin", 0, 0)]
    assert story([100, 100, 80, 80], {0: 10}, rows) == set()
    assert story([100, 100, 80, 80], {0: 10, 2: 1}, [*rows, (3, "order", 1, 10)]) == {"ruin"}


def test_an_order_that_fills_after_an_exit_cancelled_it():
    rows = [(1, "order", 1, 1000), (3, "max_hold_bars", 0, 0), (3, "order", 2, 2000)]
    market = [100] * 4, {0: 1, 2: 2}
    assert story(*market, rows, {"max_hold_bars": 2}, can_sell=[1, 1, 0, 1]) == {"cancelled"}
