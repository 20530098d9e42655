"""A book's shares and cash: by hand, beside an account of its own, and under the auditor."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.market.rules.blocking import BOOK_LIMITS
from tests.audit import book_auditor
from tests.audit.book_auditor import audit_book
from tests.audit.cases import random_case
from tests.market.panels import (
    FREE,
    asking,
    panel,
    random_account,
    random_limits,
    random_panel,
    trade,
)

RULES = {
    **{"stop_loss": 0.04, "min_hold_bars": 3, "lot_size": 8},
    **{"max_drawdown": 0.5, "daily_loss_limit": 0.02},
}


def audited_case(seed):
    """From 40 on, they are the same again under a limit on volatility."""
    rng = np.random.default_rng(seed % 40)
    bars, scale = random_panel(rng, 8, 160), rng.choice([1, 1, 6])
    account = random_account(rng, [scale * level for level in (-0.5, -0.25, 0, 0.1, 0.25, 0.5)])
    rules = {name: value for name, value in RULES.items() if rng.random() < 0.3}
    book = random_limits(rng, bars["symbol"].unique()) if scale == 1 else {}
    asked = np.where(
        rng.random(len(bars)) < 0.3, rng.choice(account["positions"], len(bars)), np.nan
    )
    if seed >= 40:
        account |= {"volatility_bars": 8, "bars_per_year": 1460}
        book |= {"max_volatility": 0.5}
    return bars.assign(target=asked), account, rules, book


@pytest.mark.slowest
def test_an_independent_ledger_agrees_and_finds_no_promise_broken():
    fills, blocked, unfilled = Counter(), Counter(), 0
    for seed in (*range(40), *range(43, 80, 4)):
        bars, account, rules, book = audited_case(seed)
        traded = trade(bars, book, account, rules)
        found = audit_book(bars, account, rules, book, traded.trades)
        assert found.violations[:1] == [], seed
        expected = pd.DataFrame(found.closes, columns=traded.book.columns)
        solvent = traded.book["equity"] > 0
        for column, error in {"equity": 1e-4, "cash": 1e-4, "gross": 1e-10, "net": 1e-10}.items():
            rows = solvent | (column == "equity")
            np.testing.assert_allclose(
                traded.book[column][rows], expected[column][rows], 1e-8, error
            )
        assert traded.book["names"].tolist() == expected["names"].tolist()
        fills += found.fills
        blocked.update(traded.steps["blocked_by"].explode().dropna())
        unfilled += (~traded.trades["filled"]).sum()
    assert set(fills) == {
        "order",
        "stop_loss",
        "liquidation",
        "ruin",
        "delisted",
        *book_auditor.CUTS,
    }
    assert {*BOOK_LIMITS, "maintenance_margin", "max_drawdown", "daily_loss_limit"} <= set(blocked)
    assert unfilled > 100


@pytest.mark.parametrize(
    "limit",
    [
        *({"max_names": 2}, {"max_gross": 0.6}, {"max_net": 0.3}, {"max_position": 0.3}),
        *({"max_turnover": 0.3}, {"min_cash": 0.5}, {"max_group": 0.3}),
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_the_auditor_catches_a_book_that_ignores_a_limit(limit):
    bars, account, _, _ = audited_case(1)
    account |= {"positions": [-0.5, 0, 0.5], "maintenance_margin": 0}
    bars["target"] = np.sign(bars["target"]) / 2
    book = limit | {"groups": dict.fromkeys(bars["symbol"], "all")}
    found = audit_book(bars, account, {}, book, trade(bars, {}, account).trades)
    assert {violation[0] for violation in found.violations} == set(limit)


def test_the_auditor_shares_no_code_with_the_package():
    files = (
        Path(book_auditor.__file__).with_stem(name) for name in ("book_auditor", "book_limits")
    )
    tree = ast.parse("".join(file.read_text() for file in files))
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "rllib_masked_trading" in line or "books" in line]


@pytest.mark.parametrize("seed", range(12))
def test_a_book_of_one_name_is_an_account(seed):
    case = random_case(seed, symbols=1, length=400)
    rules = {name: value for name, value in case.rules.items() if "leverage" not in name}
    bars = case.bars.merge(case.targets, how="left")
    alone, in_book = (trade(bars, book, case.account, rules) for book in (None, {}))
    assert alone.steps["equity"].tolist() == in_book.steps["equity"].tolist()
    assert alone.steps["account"].tolist() == in_book.steps["account"].tolist()
    tables = (one.trades.drop(columns="return") for one in (alone, in_book))
    pd.testing.assert_frame_equal(*tables, rtol=1e-9, atol=1e-9 * case.account["cash"])


def test_orders_are_sized_together_after_their_costs_and_sales_fund_purchases():
    bars = panel(A=[100] * 4, B=[50] * 4, C=[20] * 4)
    bars = asking(bars, A=[0.5, 0], B=[0.5], C=[None, 0.5])
    traded = trade(bars, {}, FREE | {"cash": 101_000, "fee_bps": 100})
    trades = traded.trades.set_index(["timestamp", "symbol"]).sort_index()
    # 101,000 buys 100,000 of stock and pays 1,000. Then A's sale leaves 49,500, and C is bought
    # for x with x = (99,500 - 0.01 x) / 2.
    value = 99_500 / 2.01
    assert trades["quantity"].tolist() == pytest.approx([500, 1000, -500, value / 20])
    assert traded.book["cash"].tolist() == pytest.approx([101_000, 0, *[49_500 - 1.01 * value] * 2])
    assert trades["cash"].iloc[2:].tolist() == pytest.approx([49_500, 49_500 - 1.01 * value])
    assert trades["profit"].iloc[2] == pytest.approx(-1000)
    assert trades["return"].iloc[2] == pytest.approx(-1000 / 101_000)


def test_one_name_gains_what_saves_another_from_ruin():
    bars = asking(panel(A=[100, 100, 50, 50], B=[10, 10, 4, 4]), A=[3], B=[-3])
    assert trade(bars, {}).book["equity"].tolist() == pytest.approx([1e5, 1e5, 1.3e5, 1.3e5])
    assert "ruin" in trade(bars, None).trades["reason"].tolist()


def test_the_book_is_liquidated_where_its_names_falling_together_use_up_the_margin():
    bars = panel(A=[100, 100, (100, 100, 60, 95)], B=[10, 10, (10, 10, 8, 10)], C=[5, 5, None, 5])
    traded = trade(asking(bars, A=[1], B=[1], C=[1]), {}, FREE | {"maintenance_margin": 0.25})
    # The book is worth 300,000 - 60,000 s at a share s of the way, and owes 200,000. Equity is a
    # quarter of that worth at s = 5/9. C has no bar then, and goes at its next open.
    exits = traded.trades[traded.trades["reason"] == "liquidation"]
    assert exits["price"].tolist() == pytest.approx([100 - 40 * 5 / 9, 10 - 2 * 5 / 9, 5])
    assert exits["timestamp"].dt.day.tolist() == [3, 3, 4]


def test_ruin_closes_every_name_even_one_with_no_bar():
    bars = panel(A=[100, 100, (100, 100, 40, 100), 100], B=[10, 10, None, 30])
    traded = trade(asking(bars, A=[2], B=[1]), {})
    ruin = traded.trades[traded.trades["reason"] == "ruin"]
    assert ruin["price"].tolist() == [50, 10]
    assert traded.book["equity"].tolist() == [1e5, 1e5, 0, 0]


def test_a_name_with_no_bar_keeps_its_mark_and_its_order_waits_with_its_place():
    bars = panel(A=[10, 10, None, None, 20, 20], B=[5, None, None, 8, 8, 8], C=[1.0] * 6)
    traded = trade(asking(bars, A=[0.5], B=[0.5], C=[None, 0.5, 0.5]), {"max_names": 2})
    assert traded.book["equity"].tolist() == [1e5] * 4 + [1.5e5] * 2
    assert traded.trades["timestamp"].dt.day.tolist() == [2, 4]
    assert traded.trades["quantity"].tolist() == [5000, 6250]
    assert (
        traded.steps.query("symbol == 'C'")["blocked_by"][1:3].map(list).tolist()
        == [["max_names"]] * 2
    )


def test_a_delisted_name_is_written_off_and_frees_its_place():
    bars = panel(A=[10, 10, 10], B=[5] * 9)
    account = FREE | {"delist_after_days": 2, "delist_loss": 0.5}
    traded = trade(asking(bars, A=[0.5], B=[None] + [0.5] * 8), {"max_names": 1}, account)
    assert traded.trades["reason"].tolist() == ["order", "delisted", "order"]
    assert traded.trades["timestamp"].dt.day.tolist() == [2, 6, 7]
    assert traded.trades["profit"].iloc[1] == -25_000
    assert traded.book["equity"].tolist() == [1e5] * 5 + [75_000] * 4


def test_the_drawdown_is_the_books_and_freezes_every_name():
    bars = asking(panel(A=[100, 100, 70, 70], B=[10] * 4), A=[0.5], B=[None, None, 0.5])
    for limit, held in ((0.14, 1), (0.16, 2)):
        assert trade(bars, {}, rules={"max_drawdown": limit}).book["names"].iloc[-1] == held


def test_with_no_tolerance_set_a_limit_that_prices_pass_only_keeps_names_from_growing():
    bars = panel(A=[100, 100, 200, 200, 200], B=[10] * 5, C=[7] * 5)
    bars = asking(bars, A=[0.25, None, None, 0.1], B=[0.25, None, 0], C=[None, None, 0.1, 0.1])
    traded = trade(bars, {"max_position": 0.3}, rules={"limit_tolerance": None})
    assert list(traded.steps.query("symbol == 'C'")["blocked_by"].iloc[2]) == ["max_position"]
    days = traded.trades.groupby("symbol")["timestamp"].max().dt.day
    assert days.to_dict() == {"A": 5, "B": 4, "C": 5}


@pytest.mark.slowest
def test_what_no_longer_fits_at_the_open_is_unfilled_by_a_lot_that_favours_no_ticker():
    rng, losers = np.random.default_rng(0), Counter()
    for _ in range(40):
        one, other = ([price] * 3 for price in rng.uniform(10, 20, 2))
        both = []
        for names in ("BC", "CB"):  # A's gap takes it from a half to 0.6 of the book
            bars = panel(A=[100, 100, 150], **dict(zip(names, (one, other), strict=True)))
            traded = trade(asking(bars, A=[0.5], B=[None, 0.25], C=[None, 0.25]), {"max_gross": 1})
            (loser,) = traded.trades.query("not filled")["symbol"]
            assert traded.book["gross"].iloc[-1] == pytest.approx(0.85)
            both.append(loser)
        assert set(both) == {"B", "C"}  # the loss follows the prices, and not the name
        losers[both[0]] += 1
    assert min(losers["B"], losers["C"]) >= 12


@pytest.mark.parametrize("limit", [{"max_position": 0.2}, {"max_gross": 1}, {"min_cash": 0}])
def test_orders_in_lots_that_fit_after_all_their_costs_are_all_taken(limit):
    bars = panel(**{f"N{price}": [price] * 2 for price in (31, 17, 23, 11, 7)}).assign(target=0.2)
    traded = trade(bars, limit, {"cash": 1e6}, {"lot_size": 1})
    assert traded.book["names"].iloc[-1] == 5


def test_an_order_that_waited_does_not_pass_a_drawdown_that_came_meanwhile():
    bars = panel(A=[100, 100, 60, 60, 60, 60], B=[50, 50, None, None, 50, 50])
    trades = trade(asking(bars, A=[0.5], B=[None, 0.5]), {}, rules={"max_drawdown": 0.1}).trades
    assert trades["filled"].tolist() == [True, False]


def test_a_forced_exit_is_no_turnover():
    bars = asking(panel(A=[10] * 4, B=[5] * 4), A=[0.3], B=[None, None, 0.3])
    bars["must_exit"] = 1 * (bars.index == 2)
    trades = trade(bars, {"max_turnover": 0.35}).trades
    assert trades["reason"][trades["filled"]].tolist() == ["order", "must_exit", "order"]


def test_prices_that_differ_by_a_power_of_two_draw_different_lots():
    panels = (panel(A=[100] * 2, B=[50] * 2), panel(A=[50] * 2, B=[100] * 2))
    trades = (trade(bars.assign(target=0.5), {"max_names": 1}).trades for bars in panels)
    assert len({one["price"].item() for one in trades}) == 1


def test_targets_that_fit_only_together_are_all_taken():
    bars = asking(panel(A=[100] * 2, B=[10] * 2), A=[0.5], B=[-0.5])
    assert trade(bars, {"max_net": 0.01}).book["gross"].iloc[-1] == pytest.approx(1)
