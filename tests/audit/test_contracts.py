"""Futures and currencies, beside a ledger that is kept in contracts."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.audit.auditor import audit
from tests.audit.cases import as_futures
from tests.audit.contracts import Contracts
from tests.audit.desk import account_case, assert_same_totals
from tests.market.futures import OWN, account_of, world
from tests.market.panels import trade

LEVELS = [-1, -0.3, 0, 0.3, 1]
LIMITS = [{}, {"min_cash": 0.8}, {"max_gross": 2, "max_net": 1}, {}]
SIZED = {"target_volatility": 0.1, "volatility_bars": 8, "bars_per_year": 365}


def case(seed, symbols=tuple(OWN)):
    rng, opens = np.random.default_rng(seed), seed % 3 > 0
    bars, rates = world(seed, symbols=symbols, opens=opens)
    bars["target"] = np.where(rng.random(len(bars)) < 0.2, rng.choice(LEVELS, len(bars)), np.nan)
    account = account_of(bars, rates, f"{seed % 2}d", positions=LEVELS, interest_rate=0.03)
    account |= SIZED if seed % 5 < 2 else {}
    rules = {"stop_loss": 0.03} if opens else {}
    return bars, rates, account, rules | ({"lot_size": 1} if rng.random() < 0.5 else {})


def audited(bars, rates, account, rules, book, trades, delay=0):
    whole = bars if "open" in bars else bars.assign(open=bars["close"])
    ledger = Contracts(whole, rates, account, rules, book, pd.Timedelta(days=delay))
    return ledger, ledger.audit(trades)


@pytest.mark.slow
def test_a_book_of_futures_and_shares_in_three_currencies_agrees_to_1e_8():
    seen = Counter()
    for seed in range(12):
        (bars, rates, account, rules), book = case(seed), LIMITS[seed % 4]
        traded = trade(bars, book, account, rules)
        ledger, closes = audited(bars, rates, account, rules, book, traded.trades, seed % 2)
        assert ledger.faults[:1] == [], seed
        np.testing.assert_allclose(traded.book["equity"], closes["equity"], 1e-11)
        np.testing.assert_allclose(traded.book["cash"], closes["cash"], 1e-8, 1e-5)
        shown = traded.steps.merge(closes, on="timestamp")
        np.testing.assert_allclose(shown["account"].str["cash"], shown["cash"], 1e-8, 1e-5)
        for name, paid in (traded.costs | traded.currencies).items():
            if name in ("rolls", "borrowing", "interest", "EUR", "KRW"):
                assert paid == pytest.approx(ledger.totals[name], 1e-8, 1e-8), name
        assert traded.rolls["cost"].sum() == pytest.approx(ledger.totals["rolls"])
        seen.update({name: abs(total) for name, total in ledger.totals.items()})
    wanted = {"rolls", "borrowing", "EUR", "KRW", "stop_loss", "max_gross", "max_net"}
    assert wanted <= set(+seen)


@pytest.mark.parametrize(("seed", "symbol"), [*enumerate([*OWN, "BUND", "KOSPI"])])
def test_an_account_of_its_own_does_too(seed, symbol):
    bars, rates, account, rules = case(seed, [symbol])
    traded = trade(bars, None, account, rules)
    ledger, closes = audited(bars, rates, account, rules, None, traded.trades, seed % 2)
    assert ledger.faults == []
    assert ledger.totals["order"] > 5
    np.testing.assert_allclose(traded.steps["equity"], closes["equity"], 1e-11)
    np.testing.assert_allclose(traded.steps["account"].str["cash"], closes["cash"], 1e-8, 1e-5)


@pytest.mark.slow
def test_futures_keep_every_promise_of_an_account_with_a_desks_costs():
    fills = Counter()
    for seed in range(5):
        bars, account, rules = account_case(seed)
        bars, account = as_futures(np.random.default_rng(seed), bars), account | {"future": True}
        rules |= {"stop_loss": 0.02} if seed % 2 else {}
        traded, asked = trade(bars, None, account, rules), bars[["timestamp", "symbol", "target"]]
        found = audit(bars.drop(columns="target"), account, rules, traded.trades, asked)
        assert found.violations[:1] == [], seed
        assert_same_totals(traded, found)
        assert traded.costs["rolls"] == pytest.approx(found.costs["rolls"], 1e-8)
        fills += found.fills
    assert {"stop_loss", "trailing_stop", "take_profit"} <= set(fills)


@pytest.mark.parametrize(
    ("claimed", "fault"),
    [
        ({"delay": 1}, "fee"),
        ({"book": {"min_cash": 0.5}}, "min_cash"),
        ({"rules": {"stop_loss": 0.02}}, "stop_loss"),
        ({"rules": {"stop_loss": 0.03, "lot_size": 7}}, "size"),
    ],
)
def test_the_ledger_catches_other_terms_than_were_kept(claimed, fault):
    bars, rates, account, rules = case(2)
    kept = {"rules": rules, "book": {}, "trades": trade(bars, {}, account, rules).trades}
    assert fault in {
        found[0] for found in audited(bars, rates, account, **kept | claimed)[0].faults
    }
