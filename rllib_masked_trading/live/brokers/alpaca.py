"""US shares at Alpaca, through alpaca-py."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers import alpaca_bars
from rllib_masked_trading.live.brokers.clients import ENDED, TIMEOUT, Replies, library, read_keys
from rllib_masked_trading.live.brokers.interface import (
    Action,
    Broker,
    RejectedError,
    Setup,
    Status,
    Ticket,
)

KEYS = ("APCA_API_KEY_ID", "APCA_API_SECRET_KEY")
NO_MONEY = ("paper-api.alpaca.markets", "127.0.0.1", "localhost")  # hosts
NOT_FOUND = "40410000"  # Alpaca's own code, which a proxy's 404 lacks
SYMBOLS_AT_ONCE = 100  # so that the address stays short
DELAY = timedelta(minutes=15, seconds=30)  # of the consolidated feed on the free plan
PAID_WITHIN = timedelta(days=90)  # actions are listed by the day of payment, and not the ex-date


class Alpaca(Broker):
    has_stops = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._error = library("alpaca.common.exceptions", "alpaca").APIError
        from alpaca.data.historical import StockHistoricalDataClient
        from alpaca.data.historical.corporate_actions import CorporateActionsClient
        from alpaca.trading.client import TradingClient

        keys = read_keys(*KEYS)
        url, data = (os.environ.get(f"APCA_API_{kind}_URL") or None for kind in ("BASE", "DATA"))
        self.real_money = setup.live or bool(url and urlsplit(url).hostname not in NO_MONEY)
        # Unnamed, the feed would change with the age of the bars, and IEX has a 30th of the volume.
        self._feed = os.environ.get("APCA_API_DATA_FEED", "sip")
        if self._feed not in ("sip", "iex"):
            raise UserError("APCA_API_DATA_FEED is sip or iex")
        options: dict[str, Any] = dict(zip(("api_key", "secret_key"), keys, strict=True))
        url = url and url.rstrip("/").removesuffix("/v2")  # as the dashboard shows it
        self._trading: Any = TradingClient(
            **options, paper=not setup.live, raw_data=True, url_override=url
        )
        self._stocks = StockHistoricalDataClient(**options, raw_data=True, url_override=data)
        self._actions = CorporateActionsClient(**options, raw_data=True, url_override=data)
        for client in (self._trading, self._stocks, self._actions):
            self._harden(client)

    def _harden(self, client: Any) -> None:
        """The library waits for ever for a reply, and posts an order again after a 504. It has no
        public setting for either. Each page is retried alone, so that a long history gets on."""
        client._retry = 0
        client._session.request = partial(client._session.request, timeout=TIMEOUT)
        once, replies = client._one_request, Replies(client._session)

        def request(*arguments: Any) -> Any:
            try:
                return replies.patiently(partial(once, *arguments))
            except self._error as error:
                if error.status_code == 401 or "forbidden" in str(error)[:30].lower():
                    raise UserError(
                        f"Alpaca refuses {' and '.join(KEYS)}. Its paper account has keys of its "
                        "own, and those of the real one go with --live"
                    ) from None
                raise

        client._one_request = request

    def send(self, ticket: Ticket) -> None:
        from alpaca.trading import requests

        kind: Any
        order: dict[str, Any] = {
            "symbol": ticket.symbol,
            "qty": abs(ticket.quantity),
            "side": "buy" if ticket.quantity > 0 else "sell",
            "client_order_id": ticket.client_id,
        }
        if (stop := ticket.stop_price) is None:  # after the close, it waits for the next open
            kind, order["time_in_force"] = requests.MarketOrderRequest, "day"
        else:
            kind, order["time_in_force"] = requests.StopOrderRequest, "gtc"
            order["stop_price"] = round(stop, 2 if stop >= 1 else 4)
        try:
            self._trading.submit_order(kind(**order))
        except self._error as error:
            if error.status_code in (400, 403, 404, 422):
                raise RejectedError(_message(error)) from None
            raise

    def status(self, ticket: Ticket) -> Status | None:
        if not (orders := self._orders(ticket)):
            return None
        last = orders[-1]
        state = ENDED.get(last["status"], "open")
        if last["status"] in ("done_for_day", "calculated") and last["time_in_force"] == "day":
            state = "filled" if float(last["filled_qty"]) == float(last["qty"]) else "cancelled"
        reason = last["status"] if state in ("cancelled", "rejected") else ""
        if not (fills := [order for order in orders if float(order["filled_qty"] or 0)]):
            return Status(state, reason=reason)
        filled = sum(float(order["filled_qty"]) for order in fills)
        value = sum(float(o["filled_qty"]) * float(o["filled_avg_price"]) for o in fills)
        fee = sum(float(order.get("commission") or 0) for order in fills)
        time = pd.Timestamp(fills[-1]["filled_at"] or fills[-1]["updated_at"]).floor("us")
        signed = math.copysign(filled, ticket.quantity)
        return Status(state, signed, value / filled, fee, time.to_pydatetime(), reason)

    def cancel(self, ticket: Ticket) -> None:
        for order in self._orders(ticket)[-1:]:
            try:
                self._trading.cancel_order_by_id(order["id"])
            except self._error as error:
                if error.status_code != 422:  # it has ended, or is being cancelled already
                    raise

    def _orders(self, ticket: Ticket) -> list[dict[str, Any]]:
        """Its own, and those that took its place, as when a dividend moves a stop."""
        try:
            orders = [self._trading.get_order_by_client_id(ticket.client_id)]
        except self._error as error:
            if error.status_code == 404 and NOT_FOUND in str(error):
                return []
            raise
        while orders[-1].get("replaced_by"):
            orders.append(self._trading.get_order_by_id(orders[-1]["replaced_by"]))
        return orders

    def positions(self) -> Mapping[str, float]:
        return {
            own["symbol"]: math.copysign(float(own["qty"]), -1 if own["side"] == "short" else 1)
            for own in self._trading.get_all_positions()
        }

    def cash(self) -> float:
        return float(self._trading.get_account()["cash"])

    def tradable(self, symbol: str, quantity: float, price: float) -> float:
        """Whole shares, since a fraction can be neither short nor under a stop that lasts."""
        return float(math.trunc(round(quantity, 6)))

    def actions(self, symbols: Sequence[str], start: datetime, end: datetime) -> list[Action]:
        from alpaca.data.requests import CorporateActionsRequest

        query: dict[str, Any] = {
            "types": ["forward_split", "reverse_split", "cash_dividend"],
            "start": start.date() - timedelta(days=7),
            "end": end.date() + PAID_WITHIN,
            "limit": None,  # the library's default would end the list at 1,000
        }
        ask = self._actions.get_corporate_actions
        found = _in_parts(lambda some: ask(CorporateActionsRequest(symbols=some, **query)), symbols)
        actions = [_action(kind, each) for kind, listed in found.items() for each in listed]
        return [action for action in actions if start <= action.time <= end]

    def bars(self, symbols: Sequence[str], start: datetime, end: datetime) -> pd.DataFrame:
        """Those of the regular sessions that have closed by `end`."""
        end = min(end, now := datetime.now(UTC))
        try:
            return self._bars(symbols, start, end)
        except self._error as error:
            if "subscription" not in str(error) or end <= now - DELAY:
                raise
        return self._bars(symbols, start, now - DELAY)

    def _bars(self, symbols: Sequence[str], start: datetime, end: datetime) -> pd.DataFrame:
        from alpaca.data.requests import StockBarsRequest
        from alpaca.data.timeframe import TimeFrame, TimeFrameUnit

        minutes = alpaca_bars.minutes_to_ask_for(self.setup.interval)
        query: dict[str, Any] = {
            "timeframe": TimeFrame(minutes, TimeFrameUnit.Minute) if minutes else TimeFrame.Day,
            "start": min(start, end) - timedelta(days=not minutes),
            "end": end,
            "feed": self._feed,
        }

        def fetch(adjustment: Any, some: list[str]) -> Any:
            request = StockBarsRequest(symbol_or_symbols=some, adjustment=adjustment, **query)
            return self._stocks.get_stock_bars(request)

        raw, adjusted = (_in_parts(partial(fetch, kind), symbols) for kind in ("raw", "all"))
        return alpaca_bars.table(raw, adjusted, self.setup, start, end)


def _in_parts(fetch: Callable[[list[str]], Any], symbols: Sequence[str]) -> dict[str, list[Any]]:
    if pair := next((symbol for symbol in symbols if "/" in symbol), None):
        raise UserError(f"alpaca trades shares here, and {pair} is a coin; use ccxt:EXCHANGE")
    found: dict[str, list[Any]] = {}
    for first in range(0, len(symbols), SYMBOLS_AT_ONCE):
        for key, rows in fetch(list(symbols[first : first + SYMBOLS_AT_ONCE])).items():
            found.setdefault(key, []).extend(rows or ())
    return found


def _action(kind: str, listed: Mapping[str, Any]) -> Action:
    day = pd.Timestamp(date.fromisoformat(listed["ex_date"]), tz=alpaca_bars.ZONE)
    own = partial(Action, listed["symbol"], day.to_pydatetime())
    if kind == "cash_dividends":
        return own(dividend=listed["rate"])
    return own(split=listed["new_rate"] / listed["old_rate"])


def _message(error: Any) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(error.message)
    return f"{error!s:.200}"
