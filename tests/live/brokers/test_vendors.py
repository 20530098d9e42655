"""alpaca-py and ccxt as they are installed, against mocks of the vendors' servers."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.live.brokers.interface import RejectedError, Setup, Ticket
from rllib_masked_trading.live.brokers.kinds import open_broker
from rllib_masked_trading.workflows.download import download
from tests.live.brokers.venues import NY, AlpacaVenue, BinanceVenue, KrakenVenue, Order, Refusal

pytestmark = pytest.mark.slow
DAY, THEN = timedelta(days=1), datetime(2024, 6, 1, tzinfo=UTC)
SYMBOLS = {AlpacaVenue: "IBM", BinanceVenue: "BTC/USDT", KrakenVenue: "BTC/USDT"}
every_venue = pytest.mark.parametrize("kind", SYMBOLS)


def rows(times, first=100.0):
    return [
        [t, first + i, first + i + 2, first + i - 1, first + i + 1, 10] for i, t in enumerate(times)
    ]


def opened(serve, kind, interval=DAY, live=False):
    venue, symbol = serve(kind), SYMBOLS[kind]
    venue.ledger.bars[symbol], venue.ledger.prices = rows([pd.Timestamp(THEN)]), {symbol: 100.0}
    broker = open_broker(venue.name, Setup(interval, live, symbols=(symbol,)))

    def ticket(quantity, **rest):
        client_id = f"mt{len(venue.ledger.orders):x<18}"
        return Ticket(client_id, symbol, quantity, THEN, reduces=quantity < 0, **rest)

    return venue, broker, ticket


@every_venue
def test_an_order_and_a_stop_agree_with_the_brokers_ledger(serve, kind):
    venue, broker, ticket = opened(serve, kind)
    buy = ticket(10)
    assert broker.status(buy) is None
    broker.send(buy)
    status, held = broker.status(buy), venue.ledger.held
    assert (status.state, status.price) == ("filled", 100)
    assert status.filled == pytest.approx(held[buy.symbol]) and status.time >= THEN
    assert 100_000 - status.filled * status.price - status.fee == pytest.approx(venue.ledger.cash)
    assert broker.cash() == pytest.approx(venue.ledger.cash)

    broker.send(stop := ticket(-9, stop_price=90.123456))
    assert broker.status(stop).state == "open" and venue.ledger.orders[-1].stop in (90.12, 90.1)
    assert broker.positions() == pytest.approx(held)  # with those that the stop holds
    with pytest.raises(RejectedError, match=r"(?i)insufficient"):
        broker.send(ticket(-9))
    broker.cancel(stop)
    broker.cancel(stop)
    broker.cancel(buy)
    assert (broker.status(stop).state, broker.status(stop).filled) == ("cancelled", 0)

    venue.ledger.depth, cash = 4, venue.ledger.cash
    broker.send(sale := ticket(-9))
    status = broker.status(sale)
    assert status.filled == -4
    assert status.state == ("cancelled" if kind is BinanceVenue else "open")
    assert 400 - status.fee == pytest.approx(venue.ledger.cash - cash)


@pytest.mark.slowest
@every_venue
@pytest.mark.parametrize(
    "fault",
    [
        "reply lost",
        "hangs",
        (504, {"code": -1007, "msg": "Timeout waiting for response from backend server."}),
        (500, {"code": -2010, "msg": "An error that sounds final."}),
    ],
)
def test_an_order_with_no_sound_reply_is_neither_repeated_nor_called_rejected(
    serve, kind, fault, monkeypatch
):
    if fault == "hangs":
        monkeypatch.setattr(
            f"rllib_masked_trading.live.brokers.{kind.name.split(':')[0]}.TIMEOUT", 1
        )
    venue, broker, ticket = opened(serve, kind)
    venue.faults.append((venue.post, fault))
    with pytest.raises(Exception, match=r".") as raised:
        broker.send(buy := ticket(10))
    assert not isinstance(raised.value, RejectedError | AssertionError)
    assert [line for _, line in venue.requests].count(venue.post) == 1
    assert broker.status(buy).state == "filled"


@every_venue
def test_a_failed_lookup_is_not_taken_for_no_order(serve, kind):
    venue, broker, ticket = opened(serve, kind)
    broker.send(buy := ticket(10))
    for status in (404, 500):
        venue.faults.append(("rder", Refusal(status, {"message": "from a proxy"})))
        with pytest.raises(Exception, match="from a proxy"):
            broker.status(buy)


@every_venue
def test_a_rate_limit_is_waited_out_and_a_ban_is_not(serve, kind):
    venue, broker, ticket = opened(serve, kind)
    body = {"code": -1003, "msg": "Too many requests"}
    venue.faults += [(venue.post, Refusal(429, body, {"Retry-After": "7"}))] * 2
    broker.send(ticket(10))
    assert venue.sleeps.count(7) == 2 and len(venue.ledger.orders) == 1
    venue.faults += [(venue.post, Refusal(429, body, {"Retry-After": "3600"}))]
    with pytest.raises(Exception, match="Too many") as raised:
        broker.send(ticket(10))
    assert not isinstance(raised.value, RejectedError) and 3600 not in venue.sleeps


@pytest.mark.parametrize(
    ("kind", "live", "host", "real_money"),
    [
        (AlpacaVenue, False, "paper-api.alpaca.markets", False),
        (AlpacaVenue, True, "api.alpaca.markets", True),
        (BinanceVenue, False, "testnet.binance.vision", False),
        (BinanceVenue, True, "api.binance.com", True),
        (KrakenVenue, False, "api.kraken.com", True),
    ],
)
def test_real_money_is_known_by_where_the_orders_go(serve, kind, live, host, real_money):
    venue, broker, ticket = opened(serve, kind, live=live)
    broker.send(ticket(1))
    assert ({own for own, _ in venue.requests}, broker.real_money) == ({host}, real_money)


def test_an_address_in_the_environment_cannot_pass_real_money_for_paper(serve, monkeypatch):
    monkeypatch.setenv("APCA_API_BASE_URL", "https://api.alpaca.markets/v2")
    assert opened(serve, AlpacaVenue)[1].real_money


@every_venue
def test_missing_or_wrong_keys_are_named_and_not_shown(serve, kind, monkeypatch):
    venue, name = serve(kind), next(iter(kind.keys))
    venue.ledger.bars[SYMBOLS[kind]] = []
    for key, why in (("", name), ("wrong-key\n", "a space"), ("wrong-key", "keys of its own")):
        monkeypatch.setenv(name, key)
        with pytest.raises(UserError, match=why) as raised:
            open_broker(venue.name, Setup(DAY, symbols=(SYMBOLS[kind],))).cash()
        assert "wrong-key" not in str(raised.value)


def test_alpaca_follows_a_stop_that_it_has_replaced(serve):
    venue, broker, ticket = opened(serve, AlpacaVenue)
    venue.ledger.held["IBM"] = 10
    broker.send(stop := ticket(-10, stop_price=90))
    first, second = venue.ledger.orders[0], Order("theirs", "IBM", -10, 89.5, venue.new_id())
    first.state, first.replaced_by = "replaced", second.id
    venue.ledger.orders.append(second)
    assert broker.status(stop).state == "open"
    venue.trade_at(venue.ledger.now, {"IBM": 89.0})
    assert (broker.status(stop).state, broker.status(stop).filled) == ("filled", -10)


def test_a_spot_exchange_rounds_never_shorts_and_waits_for_the_fees(serve):
    venue, broker, ticket = opened(serve, BinanceVenue)
    sizes = [broker.tradable("BTC/USDT", q, 100) for q in (-1.23456, 0.1 + 0.7, 0.049, 1e-9)]
    assert sizes == [-1.234, 0.8, 0, 0]
    with pytest.raises(RejectedError, match="cannot go short"):
        broker.send(Ticket("mt1", "BTC/USDT", -1, THEN))
    broker.send(buy := ticket(1))
    venue.trades_lag = True
    assert (broker.status(buy).state, broker.status(buy).filled) == ("open", 0)
    with pytest.raises(UserError, match="no spot market 'BTC-USD'"):
        broker.tradable("BTC-USD", 1, 1)


def test_no_order_leaves_without_its_client_id(serve, monkeypatch):
    venue, broker, ticket = opened(serve, BinanceVenue)
    create = broker._private.create_order
    monkeypatch.setattr(broker._private, "create_order", lambda *given: create(*given[:-1]))
    with pytest.raises(RejectedError, match="passes no client id"):
        broker.send(ticket(1))
    assert not venue.ledger.orders
    with pytest.raises(UserError, match="takes no orders"):
        open_broker("ccxt:coinbase", Setup(DAY, symbols=("BTC/USD",))).cash()


def test_alpacas_hours_run_from_the_open_to_the_bell(serve):
    venue, broker, _ = opened(serve, AlpacaVenue, timedelta(hours=1))
    times = pd.date_range("2024-11-29 08:00", "2024-11-29 16:30", freq="30min", tz=NY)
    venue.ledger.bars["IBM"], venue.page = rows(times), 5
    bars = broker.bars(["IBM", "NONE"], times[0], times[-1])
    assert venue.timeframe == "30Min"
    starts = bars["timestamp"].dt.tz_convert(NY).dt.strftime("%H:%M")
    assert list(starts) == ["09:30", "10:30", "11:30", "12:30"]
    assert bars.iloc[0, 2:].tolist() == [103, 106, 102, 105, 20, 105]
    assert bars.iloc[-1, 2:].tolist() == [109, 111, 108, 110, 10, 110]
    assert len(broker.bars(["IBM"], times[0], times[6])) == 1  # at 11:00 the second is open
    assert broker.bars(["NONE"], times[0], times[-1]).empty


def test_a_download_is_extended_through_a_split_as_if_it_were_got_at_once(serve, tmp_path):
    venue, days = serve(AlpacaVenue), pd.bdate_range("2024-06-03", "2024-06-14", tz=NY)
    whole = rows(days[:7]) + [[t, *(x / 2 for x in r)] for t, *r in rows(days[7:], 107)]
    venue.page, venue.free_plan, out = 4, True, tmp_path / "bars.parquet"
    venue.ledger.bars = {"IBM": whole[:5], "NEW": rows(days[8:])}
    venue.ledger.actions = [("IBM", days[7], 2, 0)]
    venue.faults.append(("bars", Refusal(429, {"message": "too many requests."})))
    assert download(["IBM"], out=out, broker="alpaca", start="2024-06-05").bars == 3
    venue.ledger.bars["IBM"] = whole
    done = download(["NEW"], out=out, start="2024-06-01")
    assert (done.bars, done.added) == (12, 9) and "NEW begins on 2024-06-13" in done.notes[0]
    download(["IBM", "NEW"], out=tmp_path / "once.parquet", broker="alpaca", start="2024-06-01")
    pd.testing.assert_frame_equal(pd.read_parquet(out), pd.read_parquet(tmp_path / "once.parquet"))
    ibm = load_bars(out, symbols=["IBM"], calendar="XNYS")
    assert list(ibm["timestamp"]) == list(days.tz_localize(None).tz_localize("UTC"))
    assert ibm["close"].tolist() == pytest.approx([(101 + i) / 2 for i in range(10)])

    before = out.read_bytes()
    whole[-1][4] *= 1.1
    (tmp_path / "mine.parquet").write_bytes(b"mine")
    for keywords, why in (
        ({}, "would not join"),
        ({"interval": "1h"}, "has the interval 1d"),
        ({"broker": "ccxt:binance"}, "has the broker alpaca"),
        ({"symbols": ["TYPO"]}, "no bars of TYPO"),
        ({"start": "June"}, "written like 2024-01-31"),
        ({"out": tmp_path / "mine.parquet"}, "was not written by download"),
        ({"out": tmp_path / "new.parquet"}, "needs its symbols"),
    ):
        with pytest.raises(UserError, match=why):
            download(**{"out": out} | keywords)
    assert out.read_bytes() == before


@pytest.mark.parametrize("kind", [BinanceVenue, KrakenVenue])
def test_a_coins_history_comes_in_pages_from_the_real_market_with_no_keys(
    serve, kind, tmp_path, monkeypatch
):
    venue, out = serve(kind), tmp_path / "bars.parquet"
    for name in venue.keys:
        monkeypatch.delenv(name)
    days = pd.date_range(end=pd.Timestamp.now("UTC").floor("D"), periods=1500)
    days = days.delete(range(1200, 1210))  # a halt
    venue.ledger.bars["BTC/USDT"] = rows(days)
    limited = (
        Refusal(429, {})
        if kind is BinanceVenue
        else Refusal(200, {"error": ["EAPI:Rate limit exceeded"]})
    )
    venue.faults.append(("klines" if kind is BinanceVenue else "OHLC", limited))
    done = download(["BTC/USDT"], out=out, broker=venue.name, start=days[0])
    served = days if kind is BinanceVenue else days[-720:]
    assert list(load_bars(out)["timestamp"]) == list(served[:-1])  # today's is still open
    assert bool(done.notes) == (kind is KrakenVenue)
    assert not any("testnet" in host for host, _ in venue.requests)
    assert download(out=out).added == 0
