"""The broker of paper_trading.py: one stock, daily bars, and a ledger that is all its own.

It rejects some orders, fills others in part, and pays dividends. It enforces no rule of the
policy's, and `broken_rules` checks them afterwards, from its statements alone.
"""

import itertools
import random
from dataclasses import dataclass, field

REJECTED, PARTIAL = 0.1, 0.3  # the chance of each, for an order
SLIPPAGE, FEE_PER_SHARE, FEE_MIN = 0.0002, 0.005, 1.0
DIVIDEND, DAYS_BETWEEN_DIVIDENDS = 0.01, 63  # a share of the last close


@dataclass
class Order:
    quantity: int  # negative for a sale
    tag: float  # the client's own reference: the level that the order is for
    stop: bool = False
    fills: list = field(default_factory=list)  # (quantity, price, fee)

    @property
    def filled(self):
        return sum(quantity for quantity, _, _ in self.fills)


@dataclass
class Statement:
    """One day. Cash leaves before the open, and the balances are those of the close."""

    bar: dict
    cash: float
    quantity: int
    withdrawn: float = 0.0
    dividend: float = 0.0  # for one share
    stop_price: float | None = None  # of the order that rested, as the client gave it
    orders: list = field(default_factory=list)
    unanswered: bool = False  # until the client has been heard from after this close

    @property
    def equity(self):
        return self.cash + self.quantity * self.bar["close"]


class Broker:
    def __init__(self, bars, first, cash, seed=0):
        """`bars` are of the total return. The account opens at the close of `bars[first]`."""
        self._bars, self._first, self._random = bars, first, random.Random(seed)
        self._discount = 1.0  # what dividends have taken out of the price
        self._order = self._stop_price = None
        self.statements = [Statement(bars[first], cash, 0)]

    def history(self):
        """The closed bars, adjusted for dividends so that the last has its traded prices."""
        closed = self._bars[: self._first + len(self.statements)]
        return [self._priced(bar) for bar in closed]

    def send(self, quantity, tag):
        """For the next open. What does not fill there is cancelled."""
        self._order = Order(quantity, tag)

    def rest_stop(self, price):
        """For the whole position, until it is replaced or reached. None cancels it."""
        self._stop_price, self.statements[-1].unanswered = price, False

    def next_day(self, withdraw=0.0):
        last, day = self.statements[-1], len(self.statements)
        paid = DIVIDEND * (day % DAYS_BETWEEN_DIVIDENDS == DAYS_BETWEEN_DIVIDENDS // 3)
        self._discount *= 1 - paid
        bar, dividend = self._priced(self._bars[self._first + day]), paid * last.bar["close"]
        cash = last.cash - withdraw + last.quantity * dividend
        today = Statement(bar, cash, last.quantity, withdraw, dividend, self._stop_price)
        today.unanswered = True
        if self._order:
            self._execute(today, self._order, bar["open"])
        self._order = None
        if self._stop_price:
            self._stop_price *= 1 - paid
            if today.quantity and bar["low"] <= self._stop_price:
                quote, self._stop_price = min(bar["open"], self._stop_price), None
                self._execute(today, Order(-today.quantity, 0, stop=True), quote)
        self.statements.append(today)

    def _priced(self, bar):
        return bar | {key: bar[key] * self._discount for key in ("open", "high", "low", "close")}

    def _execute(self, today, order, quote):
        today.orders.append(order)
        luck = self._random.random()
        share = 1 if luck > REJECTED + PARTIAL else self._random.uniform(0.1, 0.9)
        whole = 0 if luck < REJECTED else int(order.quantity * share)
        first = int(whole * self._random.random())
        for step, quantity in enumerate(filter(None, (first, whole - first)), 1):
            price = quote * (1 + step * SLIPPAGE * (1 if quantity > 0 else -1))
            fee = max(FEE_MIN, FEE_PER_SHARE * abs(quantity))
            order.fills.append((quantity, price, fee))
            today.cash -= quantity * price + fee
            today.quantity += quantity


def broken_rules(statements, rules):
    """A line for each time that the client's orders broke one of the example's rules."""
    broken = []
    cost = level = 0.0  # of a share that is held; and the tag of the order that set the position
    level_since = stopped_on = -len(statements) - rules["cooldown_bars"]
    unit = peak = 1.0  # the value of one unit of the account, which a withdrawal leaves as it is
    halted = stopping = False

    def check(rule, kept):
        if not kept:
            broken.append(f"{today.bar['timestamp']}: {rule}")

    for day, (last, today) in enumerate(itertools.pairwise(statements)):
        held, close = last.quantity, last.bar["close"]
        if held and stopping:  # what a stop left unsold must be offered at once
            check("stop_loss", any(order.quantity == -held for order in today.orders))
        elif held:
            wanted = cost * (1 - rules["stop_loss"])  # a client that is down cannot move its stop
            is_there = abs((today.stop_price or 0) / wanted - 1) < 0.002
            check("stop_loss", is_there or last.unanswered)
        cost *= 1 - today.dividend / close
        for order in today.orders:
            check("lot_size", order.quantity % rules["lot_size"] == 0)
            check("long_only", held + order.quantity >= 0)
            if held and not (order.stop or stopping) and order.tag != level:
                check("min_hold_bars", day - level_since >= rules["min_hold_bars"])
            if order.quantity > 0:
                most = rules["max_leverage"] * last.equity * 1.001
                check("max_leverage", (held + order.quantity) * close <= most)
                check("min_order_value", order.quantity * close >= rules["min_order_value"])
                check("cooldown_bars", day - stopped_on > rules["cooldown_bars"] and not stopping)
                check("max_drawdown", not halted)
            for quantity, price, _ in order.fills:
                cost = (
                    (held * cost + quantity * price) / (held + quantity) if quantity > 0 else cost
                )
                held += quantity
            if order.filled and order.tag not in (level, 0):
                level, level_since = order.tag, day
            stopping |= order.stop
            stopped_on = day if stopping else stopped_on
            if not held:
                level, stopping = 0.0, False
        unit *= today.equity / (last.equity - today.withdrawn)
        peak = max(peak, unit)
        halted |= unit <= peak * (1 - rules["max_drawdown"])
    return broken
