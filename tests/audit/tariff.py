"""docs/costs.md and docs/size.md, for one symbol. Here a contract is `multiplier` shares."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

COSTS = {
    **dict.fromkeys(("fee_per_share", "fee_min", "buy_tax_bps", "sell_tax_bps"), 0),
    **dict.fromkeys(("spread", "impact", "interest_rate"), 0),
    **dict.fromkeys(("fee_max", "fee_max_bps", "spread_column", "borrow_column", "funding_column")),
    "borrow_rate": None,
    **{
        "impact_bars": 20,
        "multiplier": 1,
        "by_symbol": {},
        "traded_prices": False,
        "future": False,
    },
    **{"target_volatility": None, "volatility_bars": 60, "bars_per_year": None},
}


class Rates(NamedTuple):
    """Those of one bar."""

    spread: float
    volatility: float
    volume: float  # in contracts
    borrow: float
    funding: float
    weight: float  # of level 1


class Tariff:
    def __init__(self, account, lot_size, symbol, totals=None):
        given = COSTS | account
        self.__dict__.update(given, lot_size=lot_size, cash_rate=given["borrow_rate"])
        self.__dict__.update(given["by_symbol"].get(symbol, {}))
        if self.cash_rate is None:
            self.cash_rate = max(0.05, self.interest_rate + 0.015)
        if self.borrow_rate is None:
            self.borrow_rate = 0.005
        self.lot = self.lot_size and self.lot_size * self.multiplier
        tiers = ("fee_per_share", "fee_min", "fee_max", "fee_max_bps", "spread", "spread_column")
        self.is_flat = not any(
            getattr(self, name) for name in (*tiers, "impact", "buy_tax_bps", "sell_tax_bps")
        )
        self.last = None  # the Rates of the last closed bar
        self.totals = Counter() if totals is None else totals

    def rates(self, bars):
        """For each of the symbol's `bars`: arrays by column, oldest first."""
        count = len(bars["close"])

        def column(name, otherwise):
            return np.nan_to_num(bars[name]) if name else np.full(count, otherwise)

        def recent(values):
            return values.rolling(self.impact_bars, min_periods=1).apply(np.nanmean, raw=True)

        # Both are for a fill on the next bar, and so in that bar's shares.
        shares = np.cumprod(bars.get("split", np.ones(count)))
        at_fill = np.append(shares[1:], shares[-1])
        volatility = volume = np.zeros(count)
        if self.impact:
            volatility = recent(self.returns(bars) ** 2).fillna(0) ** 0.5
            volume = recent(pd.Series(bars["volume"] / shares)) * at_fill
        spread, funding = column(self.spread_column, self.spread), column(self.funding_column, 0)
        spread = spread * shares / at_fill if self.spread_column else spread
        borrow = column(self.borrow_column, self.borrow_rate)
        columns = (spread, volatility, volume, borrow, funding, self.weights(bars))
        return list(map(Rates, *(each.tolist() for each in columns)))

    def returns(self, bars):
        if self.future:
            return pd.Series(bars["adj_close"]).diff() / pd.Series(bars["close"]).shift()
        return pd.Series(bars["adj_close" if self.traded_prices else "close"]).pct_change()

    def weights(self, bars):
        if not self.target_volatility:
            return np.ones(len(bars["close"]))
        squares = self.returns(bars) ** 2
        yearly = self.bars_per_year * squares.rolling(self.volatility_bars).apply(np.mean, raw=True)
        return (self.target_volatility / yearly.where(yearly > 0) ** 0.5).fillna(0).to_numpy()

    def moves(self, shares, quote):
        """By how much each cost moves the price of a share."""
        last, impact = self.last, 0.25 * bool(self.impact)
        if self.impact and last.volume:
            part = abs(shares) / self.multiplier / last.volume
            impact = min(self.impact * last.volatility * math.sqrt(part), 0.25)
        return {
            "slippage": quote * self.slippage_bps / 1e4,
            "spread": min(last.spread, quote) / 2,
            "impact": quote * impact,
        }

    def price(self, shares, quote):
        return quote + math.copysign(sum(self.moves(shares, quote).values()), shares)

    def charges(self, shares, price):
        value, contracts = abs(shares) * price, abs(shares) / self.multiplier
        fee = value * self.fee_bps / 1e4 + self.fee_fixed + contracts * self.fee_per_share
        caps = (
            self.fee_max or math.inf,
            value * self.fee_max_bps / 1e4 if self.fee_max_bps else math.inf,
        )
        tax = self.buy_tax_bps if shares > 0 else self.sell_tax_bps
        return {"fees": min(max(fee, self.fee_min), *caps), "tax": value * tax / 1e4}

    def fee(self, shares, price):
        return sum(self.charges(shares, price).values())

    def tally(self, shares, quote):
        self.totals.update({k: abs(shares) * move for k, move in self.moves(shares, quote).items()})
        self.totals.update(self.charges(shares, self.price(shares, quote)))

    def landing(self, held, level, quote, equity):
        """The shares that are worth `level` × what their order leaves of `equity`, by bisection."""

        def too_many(size):
            shares = math.copysign(size, level) - held
            price = self.price(shares, quote)
            left = equity - shares * (price - quote) - self.fee(shares, price)
            return size * quote > abs(level) * left

        now = max(held if level > 0 else -held, 0)
        if too_many(now) and too_many(0):
            return 0.0
        low, high = (0, now) if too_many(now) else (now, abs(level) * equity / quote)
        for _ in range(55):
            middle = (low + high) / 2
            low, high = (low, middle) if too_many(middle) else (middle, high)
        return math.copysign(low, level)

    def carry(self, value, loan, years, shares, bar_open, funding):
        """What a position worth `value` at the last close, `loan` of it borrowed, pays."""
        borrowing = (loan * self.cash_rate if value > 0 else -value * self.last.borrow) * years
        self.totals.update(borrowing=borrowing, funding=shares * bar_open * funding)
        return borrowing + shares * bar_open * funding

    def roll(self, shares, old, new):
        """What it costs to close at the one price, and to open at the other."""
        cost = 0
        for traded, quote in ((-shares, old), (shares, new)):
            price = self.price(traded, quote)
            cost += traded * (price - quote) + self.fee(traded, price)
        self.totals.update(rolls=cost)
        return cost

    def restate(self, shares, close, bar):
        """What the split and the dividend before `bar` make of `shares`: the shares, the cash and
        the last close. Too few for one share are left as they are, to be paid out at that close."""
        price, after = (close - bar.dividend) / bar.split, shares * bar.split
        kept, too_few = after, False
        if self.lot and bar.split != 1:
            share = min(self.lot, self.multiplier)
            kept = math.trunc(after / share * (1 + 1e-12)) * share
            kept, too_few = kept or after, not kept
        paid = {"dividend": shares * bar.dividend, "cash_in_lieu": (after - kept) * price}
        self.totals.update(paid)
        return kept, sum(paid.values()), price, too_few

    def interest(self, cash, years):
        earned = max(cash, 0) * self.interest_rate * years
        self.totals.update(interest=earned)
        return earned


def in_shares(trades, account):
    """trades.parquet, with its contracts as shares."""
    sizes = {s: Tariff(account, None, s).multiplier for s in set(trades["symbol"])}
    size = trades["symbol"].map(sizes).astype(float)
    return trades.assign(quantity=trades["quantity"] * size, position=trades["position"] * size)
