"""What the report says of costs, interest and forced exits."""

import numpy as np
import pytest
from pytest import approx

from rllib_masked_trading import Experiment, UserError, backtest
from tests.market.helpers import WEEKEND, random_frame, weeks
from tests.policies import random_policy

SCALED = {"fee_bps": 2, "slippage_bps": 1, "fee_min": 15, "spread": 0.02, "sell_tax_bps": 3}
SCALED |= {"impact": 0.1, "borrow_rate": 0.2}


def run(bars, folder, out=None, **sections):
    bars[["timestamp", "symbol", "target"]].to_parquet(folder / "targets.parquet")
    experiment = Experiment(data={"source": bars.drop(columns="target")}, **sections)
    return backtest(experiment, targets=folder / "targets.parquet", out=out)


@pytest.fixture(scope="module")
def bars():
    rng = np.random.default_rng(0)
    return random_frame(rng, 200).assign(symbol="X", target=rng.choice([-1, 0, 1], 200))


@pytest.mark.parametrize("book", [None, {}])
def test_each_multiple_is_the_backtest_with_those_settings(bars, book, tmp_path):
    result = run(bars, tmp_path, tmp_path / "out", account=SCALED, book=book)
    again, costs = result.summary["cost_sensitivity"], result.summary["costs"]
    assert list(again["times_costs"]) == ["0", "1", "2", "4"]
    for kind, times, account in [
        ("costs", "0", dict.fromkeys(SCALED, 0)),
        ("costs", "4", {name: 4 * value for name, value in SCALED.items()}),
        ("cash", "100", SCALED | {"cash": 1e7}),
    ]:
        other = run(bars, tmp_path, account=account, book=book).summary
        assert again[f"times_{kind}"][times]["total_return"] == approx(other["total_return"], 1e-9)
        assert bool(other["cost_sensitivity"]["times_cash"]) == (times != "0")
    assert list(costs) == ["fees", "tax", "slippage", "spread", "impact", "borrowing", "total"]
    # What the same shares would have made at the quotes, less the total, is the profit.
    held = result.steps["account"].str["quantity"]
    gross = (held * (bars["close"] - bars["open"])).sum()
    gross += (held.shift() * (bars["open"] - bars["close"].shift())).sum()
    assert gross - costs["total"] == approx(result.steps["equity"].iloc[-1] - 100_000, 1e-8)
    assert "100 × the cash" in result.report.read_text()


def test_a_policy_decides_anew_at_each_multiple(bars):
    policy, _ = random_policy(
        {"data": {"source": bars, "split": {"test": 0.5}}, "account": {"borrow_rate": 0}}
    )
    found = backtest(policy, data=bars).summary["cost_sensitivity"]["times_costs"]["2"]
    dearer = backtest(
        policy, data=bars, overrides={"account.fee_bps": 2, "account.slippage_bps": 2}
    )
    assert found["total_return"] == approx(dearer.summary["total_return"], 1e-12)


@pytest.mark.parametrize("book", [None, {}])
def test_interest_is_neither_a_sharpe_ratio_nor_an_edge(bars, book, tmp_path):
    account = {"interest_rate": 1, "positions": [-1e-3, 0, 1e-3]}
    idle = run(bars.assign(target=0), tmp_path, account=account, book=book).summary
    assert idle["total_return"] == approx(idle["interest"] / 100_000) and idle["interest"] > 2000
    assert idle["total_return"] == approx(idle["baselines"]["flat"]["total_return"])
    assert idle["sharpe"] == idle["baselines"]["flat"]["sharpe"] == 0
    result = run(bars.assign(target=bars["target"] / 1000), tmp_path, account=account, book=book)
    years = bars["timestamp"].diff().dt.total_seconds() / (365 * 86400)
    excess = (result.steps["equity"].pct_change() - years).dropna()
    sharpe = excess.mean() / excess.std() * result.summary["bars_per_year"] ** 0.5
    assert result.summary["sharpe"] == approx(sharpe, 1e-6)
    assert abs(result.summary["evidence"]["timing_return"]) < 0.05
    assert not result.summary["edge"]
    assert result.trades["profit"].abs().max() < 20  # on 100 of stock, with no interest in it


def test_quantities_are_in_contracts(bars, tmp_path):
    account = {"by_symbol": {"X": {"multiplier": 50, "lot_size": 1}, "Y": {}}}
    result = run(bars, tmp_path, account=account)
    first = result.trades.iloc[0]
    assert abs(first["quantity"]) == 100_000 // (50 * first["price"])
    assert first["cash"] == approx(100_000 - 50 * first["quantity"] * first["price"] - first["fee"])
    assert set(result.steps["account"].str["quantity"]) == {0, *result.trades["position"]}
    assert "account.by_symbol names 'Y', which these bars lack." in result.summary["warnings"]


@pytest.mark.parametrize(
    "account",
    [
        {"by_symbol": {"X1": {"fee_bps": 30}}},
        {"by_symbol": {"X1": {"lot_size": 100}}},
        {"by_symbol": {"X1": {"future": True}}},
        {"future": True, "by_symbol": {"X1": {"multiplier": 50}}},
        {"by_symbol": {"X1": {"currency": "EUR"}}, "fx": {"EUR": "eur.csv"}},
    ],
)
def test_terms_that_would_apply_to_nothing_are_refused(bars, tmp_path, account):
    with pytest.raises(
        UserError, match=r"account\.by_symbol names 'X1'.*did you mean 'X'.*data\.symbols"
    ):
        run(bars, tmp_path, account=account)


def test_a_policy_is_refused_new_terms_that_would_apply_to_nothing(bars):
    policy, _ = random_policy({"data": {"source": bars}, "account": {"by_symbol": {"X": {}}}})
    with pytest.raises(UserError, match="names 'x'"):
        backtest(policy, data=bars, overrides={"account.by_symbol.x.fee_bps": 30})
    other = backtest(policy, data=bars.assign(symbol="Y")).summary
    assert "account.by_symbol names 'X', which these bars lack." in other["warnings"]


def test_the_report_counts_the_windows_that_a_position_was_held_into(tmp_path):
    bars = weeks(3).assign(must_exit=0)
    bars.loc[50, "must_exit"], bars["close"] = 1, 100 + np.arange(len(bars)) % 2 * 1e-5
    summary = run(bars, tmp_path, rules=WEEKEND).summary
    assert summary["exits"] == {"flat_during": 3, "must_exit": 1}
    assert summary["illegal_actions"] == 0
    assert not [text for text in summary["warnings"] if "held into" in text]
    assert summary["baselines"]["buy_and_hold"]["total_return"] == approx(-2e-4, 1e-2)
    early = bars[~bars["timestamp"].between("2024-01-12 13:00Z", "2024-01-13 00:00Z")]
    warnings = " ".join(run(early, tmp_path, rules=WEEKEND).summary["warnings"])
    assert "flat_during 1 time(s), first after the bar of 2024-01-12T12:00" in warnings


@pytest.mark.filterwarnings("ignore:rules.mask_function forbids")
def test_the_report_points_a_ban_on_holding_to_the_rule(bars, tmp_path):
    rules = {"mask_function": "tests.market.helpers:no_position_when_dear"}
    warnings = run(bars.assign(target=1), tmp_path, rules=rules).summary["warnings"]
    assert any("use rules.flat_during or a must_exit column" in text for text in warnings)
