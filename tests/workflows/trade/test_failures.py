"""Nothing is ordered twice or lost, wherever a step ends."""

import itertools
import os
import resource
import shutil
import signal
import sqlite3
from contextlib import suppress

import pytest

from rllib_masked_trading import UserError
from rllib_masked_trading.workflows.trade import journal
from tests.workflows.trade.desk import Desk, Exchange, at, policy_on, trade_days


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def time_out():
    raise TimeoutError("no answer")


def fill_the_disk():
    """For the state alone: the exchange's file is smaller than a page of SQLite's journal."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def outcome(exchange, done):
    orders = [(t.client_id, t.quantity, t.stop_price, s.state) for t, s in exchange.orders]
    return orders, exchange.held, done.equity, done.open_orders


def in_a_child(function):
    """Whether it ran to its end. An error that the command would not print as one line fails."""
    if not (child := os.fork()):
        signal.alarm(60)
        status = 2
        with suppress(BaseException):
            try:
                function()
                status = 0
            except (UserError, OSError) as error:
                status = 1 + ("\n" in str(error))
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL)
    return status == 0


@pytest.mark.slowest
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", [kill, time_out, fill_the_disk])
def test_a_step_that_fails_at_any_point_is_finished_by_the_next(fault, bars, tmp_path, monkeypatch):
    """The step books a fill, cancels a stop, flips a position, and rests a new stop."""
    bars = bars[bars["symbol"] == "A"]
    policy, equity = policy_on(bars, book=None, stop_loss=0.3)
    exchange, times = Exchange(tmp_path / "ledger", stops=True), list(equity.index)
    desk = Desk(policy, bars, tmp_path / "desk", exchange)
    for day in itertools.count(1):
        exchange.instant = at(bars, times[day])
        desk.step(times[day - 1])
        if sum(not o["stop_price"] for o in desk.step(times[day], dry_run=True).orders) == 2:
            break
    exchange.instant, ledger = at(bars, times[day + 1]), exchange.file.read_bytes()
    shutil.copytree(desk.folder, tmp_path / "before")
    desk.step(times[day])
    expected = outcome(exchange, desk.step(times[day]))
    assert [state for *_, state in expected[0][-4:]] == ["cancelled", "filled", "filled", "open"]

    def failing_at(point):
        events, connect = itertools.count(), sqlite3.connect

        def watched(*arguments, **options):
            connection = connect(*arguments, **options)
            writes = ("UPDATE", "INSERT", "REPLACE", "COMMIT")
            connection.set_trace_callback(lambda sql: sql.startswith(writes) and exchange.hook(sql))
            return connection

        exchange.hook = lambda event: next(events) == point and fault()
        if fault is not time_out:
            monkeypatch.setattr(journal.sqlite3, "connect", watched)
        desk.step(times[day])

    for point in itertools.count():
        shutil.rmtree(desk.folder)
        shutil.copytree(tmp_path / "before", desk.folder)
        exchange.file.write_bytes(ledger)
        exchange.load()
        finished = in_a_child(lambda point=point: failing_at(point))
        exchange.load()
        assert outcome(exchange, desk.step(times[day])) == expected, point
        if finished:
            break
    assert point > 12


def test_a_state_that_was_lost_finds_the_orders_that_it_had_sent(desk, exchange, times):
    sent = desk.step(times[0]).orders
    shutil.rmtree(desk.folder)
    assert desk.step(times[0]).orders == [] and len(exchange.orders) == len(sent) > 0


def test_two_calls_at_once_cannot_both_trade(desk, exchange, times):
    def meanwhile(event):
        with pytest.raises(UserError, match="another call is trading"):
            desk.step(times[0])
        seen.append(event)

    exchange.hook, seen = meanwhile, []
    assert len(desk.step(times[0]).orders) == len(exchange.orders) == seen.count("after send") > 0


def test_an_order_that_fills_while_it_is_being_cancelled_is_booked(desk, exchange, bars, times):
    desk.step(times[0])
    exchange.hook = lambda event: event == "before cancel" and exchange.open_bar(at(bars, times[1]))
    done = desk.step(times[1])
    assert done.positions == exchange.held != {}


def test_flatten_needs_neither_bars_nor_a_policy(desk, exchange, bars, times):
    list(trade_days(desk, exchange, bars, times[:3]))
    assert any(exchange.held.values())
    desk.policy, exchange.instant = desk.folder / "gone", at(bars, times[3])
    assert "no more bars were booked" in desk.step(times[9], flatten=True).notes[0]
    assert desk.step(times[9], flatten=True).orders == []
    assert not any(exchange.held.values())
    assert all(status.state != "open" for _, status in exchange.orders)
