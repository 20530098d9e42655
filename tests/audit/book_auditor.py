"""Check a book's backtest against docs/book.md, from the bars, the settings and trades.parquet.

It keeps its own shares and cash, and imports nothing of the package.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pandas as pd

from tests.audit.book_limits import CUTS, ERROR, limits_broken, loosened
from tests.audit.covariance import Covariance
from tests.audit.tariff import Tariff, in_shares
from tests.audit.windows import deadlines

YEAR = pd.Timedelta(days=365)
FREE = ("ruin", "delisted", "cash_in_lieu")
TOLERANCE = 0.02


@dataclass
class Findings:
    closes: list = field(default_factory=list)
    """The rows of book.parquet, as they should be."""
    fills: Counter = field(default_factory=Counter)
    costs: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


@dataclass
class _Running:
    ends: pd.Timestamp
    value: float  # at its open
    gain: float  # since then
    stopped: object  # the day for which the book was stopped by then, if any


def grows(before, after):
    return abs(after) > abs(before) or before * after < 0


def audit_book(bars, account, rules, book, trades):
    """Settings are plain dicts. Of a name's own rules it knows those that `known` lists."""
    known = {"stop_loss", "min_hold_bars", "lot_size", "max_drawdown", "daily_loss_limit"}
    assert rules.keys() <= known | {"flat_during"}
    audit = _Audit(account, rules, book)
    audit.interval = bars.groupby("symbol")["timestamp"].diff().quantile(interpolation="lower")
    bars = pd.concat([audit.open_account(*own) for own in bars.groupby("symbol")])
    rows = defaultdict(list)
    for row in in_shares(trades, account).itertuples():
        rows[row.timestamp].append(row)
    times = defaultdict(dict)
    for bar in bars.itertuples():
        times[bar.timestamp][bar.symbol] = bar
    for time in sorted(times):
        audit.step(time, times[time], rows.pop(time, []))
    assert not rows, "trades at times with no bar at all"
    return audit.findings


class _Audit:
    def __init__(self, account, rules, book):
        self.account, self.rules, self.book, self.findings = account, rules, book, Findings()
        self.cash = self.equity = self.peak = self.day_start = account["cash"]
        self.shares, self.entry, self.marks = defaultdict(float), {}, {}
        self.groups = dict(book.get("groups", {}))
        self.outside, self.due = {}, set()
        self.age = {}  # a name's bars since its last order
        self.time, self.frozen, self.stopped_for_today = None, False, False
        self.placed_frozen = {}  # whether the book was frozen at each name's last close
        self.tariffs, self.leaving, self.barred = {}, set(), {}
        self.covariance = Covariance(account)
        self.running = {}  # for each name, its latest bar as others know it until it ends

    def open_account(self, symbol, bars):
        """Its bars, with their rates and deadlines."""
        tariff = Tariff(self.account, self.rules.get("lot_size"), symbol, self.findings.costs)
        self.tariffs[symbol], times = tariff, pd.DatetimeIndex(bars["timestamp"]).as_unit("ns").asi8
        found = {"begins_late": False, "ends_late": False, "must_exit": bars.get("must_exit", 0)}
        if "flat_during" in self.rules:
            usual = {"flat_spare_bars": 1, "trading_hours": None, "t_plus_one": False}
            found |= deadlines(times, min(times[1:] - times[:-1]), self.rules | usual)
        found |= {"split": bars.get("split", 1), "dividend": bars.get("dividend", 0)}
        rates = tariff.rates({name: column.to_numpy() for name, column in bars.items()})
        return bars.assign(**found, rates=pd.Series(rates, bars.index))

    def step(self, time, bars, rows):
        last, self.time = self.time, time
        self.running = {s: b for s, b in self.running.items() if b.ends > time and s not in bars}
        if last is not None:
            delisted, cash = {row.symbol for row in rows if row.reason == "delisted"}, self.cash
            self.accrue((time - last) / YEAR, bars, delisted)
            if self.running:
                max(self.running.values(), key=lambda bar: bar.ends).gain += self.cash - cash
            self.restate({s: bar for s, bar in bars.items() if s not in delisted}, rows)
            if time.date() != last.date():
                self.day_start, self.stopped_for_today = self.equity, False
        self.groups |= {s: bar.sector for s, bar in bars.items() if hasattr(bar, "sector")}
        for symbol in [symbol for symbol, bar in bars.items() if bar.begins_late]:
            self.must_leave(symbol)
        opens = self.marks | {symbol: bar.open for symbol, bar in bars.items()}
        filled = [row for row in rows if row.filled]
        orders = [row for row in filled if row.reason in ("order", *CUTS)]
        exits = [row for row in filled if row not in orders]
        early = [row for row in exits if row.reason in ("delisted", "cash_in_lieu")]
        self.book_all(early, bars)
        called = self.short_of_margin(opens)
        early = [r for r in exits if r not in early and (called or r.symbol in self.due)]
        early = [r for r in early if r.symbol not in {order.symbol for order in orders}]
        self.book_all([r for r in early if r.reason != "ruin" or self.worth(opens) <= 0], bars)
        for row in early:
            if row.reason != "ruin":
                self.check_price(row, opens[row.symbol])
        for symbol in self.leaving & bars.keys():
            if self.may_trade(bars[symbol], -self.shares[symbol]):
                self.fault("exit_due", f"{symbol} was left")
        if called:
            self.due |= {symbol for symbol, shares in self.shares.items() if shares}
        self.trade(orders, bars, opens)
        exits, opening = [row for row in exits if self.shares[row.symbol]], self.values(opens)
        self.meet_ranges(exits, bars, opens)
        for symbol, bar in bars.items():
            value, tariff = opening.get(symbol, 0), self.tariffs[symbol]
            own = [(row.quantity, row.price) for row in exits if row.symbol == symbol]
            spent = sum(n * price + tariff.fee(n, price) for n, price in own)
            gain = self.shares[symbol] * bar.close - spent - value
            stopped = time.date() if self.stopped_for_today else None
            self.running[symbol] = _Running(time + self.interval, value, gain, stopped)
        if rows and min(abs(row.cash - self.cash) for row in rows) > ERROR * self.peak:
            self.fault("cash", f"no row ends with {self.cash}")
        self.close(bars)

    def fault(self, promise, detail):
        self.findings.violations.append((promise, self.time, str(detail)))

    def values(self, prices):
        return {symbol: n * prices[symbol] for symbol, n in self.shares.items() if n}

    def worth(self, prices):
        return self.cash + sum(self.values(prices).values())

    def short_of_margin(self, prices):
        gross = sum(map(abs, self.values(prices).values()))
        return gross and self.worth(prices) <= self.account["maintenance_margin"] * gross

    def must_leave(self, symbol):
        if self.shares[symbol]:
            self.due.add(symbol)
            self.leaving.add(symbol)

    def accrue(self, years, bars, delisted):
        if self.equity <= 0:
            return
        values = self.values(self.marks)
        longs, loan = sum(v for v in values.values() if v > 0), max(-self.cash, 0)
        self.cash += next(iter(self.tariffs.values())).interest(self.cash, years)
        for symbol in values.keys() - delisted:
            value, bar = values[symbol], bars.get(symbol)
            shares = self.shares[symbol]
            funded = (shares * bar.split, bar.open, bar.rates.funding) if bar else (0, 0, 0)
            self.cash -= self.tariffs[symbol].carry(
                value, value > 0 and loan * value / longs, years, *funded
            )

    def restate(self, bars, rows):
        paid_out = {row.symbol for row in rows if row.reason == "cash_in_lieu"}
        for symbol, bar in bars.items():
            too_few = False
            if shares := self.shares[symbol]:
                close, tariff = self.marks[symbol], self.tariffs[symbol]
                self.shares[symbol], paid, price, too_few = tariff.restate(shares, close, bar)
                self.cash, self.marks[symbol] = self.cash + paid, price
                self.entry[symbol] *= price / close
            if too_few != (symbol in paid_out):
                self.fault("cash_in_lieu", f"{symbol} has {self.shares[symbol]} shares")

    def book_all(self, rows, bars):
        for row in rows:
            symbol, before, value = row.symbol, self.shares[row.symbol], row.quantity * row.price
            fee = self.tariffs[symbol].fee(row.quantity, row.price)
            if row.reason == "delisted":
                self.check_price(row, self.marks[symbol] * (1 - self.account["delist_loss"]))
            elif row.reason == "cash_in_lieu":
                self.check_price(row, self.marks[symbol])
            elif row.reason != "ruin" and symbol not in bars:
                self.fault("no_bar", row)
            elif row.reason != "ruin" and not self.may_trade(bars[symbol], row.quantity):
                self.fault("halt", row)
            self.cash -= value + (0 if row.reason in FREE else fee)
            after = before + row.quantity if row.position else 0.0
            if abs(before + row.quantity - row.position) > ERROR * abs(row.quantity):
                self.fault("position", row)
            if before * after <= 0:
                self.entry[symbol] = row.price
                self.due.discard(symbol)
                self.leaving.discard(symbol)
            elif abs(after) > abs(before):
                self.entry[symbol] = (before * self.entry[symbol] + value) / after
            self.shares[symbol] = after
            self.findings.fills[row.reason] += 1

    def may_trade(self, bar, quantity):
        return bar.can_buy if quantity > 0 else bar.can_sell

    def check_price(self, row, quote):
        price = quote
        if row.reason not in FREE:
            price = self.tariffs[row.symbol].price(row.quantity, quote)
            self.tariffs[row.symbol].tally(row.quantity, quote)
        if abs(price - row.price) > ERROR * quote:
            self.fault("price", f"the quote is {quote}: {row}")

    def known(self, opens):
        """The positions' values and the equity, without the closes that are still to come."""
        values = self.values(opens) | {symbol: bar.value for symbol, bar in self.running.items()}
        return values, self.worth(opens) - sum(bar.gain for bar in self.running.values())

    def trade(self, orders, bars, opens):
        growing = [row for row in orders if grows(self.shares[row.symbol], row.position)]
        chosen = [row for row in orders if row.reason == "order"]
        before = self.known(opens)[0]
        for row in orders:
            self.check_price(row, opens[row.symbol])
            if row.reason != "order" and row.target == row.previous_level:
                continue
            held_for = self.age.get(row.symbol, 0)
            leaving = not row.position and self.outside.get(row.symbol)
            too_soon = held_for < self.rules.get("min_hold_bars", 0)
            if self.shares[row.symbol] and too_soon and not leaving:
                self.fault("min_hold_bars", row)
            self.age[row.symbol] = 0
        self.book_all(chosen, bars)
        uncut, sized_for = self.known(opens)
        self.book_all([row for row in orders if row not in chosen], bars)
        values, equity = self.known(opens)
        lots = any(self.tariffs[row.symbol].lot for row in orders)
        for row in chosen:
            lot = self.tariffs[row.symbol].lot or 0
            wanted = (
                row.target * self.tariffs[row.symbol].last.weight * sized_for / opens[row.symbol]
            )
            # Rounding changes the costs of all, and so moves each by a little more than its lot.
            error = 1.05 * lot + 1e-3 * abs(wanted) if lots else ERROR * abs(wanted)
            error += abs(wanted) * (1 - equity / sized_for)  # of orders that a cut then enlarged
            odd = lot and abs(math.remainder(row.position, lot))
            if abs(row.position - wanted) > error or odd > ERROR * abs(wanted):
                self.fault("size", f"it should leave {wanted}: {row}")
        if equity > 0:
            self.check_cuts(orders, bars, uncut, values, equity, before)
        if not growing:
            return
        traded = sum(abs(row.quantity) * opens[row.symbol] for row in orders)
        margin = self.account["maintenance_margin"]
        broken = self.broken(values, equity, self.book, traded, margin)
        first = min(self.running.values(), key=lambda bar: bar.ends, default=None)
        stopped = first.stopped == self.time.date() if first else self.stopped_for_today
        for row in growing:
            outside = self.outside.get(row.symbol) or not getattr(
                bars[row.symbol], "in_universe", 1
            )
            causes = {
                "in_universe": outside,
                "max_drawdown": self.placed_frozen[row.symbol],
                "daily_loss_limit": stopped,
                "too_new": "max_volatility" in self.book and self.covariance.is_new(row.symbol),
                "cut_adds": row.reason != "order",
                "flat_during": bars[row.symbol].begins_late,
                "must_exit": bars[row.symbol].must_exit,
                "leaving": self.barred[row.symbol],
                "exit_adds": row.reduce_only,
            }
            for promise in broken | {name for name, holds in causes.items() if holds}:
                self.fault(promise, row)

    def volatility(self, weights):
        return self.covariance.volatility(weights, still_open=self.running)

    def broken(self, values, equity, limits, traded=0, margin=0):
        return limits_broken(values, equity, traded, limits, self.groups, margin, self.volatility)

    def check_volatility(self, values, equity, before, free):
        """Where some names cannot trade, it is enough that no smaller share of the rest helps."""
        now, limit = self.volatility(values), self.book["max_volatility"] * equity
        limit *= 1 + TOLERANCE * (now <= self.volatility(before) * (1 + ERROR))
        if now > limit * (1 + ERROR):
            shares = [
                {s: v * (n / 20 if s in free else 1) for s, v in values.items()} for n in range(20)
            ]
            if min(map(self.volatility, shares)) < max(limit, now / (1 + TOLERANCE)):
                self.fault("max_volatility", f"{now / equity} was not cut, in {values}")

    def check_cuts(self, orders, bars, uncut, values, equity, before):
        """No limit is left passed while a name that adds to it could have been cut; and a cut goes
        no further than its limit."""
        net, limits = sum(values.values()), loosened(self.book, TOLERANCE)
        net_before = sum(before.values())
        if (net - net_before) * math.copysign(1, net) > ERROR * equity:
            limits |= {name: self.book[name] for name in self.book.keys() & {"max_net"}}
        if net - net_before > ERROR * equity:
            limits |= {name: self.book[name] for name in self.book.keys() & {"min_cash"}}
        free = {s for s in bars if self.shares[s] and self.may_trade(bars[s], -self.shares[s])}
        if limits.pop("max_volatility", None):
            self.check_volatility(values, equity, before, free)
        for name, limit in limits.items():
            for symbol in free:
                concerned = {
                    "max_position": {symbol: values[symbol]},
                    "max_group": {
                        s: v for s, v in values.items() if self.groups[s] == self.groups[symbol]
                    }
                    if name == "max_group"
                    else None,
                    "max_net": values if values[symbol] * net > 0 else {},
                    "min_cash": values if values[symbol] > 0 else None,
                }.get(name, values)
                if concerned and self.broken(concerned, equity, {name: limit}):
                    overshot = self.tariffs[symbol].lot and "max_net" in {r.reason for r in orders}
                    if not overshot:
                        self.fault(name, f"{symbol} was not cut, in {values} of {equity}")
        reasons = {row.reason for row in orders} - {"order"}
        if reasons and not self.broken(uncut, equity, loosened(self.book, 0)):
            self.fault("cut", f"nothing called for {orders}")
        if reasons and not any(self.tariffs[symbol].lot for symbol in values):
            emptied = any(not row.position for row in orders if row.reason != "order")
            near = self.broken(values, equity, loosened(self.book, -1e-3))
            if not (near & reasons or emptied):
                self.fault("cut", f"it went too far: {orders}")

    def meet_ranges(self, rows, bars, opens):
        """Each stop that is reached must fill, unless the book's margin or equity gave out."""
        worst, stops = dict(opens), {}
        for symbol, bar in bars.items():
            side = 1 if self.shares[symbol] > 0 else -1
            worst[symbol] = bar.low if side > 0 else bar.high
            if self.shares[symbol] and "stop_loss" in self.rules and symbol not in self.due:
                stop = self.entry[symbol] * (1 - side * self.rules["stop_loss"])
                if side * worst[symbol] <= side * stop:
                    stops[symbol] = side * min(side * stop, side * bar.open)
        called = self.short_of_margin(worst | stops) and self.account["maintenance_margin"]
        if any(row.reason == "ruin" for row in rows):
            self.book_all(rows, bars)
            if self.worth(opens) > ERROR * self.peak or any(self.shares.values()):
                self.fault("ruin", f"it left {self.cash} and {self.values(opens)}")
            return
        if called:
            self.liquidate(rows, bars, worst | stops)
            return
        for row in rows:
            self.check_price(row, stops.pop(row.symbol, float("inf")))
            if row.reason != "stop_loss":
                self.fault(row.reason, row)
        self.book_all(rows, bars)
        for symbol in stops:
            self.due.add(symbol)
            if self.may_trade(bars[symbol], -self.shares[symbol]):
                self.fault("stop_loss", f"{symbol} was not stopped")
        if self.values(worst) and self.worth(worst) <= 0 and not rows:
            self.fault("ruin", "equity was below 0 inside the bar")

    def liquidate(self, rows, bars, ends):
        """All at one share of the way from the open to `ends`, where equity is the margin."""
        starts = ends | {symbol: bar.open for symbol, bar in bars.items()}
        low, high = 0.0, 1.0
        for _ in range(60):
            share = (low + high) / 2
            prices = {s: starts[s] + share * (ends[s] - starts[s]) for s in ends}
            low, high = (low, share) if self.short_of_margin(prices) else (share, high)
        for row in rows:
            self.check_price(row, prices[row.symbol])
        self.book_all(rows, bars)
        for symbol in self.values(ends):
            bar = bars.get(symbol)
            if symbol not in self.due and bar and self.may_trade(bar, -self.shares[symbol]):
                self.fault("liquidation", f"{symbol} was left")
            self.due.add(symbol)

    def close(self, bars):
        self.marks |= {symbol: bar.close for symbol, bar in bars.items()}
        self.equity = self.worth(self.marks)
        self.peak = max(self.peak, self.equity)
        self.frozen |= self.equity <= self.peak * (1 - self.rules.get("max_drawdown", 2))
        floor = self.day_start * (1 - self.rules.get("daily_loss_limit", 2))
        self.stopped_for_today |= self.equity <= floor
        for symbol, bar in bars.items():
            self.covariance.note(bar)
            self.age[symbol] = self.age.get(symbol, 0) + 1
            self.outside[symbol] = not getattr(bar, "in_universe", 1)
            self.placed_frozen[symbol] = self.frozen
            self.tariffs[symbol].last, self.barred[symbol] = (
                bar.rates,
                bar.must_exit or bar.ends_late,
            )
            if self.barred[symbol]:
                self.must_leave(symbol)
        weights = [value / self.equity for value in self.values(self.marks).values()]
        self.findings.closes.append(
            (self.time, self.equity, self.cash, sum(map(abs, weights)), sum(weights), len(weights))
        )
