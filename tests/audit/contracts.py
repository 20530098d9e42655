"""docs/futures.md as a clearing house would keep it: in contracts, with cash settled at each close.

It imports nothing of the package or of the other auditors. It is given the bars, the rates, the
settings and the quantities that were traded, and works out every price, fee and balance itself.
"""

import math
from collections import Counter, defaultdict

import pandas as pd

ERROR = 1e-9
DAY = pd.Timedelta(days=1)
CUTS = ("max_gross", "max_net", "min_cash")
TERMS = {
    **dict.fromkeys(("fee_fixed", "fee_per_share", "fee_min", "spread", "interest_rate"), 0),
    **{"multiplier": 1, "future": False, "currency": None, "maintenance_margin": 0},
    **{"fee_bps": 1, "slippage_bps": 1, "lot_size": None, "target_volatility": None},
}


class Contracts:
    """One pool of cash, on daily bars. `rates` has a Series by date for each currency, and a rate
    is published `delay` after the end of its day."""

    def __init__(self, bars, rates, account, rules, book, delay=0 * DAY):
        self.account, self.rules, self.book = account, rules, book or {}
        self.terms = {
            symbol: TERMS | account | rules | account.get("by_symbol", {}).get(symbol, {})
            for symbol in bars["symbol"].unique()
        }
        self.bars = pd.concat(self.priced(own, rates, delay) for _, own in bars.groupby("symbol"))
        self.cash, self.held, self.last, self.stop = account["cash"], Counter(), {}, {}
        self.entry, self.totals, self.faults, self.closes = {}, Counter(), [], []

    def priced(self, bars, rates, delay):
        terms, rate = self.terms[bars["symbol"].iloc[0]], 1.0
        if terms["currency"] in rates:
            rate = rates[terms["currency"]].asof(bars["timestamp"] - delay).to_numpy()
        weight, worth = 1.0, bars["close"] * rate
        if terms["target_volatility"]:
            points = bars["adj_close"].diff() / bars["close"].shift()
            squares = (points if terms["future"] else worth.pct_change()) ** 2
            yearly = squares.rolling(terms["volatility_bars"]).mean() * terms["bars_per_year"]
            weight = terms["target_volatility"] / yearly**0.5
        return bars.assign(rate=rate, weight=weight)

    def audit(self, trades):
        fills, time = defaultdict(list), None
        for row in trades[trades["filled"]].itertuples():
            fills[row.timestamp].append(row)
        for now, bars in self.bars.groupby("timestamp"):
            if time is not None:
                self.finance((now - time) / (365 * DAY))
            time = self.time = now
            self.step({bar.symbol: bar for bar in bars.itertuples()}, fills[now])
            self.closes.append((now, self.equity(self.marks), self.cash))
        return pd.DataFrame(self.closes, columns=["timestamp", "equity", "cash"])

    @property
    def marks(self):
        return {symbol: bar.close for symbol, bar in self.last.items()}

    def point(self, symbol):
        """In the account's money, for one contract."""
        return self.terms[symbol]["multiplier"] * self.last[symbol].rate

    def values(self, prices, futures=(True, False)):
        return {
            symbol: held * self.point(symbol) * prices[symbol]
            for symbol, held in self.held.items()
            if held and self.terms[symbol]["future"] in futures
        }

    def equity(self, prices):
        """Where the futures have been settled at those prices."""
        return self.cash + sum(self.values(prices, [False]).values())

    def finance(self, years):
        shorts = -sum(min(value, 0) for value in self.values(self.marks, [False]).values())
        borrowing = (shorts * 0.005 + max(-self.cash, 0) * 0.05) * years
        interest = max(self.cash, 0) * self.account.get("interest_rate", 0) * years
        self.totals.update(borrowing=borrowing, interest=interest)
        self.cash += interest - borrowing

    def charge(self, symbol, contracts, quote):
        """The price of a fill, and its fee in the account's money."""
        terms = self.terms[symbol]
        move = quote * terms["slippage_bps"] / 1e4 + terms["spread"] / 2
        price = quote + math.copysign(move, contracts)
        each = price * terms["multiplier"] * terms["fee_bps"] / 1e4 + terms["fee_per_share"]
        fee = max(abs(contracts) * each + terms["fee_fixed"], terms["fee_min"])
        return price, fee * self.last[symbol].rate

    def settle(self, symbol, points):
        if self.terms[symbol]["future"]:
            self.cash += self.held[symbol] * points * self.point(symbol)

    def step(self, bars, fills):
        before, self.last = self.last, self.last | bars
        for symbol in bars.keys() & before.keys():
            self.carry(symbol, before[symbol], bars[symbol])
        opens = self.marks | {symbol: bar.open for symbol, bar in bars.items()}
        orders = [row for row in fills if row.reason in ("order", *CUTS)]
        grown = [row for row in orders if abs(row.position) > abs(self.held[row.symbol])]
        for row in orders:
            self.fill(row, opens[row.symbol])
        self.check_sizes(orders, before, opens)
        if grown:
            self.check_limits(opens)
        stopped = {row.symbol: row for row in fills if row not in orders}
        for symbol, bar in bars.items():
            quote, row = self.stop_quote(symbol, bar), stopped.get(symbol)
            if (quote is None) != (row is None):
                self.faults.append(("stop_loss", self.time, symbol))
            self.settle(symbol, (quote or bar.close) - bar.open)
            if row:
                self.fill(row, quote or bar.close)

    def carry(self, symbol, last, bar):
        """To the open."""
        held, terms, was = self.held[symbol], self.terms[symbol], last.close
        if terms["future"]:
            was = bar.close - (bar.adj_close - last.adj_close)  # of this contract, a bar ago
            self.settle(symbol, bar.open - was)
        moved = (bar.close - was * terms["future"]) * (bar.rate - last.rate)
        self.totals[terms["currency"]] += held * terms["multiplier"] * moved
        if held:
            self.entry[symbol] *= was / last.close
        if held and terms["future"] and bar.contract != last.contract:
            for contracts, quote in ((-held, last.close), (held, was)):
                price, fee = self.charge(symbol, contracts, quote)
                cost = fee + contracts * (price - quote) * self.point(symbol)
                self.totals.update(rolls=cost)
                self.cash -= cost

    def fill(self, row, quote):
        symbol, held = row.symbol, self.held[row.symbol]
        price, fee = self.charge(symbol, row.quantity, quote)
        paid = price - quote * self.terms[symbol]["future"]
        self.cash -= row.quantity * paid * self.point(symbol) + fee
        checks = {"price": (row.price, price), "fee": (row.fee, fee)}
        for name, (given, right) in (
            checks | {"held": (row.position - row.quantity, held)}
        ).items():
            if abs(given - right) > ERROR * max(abs(right), abs(row.quantity) * (name == "held")):
                self.faults.append((name, self.time, symbol))
        if held * row.position <= 0:
            self.entry[symbol] = price
        elif abs(row.position) > abs(held):
            self.entry[symbol] = (held * self.entry[symbol] + row.quantity * price) / row.position
        self.held[symbol] = row.position
        self.totals.update({row.reason: 1})

    def stop_quote(self, symbol, bar):
        side = math.copysign(1, self.held[symbol])
        if self.held[symbol] and "stop_loss" in self.rules:
            stop = self.entry[symbol] * (1 - side * self.rules["stop_loss"])
            if side * (bar.low if side > 0 else bar.high) <= side * stop:
                return side * min(side * stop, side * bar.open)
        return None

    def check_sizes(self, orders, before, opens):
        equity, exact = self.equity(opens), all(row.reason == "order" for row in orders)
        lots = any(self.terms[row.symbol]["lot_size"] for row in orders)
        for row in orders:
            lot = self.terms[row.symbol]["lot_size"] or 0
            weight = row.target and row.target * before[row.symbol].weight
            wanted = weight * equity / (opens[row.symbol] * self.point(row.symbol))
            wrong = abs(row.position - wanted) > lot + abs(wanted) * (1e-3 if lots else ERROR)
            if (wrong and exact) or (lot and row.position % lot):
                self.faults.append(("size", self.time, row.symbol))

    def check_limits(self, opens):
        values, equity = self.values(opens), self.equity(opens)
        margin = sum(abs(v) * self.terms[s]["maintenance_margin"] for s, v in values.items())
        over = {
            "max_gross": sum(map(abs, values.values())) - self.book.get("max_gross", 1e9) * equity,
            "max_net": abs(sum(values.values())) - self.book.get("max_net", 1e9) * equity,
            "min_cash": self.book.get("min_cash", -1e9) * equity - self.cash,
            "maintenance_margin": margin - equity,
        }
        self.faults += [(name, self.time, "") for name, by in over.items() if by > 1e-8 * equity]
