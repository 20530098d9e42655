"""Spot markets of a crypto exchange, through ccxt."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers import clients
from rllib_masked_trading.live.brokers.clients import COLUMNS, TIMEOUT, Replies, library, read_keys
from rllib_masked_trading.live.brokers.interface import Broker, RejectedError, Setup, Status, Ticket

ID_LENGTH = 18  # Kraken's limit
PAGE = 50  # the shortest page of orders or trades: a list this long may have been cut off
FEWEST_BARS, MOST_BARS = 100, 1000  # in a page
CLOCK_ERROR = timedelta(minutes=5)


class Habits(NamedTuple):
    """What ccxt does not make alike, by the exchange's class or one that it derives from."""

    finds_by_id: bool = False  # `fetch_order` takes a client id. Else the lists are searched
    lists_by_id: bool = False  # those lists take one
    stops: bool = False  # are found and cancelled as any other order is
    options: Mapping[str, Any] = {}
    ordering: Mapping[str, Any] = {}  # further parameters of each order


_SPOT_ONLY = {"fetchMarkets": {"types": ["spot"]}, "fetchMargins": False, "fetchCurrencies": False}
HABITS = {
    "binance": Habits(finds_by_id=True, stops=True, options=_SPOT_ONLY),
    # It states a fee in the quote even when it takes coins, and ccxt would read that as coins.
    "kraken": Habits(lists_by_id=True, stops=True, ordering={"oflags": "fciq"}),
    "okx": Habits(finds_by_id=True),
}


class Ccxt(Broker):
    # Binance takes an id again once its order has filled, but no request that is over 10 s old.
    doubt_seconds = 11.0

    def __init__(self, setup: Setup, exchange: str) -> None:
        super().__init__(setup)
        self._ccxt: Any = library("ccxt", "ccxt")
        if exchange not in self._ccxt.exchanges:
            near = difflib.get_close_matches(exchange.lower(), self._ccxt.exchanges)
            raise UserError(
                f"ccxt has no exchange {exchange!r:.60}; try {', '.join(near or HABITS)}"
            )
        self._name, self._kind = exchange, getattr(self._ccxt, exchange)
        names = (kind.__name__ for kind in self._kind.__mro__)
        self._habits = next((HABITS[name] for name in names if name in HABITS), Habits())
        self._replies: dict[int, Replies] = {}
        self._public = self._client({})  # never the sandbox, whose prices are made up
        sandbox = self._public.urls.get("test") and self._public.has.get("sandbox") is not False
        self.real_money, self.has_stops = setup.live or not sandbox, self._habits.stops
        self._symbols = set(setup.symbols)

    def _client(self, keys: Mapping[str, str]) -> Any:
        options = {"defaultType": "spot", "maxRetriesOnFailure": 0, **self._habits.options}
        client = self._kind({**keys, "timeout": 1000 * TIMEOUT, "options": options})
        self._replies[id(client)] = Replies(client.session)
        return client

    @cached_property
    def _private(self) -> Any:
        if self._feature("createOrder").get("marketBuyRequiresPrice"):
            raise UserError(
                f"{self._name} sizes a purchase at the market in money, and not in coins, so it "
                "supplies bars here but takes no orders"
            )
        fields = [field for field, needed in self._public.requiredCredentials.items() if needed]
        names = [f"{self._name}_{re.sub('(?=[A-Z])', '_', field)}".upper() for field in fields]
        client = self._client(dict(zip(fields, read_keys(*names), strict=True)))
        if not self.real_money:
            client.set_sandbox_mode(True)
        return client

    def _feature(self, name: str) -> Mapping[str, Any]:
        return ((self._public.features or {}).get("spot") or {}).get(name) or {}

    def _ask(self, client: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        """For any request but an order, which must not be repeated on a guess."""
        call = partial(getattr(client, method), *arguments, **keywords)
        limited = self._ccxt.RateLimitExceeded, self._ccxt.DDoSProtection
        try:
            return self._replies[id(client)].patiently(call, limited)
        except self._ccxt.AuthenticationError as error:
            raise UserError(
                f"{self._name} refuses the keys ({error!s:.200}). A sandbox has keys of its own, "
                "and those of the real account go with --live"
            ) from None

    def _market(self, client: Any, symbol: str) -> Mapping[str, Any]:
        self._ask(client, "load_markets")
        with suppress(self._ccxt.BadSymbol):
            if (market := client.market(symbol))["spot"]:
                self._symbols.add(symbol)
                return market
        raise UserError(f"{self._name} has no spot market {symbol!r:.60}; write it like BTC/USDT")

    def _book(self) -> dict[str, Mapping[str, Any]]:
        """The markets of the symbols that it has heard of."""
        markets = {symbol: self._market(self._private, symbol) for symbol in sorted(self._symbols)}
        if len(quotes := {market["quote"] for market in markets.values()}) > 1:
            raise UserError(
                f"a book has one kind of cash, and these symbols are priced in "
                f"{' and '.join(sorted(quotes))}; trade each kind in its own --state"
            )
        return markets

    def send(self, ticket: Ticket) -> None:
        if ticket.quantity < 0 and not ticket.reduces:
            raise RejectedError("a spot market cannot go short; train with rules.long_only")
        client, ccxt, own_id = self._private, self._ccxt, _id(ticket)
        symbol, replies = self._market(client, ticket.symbol)["symbol"], self._replies[id(client)]
        side = "buy" if ticket.quantity > 0 else "sell"
        extra: dict[str, Any] = {"clientOrderId": own_id, **self._habits.ordering}
        if ticket.stop_price is not None:
            extra["stopLossPrice"] = ticket.stop_price
        plain = client.fetch

        def fetch(url: str, method: str = "GET", headers: Any = None, body: Any = None) -> Any:
            if method != "GET" and own_id not in f"{url} {body}":
                raise RejectedError(f"ccxt passes no client id to {self._name}, so none was sent")
            return plain(url, method, headers, body)

        client.fetch = fetch
        try:
            order = symbol, "market", side, abs(ticket.quantity), None
            replies.patiently(lambda: client.create_order(*order, dict(extra)))
        except (
            *(ccxt.InvalidOrder, ccxt.InsufficientFunds, ccxt.BadRequest),
            *(ccxt.OperationRejected, ccxt.ArgumentsRequired, ccxt.NotSupported),
        ) as error:
            if (replies.status or 0) >= 500:  # whatever it says, the order may have been taken
                raise
            raise RejectedError(f"{error!s:.200}") from None
        finally:
            del client.fetch

    def status(self, ticket: Ticket) -> Status | None:
        market = self._market(self._private, ticket.symbol)
        if (order := self._order(ticket, market["symbol"])) is None:
            return None
        state = clients.ENDED.get(order["status"], "open")
        reason = order["status"] if state in ("cancelled", "rejected") else ""
        if not (filled := order["filled"] or 0.0):
            return Status("open" if state == "filled" else state, reason=reason)
        price = order["average"] or order["cost"] / filled
        time = order["lastTradeTimestamp"] or order.get("lastUpdateTimestamp") or order["timestamp"]
        fees = _fees([order])
        if not fees:  # they are the trades', which may be listed a moment after the order
            trades = self._trades(order, ticket)
            listed = sum(trade["amount"] for trade in trades)
            if listed < filled * (1 - 1e-9) and len(trades) < PAGE:
                return Status("open")
            fees = {coin: cost * filled / listed for coin, cost in _fees(trades).items()}
            time = max(trade["timestamp"] for trade in trades)
        in_kind = fees.pop(market["base"], 0.0)
        fee = in_kind * price + sum(self._worth(*own, market["quote"]) for own in fees.items())
        net = math.copysign(filled, ticket.quantity) - in_kind
        return Status(state, net, price, fee, datetime.fromtimestamp(time / 1000, UTC), reason)

    def _order(self, ticket: Ticket, symbol: str) -> Mapping[str, Any] | None:
        client, by_id = self._private, {"clientOrderId": _id(ticket)}
        if self._habits.finds_by_id:
            with suppress(self._ccxt.OrderNotFound):
                return self._ask(client, "fetch_order", None, symbol, by_id)
            return None
        # Open ones first, so that one which ends meanwhile is in a later list.
        ended = [["fetchCanceledAndClosedOrders"], ["fetchOrders"], ["fetchClosedOrders"]]
        lists = next((own for own in ended if client.has.get(own[0])), [])
        if lists == ["fetchClosedOrders"] and client.has.get("fetchCanceledOrders"):
            lists.append("fetchCanceledOrders")
        if not (lists and client.has.get("fetchOpenOrders")):
            raise UserError(f"ccxt cannot list {self._name}'s orders, so it takes none here")
        longest, extra = 0, by_id if self._habits.lists_by_id else {}
        for method in ["fetchOpenOrders", *lists]:
            orders = self._ask(client, method, symbol, _since(ticket), None, dict(extra))
            if own := [order for order in orders if order["clientOrderId"] == _id(ticket)]:
                return own[0]
            longest = max(longest, len(orders))
        if longest >= PAGE:
            raise UserError(f"{self._name} lists too many orders in {symbol} to rule this one out")
        return None

    def _trades(self, order: Mapping[str, Any], ticket: Ticket) -> list[Mapping[str, Any]]:
        client, symbol = self._private, order["symbol"]
        if client.has.get("fetchOrderTrades") is True:
            return self._ask(client, "fetch_order_trades", order["id"], symbol)
        trades = self._ask(client, "fetch_my_trades", symbol, _since(ticket))
        return [trade for trade in trades if trade["order"] == order["id"]]

    def _worth(self, coin: str, amount: float, quote: str) -> float:
        """Of a fee, which may be in the exchange's own coin."""
        if coin == quote or f"{coin}/{quote}" not in self._private.markets:
            return amount * (coin == quote)
        return amount * self._ask(self._private, "fetch_ticker", f"{coin}/{quote}")["last"]

    def cancel(self, ticket: Ticket) -> None:
        symbol = self._market(self._private, ticket.symbol)["symbol"]
        if (order := self._order(ticket, symbol)) and order["status"] not in clients.ENDED:
            with suppress(self._ccxt.InvalidOrder, self._ccxt.OperationRejected):  # it just ended
                self._ask(self._private, "cancel_order", order["id"], symbol)

    def positions(self) -> Mapping[str, float] | None:
        """With the coins that orders hold. One of no symbol of the book's goes by its own name."""
        if not (markets := self._book()):
            return None
        symbols = {market["base"]: symbol for symbol, market in markets.items()}
        cash = {market["quote"] for market in markets.values()}
        totals = self._ask(self._private, "fetch_balance")["total"]
        return {symbols.get(c, c): total for c, total in totals.items() if total and c not in cash}

    def cash(self) -> float | None:
        for market in self._book().values():
            return self._ask(self._private, "fetch_balance")["total"].get(market["quote"]) or 0.0
        return None

    def tradable(self, symbol: str, quantity: float, price: float) -> float:
        market = self._market(self._private, symbol)
        try:
            rounded = self._private.amount_to_precision(
                market["symbol"], abs(quantity) * (1 + 1e-12)
            )
        except self._ccxt.InvalidOrder:  # under one step
            return 0.0
        amount, least = float(rounded), market["limits"]
        if amount < (least["amount"]["min"] or 0) or amount * price < (least["cost"]["min"] or 0):
            return 0.0
        return math.copysign(amount, quantity)

    def actions(self, symbols: Sequence[str], start: datetime, end: datetime) -> list[Any]:
        self._symbols |= set(symbols)
        return []

    def bars(self, symbols: Sequence[str], start: datetime, end: datetime) -> pd.DataFrame:
        """Those that have closed. Exchanges also list the one that is under way."""
        client, step = self._public, self.setup.interval // timedelta(milliseconds=1)
        known = [name for name in client.timeframes or () if re.fullmatch(r"\d+[smhdw]", name)]
        frame = next((name for name in known if 1000 * client.parse_timeframe(name) == step), None)
        if not (frame and client.has.get("fetchOHLCV")):
            raise UserError(f"{self._name} has bars of {', '.join(known) or 'no length'} only")
        first = math.ceil(start.timestamp() * 1000)
        stop = min(math.ceil(end.timestamp() * 1000), client.milliseconds() - step + 1)
        page, rows = min(self._feature("fetchOHLCV").get("limit") or FEWEST_BARS, MOST_BARS), []
        for symbol in symbols:
            name, since = self._market(client, symbol)["symbol"], first
            while since < stop:
                listed = self._ask(client, "fetch_ohlcv", name, frame, since, page)
                new = {bar[0]: bar for bar in listed if bar[0] >= since}
                rows += [(time, symbol, *new[time][1:6]) for time in sorted(new) if time < stop]
                # Some answer for one window of time, which is empty before a listing or in a halt.
                since = max(new) + step if new else since + (page - 1) * step
        table = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[2:], float))
        return table.assign(timestamp=pd.to_datetime(table["timestamp"], unit="ms", utc=True))


def _id(ticket: Ticket) -> str:
    return ticket.client_id[:ID_LENGTH]


def _since(ticket: Ticket) -> int:
    return int((ticket.recorded - CLOCK_ERROR).timestamp() * 1000)


def _fees(parts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """By coin, of orders or of trades."""
    totals: dict[str, float] = {}
    for part in parts:
        for fee in part.get("fees") or [part.get("fee")]:
            if fee and fee.get("currency") and fee.get("cost") is not None:
                totals[fee["currency"]] = totals.get(fee["currency"], 0.0) + float(fee["cost"])
    return totals
