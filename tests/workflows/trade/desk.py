"""A small market, and a broker with a ledger of its own, in a file that outlives a kill."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd

from rllib_masked_trading import Broker, trade
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.live.brokers.interface import RejectedError, Status
from tests.policies import wired

DAY = pd.Timedelta(days=1)
BOOK = {"max_gross": 0.8, "max_net": 0.55}
ACCOUNT = {"positions": [-0.25, 0, 0.25], "fee_bps": 2, "slippage_bps": 0, "borrow_rate": 0}


def market(names=3, days=60, seed=0):
    rng, tables = np.random.default_rng(seed), []
    for symbol in "ABCDEFGHIJKLMNOPQRST"[:names]:
        close = 50 * np.exp(np.cumsum(rng.normal(0, 0.015, days)))
        opens = np.append(50, close[:-1]) * np.exp(rng.normal(0, 0.004, days))
        high, low = np.maximum(opens, close) * 1.004, np.minimum(opens, close) / 1.004
        times = pd.bdate_range("2024-01-01", periods=days, tz="UTC")
        prices = {"open": opens, "high": high, "low": low, "close": close, "volume": 1e6}
        tables.append(pd.DataFrame({"timestamp": times, "symbol": symbol, **prices}))
    return pd.concat(tables, ignore_index=True)


def policy_on(bars, *, book=BOOK, account=ACCOUNT, data=None, **rules):
    """One that bets against the last move, and its backtest's equity in the test period."""
    split = {"validation": 0.1, "test": 0.6}
    data = {"source": bars, "features": ["returns"], "window": 2, "split": split} | (data or {})
    sections = {"data": data, "account": account, "rules": rules, "book": book}
    logits = {-1: [1, 0, 0], 0: [0, 0, 0.1], 1: [0, 1, 0]}  # of a rise, of a fall, and a bias
    output = [logits[np.sign(level)] for level in account["positions"]]
    policy, dataset = wired(sections, [1, -1], output)
    return policy, equity_of(policy, dataset)


def equity_of(policy, dataset):
    curve = run_policy(policy, dataset, "test").curve
    return pd.Series(curve.equity, pd.to_datetime(curve.time, unit="us", utc=True))


class Desk:
    """Calls `trade` just after a bar's close."""

    def __init__(self, policy, bars, folder, broker="paper", **settings):
        self.policy, self.folder = policy, folder
        self.settings = {"bars": bars, "broker": broker, "state": folder, "wait": 0} | settings

    def step(self, time, **settings):
        return trade(self.policy, **self.settings | {"now": time + DAY} | settings)


class Exchange(Broker):
    """It takes a repeated client id as a new order, so only the caller can prevent a double.

    Orders wait for `open_bar`, unless `instant` has the bars at whose open they fill at once.
    `luck` gives the share of each that fills, and None for a rejection.
    """

    real_money = False

    def __init__(self, file, *, stops=False, slippage=0.0, fee_bps=2, luck=lambda ticket: 1):
        self.setup, self.file, self.has_stops = None, file, stops
        self.slippage, self.fee_bps, self.luck = slippage, fee_bps, luck
        self.instant, self.hook, self.events = None, lambda event: None, []
        self.orders, self.held, self.money = [], {}, 100_000.0
        self.save()

    def save(self):
        self.file.write_bytes(pickle.dumps((self.orders, self.held, self.money)))

    def load(self):
        self.orders, self.held, self.money = pickle.loads(self.file.read_bytes())

    def send(self, ticket):
        self.hook("before send")
        held = self.held.get(ticket.symbol, 0)
        assert abs(held) < 1 or held * (held + ticket.quantity) >= -1e-6, "an order through zero"
        if not ticket.stop_price:
            assert not self.standing(ticket.symbol), "a stop holds these shares"
            if self.luck(ticket) is None:
                raise RejectedError("halted")
        self.orders.append([ticket, Status("open")])
        if self.instant is not None and not ticket.stop_price:
            self.fill(self.orders[-1], self.instant.loc[ticket.symbol])
        self.save()
        self.hook("after send")

    def status(self, ticket):
        self.hook("status")
        return next((s for own, s in self.orders if own.client_id == ticket.client_id), None)

    def cancel(self, ticket):
        self.hook("before cancel")
        for order in self.orders:
            if order[0].client_id == ticket.client_id and order[1].state == "open":
                order[1] = replace(order[1], state="cancelled")
        self.save()
        self.hook("after cancel")

    def positions(self):
        self.hook("positions")
        return self.held

    def actions(self, symbols, start, end):
        return self.events

    def standing(self, symbol):
        own = (ticket for ticket, status in self.orders if status.state == "open")
        return [ticket for ticket in own if ticket.stop_price and ticket.symbol == symbol]

    def open_bar(self, bars):
        for order in self.orders:
            if order[1] == Status("open") and not order[0].stop_price:
                self.fill(order, bars.loc[order[0].symbol])
        self.save()

    def run_bar(self, bars):
        for order in self.orders:
            ticket, bar = order[0], bars.loc[order[0].symbol]
            if order[1].state == "open" and (stop := ticket.stop_price):
                sells = ticket.quantity < 0
                if bar["low"] <= stop if sells else bar["high"] >= stop:
                    self.fill(order, bar, (min if sells else max)(stop, bar["open"]))
        self.save()

    def fill(self, order, bar, quote=None):
        ticket = order[0]
        share = 1 if quote else self.luck(ticket)
        quantity = ticket.quantity * share
        price = (quote or bar["open"]) * (1 + self.slippage * np.sign(quantity))
        fee = abs(quantity) * price * self.fee_bps / 1e4
        held = self.held.get(ticket.symbol, 0) + quantity
        self.held[ticket.symbol] = held if abs(held) > 1e-7 else 0
        self.money -= quantity * price + fee
        time = bar["timestamp"] + DAY / 2
        order[1] = Status("filled" if share == 1 else "open", quantity, price, fee, time)

    def equity(self, bars):
        return self.money + sum(q * bars.loc[s, "close"] for s, q in self.held.items() if q)


def at(bars, time):
    return bars[bars["timestamp"] == time].set_index("symbol")


def trade_days(desk, exchange, bars, times, skipped=()):
    """A call after each close and another after each open. Yields the former, with the exchange's
    own equity and positions at that close."""
    for time, following in zip(times, [*times[1:], None], strict=True):
        if time not in skipped:
            truth = exchange.equity(at(bars, time)), {s: q for s, q in exchange.held.items() if q}
            yield desk.step(time), *truth
        if following:
            exchange.open_bar(today := at(bars, following))
            if time not in skipped:
                exchange.instant = today
                desk.step(time, now=following + DAY / 2)
                exchange.instant = None
            exchange.run_bar(today)
