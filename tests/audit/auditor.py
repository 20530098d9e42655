"""Check a backtest against docs/rules.md and docs/costs.md, as a broker's back office would.

It is written from those pages and imports nothing of the package. It sees the bars, the settings
and trades.parquet, and never the mask or the simulator's accounts.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, isnan
from types import SimpleNamespace
from typing import NamedTuple

import pandas as pd

from tests.audit import promises
from tests.audit.books import ERROR, FREE, Books, Row, adds, near
from tests.audit.promises import Exit
from tests.audit.tape import nanoseconds, tapes
from tests.audit.tariff import COSTS, in_shares

ACCOUNT = {
    **{"cash": 100_000, "positions": [-1, -0.5, 0, 0.5, 1], "fee_bps": 1, "slippage_bps": 1},
    **dict.fromkeys(("fee_fixed", "maintenance_margin", "delist_loss"), 0),
    **{"delist_after_days": 14, **COSTS},
}
RULES = {
    **{"min_hold_bars": 0, "cooldown_bars": 0, "timezone": "UTC"},
    **{"flat_during": (), "flat_spare_bars": 1, "limit_tolerance": 0.02},
    **dict.fromkeys(("stop_loss", "trailing_stop", "take_profit", "max_hold_bars")),
    **dict.fromkeys(("long_only", "allowed_positions", "max_leverage", "max_real_leverage")),
    **dict.fromkeys(("lot_size", "min_order_value", "max_step", "max_volume_share")),
    **dict.fromkeys(("max_trades_per_day", "daily_loss_limit", "max_drawdown")),
    **dict.fromkeys(("trading_hours", "t_plus_one", "mask_function")),
}


class Violation(NamedTuple):
    promise: str
    symbol: str
    time: pd.Timestamp
    detail: str


@dataclass
class Findings:
    steps: int = 0
    """Bars after a symbol's first, up to its ruin."""
    fills: Counter = field(default_factory=Counter)
    """By reason."""
    waited: Counter = field(default_factory=Counter)
    """The fills of exits that had been due."""
    unfilled: Counter = field(default_factory=Counter)
    """Unfilled orders, under each cause that they had."""
    prices: set = field(default_factory=set)
    """Each (reason, has_open, has_high, has_low) among the fills."""
    costs: Counter = field(default_factory=Counter)
    """The total of each, and the interest earned."""
    violations: list = field(default_factory=list)


def audit(bars, account, rules, trades, targets=None, findings=None):
    """Add to `findings` what is in one backtest's `trades`. Settings are plain dicts.

    A blocked order leaves no row. With the user's `targets` too, it checks that no exit was
    blocked without cause, and that no order was made up.
    """
    findings = findings or Findings()
    unknown = (account.keys() - ACCOUNT.keys()) | (rules.keys() - RULES.keys())
    assert not unknown, f"the auditor does not know {unknown}"
    account, rules = SimpleNamespace(**ACCOUNT | account), SimpleNamespace(**RULES | rules)
    if targets is not None:
        bars = bars.merge(targets, how="left", on=["timestamp", "symbol"])
    trades = in_shares(trades, vars(account))
    trades = trades.assign(time=nanoseconds(trades["timestamp"]))
    rows = {symbol: deque() for symbol in bars["symbol"].unique()}
    for symbol, *row in zip(*(trades[n].tolist() for n in ("symbol", *Row._fields)), strict=True):
        rows[symbol].append(Row(*row))
    for symbol, tariff, tape in tapes(bars, account, rules, findings.costs):
        books = Books(account.cash / len(rows), account, rules, tariff)
        _Audit(symbol, books, rows[symbol], findings, targets is not None).walk(tape)
    return findings


class _Audit:
    """One symbol. The books follow the rows, right or wrong, so that one fault hides no other."""

    def __init__(self, symbol, books, rows, findings, knows_targets):
        self.symbol, self.books, self.rows, self.findings = symbol, books, rows, findings
        self.account, self.rules = books.account, books.rules
        self.knows_targets, self.tariff = knows_targets, books.tariff

    def walk(self, tape):
        books = self.books
        for last, bar in pairwise(tape):
            if books.ruined:
                break
            books.now += 1
            self.tariff.last = last.rates
            self.was_told_to_leave = promises.told_to_leave(books, last)
            leaving = books.shares and not isnan(last.target) and promises.must_pass(books, last)
            if bar.day != books.day:
                books.start_day(bar.day)
            if last.delisted is not None:
                self.delist(last)
            books.accrue(last, bar)
            self.pay_out_at = books.restate(last, bar)
            if bar.begins_late:
                books.must_leave("flat_during")
            self.time = bar.time
            if books.shares or (self.rows and self.rows[0].time <= bar.time):
                self.step(last, bar, leaving)
            books.close_bar(bar)
        else:
            if tape[-1].delisted is not None and not books.ruined:
                self.delist(tape[-1])
        self.findings.steps += books.now
        for row in self.rows:
            self.time = row.time
            self.fault("ruin" if books.ruined else row.reason, f"after the account's end: {row}")

    def step(self, last, bar, leaving):
        """Steps 2 to 6 of the list under "Within a bar", in order."""
        books = self.books
        unfilled = self.take("order", filled=False)
        held = books.shares
        if unfilled and not (near(unfilled.position, held) and self.same_cash(unfilled, last, bar)):
            self.fault("unfilled", f"it changed {held} shares or {books.cash} in cash: {unfilled}")
        if self.pay_out_at:
            self.expect(bar, [Exit("cash_in_lieu", self.pay_out_at, True)], True, "cash_in_lieu")
        if books.shares and not bar.has_open:
            self.force(bar, promises.in_range(books, bar))
        if books.shares:
            self.at_the_open(bar)
        cancelled = last.delisted is not None or bool(held and not books.shares)
        if unfilled:
            self.unfilled(last, bar, unfilled, cancelled)
        elif row := self.take("order"):
            self.order(last, bar, row, cancelled)
        elif leaving and not cancelled:
            self.fault("exits_stay_open", f"nothing came of the target of {last}")
        if books.shares and self.rules.max_real_leverage:
            self.cut(bar, "max_real_leverage", self.rules.max_real_leverage)
        elif books.shares and self.rules.max_leverage and self.rules.limit_tolerance is not None:
            self.cut(
                bar, "max_leverage", self.rules.max_leverage * (1 + self.rules.limit_tolerance)
            )
        if books.shares and bar.has_open:
            self.force(bar, promises.in_range(books, bar))
        limit = self.rules.max_hold_bars
        if books.shares and limit and books.now - books.opened + 1 >= limit:
            ruin = promises.at_price(books, bar.close, "ruin")
            self.force(bar, [*ruin, Exit("max_hold_bars", bar.close, True)])
        while self.rows and self.rows[0].time <= bar.time:
            row = self.rows.popleft()
            self.fault(row.reason, f"nothing called for {row}")
            if row.filled:
                self.book(bar, row)

    def fault(self, promise, detail):
        time = pd.Timestamp(self.time, tz="UTC")
        self.findings.violations.append(Violation(promise, self.symbol, time, detail))

    def peek(self):
        return self.rows[0] if self.rows and self.rows[0].time == self.time else None

    def take(self, reason, filled=True):
        row = self.peek()
        if row and row.reason == reason and row.filled == filled:
            self.check_level(row)
            return self.rows.popleft()
        return None

    def check_level(self, row):
        if row.previous_level != self.books.level and not self.tariff.lot:
            self.fault("level", f"the level was {self.books.level}: {row}")
        self.books.level = row.previous_level

    def same_cash(self, row, last, bar):
        books = self.books
        cash = books.cash + books.shares * (last.close - bar.dividend) * self.tariff.future
        return near(row.cash, cash, abs(books.shares) * bar.open + books.closing_equity)

    def price(self, row, quote):
        return quote if row.reason in FREE else self.tariff.price(row.quantity, quote)

    def book(self, bar, row, quote=None):
        """What holds for every fill."""
        books, lot = self.books, self.tariff.lot
        if quote is not None and row.reason not in FREE:
            self.tariff.tally(row.quantity, quote)
        if quote is not None and not near(row.price, self.price(row, quote)):
            self.fault("price", f"the quote is {quote}: {row}")
        if row.reason not in ("delisted", "cash_in_lieu"):
            low, high = (self.price(row, price) for price in (bar.low, bar.high))
            above, below = row.price > high * (1 + ERROR), row.price < low * (1 - ERROR)
            # With no open, a take-profit keeps its target even if the whole bar is better.
            modest = row.reason == "take_profit" and not bar.has_open
            if (above or below) and not (modest and above == (row.quantity > 0)):
                self.fault("outside_bar", f"{row} in {bar}")
        if row.reason not in FREE:
            for promise in promises.exchange(books, bar, row.position):
                self.fault(promise, str(row))
        if lot and not near(row.position, round(row.position / lot) * lot):
            self.fault("lot_size", str(row))
        if row.reason != "order" and (adds(books.shares, row.position) or not row.reduce_only):
            self.fault("exit_adds", str(row))
        if row.reason not in ("order", "max_leverage", "max_real_leverage") and (
            row.position or row.target
        ):
            self.fault(row.reason, f"it must close the whole position: {row}")
        had = f"from {books.shares} shares and {books.cash} in cash"
        for column in books.book(row):
            self.fault(column, f"{had}: {row}")
        self.findings.fills[row.reason] += 1
        self.findings.prices.add((row.reason, bar.has_open, bar.has_high, bar.has_low))

    def delist(self, last):
        self.time, books = last.delisted, self.books
        if books.shares:
            if row := self.take("delisted"):
                loss = self.account.delist_loss
                self.book(last, row, last.close * (1 - loss))
            else:
                self.fault("delisted", f"{books.shares} shares were not closed")

    def at_the_open(self, bar):
        books, margin = self.books, self.account.maintenance_margin
        value = abs(books.shares) * bar.open
        if not books.due and books.equity(bar.open) > (margin + 0.01) * value:
            return  # nowhere near, as on most bars
        self.force(bar, promises.at_price(books, bar.open, "ruin"))
        if books.due and not any(promises.exchange(books, bar, 0.0)):
            due = [Exit(reason, bar.open, False) for reason in sorted(books.due)]
            reason = self.expect(bar, due, books.surely_due, "exit_due")
            self.findings.waited.update([reason] if reason else [])
            books.due, books.surely_due = set(), False
        if books.shares and margin:
            self.force(bar, promises.at_price(books, bar.open, "liquidation", margin))

    def force(self, bar, exits):
        """The first of `exits` that is sure must happen, or one before it; or else become due."""
        if not exits:
            return
        books = self.books
        if books.surely_due or any(promises.exchange(books, bar, 0.0)):
            for reason, _, sure in exits:
                if reason not in ("ruin", "take_profit") and not books.surely_due:
                    books.due.add(reason)
                    books.surely_due = sure
            exits = [one for one in exits if one.reason == "ruin"]
        first = next((at for at, one in enumerate(exits) if one.sure), None)
        if first is None:
            self.expect(bar, exits, False, None)
        else:
            self.expect(bar, exits[: first + 1], True, exits[first].reason)

    def expect(self, bar, exits, required, promise):
        """Book the next row if it is one of `exits`, and return its reason."""
        row = self.peek()
        named = [one.quote for one in exits if row and row.reason == one.reason]
        priced = [quote for quote in named if near(row.price, self.price(row, quote))]
        if priced or (named and required):
            self.book(bar, self.take(row.reason), (priced or named)[-1])
            return row.reason
        if required:
            self.fault(promise, f"missing {exits}, in {bar}; the next row is {row}")
        return None

    def check_size(self, bar, row, at_most=inf):
        least, most = sorted(self.books.sizes(row.target, bar.open, self.books.cash, None, at_most))
        if not least - ERROR * abs(least) <= row.position <= most + ERROR * abs(most):
            self.fault("size", f"it should leave {least} to {most} shares: {row}")

    def check_order(self, last, row):
        """Its level is on offer, and it is marked as an exit exactly if it is one."""
        books = self.books
        offered = self.knows_targets or row.target in self.tariff.positions
        if not offered or row.target == books.level:
            self.fault("level", f"not an order: {row}")
        sent_out = self.was_told_to_leave and not row.target
        if self.knows_targets and row.target != last.target and not sent_out:
            self.fault("level", f"the target was {last.target}: {row}")
        if row.reduce_only not in books.exits(row.target, last):
            self.fault("reduce_only", f"from {books.shares} shares at {last.close}: {row}")

    def order(self, last, bar, row, cancelled):
        books = self.books
        if cancelled:
            self.fault("cancelled", str(row))
        else:
            self.check_order(last, row)
        self.check_size(bar, row)
        for promise in promises.order(books, last, bar, row.target, row.position, row.reduce_only):
            self.fault(promise, f"from {books.shares} shares: {row}")
        self.book(bar, row, bar.open)

    def unfilled(self, last, bar, row, cancelled):
        """A rule must account for it. So no risk rule holds up an exit."""
        books, causes = self.books, {"cancelled"}
        if not cancelled:
            self.check_order(last, row)
            causes = set()
            for after in books.sizes(row.target, bar.open, books.cash):
                if row.target and not after and not row.reduce_only:
                    causes.add("affordability")
                if after != books.shares:
                    exits = row.reduce_only
                    causes.update(promises.exchange(books, bar, after, -ERROR))
                    causes.update(
                        promises.order(books, last, bar, row.target, after, exits, -ERROR)
                    )
        if not causes:
            self.fault("unfilled", f"from {books.shares} shares, nothing forbade {row} in {bar}")
        self.findings.unfilled.update(causes)

    def cut(self, bar, reason, most):
        books, share, limit = self.books, 1 / most, min(most, self.rules.max_leverage or most)
        value = abs(books.shares) * bar.open
        excess, error = share * value - books.equity(bar.open), ERROR * value
        if excess < -error:
            return
        if row := self.take(reason):
            if row.target != books.level:
                self.fault("level", f"a cut keeps its level: {row}")
            self.check_size(bar, row, limit)
            self.book(bar, row, bar.open)
        elif excess > error:
            # Under lots the level may have changed with no row, so the cut could be of any size.
            after = books.sizes(books.level, bar.open, books.cash, None, limit)[0]
            after *= not self.tariff.lot
            if not any(promises.exchange(books, bar, after, -ERROR)):
                self.fault(reason, f"{value} on equity of {books.equity(bar.open)}")
