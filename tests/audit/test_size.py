"""Targets of any number, sized by volatility, under both auditors."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.audit.auditor import audit
from tests.audit.book_auditor import audit_book
from tests.audit.cases import random_case
from tests.audit.desk import book_case
from tests.market.panels import trade


def sized(rng, bars, account, target):
    """Most targets move off the levels, and one symbol has a volatility of its own."""
    moved = np.where(rng.random(len(bars)) < 0.7, rng.uniform(0.3, 1.2, len(bars)), 1)
    own, first = account.get("by_symbol", {}), bars["symbol"].iloc[0]
    own = own | {first: own.get(first, {}) | {"target_volatility": target / 3}}
    sizing = {"target_volatility": target, "volatility_bars": 5, "bars_per_year": 900}
    return bars.assign(target=bars["target"] * moved), account | sizing | {"by_symbol": own}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:rules.mask_function forbids")
def test_accounts_of_their_own_keep_every_promise_in_real_weights():
    fills, blocked = Counter(), set()
    for seed in range(8):
        case, rng = random_case(seed, symbols=8, length=120), np.random.default_rng(seed)
        bars, account = sized(rng, case.bars.merge(case.targets, how="left"), case.account, 0.4)
        rules = {"max_leverage": 1, "min_hold_bars": 9} if seed % 2 else case.rules
        if seed == 2:
            rules["mask_function"] = "tests.audit.cases:no_shorts_after_a_rise"
        traded, asked = trade(bars, None, account, rules), bars[["timestamp", "symbol", "target"]]
        bars = bars.drop(columns="target")
        found = audit(bars, account, rules, traded.trades, asked)
        assert found.violations[:1] == [], seed
        assert audit(bars, account | {"volatility_bars": 6}, rules, traded.trades, asked).violations
        fills, blocked = fills + found.fills, blocked | set(traded.steps["blocked_by"].explode())
    assert fills["order"] > 200 and fills["max_leverage"]
    assert {"target_volatility", "max_leverage", "mask_function", "min_hold_bars"} <= blocked


@pytest.mark.slow
def test_a_book_keeps_its_limits_in_real_weights():
    orders, blocked = 0, set()
    for seed in range(5):
        bars, account, rules, book = book_case(seed)
        bars, account = sized(np.random.default_rng(seed), bars, account, 0.5)
        traded = trade(bars, book, account, rules)
        found = audit_book(bars, account, rules, book, traded.trades)
        assert found.violations[:1] == [], seed
        expected = pd.DataFrame(found.closes, columns=traded.book.columns)
        np.testing.assert_allclose(traded.book["equity"], expected["equity"], 1e-8)
        other = account | {"volatility_bars": 6}
        assert audit_book(bars, other, rules, book, traded.trades).violations
        orders += found.fills["order"]
        blocked |= set(traded.steps["blocked_by"].explode())
    assert orders > 200 and {"max_gross", "max_net"} <= blocked
