"""A book's figures, baselines and page."""

import io

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from rich.console import Console

from rllib_masked_trading.evaluation.backtest.run import run_policy, run_relay
from rllib_masked_trading.evaluation.report import book_charts, console
from rllib_masked_trading.evaluation.report.output import write_analysis
from rllib_masked_trading.evaluation.report.page import render_page
from rllib_masked_trading.evaluation.statistics import what_if
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.policy.policy import Policy
from tests.evaluation.markets import trade
from tests.evaluation.report.helpers import HOSTILE, Page
from tests.market.panels import FREE, asking, panel, random_panel
from tests.policies import random_policy, wired

HALVES = FREE | {"cash": 1000, "positions": [-0.5, 0, 0.5]}


def book(bars, limits=None, account=HALVES, rules=None, **levels):
    bars = asking(bars, **levels).sort_values(["symbol", "timestamp"])
    asked = [None if np.isnan(level) else level for level in bars["target"]]
    return analyse(trade(bars.drop(columns="target"), asked, account, rules, limits or {}))


@pytest.fixture(scope="module")
def messy():
    """A random policy, with every cost, on names that list, halt and delist."""
    bars = random_panel(np.random.default_rng(5), 8, 260).replace({"N0": HOSTILE})
    groups = {name: HOSTILE if name < "N3" else "b" for name in [HOSTILE, "N1", "N2", "N3", "N4"]}
    account = {"positions": [-0.3, 0, 0.3], "fee_fixed": 2, "borrow_rate": 0.3, "slippage_bps": 5}
    sections = {
        "data": {"source": bars, "jumps": "real", "features": ["returns"], "window": 2},
        "account": account | {"delist_after_days": 2, "delist_loss": 0.3},
        "rules": {"stop_loss": 0.03},
        "book": {"max_names": 3, "max_gross": 2, "groups": groups},
    }
    return analyse(run_policy(*random_policy(sections, seed=1), "all"))


def test_a_small_book_by_hand():
    bars = panel(A=[100, 100, 110, 120], B=[50, 50, 55, 40], C=[10, 10, 10, 10])
    limits = {"max_names": 2, "max_gross": 2, "groups": {"A": "x", "B": "y"}}
    summary = book(bars, limits, A=[0.5], B=[-0.5], C=[None, 0.5, 0.5]).summary
    found = summary["book"]
    assert found["profit"] == approx(200)
    assert found["profit_by_name"] == approx({"A": 100, "B": 100, "C": 0})
    assert found["profit_by_group"] == approx({"x": 100, "y": 100, "": 0})
    assert found["profit_by_side"] == approx({"long": 100, "short": 100})
    assert [row["total_return"] for row in summary["symbols"].values()] == approx([0.1, 0.1, 0])
    assert summary["exposure"] == found["gross"]["mean"] == approx((1 + 1.1 + 1000 / 1200) / 3)
    assert summary["largest_leverage"] == approx(1.1)
    assert found["net"]["max"] == approx(200 / 1200) and found["names"]["mean"] == 2
    assert summary["turnover"] == approx(365.25 / 3)
    assert found["limits"] == {
        "max_names": {"limit": 2, "bound": 2, "share": 0.5},
        "max_gross": {"limit": 2, "bound": 0, "share": 0},
    }


def test_a_flip_is_divided_at_its_fill():
    bars = panel(A=[100, 100, (120, 120, 90, 90)], B=[1, 1, 1])
    sides = book(bars, A=[0.5, -0.5]).summary["book"]["profit_by_side"]
    assert sides == approx({"long": 100, "short": 550 / 4})


def test_every_division_sums_to_the_books_profit(messy):
    summary, curve = messy.summary, messy.backtest.curve
    found = summary["book"]
    assert any(row["loss"] for row in summary["delistings"]) and summary["exits"]["stop_loss"]
    assert found["profit"] == approx(curve.equity[-1] - 100_000)
    for key in ("profit_by_name", "profit_by_group", "profit_by_side"):
        assert len(found[key]) > 1 and sum(found[key].values()) == approx(found["profit"])
    parts = [found["sources"][key] for key in ("market", "timing", "picking", "costs")]
    assert sum(parts) == approx(curve.returns.mean() * curve.bars_per_year)
    assert sum(parts[1:]) == approx(summary["evidence"]["timing_return"])
    written_off = messy.trades[messy.trades["reason"] == "delisted"]
    assert -written_off["quantity"].sum() == approx(messy.backtest.delistings["quantity"].sum())


def test_equal_weights_pay_the_costs_and_ignore_the_limits():
    bars = panel(A=[100, 100, 200, 100], B=[10, 10, 10, 10])
    free = book(bars, {"max_names": 1}, rules={"stop_loss": 0.1}).baselines
    assert free["buy_and_hold"].equity == approx([1000, 1000, 1500, 1000])
    assert free["equal_weight"].equity == approx([1000, 1000, 1500, 1125])
    dear = book(bars, account=HALVES | {"fee_fixed": 10}).baselines
    assert dear["buy_and_hold"].equity[-1] == approx(980)
    assert dear["equal_weight"].equity[1:3] == approx([980, 1450])


def opening_at_the_last_close(closes):
    pairs = zip([None, *closes], closes, strict=False)
    return [b and (a or b, max(a or b, b), min(a or b, b), b) for a, b in pairs]


def test_the_rebalanced_weights_follow_the_universe():
    closes = {
        "STAYS": [10, 11, 12, 11, 13, 12, 14, 15],
        "LISTS": [None, None, 20, 22, 21, 25, 24, 26],
        "LEAVES": [30, 33, 31, 35, 70, 20, 90, 10],
        "JOINS": [5, 50, 4, 40, 8, 9, 7, 8],
    }
    bars = panel(**{name: opening_at_the_last_close(c) for name, c in closes.items()})
    late = bars["timestamp"].dt.day > 4
    member = np.select([bars["symbol"] == "LEAVES", bars["symbol"] == "JOINS"], [~late, late], True)
    bars["in_universe"] = member.astype(int)
    table = bars.pivot(index="timestamp", columns="symbol")
    change = table["close"] / table["close"].shift() - 1
    expected = 1000 * (1 + change[table["in_universe"].shift() == 1].mean(axis=1).fillna(0))
    found = book(bars).baselines
    assert found["equal_weight"].equity == approx(1000 * (expected / 1000).cumprod().to_numpy())
    assert found["buy_and_hold"].equity[-1] == approx(500 * 15 / 10 + 500 * 10 / 30)


def test_the_share_of_a_delisted_name_goes_to_the_others():
    bars = panel(GONE=[10] * 3, STAYS=opening_at_the_last_close([10] * 8 + [20]))
    found = book(bars, account=HALVES | {"delist_after_days": 2, "delist_loss": 0.4}).baselines
    assert found["equal_weight"].equity[-1] == approx(2 * 800)
    assert found["buy_and_hold"].equity[-1] == approx(300 + 1000)


def test_names_on_two_calendars_are_all_held():
    bars = panel(EAST=[10, 10, 10], WEST=[10, 10, 20])
    bars.loc[bars["symbol"] == "WEST", "timestamp"] += pd.Timedelta(hours=12)
    assert book(bars).baselines["buy_and_hold"].equity[-1] == approx(1500)


def test_collecting_funding_is_holding_the_market():
    bars = panel(A=[10] * 32, B=[20] * 32).assign(funding=0.001)
    account = HALVES | {"funding_column": "funding"}
    found = book(bars, account=account, A=[-0.5], B=[-0.5]).summary["book"]["sources"]
    assert found["market"] == approx(0.365, abs=0.02)
    assert (found["picking"], found["costs"]) == approx((0, 0), abs=0.02)


def test_random_books_obey_the_limits():
    falling = panel(**{name: list(100 * 0.9 ** np.arange(20)) for name in "ABCD"})
    account = HALVES | {"positions": [0, 0.5]}
    returns = book(falling, {"max_names": 1}, account).baselines["random_legal"].returns
    assert -0.051 < returns.min() < -0.04


def test_ruin_is_the_books_and_leaves_nothing_to_delist():
    bars = panel(A=[10, 10, 10, 100, *[100] * 6], B=[10, 10])
    account = HALVES | {"delist_after_days": 4, "delist_loss": 0.5}
    summary = book(bars, account=account, A=[-0.5], B=[0.5]).summary
    assert "Ruin: the book lost everything and stopped trading." in summary["warnings"]
    assert [row["loss"] for row in summary["delistings"]] == [0]


def test_the_page_shows_the_book_and_names_stay_text(messy, tmp_path):
    write_analysis(messy, tmp_path)
    page, closes = Page(tmp_path / "report.html"), pd.read_parquet(tmp_path / "book.parquet")
    assert {"Equal weight, held", "Equal weight, rebalanced", "Random portfolios"} < {*page.texts}
    assert {"Picking names", "Long", "Short", "No group", "Limit on names held"} < {*page.texts}
    assert page.texts.count(HOSTILE) >= 4  # for its chart and its trades, as a group, as a name
    assert not [tag for tag, attributes in page.tags if "src" in attributes]
    lines = {line["name"]: line["y"] for line in page.charts[1]["data"]}
    for name, column in {"Gross": "gross", "Net": "net", "Names held": "names"}.items():
        assert lines[name] == approx(closes[column].to_numpy(), abs=1e-6)
    shown = Console(file=io.StringIO(), width=200)
    shown.print(console.render(messy.summary))
    assert "Equal weight, rebalanced" in shown.file.getvalue()
    assert "from picking names" in shown.file.getvalue()


def test_the_holdings_sum_to_the_net_weight_and_are_bounded(messy, monkeypatch):
    closes = messy.backtest.log.book.closes
    for most in (closes["names"].sum() + len(closes), 100):
        monkeypatch.setattr(book_charts, "WEIGHTS", most)
        held = book_charts.holdings(messy.backtest)
        first = held["closes_left_out"]
        assert len(held["units"]) <= most and bool(first) == (most == 100)
        net = np.bincount(held["step"], held["units"] * held["unit"], len(held["time"]))
        assert net == approx(closes["net"][first:], abs=3e-5)


def test_open_and_closed_trades_sum_to_the_books_profit(messy):
    summary = messy.summary
    assert summary["open_trades"] == messy.backtest.log.book.closes["names"][-1] > 0
    assert summary["open_profit"] + messy.trades["profit"].sum() == approx(
        summary["book"]["profit"]
    )


def test_an_unfilled_order_gives_its_cause(tmp_path):
    bars = panel(A=[10, 10, 10], B=[10, 10, 10], C=[10, 10, 5], D=[10, 10, 10])
    bars = bars.drop(columns=["open", "high", "low"])  # so a stop comes before the bar's order
    late = bars["timestamp"] == bars["timestamp"].max()
    bars["can_buy"] = ~(late & (bars["symbol"] == "A"))
    bars["can_short"] = ~(late & (bars["symbol"] == "B"))
    levels = {"A": [None, 0.5], "B": [None, -0.5], "C": [0.5, -0.5], "D": [0.5]}
    analysis = book(bars, {"max_gross": 9}, rules={"stop_loss": 0.1}, **levels)
    causes = analysis.trades.dropna(subset="cause").set_index("symbol")["cause"]
    assert causes.to_dict() == {"A": "can_buy", "B": "can_short", "C": "stop_loss"}
    write_analysis(analysis, tmp_path)
    texts = Page(tmp_path / "report.html").texts
    assert texts[3].startswith("3 orders did not fill: no buying on that bar (1), no shorting")
    assert {"No buying on that bar", "No shorting on that bar"} < set(texts)


@pytest.fixture(scope="module")
def ranked():
    """Every name wants to be long, and those with the strongest signals get the places."""
    data = {"source": "synthetic:planted?symbols=6&bars=700&edge=0.6", "window": 1}
    sections = {
        "data": data | {"features": [], "columns": ["signal"]},
        "account": FREE | {"positions": [0, 0.5]},
        "book": {"max_names": 2},
    }
    return run_policy(*wired(sections, [1, -1], [[0, 0, 0], [1, -1, 9]]), "test")


def test_a_policy_that_ranks_is_an_edge_that_rests_on_its_signal(ranked):
    summary = analyse(ranked).summary
    assert summary["edge"] and not summary["constant_policy"]
    blanked = summary["robustness"]["blanked"]["signal"]["total_return"]
    assert blanked < summary["total_return"] / 2
    assert summary["feature_use"]["features"]["signal"]["total_return"] == blanked
    assert summary["baselines"]["ridge"]["total_return"] > summary["total_return"] / 2


def test_a_late_book_takes_the_same_levels_a_bar_later(ranked):
    late = what_if.one_bar_late(ranked).log.action.reshape(6, -1)
    assert np.array_equal(late[:, 1:], ranked.log.action.reshape(6, -1)[:, :-1])


def test_one_book_passes_between_the_policies_of_a_walk_forward(ranked, monkeypatch):
    (policy,), scenario = ranked.policies, ranked.scenario
    data, time = policy.manifest.data, ranked.curve.time
    periods = data.periods | {"test": (int(time[60]), data.periods["test"][1])}
    manifest = policy.manifest.model_copy(
        update={"data": data.model_copy(update={"periods": periods})}
    )
    joined = run_relay([policy, Policy(manifest, policy.tensors)], scenario.bars, scenario.periods)
    assert np.array_equal(joined.curve.equity, ranked.curve.equity)
    monkeypatch.setattr(what_if, "BOOK_STEPS", 0)
    monkeypatch.setattr(what_if, "FEWEST_STEPS", 30)  # which the second policy never reaches
    assert what_if.feature_use(joined)["bars"] == 6 * 31


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "bars",
    [
        panel(A=[10], B=[10]),
        panel(A=[10] * 40),
        panel(A=[10] * 40, B=[None] * 39 + [10]),
        panel(A=[10] * 40, B=[10] * 40).assign(in_universe=0),
        panel(A=[10, 10, 10, *[100] * 40], B=[10] * 43),
    ],
    ids=["one bar", "one name", "a last listing", "no members", "ruin"],
)
def test_a_book_with_little_to_show_has_a_page(bars):
    analysis = book(bars, A=[-0.5])
    assert not analysis.summary["edge"] and analysis.summary["sharpe"] is not None
    assert "On average the book held" in render_page(analysis)
