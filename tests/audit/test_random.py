"""Random rules, levels and markets, with every trade audited."""

import ast
import itertools
from collections import Counter
from pathlib import Path

import pytest

from rllib_masked_trading import Experiment
from tests.audit import auditor
from tests.audit.auditor import Findings, audit
from tests.audit.cases import random_case, trade

SEEDS = range(16)
EXITS = {"stop_loss", "trailing_stop", "liquidation", "max_hold_bars"}  # that can wait
AT_THE_FILL = {
    *("can_buy", "can_sell", "can_short", "trading_hours", "t_plus_one", "exit_adds", "cancelled"),
    *("min_order_value", "max_volume_share", "max_trades_per_day", "daily_loss_limit"),
    "suspended",
}
IN_THE_MASK = AT_THE_FILL - {"exit_adds", "cancelled", "suspended"} | {
    *("min_hold_bars", "lot_size", "affordability", "cooldown_bars", "max_drawdown", "exit_due"),
    *("mask_function", "long_only", "allowed_positions", "max_leverage", "max_real_leverage"),
    *("maintenance_margin", "max_step"),
}


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    findings, blocked, violations = Findings(), Counter(), {}
    for seed in SEEDS:
        case = random_case(seed, symbols=48, length=200)
        trades, blocked_by = trade(case, tmp_path_factory.mktemp("audit"))
        audit(case.bars, case.account, case.rules, trades, case.targets, findings)
        blocked.update(blocked_by)
        if findings.violations:
            violations[seed], findings.violations = findings.violations[0], []
    return findings, +blocked, violations


@pytest.mark.slowest
def test_no_promise_is_broken(audited):
    findings, _, first_violations = audited
    assert first_violations == {}
    assert findings.steps > 100_000


@pytest.mark.slowest
def test_every_rule_and_exit_came_into_play(audited):
    findings, blocked, _ = audited
    others = {"order", "take_profit", "ruin", "max_leverage", "max_real_leverage", "delisted"}
    assert set(findings.fills) == EXITS | others
    assert set(findings.waited) == EXITS
    assert AT_THE_FILL - set(findings.unfilled) == set()
    assert set(blocked) == IN_THE_MASK


@pytest.mark.slowest
def test_orders_and_the_exit_rules_met_every_subset_of_missing_prices(audited):
    reasons = ("order", "stop_loss", "trailing_stop", "take_profit", "max_hold_bars")
    assert set(itertools.product(reasons, *[(False, True)] * 3)) - audited[0].prices == set()


def test_the_auditor_knows_every_setting_that_binds_a_fill():
    settings = Experiment(data={"source": "sample:sp500"}).model_dump()
    about_the_policy = {"min_confidence", "confidence_temperature", "observe_limits"}
    in_test_contracts = {"currency", "fx"}
    assert set(settings["account"]) - in_test_contracts == set(auditor.ACCOUNT)
    assert set(settings["rules"]) - about_the_policy == set(auditor.RULES)


@pytest.mark.parametrize(
    "name", ["auditor", "books", "contracts", "promises", "tape", "tariff", "windows"]
)
def test_the_auditor_shares_no_code_with_the_package(name):
    tree = ast.parse((Path(__file__).parent / f"{name}.py").read_text())
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "rllib_masked_trading" in line or "cases" in line]
