"""One account's shares and cash, rebuilt from its fills."""

import math
from typing import NamedTuple

from tests.audit.tape import DAY

ERROR = 1e-9  # the relative error that docs/rules.md allows at each limit
STOPS = ("stop_loss", "trailing_stop")
FREE = ("ruin", "delisted", "cash_in_lieu")


class Row(NamedTuple):
    """A row of trades.parquet."""

    time: int
    reason: str
    filled: bool
    quantity: float
    price: float
    fee: float
    position: float
    cash: float
    target: float
    previous_level: float
    reduce_only: bool


def sign(value):
    return (value > 0) - (value < 0)


def near(a, b, scale=0.0, error=ERROR):
    return abs(a - b) <= error * max(abs(a), abs(b), scale)


def adds(before, after):
    return abs(after) > abs(before) or before * after < 0


class Books:
    def __init__(self, cash, account, rules, tariff):
        self.account, self.rules, self.tariff = account, rules, tariff
        self.cash, self.shares, self.level = cash, 0.0, 0.0
        self.closing_shares = 0.0
        self.entry = self.best = 0.0
        self.now = 0  # the present bar's number, which the next three hold too
        self.opened = self.ordered = self.stopped = -math.inf
        self.due = set()  # several only where prices tie
        self.surely_due = False  # a price that only just touches a stop may count or not
        self.ruined = False
        self.closing_cash = self.closing_equity = self.peak = self.day_start = cash
        self.day, self.fills_today, self.bought_today = None, 0, 0.0
        self.trough, self.drawdown = cash, 0.0  # the day's lowest close, and the worst ever

    def equity(self, price):
        return self.cash + self.shares * price

    def start_day(self, day):
        self.day, self.fills_today, self.bought_today = day, 0, 0.0
        self.day_start = self.trough = self.closing_equity

    def accrue(self, last, bar):
        years, tariff = (bar.time - last.time) / (365 * DAY), self.tariff
        if tariff.future:  # `cash` is the equity less the position, and none of that was spent
            self.cash += tariff.interest(self.closing_equity, years)
            self.cash -= tariff.carry(0, 0, years, self.shares, bar.open, bar.rates.funding)
            if self.shares and bar.rolls:
                self.cash -= tariff.roll(self.shares, last.close, last.close - bar.dividend)
            return
        if self.shares:
            value, loan = self.shares * last.close, max(-self.cash, 0)
            shares = self.shares * bar.split
            self.cash -= tariff.carry(value, loan, years, shares, bar.open, bar.rates.funding)
        if tariff.interest_rate:
            self.cash += tariff.interest(self.closing_cash, years)

    def restate(self, last, bar):
        """Returns the price at which the position must be paid out, if it is too small to keep."""
        if not self.shares or (bar.split == 1 and not bar.dividend):
            return None
        self.shares, paid, price, too_few = self.tariff.restate(self.shares, last.close, bar)
        self.cash += paid
        self.entry, self.best = (each * price / last.close for each in (self.entry, self.best))
        self.bought_today = min(self.bought_today * bar.split, max(self.shares, 0))
        return price if too_few else None

    def must_leave(self, reason):
        if self.shares and not self.surely_due:
            self.due.add(reason)
            self.surely_due = True

    def close_bar(self, bar):
        shares = self.shares
        if shares and (bar.has_open or self.opened != self.now):
            self.best = max(self.best, bar.high) if shares > 0 else min(self.best, bar.low)
        if bar.must_exit or bar.ends_late:
            self.must_leave("must_exit" if bar.must_exit else "flat_during")
        self.closing_cash, self.closing_shares = self.cash, shares
        self.closing_equity = equity = self.cash + shares * bar.close
        if equity > self.peak:
            self.peak = equity
        elif equity <= 0:
            self.ruined = True
        if equity < self.trough:
            self.trough = equity
        if equity < self.peak * (1 - self.drawdown):
            self.drawdown = 1 - equity / self.peak

    def sizes(self, level, price, cash, shares=None, at_most=math.inf):
        """The least and the most shares that `level` can mean at `price`, after costs and lots."""
        level = sign(level) * min(abs(level) * self.tariff.last.weight, at_most)
        if level == 0:
            return 0.0, 0.0
        shares = self.shares if shares is None else shares
        value, tariff = shares * price, self.tariff
        if tariff.is_flat:
            short_by = level * (cash + value - tariff.fee_fixed) - value
            side, slippage = sign(short_by), tariff.slippage_bps / 1e4
            cost = slippage + (1 + side * slippage) * tariff.fee_bps / 1e4
            exact = shares + short_by / (price * (1 + level * side * cost))
        else:
            exact = tariff.landing(shares, level, price, cash + value)
        error = ERROR * (1 + abs(level)) * (abs(cash) + abs(value)) / price
        least, most = (max(exact * sign(level) + off, 0) for off in (-error, error))
        if lot := tariff.lot:
            least, most = math.floor(least / lot) * lot, math.floor(most / lot) * lot
        return least * sign(level), most * sign(level)

    def exits(self, level, last):
        """Whether an order for `level` is an exit at the close of `last`. Both, if it is a tie."""
        held = abs(self.closing_shares) if self.shares else 0
        if self.shares * level < 0 or not held:
            return {False}
        return {
            abs(level) < abs(self.level) if near(abs(size), held, error=1e-15) else abs(size) < held
            for size in self.sizes(level, last.close, self.closing_cash, self.closing_shares)
        }

    def book(self, row):
        """Enter a fill. Returns the columns in which it disagrees with the books."""
        before, after, paid = self.shares, row.position, row.quantity * row.price
        fee = 0 if row.reason in FREE else self.tariff.fee(row.quantity, row.price)
        if self.tariff.future:
            row = row._replace(cash=row.cash - after * row.price)
        scale = abs(paid) + abs(self.cash) + abs(before) * self.entry
        agrees = (
            ("fee", near(row.fee, fee)),
            ("position", row.quantity and near(after, before + row.quantity, abs(before))),
            ("cash", near(row.cash, self.cash - paid - row.fee, scale)),
        )
        # Going on from the row's own figures keeps rounding from piling up.
        self.shares, self.cash, self.level = after, row.cash, row.target if after else 0.0
        self.fills_today += 1
        self.bought_today += max(max(after, 0) - max(before, 0), 0)
        if sign(after) != sign(before):
            self.entry = self.best = row.price
            self.opened, self.due, self.surely_due = self.now, set(), False
        elif abs(after) > abs(before):
            self.entry = (before * self.entry + paid) / after
        if after == 0:
            self.ordered, self.bought_today = -math.inf, 0.0
        elif row.reason == "order":
            self.ordered = self.now
        if row.reason in STOPS:
            self.stopped = self.now
        self.ruined |= row.reason == "ruin"
        return [name for name, right in agrees if not right]
