"""Random accounts and books with every cost that a desk pays."""

import numpy as np
import pytest

from tests.audit.cases import random_case, with_desk_terms
from tests.market.panels import random_account, random_limits, random_panel

EVERY_COST = {"fees", "tax", "slippage", "spread", "impact", "borrowing", "funding", "interest"}


def account_case(seed):
    case, rng = random_case(seed, symbols=12, length=160), np.random.default_rng(seed)
    case.rules.pop("mask_function", None)
    bars = case.bars.merge(case.targets, how="left")
    return with_desk_terms(rng, bars, case.account, case.rules, case.account["cash"] / 12)


def book_case(seed):
    rng = np.random.default_rng(seed)
    bars, account = random_panel(rng, 8, 120), random_account(rng, [-0.5, -0.25, 0, 0.1, 0.5])
    asked = rng.choice(account["positions"], len(bars))
    bars["target"] = np.where(rng.random(len(bars)) < 0.3, asked, np.nan)
    rules = {"stop_loss": 0.04, "min_hold_bars": 3} if seed % 2 else {}
    book = random_limits(rng, bars["symbol"].unique())
    return *with_desk_terms(rng, bars, account, rules, 1e5), book


def assert_same_totals(traded, found):
    for name in EVERY_COST:
        assert traded.costs.get(name, 0) == pytest.approx(found.costs[name], 1e-8, 1e-8), name
