"""`trade` through the vendors' libraries, judged by the mocks' own ledgers."""

import copy
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import UserError, trade
from tests.live.brokers.venues import KEY, NY, SECRET, AlpacaVenue, BinanceVenue, Refusal
from tests.policies import wired

pytestmark = pytest.mark.slow
HISTORY = [100, 101, 100, 101, 100, 101, 100, 99]


class Desk:
    """A book of two names that follows each one's last move, with stops, from day to day."""

    def __init__(self, venue, state):
        self.venue, self.state, shares = venue, state, isinstance(venue, AlpacaVenue)
        self.shares, self.names = shares, ["AAA", "BBB"] if shares else ["BTC/USDT", "ETH/USDT"]
        days = pd.bdate_range("2024-08-01", periods=20, tz=NY)
        self.days = iter(days if shares else pd.date_range("2024-08-01", periods=20, tz="UTC"))
        close = 100 + np.arange(60) % 2
        times = pd.bdate_range("2024-01-02", periods=80).drop(["2024-01-15", "2024-02-19"])[:60]
        bars = [pd.DataFrame({"timestamp": times, "symbol": s, "close": close}) for s in self.names]
        data = {"source": pd.concat(bars), "features": ["returns"], "window": 1}
        sections = {
            "data": data | {"calendar": "XNYS" if shares else "24/7"},
            "account": {"positions": [-0.3, 0, 0.3] if shares else [0, 0.3], "borrow_rate": 0},
            "rules": {"stop_loss": 0.1},
            "book": {},
        }
        scores = [[0, 9, 0], [0, 0, 0], [9, 0, 0]] if shares else [[0, 9, 0], [9, 0, 0]]
        self.policy = wired(sections, [1, -1], scores)[0]
        for price in HISTORY:
            self.open(price, 200 - price)
            self.close(price, 200 - price)

    def open(self, *prices):
        self.day, self.opens = next(self.days), self._priced(prices)
        self.venue.trade_at(self.day + pd.Timedelta(hours=9.5 * self.shares), self.opens)

    def close(self, *prices):
        closes, venue = self._priced(prices), self.venue
        venue.trade_at(self.day + pd.Timedelta(hours=15), closes)
        for name, close in closes.items():
            both = self.opens[name], close
            bar = [self.day, both[0], max(both), min(both), close, 1e6]
            venue.ledger.bars.setdefault(name, []).append(bar)
        venue.ledger.now = self.day + pd.Timedelta(hours=16 if self.shares else 24)
        if self.shares:
            venue.end_day(venue.ledger.now)

    def _priced(self, prices):
        return {name: price for name, price in zip(self.names, prices, strict=True) if price}

    def step(self, **settings):
        now = self.venue.ledger.now.isoformat()
        given = {"broker": self.venue.name, "state": self.state, "now": now, "wait": 0}
        return trade(self.policy, symbols=self.names, **given | settings)

    def evening(self, **settings):
        """A step at the close, whose book must be the broker's."""
        ledger = self.venue.ledger
        held = {name: ledger.held.get(name, 0) for name in self.names}
        equity = ledger.cash + sum(q * ledger.bars[name][-1][4] for name, q in held.items())
        done = self.step(**settings)
        assert dict.fromkeys(held, 0) | done.positions == pytest.approx(held, abs=1e-3)
        assert done.equity == pytest.approx(equity, abs=0.2)
        return done

    def day_of(self, opens, closes):
        self.open(*opens)
        self.step()
        self.close(*closes)
        return self.evening()

    def orders(self):
        return [(o.symbol, o.quantity, o.stop, o.filled) for o in self.venue.ledger.orders]


@pytest.fixture(params=[AlpacaVenue, BinanceVenue])
def desk(request, serve, tmp_path):
    return Desk(serve(request.param), tmp_path / "desk")


@pytest.mark.slowest
def test_the_book_stays_the_brokers_through_flips_partial_fills_rejections_and_stops(desk):
    venue, (first, second) = desk.venue, desk.names
    held = venue.ledger.held
    desk.evening()
    desk.day_of((99, 101), (100, 100))
    desk.day_of((100, 100), (101, 99))
    assert held[first] > 250 and held[second] < (-250 if desk.shares else 0.001)
    assert {o.symbol for o in venue.open_orders() if o.stop} == {first, *[second] * desk.shares}
    desk.day_of((101, 99), (85, 98))
    assert [o.symbol for o in venue.ledger.orders if o.stop and o.fills] == [first]

    venue.ledger.depth = 100
    desk.day_of((85, 98), (86, 99))
    desk.day_of((86, 99), (87, 100))
    assert any(0 < o.filled < abs(o.quantity) for o in venue.ledger.orders)
    venue.ledger.depth = 1e9
    no_funds = {"code": -2010, "msg": "insufficient funds", "message": "insufficient funds"}
    desk.day_of((87, 100), (88, 101))
    desk.open(88, 101)
    desk.close(87, 102)
    venue.faults.append((venue.post, Refusal(403 if desk.shares else 400, no_funds)))
    assert "insufficient funds" in " ".join(desk.evening().notes)
    desk.day_of((87, 102), (86, 103))
    desk.open(86, 103)
    desk.step(flatten=True)
    assert max(map(abs, held.values())) < 0.001 and not venue.open_orders()


def test_a_halted_name_is_not_ordered_twice(desk):
    desk.evening()
    desk.open(99, 101)
    desk.step()
    desk.close(100, 100)
    desk.venue.ledger.prices.pop(desk.names[0], None)  # just as it is to be bought
    desk.evening()
    desk.open(None, 100)
    desk.close(None, 101)
    with pytest.raises(UserError, match=desk.names[0]):
        desk.step()
    desk.evening(allow_gaps=True)
    desk.day_of((100, 101), (101, 102))
    desk.day_of((101, 102), (102, 103))
    assert 250 < desk.venue.ledger.held[desk.names[0]] < 320


def test_a_split_and_a_dividend_at_alpaca_are_no_loss_and_no_difference(serve, tmp_path):
    desk = Desk(serve(AlpacaVenue), tmp_path / "desk")
    ledger = desk.venue.ledger
    desk.evening()
    desk.day_of((99, 101), (100, 102))
    desk.day_of((100, 102), (101, 103))
    tomorrow = desk.day + pd.offsets.BDay()
    ledger.actions = [("AAA", tomorrow, 2, 0), ("BBB", tomorrow, 1, 1.5)]
    ledger.held["AAA"] *= 2
    ledger.cash += 1.5 * ledger.held["BBB"]
    for order in desk.venue.open_orders("AAA"):
        order.state = "canceled"
    desk.day_of((50.5, 101.5), (51, 102.5))
    (stop,) = desk.venue.open_orders("AAA")
    assert (stop.quantity, stop.stop) == (-ledger.held["AAA"], 45)


def test_a_lost_reply_is_looked_up_and_no_key_is_shown_or_stored(desk):
    desk.venue.faults.append((desk.venue.post, "reply lost"))
    with pytest.raises(UserError, match="failed to confirm") as raised:
        desk.step()
    desk.step()
    ids = [order.client_id for order in desk.venue.ledger.orders]
    assert ids and len(ids) == len(set(ids))
    desk.venue.faults.append(("GET", Refusal(500, {"message": f"{KEY} {SECRET}"})))
    with pytest.raises(UserError, match="the broker failed") as again:
        desk.step()
    seen = f"{raised.value} {again.value} {[path.read_bytes() for path in desk.state.iterdir()]}"
    assert KEY not in seen and SECRET not in seen


def test_an_order_that_binance_shows_late_is_not_sent_again(serve, tmp_path):
    desk = Desk(serve(BinanceVenue), tmp_path / "desk")
    desk.venue.faults.append((desk.venue.post, "reply lost"))
    with pytest.raises(UserError, match="failed to confirm"):
        desk.step()
    unknown = Refusal(400, {"code": -2013, "msg": "Order does not exist."})
    desk.venue.faults.append(("GET /api/v3/order", unknown))
    desk.step()
    assert max(desk.venue.sleeps) > 10  # its receive window
    assert [stop for _, _, stop, _ in desk.orders()].count(None) == 1


@pytest.mark.slowest
def test_a_kill_at_any_stage_doubles_and_loses_no_order(desk, tmp_path):
    venue = desk.venue
    desk.evening()
    desk.open(99, 101)
    desk.step()
    desk.close(100, 100)  # both names turn, so stops are cancelled, and exits come first
    before, saved = copy.deepcopy(venue.ledger), shutil.copytree(desk.state, tmp_path / "saved")

    def finish():
        desk.step()
        if desk.shares:  # the second half of each flip waits for the open
            venue.trade_at(venue.ledger.now + pd.Timedelta("17.5h"), dict.fromkeys(desk.names, 100))
            desk.step()
        return desk.orders()

    venue.requests.clear()
    desk.step()
    lines = [line for _, line in venue.requests]
    expected = finish()
    assert len(expected) >= len(before.orders) + 3
    # Around each request that changes something, and once in each other kind of request.
    writes = [n for n, line in enumerate(lines, 1) if not line.startswith("GET")]
    others = {*writes, *(n + 1 for n in writes), *(lines.index(line) + 1 for line in lines)}
    kills = [(n, "dropped") for n in sorted(others)] + [(n, "reply lost") for n in writes]
    for kill in kills:
        shutil.rmtree(desk.state)
        shutil.copytree(saved, desk.state)
        venue.ledger, venue.requests, (wait, go) = copy.deepcopy(before), [], os.pipe()
        if not (child := os.fork()):
            try:
                os.read(wait, 1)
                desk.step()
            finally:
                os._exit(1)
        venue.victim, venue.kill_at = child, kill
        os.write(go, b".")
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        venue.kill_at = None
        os.close(wait), os.close(go)
        assert finish() == expected, (kill, lines[kill[0] - 1])
