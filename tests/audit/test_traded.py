"""Traded prices under both auditors. They read the exchange's record of splits and dividends, and
the product sees only the adjusted close."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.audit.auditor import audit
from tests.audit.book_auditor import audit_book
from tests.audit.cases import as_traded
from tests.audit.desk import account_case, assert_same_totals, book_case
from tests.market.panels import FREE, asking, panel, trade

TRADED = {"traded_prices": True}


def paid(traded, found):
    totals = {name: traded.actions[name].sum() for name in ("dividend", "cash_in_lieu")}
    assert totals == pytest.approx({name: found.costs[name] for name in totals}, 1e-7, 1e-6)
    return {name: abs(total) for name, total in totals.items()}


@pytest.mark.slow
def test_accounts_of_their_own_hold_the_shares_and_cash_that_the_exchange_would():
    seen = Counter()
    for seed in range(6):
        bars, account, rules = account_case(seed)
        bars, account = as_traded(np.random.default_rng(seed), bars), account | TRADED
        rules |= {"stop_loss": 0.02} if seed % 2 else {}
        traded = trade(bars, None, account, rules)
        asked = bars[["timestamp", "symbol", "target"]]
        found = audit(bars.drop(columns="target"), account, rules, traded.trades, asked)
        assert found.violations[:1] == [], seed
        assert_same_totals(traded, found)
        seen.update(found.fills + Counter(paid(traded, found)))
    assert {"dividend", "cash_in_lieu", "stop_loss", "trailing_stop", "take_profit"} <= set(+seen)


@pytest.mark.slow
def test_a_book_does_too():
    seen = Counter()
    for seed in range(4):
        bars, account, rules, book = book_case(seed)
        bars, account = as_traded(np.random.default_rng(seed), bars), account | TRADED
        traded = trade(bars, book, account, rules)
        found = audit_book(bars, account, rules, book, traded.trades)
        assert found.violations[:1] == [], seed
        expected = pd.DataFrame(found.closes, columns=traded.book.columns)
        np.testing.assert_allclose(traded.book["equity"], expected["equity"], 1e-8)
        seen.update(found.fills + Counter(paid(traded, found)))
    assert {"dividend", "cash_in_lieu", "stop_loss"} <= set(+seen)


@pytest.mark.parametrize("book", [None, {}])
@pytest.mark.parametrize("fault", [None, {"split": 1}, {"dividend": 0}, {"dividend": 1.01}])
def test_a_reverse_split_pays_out_a_small_position_and_no_other_record_passes(book, fault):
    bars = panel(A=[100, 100, 99, 990, 990]).assign(can_buy=1, can_sell=1)
    bars = asking(bars.assign(adj_close=990), A=[1, None, 0.5])
    bars = bars.assign(split=[1, 1, 1, 0.1, 1], dividend=[0, 0, 1, 0, 0])
    account = FREE | TRADED | {"cash": 550, "positions": [0, 0.5, 1], "fee_fixed": 0}
    account |= {"borrow_rate": 0, "maintenance_margin": 0, "delist_loss": 0}
    rules, claimed = {"lot_size": 1}, bars.assign(**fault or {})
    trades = trade(bars, book, account, rules).trades
    assert trades["reason"].tolist() == ["order", "order", "cash_in_lieu"]
    assert trades["filled"].tolist() == [True, False, True]
    last = trades.iloc[-1][["quantity", "price", "cash", "profit"]]
    assert last.tolist() == pytest.approx([-0.5, 990, 550, 0])
    if book is None:
        found = audit(claimed.drop(columns="target"), account, rules, trades)
    else:
        found = audit_book(claimed, account, rules, book, trades)
    assert bool(found.violations) == bool(fault)
