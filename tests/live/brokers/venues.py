"""Mock brokers over real HTTP, which keep ledgers of their own and import nothing of ours.

They follow Alpaca's Trading and Market Data APIs, Binance's spot REST API and Kraken's.
"""

import hashlib
import hmac
import json
import os
import signal
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pandas as pd

KEY, SECRET = "the-key-0123456789", "dGhlLXNlY3JldC0wMTIzNDU2Nzg5"
NY = "America/New_York"


class Refusal(Exception):
    """Its arguments are the status, the body and perhaps headers."""


@dataclass
class Order:
    client_id: str
    symbol: str
    quantity: float  # signed
    stop: float | None
    id: str
    state: str = "open"
    fills: list = field(default_factory=list)  # of (unsigned quantity, price, time)
    replaced_by: str | None = None

    @property
    def filled(self):
        return sum(fill[0] for fill in self.fills)

    @property
    def cost(self):
        return sum(fill[0] * fill[1] for fill in self.fills)


@dataclass
class Ledger:
    now: pd.Timestamp
    cash: float = 100_000.0
    held: dict = field(default_factory=dict)
    orders: list = field(default_factory=list)
    bars: dict = field(default_factory=dict)  # by symbol, lists of [time, o, h, l, c, v]
    prices: dict = field(default_factory=dict)  # of the symbols that can trade now
    depth: float = float("inf")  # the most that one order gets in a day
    actions: list = field(default_factory=list)  # of (symbol, ex-date, split, dividend)


class Venue:
    """`faults` are (part of "METHOD path", what then happens), and each is met once."""

    page = 1000

    def __init__(self):
        self.ledger = Ledger(pd.Timestamp("2024-06-01", tz="UTC"))
        self.requests, self.faults, self.victim, self.kill_at = [], [], None, None
        self.server = _Server(("127.0.0.1", 0), _Handler)
        self.server.venue, self.server.unanswered = self, []
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()
        for connection in self.server.unanswered:
            connection.close()

    def place(self, client_id, symbol, quantity, stop):
        order = Order(client_id, symbol, quantity, stop, self.new_id())
        self.ledger.orders.append(order)
        self.match()
        return order

    def new_id(self):
        return str(len(self.ledger.orders) + 1)

    def open_orders(self, symbol=None):
        return [o for o in self.ledger.orders if o.state == "open" and symbol in (None, o.symbol)]

    def match(self):
        book = self.ledger
        for order in self.open_orders():
            price, side = book.prices.get(order.symbol), 1 if order.quantity > 0 else -1
            size = min(abs(order.quantity), book.depth) - order.filled
            if price and size > 0 and (order.stop is None or side * (price - order.stop) >= 0):
                order.fills.append((size, price, book.now))
                coins, cash = self.fee(side, size, price)
                book.held[order.symbol] = book.held.get(order.symbol, 0) + side * size - coins
                book.cash -= side * size * price + cash
                order.state = "filled" if order.filled >= abs(order.quantity) else self.unfilled

    def fee(self, side, size, price):
        return 0, 0

    def trade_at(self, now, prices):
        self.ledger.now, self.ledger.prices = now, prices
        self.match()

    def free(self, symbol):
        """What is held, less what open orders hold of it."""
        held = self.ledger.held.get(symbol, 0)
        against = (o for o in self.open_orders(symbol) if o.quantity * held < 0)
        return abs(held) - sum(abs(o.quantity) - o.filled for o in against)

    def find(self, **fields):
        orders = reversed(self.ledger.orders)
        return next((o for o in orders if all(getattr(o, k) == v for k, v in fields.items())), None)


class _Server(HTTPServer):
    def shutdown_request(self, request):
        if request not in self.unanswered:
            super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        venue, url = self.server.venue, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        given = json.loads(body) if body.startswith("{") else dict(parse_qsl(body))
        line = f"{self.command} {url.path}"
        venue.requests.append((self.headers["X-Host"], line))
        fault = next((fault for fault in venue.faults if fault[0] in line), None)
        what = fault and venue.faults.pop(venue.faults.index(fault))[1]
        if venue.kill_at and venue.kill_at[0] == len(venue.requests):
            os.kill(venue.victim, signal.SIGKILL)
            what = venue.kill_at[1]
        if what == "dropped":
            return
        try:
            if isinstance(what, Refusal):
                raise what
            venue.check_keys(self.headers, url.query or body, line)
            reply = 200, venue.answer(line, dict(parse_qsl(url.query)) | given)
        except Refusal as refusal:
            reply = refusal.args
        if what == "hangs":
            self.server.unanswered.append(self.connection)
        if what in ("reply lost", "hangs"):
            return
        status, content, *headers = what if isinstance(what, tuple) else reply  # it was acted on
        self.send_response(status if content is not None else 204)
        for header in (headers or [{}])[0].items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if content is None else json.dumps(content).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class AlpacaVenue(Venue):
    name, unfilled, post = "alpaca", "open", "POST /v2/orders"
    keys = {"APCA_API_KEY_ID": KEY, "APCA_API_SECRET_KEY": SECRET}  # noqa: RUF012
    free_plan = False

    def new_id(self):
        return str(uuid.UUID(int=len(self.ledger.orders) + 1))

    def check_keys(self, headers, signed, line):
        if (headers["APCA-API-KEY-ID"], headers["APCA-API-SECRET-KEY"]) != (KEY, SECRET):
            raise Refusal(401, {"message": "unauthorized."})

    def end_day(self, now):
        self.ledger.now, self.ledger.prices = now, {}
        for order in self.open_orders():
            order.state = "expired" if order.stop is None else "open"

    def answer(self, line, given):
        book = self.ledger
        match line.split("/"):
            case ["GET ", "v2", "account"]:
                return {"cash": str(book.cash), "status": "ACTIVE"}
            case ["GET ", "v2", "positions"]:
                held = [(s, q, "long" if q > 0 else "short") for s, q in book.held.items() if q]
                return [{"symbol": s, "qty": f"{q:g}", "side": side} for s, q, side in held]
            case ["POST ", "v2", "orders"]:
                return self.shown(self.submit(given))
            case ["GET ", "v2", "orders:by_client_order_id"]:
                return self.shown(self.find(client_id=given["client_order_id"]))
            case ["GET ", "v2", "orders", number]:
                return self.shown(self.find(id=number))
            case ["DELETE ", "v2", "orders", number]:
                if (order := self.find(id=number)).state != "open":
                    raise Refusal(422, {"code": 42210000, "message": "order is not cancelable"})
                order.state = "canceled"
                return None
            case ["GET ", "v2", "stocks", "bars"]:
                return self.paged("bars", self.bars(given), given)
            case ["GET ", "v1", "corporate-actions"]:
                return self.paged("corporate_actions", self.actions(given), given)
        raise Refusal(404, {"message": "Not Found"})

    def submit(self, given):
        def refuse(status, code, message):
            raise Refusal(status, {"code": code, "message": message})

        symbol, size, stop = given["symbol"], float(given["qty"]), given.get("stop_price")
        quantity, held = size if given["side"] == "buy" else -size, self.ledger.held.get(symbol, 0)
        if self.find(client_id=given["client_order_id"]):
            refuse(422, 40010001, "client_order_id must be unique")
        if symbol not in self.ledger.bars:
            refuse(422, 42210000, f'asset "{symbol}" not found')
        if size % 1 and (quantity + held < 0 or given["time_in_force"] != "day"):
            refuse(422, 42210000, "fractional orders must be DAY orders, and cannot be sold short")
        if stop and round(stop, 2 if stop >= 1 else 4) != stop:
            refuse(422, 42210000, "sub-penny increment does not fulfill minimum pricing criteria")
        if any(order.quantity * quantity < 0 for order in self.open_orders(symbol)):
            refuse(403, 40310000, "potential wash trade detected. use complex orders")
        if quantity * held < 0 and size > self.free(symbol):
            refuse(403, 40310000, "insufficient qty available for order")
        if quantity * held >= 0 and size * self.ledger.bars[symbol][-1][4] > 2 * self.ledger.cash:
            refuse(403, 40310000, "insufficient buying power")
        return self.place(given["client_order_id"], symbol, quantity, stop)

    def shown(self, order):
        if not order:
            raise Refusal(404, {"code": 40410000, "message": "order not found"})
        state = {"open": "partially_filled" if order.fills else "accepted"}.get(order.state)
        time = (order.fills[-1][2] if order.fills else self.ledger.now).tz_convert("UTC")
        time = f"{time:%Y-%m-%dT%H:%M:%S}.000000123Z"
        return {
            **{"id": order.id, "client_order_id": order.client_id, "symbol": order.symbol},
            **{"qty": f"{abs(order.quantity):g}", "filled_qty": f"{order.filled:g}"},
            "filled_avg_price": str(order.cost / order.filled) if order.fills else None,
            **{"filled_at": time if order.state == "filled" else None, "updated_at": time},
            **{"status": state or order.state, "replaced_by": order.replaced_by},
            "time_in_force": "day" if order.stop is None else "gtc",
        }

    def bars(self, given):
        start, end = pd.Timestamp(given["start"]), pd.Timestamp(given["end"])
        recent = end > pd.Timestamp.now("UTC") - pd.Timedelta("15min")
        if self.free_plan and recent and given["feed"] == "sip":
            raise Refusal(403, {"message": "subscription does not permit querying recent SIP data"})
        self.timeframe = given["timeframe"]
        for symbol in sorted(given["symbols"].split(",")):
            rows = self.ledger.bars.get(symbol, ())
            for time, *prices, volume in (row for row in rows if start <= row[0] <= end):
                factor = 1
                for own, day, split, dividend in self.ledger.actions:
                    if given["adjustment"] == "all" and own == symbol and time < day <= rows[-1][0]:
                        before = [row[4] for row in rows if row[0] < day][-1]
                        factor *= (1 - dividend / before) / split
                bar = dict(zip("ohlc", (round(p * factor, 4) for p in prices), strict=True))
                yield symbol, bar | {"t": f"{time.tz_convert('UTC'):%Y-%m-%dT%TZ}", "v": volume}

    def actions(self, given):
        for symbol, day, split, dividend in self.ledger.actions:
            paid = f"{day + pd.Timedelta(days=20 * bool(dividend)):%Y-%m-%d}"
            if symbol in given["symbols"].split(",") and given["start"] <= paid <= given["end"]:
                own = {"symbol": symbol, "ex_date": f"{day:%Y-%m-%d}", "process_date": paid}
                if dividend:
                    yield "cash_dividends", own | {"rate": dividend}
                else:
                    yield "forward_splits", own | {"new_rate": split, "old_rate": 1}

    def paged(self, key, rows, given):
        rows, first, found = list(rows), int(given.get("page_token", 0)), {}
        stop = first + min(int(given.get("limit", 1000)), self.page)
        for name, row in rows[first:stop]:
            found.setdefault(name, []).append(row)
        return {key: found, "next_page_token": str(stop) if stop < len(rows) else None}


class BinanceVenue(Venue):
    """A purchase pays its fee in the coin, and a sale in the quote."""

    name, unfilled, post = "ccxt:binance", "expired", "POST /api/v3/order"
    keys = {"BINANCE_API_KEY": KEY, "BINANCE_SECRET": SECRET}  # noqa: RUF012
    trades_lag = False

    def fee(self, side, size, price):
        return (size / 1000, 0) if side > 0 else (0, size * price / 1000)

    def check_keys(self, headers, signed, line):
        text, _, signature = signed.partition("&signature=")
        right = hmac.new(SECRET.encode(), text.encode(), hashlib.sha256).hexdigest()
        public = line.endswith(("exchangeInfo", "klines"))
        if not public and (headers["X-MBX-APIKEY"], signature) != (KEY, right):
            raise Refusal(400, {"code": -1022, "msg": "Signature for this request is not valid."})

    def answer(self, line, given):
        book = self.ledger
        symbol = given.get("symbol", "").replace("USDT", "/USDT")
        match line.replace(" /api/v3/", " ").split():
            case ["GET", "exchangeInfo"]:
                return {"symbols": [self.market(symbol) for symbol in book.bars]}
            case ["GET", "klines"]:
                rows = [[_ms(time), *map(str, rest)] for time, *rest in book.bars[symbol]]
                rows = [row for row in rows if row[0] >= int(given["startTime"])]
                return rows[: min(int(given["limit"]), self.page)]
            case ["GET", "account"]:
                each = [(s.partition("/")[0], self.free(s), q) for s, q in book.held.items()]
                each += [("USDT", book.cash, book.cash), ("LTC", 0, 0)]
                rows = [(c, f"{free:.8f}", f"{total - free:.8f}") for c, free, total in each]
                return {"balances": [{"asset": c, "free": f, "locked": k} for c, f, k in rows]}
            case ["POST", "order"]:
                return self.shown(self.submit(symbol, given))
            case ["GET", "order"]:
                if not (order := self.find(symbol=symbol, client_id=given["origClientOrderId"])):
                    raise Refusal(400, {"code": -2013, "msg": "Order does not exist."})
                return self.shown(order)
            case ["DELETE", "order"]:
                if (order := self.find(id=given["orderId"])).state != "open":
                    raise Refusal(400, {"code": -2011, "msg": "Unknown order sent."})
                order.state = "canceled"
                return self.shown(order)
            case ["GET", "myTrades"]:
                return [] if self.trades_lag else list(self.trades(self.find(id=given["orderId"])))
        raise Refusal(404, {})

    def market(self, symbol):
        base, quote = symbol.split("/")
        return {
            **{"symbol": base + quote, "status": "TRADING", "baseAsset": base, "quoteAsset": quote},
            **{"orderTypes": ["LIMIT", "MARKET", "STOP_LOSS"], "isSpotTradingAllowed": True},
            "filters": [
                {"filterType": "PRICE_FILTER", "minPrice": "0.01", "tickSize": "0.01"},
                {"filterType": "LOT_SIZE", "minQty": "0.001", "stepSize": "0.001"},
                {"filterType": "NOTIONAL", "minNotional": "5"},
            ],
        }

    def submit(self, symbol, given):
        def refuse(code, message):
            raise Refusal(400, {"code": code, "msg": message})

        size, price = float(given["quantity"]), self.ledger.prices.get(symbol)
        if self.find(client_id=given["newClientOrderId"], state="open"):  # an ended one's is free
            refuse(-2010, "Duplicate order sent.")
        if not price:
            refuse(-1013, "Market is closed.")
        if round(size, 3) != size:
            refuse(-1013, "Filter failure: LOT_SIZE")
        if size * price < 5:
            refuse(-1013, "Filter failure: NOTIONAL")
        buys = given["side"] == "BUY"
        if size > (self.ledger.cash / price if buys else self.free(symbol)) + 1e-9:
            refuse(-2010, "Account has insufficient balance for requested action.")
        stop = float(given["stopPrice"]) if given["type"] == "STOP_LOSS" else None
        return self.place(given["newClientOrderId"], symbol, size if buys else -size, stop)

    def shown(self, order):
        return {
            **{"symbol": order.symbol.replace("/", ""), "orderId": int(order.id), "price": "0"},
            **{"clientOrderId": order.client_id, "origQty": str(abs(order.quantity))},
            **{"executedQty": str(order.filled), "cummulativeQuoteQty": str(order.cost)},
            "status": "NEW" if order.state == "open" else order.state.upper(),
            "type": "MARKET" if order.stop is None else "STOP_LOSS",
            "side": "BUY" if order.quantity > 0 else "SELL",
            **{"time": _ms(self.ledger.now), "updateTime": _ms(self.ledger.now)},
        }

    def trades(self, order):
        buys = order.quantity > 0
        for size, price, time in order.fills:
            yield {
                **{"symbol": order.symbol.replace("/", ""), "id": 1, "orderId": int(order.id)},
                **{"price": str(price), "qty": str(size), "time": _ms(time), "isBuyer": buys},
                "commission": f"{sum(self.fee(1 if buys else -1, size, price)):.8f}",
                "commissionAsset": order.symbol.split("/")[not buys],
            }


class KrakenVenue(Venue):
    """One pair. It has no sandbox, lists only its latest bars, and errs with status 200."""

    name, unfilled, post = "ccxt:kraken", "open", "POST /0/private/AddOrder"
    keys = {"KRAKEN_API_KEY": KEY, "KRAKEN_SECRET": SECRET}  # noqa: RUF012
    pair, page = "BTC/USDT", 720

    def fee(self, side, size, price):
        return 0, size * price / 1000

    def check_keys(self, headers, signed, line):
        if "private" in line and headers["API-Key"] != KEY:
            raise Refusal(200, {"error": ["EAPI:Invalid key"]})

    def answer(self, line, given):
        return {"error": [], "result": self.result(line.rpartition("/")[2], given)}

    def result(self, method, given):
        book = self.ledger
        match method:
            case "Assets":
                names = {"XXBT": "XBT", "USDT": "USDT"}
                return {
                    k: {"altname": v, "decimals": 8, "status": "enabled"} for k, v in names.items()
                }
            case "AssetPairs":
                pair = {"altname": "XBTUSDT", "base": "XXBT", "quote": "USDT", "status": "online"}
                return {"XBTUSDT": pair | {"pair_decimals": 1, "lot_decimals": 8, "costmin": "0.5"}}
            case "OHLC":
                rows = [
                    [_ms(t) // 1000, *map(str, r[:4]), "0", str(r[4]), 1]
                    for t, *r in book.bars[self.pair]
                ]
                return {"XBTUSDT": [r for r in rows[-self.page :] if r[0] > int(given["since"])]}
            case "BalanceEx":
                held = book.held.get(self.pair, 0)
                locked = {"balance": str(held), "hold_trade": str(held - self.free(self.pair))}
                return {"XXBT": locked, "USDT": {"balance": str(book.cash), "hold_trade": "0"}}
            case "AddOrder":
                size, buys = float(given["volume"]), given["type"] == "buy"
                assert given["oflags"] == "fciq"
                if len(given["cl_ord_id"]) > 18:
                    raise Refusal(200, {"error": ["EGeneral:Invalid arguments:cl_ord_id"]})
                if size > (book.cash / book.prices[self.pair] if buys else self.free(self.pair)):
                    raise Refusal(200, {"error": ["EOrder:Insufficient funds"]})
                stop = float(given["price"]) if given["ordertype"] == "stop-loss" else None
                order = self.place(given["cl_ord_id"], self.pair, size if buys else -size, stop)
                return {"txid": [order.id], "descr": {"order": f"buy {size} XBTUSDT @ market"}}
            case "OpenOrders" | "ClosedOrders":
                key = method.removesuffix("Orders").lower()
                own = [o for o in book.orders if (o.state == "open") == (key == "open")]
                own = [o for o in own if given.get("cl_ord_id", o.client_id) == o.client_id]
                return {key: {order.id: self.shown(order) for order in own[-50:]}}
            case "CancelOrder":
                if (order := self.find(id=given["txid"])).state != "open":
                    raise Refusal(200, {"error": ["EOrder:Unknown order"]})
                order.state = "canceled"
                return {"count": 1}
        raise Refusal(200, {"error": ["EGeneral:Unknown method"]})

    def shown(self, order):
        kind = "market" if order.stop is None else "stop-loss"
        side = "buy" if order.quantity > 0 else "sell"
        return {
            **{"cl_ord_id": order.client_id, "opentm": self.ledger.now.timestamp()},
            **{"status": order.state.replace("filled", "closed"), "oflags": "fciq"},
            "descr": {"pair": "XBTUSDT", "type": side, "ordertype": kind, "price": "0"},
            **{"vol": str(abs(order.quantity)), "vol_exec": str(order.filled)},
            **{"cost": str(order.cost), "fee": str(order.cost / 1000)},
            "price": str(order.cost / order.filled if order.fills else 0),
        }


def _ms(time):
    return time.value // 1_000_000
