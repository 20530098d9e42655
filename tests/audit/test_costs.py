"""A desk's costs and forced exits under both auditors, which also keep the total of each cost."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.audit.auditor import audit
from tests.audit.book_auditor import audit_book
from tests.audit.desk import EVERY_COST, account_case, assert_same_totals, book_case
from tests.market.panels import random_account, trade


@pytest.mark.slowest
def test_accounts_of_their_own_pay_what_an_independent_ledger_says():
    costs, fills, unfilled = Counter(), Counter(), Counter()
    for seed in range(12):
        bars, account, rules = account_case(seed)
        traded = trade(bars, None, account, rules)
        asked = bars[["timestamp", "symbol", "target"]]
        found = audit(bars.drop(columns="target"), account, rules, traded.trades, asked)
        assert found.violations[:1] == [], seed
        assert_same_totals(traded, found)
        costs.update({name: abs(total) for name, total in found.costs.items()})
        fills, unfilled = fills + found.fills, unfilled + found.unfilled
    assert set(+costs) == EVERY_COST
    assert {"flat_during", "must_exit"} <= set(fills) & set(unfilled)
    assert {"stop_loss", "max_hold_bars", "delisted"} <= set(fills)


@pytest.mark.slow
def test_a_book_pays_what_an_independent_ledger_says():
    costs, fills = Counter(), Counter()
    for seed in range(6):
        bars, account, rules, book = book_case(seed)
        traded = trade(bars, book, account, rules)
        found = audit_book(bars, account, rules, book, traded.trades)
        assert found.violations[:1] == [], seed
        expected = pd.DataFrame(found.closes, columns=traded.book.columns)
        np.testing.assert_allclose(traded.book["equity"], expected["equity"], 1e-8)
        assert_same_totals(traded, found)
        costs.update({name: abs(total) for name, total in found.costs.items()})
        fills += found.fills
    assert set(+costs) == EVERY_COST
    assert {"flat_during", "must_exit", "stop_loss", "delisted"} <= set(fills)


@pytest.fixture(scope="module")
def plain():
    """Trades at flat rates, of accounts of their own and of a book."""
    bars = book_case(0)[0].query("symbol in ('N0', 'N1')")
    account = random_account(np.random.default_rng(1), [-0.5, -0.25, 0, 0.1, 0.5]) | {"fee_bps": 1}
    own, shared = (trade(bars, book, account).trades for book in (None, {}))
    assert not audit(bars, account, {}, own).violations
    assert not audit_book(bars, account, {}, {}, shared).violations
    return bars, account, own, shared


@pytest.mark.parametrize(
    "unpaid",
    [
        *({"fee_per_share": 1e-6}, {"fee_min": 500}, {"fee_max": 1}, {"fee_max_bps": 0.5}),
        *({"buy_tax_bps": 0.1}, {"sell_tax_bps": 0.1}, {"spread_column": "gap"}, {"impact": 0.01}),
        *({"funding_column": "paid"}, {"borrow_column": "hard"}, {"interest_rate": 0.01}),
        *({"multiplier": 2}, {"flat_during": [["Wed 16:00", "Wed 17:00"]]}),
    ],
    ids=lambda unpaid: next(iter(unpaid)),
)
def test_both_auditors_catch_trades_that_ignore_it(plain, unpaid):
    bars, account, own, shared = plain
    claimed = (account, unpaid) if "flat_during" in unpaid else (account | unpaid, {})
    assert audit(bars, *claimed, own).violations
    assert audit_book(bars, *claimed, {}, shared).violations
