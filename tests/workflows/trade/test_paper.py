"""Paper trading is the backtest, however the calls fall."""

import json
import subprocess
import sys

import pandas as pd
import pytest

from rllib_masked_trading import UserError, trade_report
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.settings import DataSettings
from tests.live import books
from tests.policies import ensemble_of, varied
from tests.workflows.trade.desk import ACCOUNT, DAY, Desk, equity_of, market, policy_on

EXACT = {"rel": 1e-9, "abs": 0}
STOPS = {"stop_loss": 0.015, "take_profit": 0.02, "max_hold_bars": 4, "cooldown_bars": 1}


def follows(desk, equity, calls=(0, 1, 2, 5, -2, -1), **settings):
    for time in equity.index[list(calls)]:
        done = desk.step(time, **settings)
        assert (done.bar, done.equity) == (time.isoformat(), pytest.approx(equity[time], **EXACT))
    assert equity.nunique() > len(equity) / 3


@pytest.mark.slowest
def test_a_year_of_a_book_is_its_backtest_with_a_process_for_each_of_the_first_bars(tmp_path):
    bars = market(days=424)
    policy, equity = policy_on(bars, account=ACCOUNT | {"borrow_rate": 0.03}, **STOPS)
    policy.save(tmp_path / "policy")
    assert len(equity) > 252
    command = [sys.executable, "-X", "importtime", "-m", "rllib_masked_trading", "trade", "policy"]
    command += ["--broker", "paper", "--bars", "live.parquet", "--state", "desk", "--json"]
    for time in equity.index[:2]:
        bars[bars["timestamp"] <= time].to_parquet(tmp_path / "live.parquet")
        now = ["--now", (time + DAY).isoformat()]
        done = subprocess.run(command + now, cwd=tmp_path, capture_output=True, text=True)
        shown = json.loads(done.stdout)
        assert (shown["bar"], shown["equity"]) == (
            time.isoformat(),
            pytest.approx(equity[time], **EXACT),
        )
        assert shown["orders"]
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "sqlite3" in imported and not imported & {"ray", "torch", "fastapi"}
    follows(Desk(tmp_path / "policy", bars, tmp_path / "desk"), equity, (2, 3, 100, -1))
    report = trade_report(tmp_path / "policy", tmp_path / "desk")
    assert set(report["gap"].values()) == {0} and report["bars"] == len(equity) - 1


def test_a_second_call_changes_nothing_and_a_dry_run_stores_nothing(paper, times):
    shown = paper.step(times[0], dry_run=True)
    assert shown.orders and not paper.folder.exists()
    assert paper.step(times[0]) == shown and shown.equity == 100_000
    stored = (paper.folder / "state.sqlite").read_bytes()
    again, ahead = paper.step(times[0]), paper.step(times[3], dry_run=True)
    assert (again.bar, again.equity, again.orders) == (shown.bar, shown.equity, [])
    assert again.open_orders == shown.orders
    assert (paper.folder / "state.sqlite").read_bytes() == stored
    assert paper.step(times[3]) == ahead


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["accounts", "recurrent", "ensemble", "ranks", "context", "sized"])
def test_each_kind_of_policy(kind, tmp_path):
    bars, index = market(days=36), market(1, 36, seed=5)
    data = {
        "ranks": {"features": ["returns", {"name": "returns", "rank": True}]},
        "context": {"context": {"index": index}, "features": [{"name": "returns", "of": "index"}]},
    }.get(kind)
    account = ACCOUNT | (
        {"target_volatility": 0.2, "volatility_bars": 4} if kind == "sized" else {}
    )
    book = {"book": None} if kind in ("accounts", "ranks") else {}
    policy, equity = policy_on(bars, data=data, account=account, **book, **STOPS)
    if kind in ("recurrent", "ensemble"):
        policy = books.recurrent(policy) if kind == "recurrent" else ensemble_of(varied(policy, 2))
        manifest = policy.manifest
        settings = DataSettings(source=bars)
        dataset = prepare(settings, spec=manifest.features, periods=manifest.data.periods)
        equity = equity_of(policy, dataset)
    context = {"context": {"index": index}} if kind == "context" else {}
    follows(Desk(policy, bars, tmp_path, **context), equity)


@pytest.mark.slow
def test_names_that_come_and_go_and_have_gaps(tmp_path):
    bars = books.ragged()
    policy, dataset = books.made(bars, books.ACCOUNT | {"spread_column": "spread"}, stop_loss=0.03)
    equity = equity_of(policy, dataset)
    step = pd.Timedelta(seconds=policy.describe()["interval_seconds"])
    desk = Desk(policy, bars, tmp_path, allow_gaps=True)
    for time in equity.index[[0, 1, 2, 3, -1]]:
        assert desk.step(time, now=time + step).equity == pytest.approx(equity[time], **EXACT)


@pytest.mark.parametrize("ratio", [2, 1.01])
def test_a_feed_that_restates_its_history_makes_no_profit(paper, tested, bars, times, ratio):
    before = bars.copy()
    before[["open", "high", "low", "close"]] *= ratio
    paper.step(times[0], bars=before)
    held = paper.step(times[3], bars=before).positions
    assert held and paper.step(times[4]).equity == pytest.approx(tested[1][times[4]], **EXACT)


def test_a_small_split_that_a_column_states_is_paid_in_shares(tmp_path):
    bars = market(1, 30).assign(split_factor=1.0)
    day = bars["timestamp"].iloc[-10]
    bars.loc[bars["timestamp"] == day, "split_factor"] = 1.07
    bars.loc[bars["timestamp"] < day, ["open", "high", "low", "close"]] *= 1.07
    account = ACCOUNT | {"traded_prices": True}
    policy, equity = policy_on(bars, book=None, account=account, min_hold_bars=20)
    follows(Desk(policy, bars, tmp_path), equity, (0, -1))


def test_a_single_series_keeps_its_name_when_its_file_changes(tmp_path):
    bars = market(1).drop(columns="symbol")
    policy, equity = policy_on(bars, book=None)
    desk = Desk(policy, None, tmp_path / "desk")
    for name, time in zip(("monday", "tuesday", "wednesday"), equity.index, strict=False):
        bars.to_csv(file := tmp_path / f"{name}.csv", index=False)
        assert desk.step(time, bars=file).equity == pytest.approx(equity[time], **EXACT)
    market(1, seed=9).drop(columns="symbol").to_csv(file, index=False)
    with pytest.raises(UserError, match=r"the close of monday at .* now reads"):
        desk.step(equity.index[3], bars=file)


def test_flatten_closes_the_book_until_resume(paper, times):
    paper.step(times[0])
    held = paper.step(times[2]).positions
    closing = paper.step(times[2], flatten=True)
    signed = {o["symbol"]: o["quantity"] * (o["side"] == "sell" or -1) for o in closing.orders}
    assert held and signed == held
    flat, later = paper.step(times[3]), paper.step(times[6])
    assert not (flat.positions or flat.orders or later.orders) and later.equity == flat.equity
    assert paper.step(times[7], resume=True).orders and paper.step(times[8]).positions
    gap = trade_report(paper.folder, paper.folder)["gap"]
    assert abs(gap["decisions"]) > 20 * abs(gap["missed_fills"]) and gap["prices"] == 0


def test_a_change_of_cash_is_paid_in_once_and_is_no_return(paper, tested, times):
    paper.step(times[0])
    paper.step(times[1], cash=150_000)
    done = paper.step(times[2], cash=150_000)
    assert done.equity == pytest.approx(1.5 * tested[1][times[2]], **EXACT)
    report = trade_report(paper.folder, paper.folder)
    assert report["total_return"] == pytest.approx(tested[1][times[2]] / 100_000 - 1)


def test_a_retrained_policy_takes_over_the_positions(paper, bars, tested, times):
    paper.step(times[0])
    before = paper.step(times[3])
    paper.policy, _ = policy_on(bars, account=ACCOUNT | {"positions": [-0.1, 0, 0.1]})
    assert paper.step(times[3]).orders == []
    assert f"took over from {before.policy}" in paper.step(times[4]).notes[0]
    done = paper.step(times[5])
    closes = bars[bars["timestamp"] == times[5]].set_index("symbol")["close"]
    weights = [abs(q) * closes[s] / done.equity for s, q in done.positions.items()]
    assert weights == pytest.approx([0.1] * len(weights), abs=0.01) and weights
    paper.policy, _ = policy_on(bars, book=None)
    with pytest.raises(UserError, match="cannot take over from each other"):
        paper.step(times[6])
