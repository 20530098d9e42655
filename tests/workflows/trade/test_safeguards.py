"""Each refusal sends nothing, and names what settles it."""

import itertools
import json
import sys

import pandas as pd
import pytest

from rllib_masked_trading import UserError, cli, trade_report
from rllib_masked_trading.workflows.trade import command
from tests.workflows.trade.desk import DAY, Desk, at, market, policy_on, trade_days


def without(bars, time, symbols="ABC"):
    return bars[(bars["timestamp"] != time) | ~bars["symbol"].isin([*symbols])]


def test_no_order_is_sent_on_a_stale_or_missing_bar(desk, exchange, bars, times):
    list(trade_days(desk, exchange, bars, times[:2]))
    exchange.open_bar(at(bars, times[2]))
    sent = len(exchange.orders)
    for settings, message in [
        ({"bars": bars[bars["timestamp"] < times[3]]}, "is stale: another should have closed"),
        ({"now": times[3] + 1.5 * DAY, "max_bar_age": "1h"}, "it closed 12h ago"),
        ({"bars": without(bars, times[2])}, "a bar is missing between .*--allow-gaps"),
        ({"bars": without(bars, times[3], "B")}, "is missing for .?B.*--allow-gaps"),
        ({"bars": bars[bars["symbol"] != "C"]}, "C"),
        ({"bars": bars[bars["timestamp"] > times[1]]}, "lack that of"),
        ({"now": times[0] + DAY}, "the state was last updated at"),
        ({"now": "soon"}, "--now"),
    ]:
        with pytest.raises(UserError, match=message):
            desk.step(times[3], **settings)
    assert len(exchange.orders) == sent
    done = desk.step(times[3], bars=without(bars, times[3], "B"), allow_gaps=True)
    assert done.booked and "B" not in [order["symbol"] for order in done.orders]
    assert desk.step(times[4]).booked == 1  # with the bar that came late


@pytest.mark.slow
def test_without_a_calendar_only_a_holiday_that_comes_each_year_may_lack_its_bar(tmp_path):
    """The policy's data has July 4 of 2024 and 2025. In 2026 that is a Saturday."""
    bars = market(1, 680)
    days = bars["timestamp"].dt.strftime("%Y-%m-%d")
    bars = bars[~days.isin(["2024-07-04", "2025-07-04", "2026-06-19", "2026-07-03", "2026-07-15"])]
    policy, _ = policy_on(bars[bars["timestamp"] < "2026"], book=None)
    named = {"data.calendar": "XNYS", "data.off_calendar": "keep"}
    calendar = {"overrides": named, "session_close": "21:00"}
    states = itertools.count()

    def cross(before, after, **settings):
        desk = Desk(policy, bars, tmp_path / str(next(states)), **settings)
        desk.step(pd.Timestamp(before, tz="UTC"))
        return desk.step(pd.Timestamp(after, tz="UTC")).booked

    with pytest.raises(UserError, match=r"a bar is missing .*--allow-gaps.*data\.calendar"):
        cross("2026-07-14", "2026-07-16")
    assert cross("2026-07-14", "2026-07-16", allow_gaps=True) == 1
    assert cross("2026-07-02", "2026-07-06") == 1
    assert cross("2026-06-18", "2026-06-22", **calendar) == 1  # a holiday that is new
    with pytest.raises(UserError, match="a bar is missing"):
        cross("2026-07-14", "2026-07-16", **calendar)


def test_a_market_that_never_shuts_has_no_weekend(tmp_path):
    bars = market(1).assign(timestamp=pd.date_range("2024-01-01", periods=60, tz="UTC"))
    policy, friday = policy_on(bars, book=None)[0], pd.Timestamp("2024-02-16", tz="UTC")
    desk = Desk(policy, bars[bars["timestamp"].dt.day_of_week < 5], tmp_path)
    desk.step(friday, bars=bars)
    with pytest.raises(UserError, match="a bar is missing"):
        desk.step(friday + 3 * DAY)


def test_an_open_bar_is_not_traded_and_a_weekend_is_not_stale(paper, times):
    friday = next(time for time in times if time.day_of_week == 4)
    assert paper.step(friday, now=friday + 0.9 * DAY).bar == (friday - DAY).isoformat()
    assert paper.step(friday, now=friday + 0.9 * DAY, session_close="21:00").booked == 1
    assert paper.step(friday, now=friday + 3.9 * DAY).bar == friday.isoformat()


@pytest.mark.parametrize("day", [1, 2], ids=["within a bar", "at a new bar"])
def test_a_position_that_differs_stops_trading_until_it_is_accepted(
    desk, exchange, bars, times, day
):
    list(trade_days(desk, exchange, bars, times[:2]))
    exchange.open_bar(at(bars, times[2]))
    symbol, sent = max(exchange.held, key=lambda s: abs(exchange.held[s])), len(exchange.orders)
    exchange.held |= {symbol: 0, "GOLD": 3}
    with pytest.raises(UserError, match=f"position in {symbol} differs.*--accept-positions"):
        desk.step(times[day])
    assert len(exchange.orders) == sent
    assert desk.step(times[day], accept_positions=True).outside == {"GOLD": 3}
    assert symbol not in desk.step(times[2]).positions and exchange.held["GOLD"] == 3


def test_real_money_needs_live_cash_the_clock_and_a_state_of_its_own(desk, exchange, times):
    exchange.real_money, exchange.cash = True, lambda: 5000
    for settings, message in [
        ({}, "needs --live"),
        ({"live": True}, "--now would trade real money"),
        ({"live": True, "now": None}, "as --cash"),
        ({"live": True, "now": None, "cash": 6000}, "the broker has 5,000.00"),
        ({"live": True, "now": None, "cash": 5000}, "is stale"),
    ]:
        with pytest.raises(UserError, match=message):
            desk.step(times[0], **settings)
    desk.step(times[0], broker="paper")
    with pytest.raises(UserError, match="trades through paper"):
        desk.step(times[0], live=True, now=None)
    assert exchange.orders == []


@pytest.mark.parametrize("cap", ["max_order", "max_turnover"])
def test_a_cap_holds_back_entries_and_never_an_exit(desk, exchange, bars, times, cap):
    with pytest.raises(UserError, match=f"--{cap.replace('_', '-')}"):
        desk.step(times[0], **{cap: 30_000 if cap == "max_turnover" else 20_000})
    assert len(exchange.orders) == (cap == "max_turnover")
    assert desk.step(times[0]).orders
    exchange.open_bar(at(bars, times[1]))
    assert all(
        o["reason"] == "flatten" for o in desk.step(times[1], flatten=True, **{cap: 1}).orders
    )
    exchange.open_bar(at(bars, times[2]))
    assert not any(exchange.held.values())


def test_a_dry_run_sends_and_cancels_nothing_and_shows_what_then_goes(desk, exchange, times):
    desk.step(times[0])
    ledger = exchange.file.read_bytes()
    shown = desk.step(times[1], dry_run=True)
    assert exchange.file.read_bytes() == ledger
    sent = desk.step(times[1]).orders
    assert sent and sent == shown.orders[: len(sent)]


def test_keys_reach_no_file_and_no_message(desk, exchange, times, monkeypatch):
    from rllib_masked_trading.live.brokers.interface import RejectedError

    monkeypatch.setenv("VENUE_API_SECRET", secret := "hunter2-hunter2")
    errors = iter([RejectedError, ConnectionError])

    def send(ticket):
        raise next(errors)(f"bad signature\nfor {secret}")

    exchange.send = send
    with pytest.raises(UserError, match=r"ConnectionError: bad signature for \*\*\*") as caught:
        desk.step(times[0])
    assert caught.value.__suppress_context__
    stored = (desk.folder / "state.sqlite").read_bytes()
    assert b"bad signature" in stored and secret.encode() not in stored


def test_follow_sleeps_until_each_close_and_waits_for_a_late_bar(
    paper, tested, bars, times, tmp_path, monkeypatch
):
    file, start, slept = tmp_path / "live.parquet", times[0] + DAY, [0.0]

    def sleep(seconds):  # the feed has each bar ten seconds after its close
        slept[0] += seconds
        bars[bars["timestamp"] + DAY <= start + pd.Timedelta(seconds=slept[0] - 10)].to_parquet(
            file
        )

    bars[bars["timestamp"] <= times[0]].to_parquet(file)
    monkeypatch.setattr(command, "LONGEST_SLEEP", 1e9)
    monkeypatch.setattr(
        command, "time", type("Clock", (), {"sleep": sleep, "monotonic": lambda: slept[0]})
    )
    steps = command.follow(paper.policy, **paper.settings | {"bars": file, "now": start})
    seen = list(
        itertools.takewhile(lambda done: getattr(done, "bar", "") < times[3].isoformat(), steps)
    )
    booked = [done.equity for done in seen if not isinstance(done, UserError) and done.booked]
    assert booked == pytest.approx(list(tested[1][:3]), rel=1e-9)
    assert 0 < sum("stale" in str(done) for done in seen) < len(seen) < 25


@pytest.mark.slow
def test_the_command_reports_and_flags_what_the_test_period_made_unlikely(
    paper, tested, bars, times, tmp_path, monkeypatch, capsys
):
    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["", "trade", str(run_folder), "--state", str(paper.folder), *arguments]
        )
        monkeypatch.setattr(cli, "prepare_process", lambda: None)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    paper.policy.save((run_folder := tmp_path / "run") / "policy")
    (test := run_folder / "test").mkdir()  # as much of a backtest as the report reads
    (test / "summary.json").write_text('{"format_version": 1, "held_out": true, "book": {}}')
    tested[1].rename("equity").rename_axis("timestamp").reset_index().to_parquet(
        test / "book.parquet"
    )
    code, out, error = run("--broker", "paper")
    assert (code, out, error) == (2, "", "error: give the latest bars with --bars\n")
    paper.step(times[0])
    held = paper.step(times[4]).positions
    assert not [f for f in trade_report(run_folder, paper.folder)["flags"] if "test period" in f]

    shocked, prices = bars.copy(), ["open", "high", "low", "close"]
    for symbol, quantity in held.items():
        rows = (bars["symbol"] == symbol) & (bars["timestamp"] > times[4])
        shocked.loc[rows, prices] *= 0.84 if quantity > 0 else 1.16
    paper.step(times[5], bars=shocked)
    flags = json.loads(run("--report", "--json")[1])["flags"]
    assert all(
        any(word in flag for flag in flags) for word in ("return", "drawdown", "feature returns")
    )
    assert "Different decisions" in run("--report")[1]
    assert "The feature returns was out of range" in (paper.folder / "report.html").read_text()
