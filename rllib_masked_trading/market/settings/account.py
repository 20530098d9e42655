"""The `account` section of an experiment: its cash, levels and costs."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from rllib_masked_trading.data.settings import MAX_CONTEXTS, Series
from rllib_masked_trading.market.settings.symbol import SymbolSettings
from rllib_masked_trading.market.settings.values import (
    MAX_LEVELS,
    BarsPerYear,
    Bps,
    Cash,
    Column,
    Currency,
    Interest,
    Margin,
    Multiplier,
    Positions,
    Positive,
    Rate,
    Volatility,
)
from rllib_masked_trading.settings import Flat, Section

# Yearly, where `borrow_rate` is unset: about what brokers ask for liquid shares, and for a loan.
SHORT_RATE, LOAN_RATE, LOAN_MARKUP = 0.005, 0.05, 0.015
HOME = "USD"  # the account's money, where `currency` does not say


class AccountSettings(Section):
    ADDED: ClassVar[Flat] = {
        "maintenance_margin": 0,
        "delist_after_days": 14,  # never closing such a symbol was a fault, and is not kept
        "delist_loss": 0,
        **dict.fromkeys(("fee_per_share", "fee_min", "buy_tax_bps", "sell_tax_bps"), 0),
        **dict.fromkeys(("spread", "impact", "interest_rate"), 0),
        **dict.fromkeys(("fee_max", "fee_max_bps")),
        **dict.fromkeys(("spread_column", "borrow_column", "funding_column")),
        "impact_bars": 20,
        "multiplier": 1,
        "by_symbol": {},
        "traded_prices": False,
        **dict.fromkeys(("target_volatility", "bars_per_year")),
        "volatility_bars": 60,
        **{"future": False, "currency": None, "fx": {}},
    }

    cash: float = Field(100_000, gt=0, le=1e15)
    """Starting cash. It is divided equally among the symbols, unless they form a `book`."""
    positions: Positions = (-1, -0.5, 0, 0.5, 1)
    """The target positions (levels), as multiples of equity. Action i asks for `positions[i]`. The
    list must include 0."""
    target_volatility: Volatility | None = None
    """Size positions [by volatility](size.md): at level 1, a position's annualized volatility is
    this fraction of equity."""
    volatility_bars: int = Field(60, ge=2, le=1000)
    """The number of returns, up to the last close, whose root mean square estimates volatility."""
    bars_per_year: BarsPerYear | None = None
    """The factor that annualizes variance. Default: counted on the training bars, and saved with
    the policy."""
    fee_bps: float = Field(1, ge=0, le=1000)
    """Fee on each fill, in basis points of the filled value."""
    fee_fixed: float = Field(0, ge=0)
    """Fee on each fill, in cash."""
    fee_per_share: Cash = 0
    """Fee per share or contract, in cash. [Costs](costs.md) gives the formula of each cost."""
    fee_min: Cash = 0
    """The minimum total fee of an order, in cash."""
    fee_max: Positive | None = None
    """The maximum total fee of an order, in cash."""
    fee_max_bps: Annotated[Bps, Field(gt=0)] | None = None
    """The maximum total fee of an order, in basis points of its value. It overrides `fee_min`."""
    buy_tax_bps: Bps = 0
    """Tax on each purchase, in basis points of the filled value."""
    sell_tax_bps: Bps = 0
    """Tax on each sale, in basis points of the filled value."""
    spread: Cash = 0
    """The bid-ask spread, in price units. Each fill pays half of it."""
    spread_column: Column | None = None
    """A column that holds the spread. Each fill pays half of the last closed bar's value."""
    impact: Rate = 0
    """Market impact: a fill's price moves by this × volatility × √(shares / volume). A typical
    value is 1."""
    impact_bars: int = Field(20, ge=1, le=1000)
    """The number of recent bars over which `impact` averages volatility and volume."""
    slippage_bps: float = Field(1, ge=0, le=1000)
    """How far each fill price moves against the account, in basis points."""
    borrow_rate: Rate | None = None
    """The annual rate (0.03 is 3%) paid on short value and on negative cash. Default: 0.5% on
    shorts, and on negative cash the larger of 5% and `interest_rate` + 1.5 points."""
    borrow_column: Column | None = None
    """A column that holds the annual rate on short value. It replaces `borrow_rate` for shorts."""
    funding_column: Column | None = None
    """A column that holds the funding rate: the fraction of a position's value that longs pay
    shorts at that bar's open."""
    interest_rate: Interest = 0
    """The annual rate earned on cash. Sharpe ratios then use returns in excess of it."""
    multiplier: Multiplier = 1
    """The contract multiplier: one contract is worth this × the price. Quantities, lots and volume
    then count contracts."""
    future: bool = False
    """Trade [futures](futures.md): profit comes from back-adjusted points, rolls pay costs, and
    opening a position spends no cash."""
    currency: Currency | None = None
    """The currency of the prices and of costs given in cash. It is also the account's base
    currency, unless `fx` has a rate for it. The default base currency is USD."""
    fx: Series = Field(default={}, max_length=MAX_CONTEXTS)
    """Exchange rates for [each other currency](futures.md#currencies), in base currency per unit,
    such as `{EUR: eurusd.csv}`. Each file is read like a context."""
    by_symbol: dict[str, SymbolSettings] = Field(default={})
    """Per-symbol costs, contract terms, currency, margin, lot size or [levels](size.md), such as
    `{ES: {multiplier: 50, lot_size: 1}}`."""
    traded_prices: bool = False
    """Trade at [unadjusted prices](live-accounts.md#traded-prices), with splits and dividends."""
    maintenance_margin: Margin = 0
    """Liquidate a position when equity falls to this fraction of the position's value."""
    delist_after_days: float = Field(14, gt=0, le=100_000)
    """Treat a symbol as delisted once it has had no bar for this many calendar days, while other
    symbols had bars."""
    delist_loss: float = Field(0, ge=0, le=1)
    """The fraction of its last price that a delisted symbol loses when its position is closed."""

    @field_validator("by_symbol", mode="before")
    @classmethod
    def _symbols_are_text(cls, value: Any) -> Any:
        """YAML reads the ticker 7203 as a number."""
        if not isinstance(value, Mapping):
            return value
        return {str(key) if type(key) is int else key: own for key, own in value.items()}

    @model_validator(mode="after")
    def _check_costs(self) -> Self:
        if len(self.levels) > MAX_LEVELS:
            raise ValueError(f"all symbols' positions together may have {MAX_LEVELS} levels")
        for symbol, own in {"": None, **self.by_symbol}.items():
            costs, whose = self.with_costs(own), f"by_symbol.{symbol}: " if own else ""
            if not costs._bears(1):
                raise ValueError(
                    f"{whose}one order at the largest level would cost more than all the equity"
                )
            if costs.fee_min > (costs.fee_max or costs.fee_min):
                raise ValueError(f"{whose}fee_min, {costs.fee_min:g}, is over fee_max")
            if costs.spread and self.spread_column:
                raise ValueError(f"{whose}give spread or spread_column, not both")
            if own and own.borrow_rate is not None and self.borrow_column:
                raise ValueError(f"{whose}borrow_column already gives each symbol's borrow_rate")
        return self

    @model_validator(mode="after")
    def _check_currencies(self) -> Self:
        home = HOME if self.currency is None or self.currency in self.fx else self.currency
        for symbol, own in self.by_symbol.items():
            if own.currency not in (None, home, *self.fx):
                raise ValueError(
                    f"by_symbol.{symbol} is in {own.currency}, and the account in {home}. Give "
                    f"account.fx.{own.currency} a file of rates, or set account.currency to "
                    f"{own.currency} if that is the account's money"
                )
        return self

    def of(self, symbol: str | None) -> Self:
        """With that symbol's own settings in place."""
        return self.with_costs(self.by_symbol.get(symbol or ""))

    def by_name(self, setting: str) -> dict[str, Any]:
        """Its value for any symbol, under "", and for each that has its own."""
        own = {symbol: getattr(each, setting) for symbol, each in self.by_symbol.items()}
        return {"": getattr(self, setting)} | {s: v for s, v in own.items() if v is not None}

    @property
    def is_foreign(self) -> bool:
        """Whether its prices are in another currency than the account's."""
        return self.currency in self.fx

    def with_costs(self, own: SymbolSettings | None) -> Self:
        if own is None:
            return self
        given = own.model_dump(exclude_none=True, exclude={"lot_size"})
        return self.model_copy(update=given | {"by_symbol": {}})

    def bears(self, times: float) -> bool:
        """Whether costs that many times as high would still leave prices and equity positive."""
        return all(self.with_costs(own)._bears(times) for own in (None, *self.by_symbol.values()))

    def _bears(self, times: float) -> bool:
        bps = 1.1 * (self.fee_bps + max(self.buy_tax_bps, self.sell_tax_bps)) + self.slippage_bps
        return times * self.leverage * bps < 1e4 and times * self.slippage_bps < 2500

    @property
    def short_rate(self) -> float:
        return SHORT_RATE if self.borrow_rate is None else self.borrow_rate

    def loan_rate(self, interest_rate: float) -> float:
        """On negative cash, in an account whose positive cash earns `interest_rate`."""
        unset = max(LOAN_RATE, interest_rate + LOAN_MARKUP)
        return unset if self.borrow_rate is None else self.borrow_rate

    @property
    def for_deciding(self) -> Self:
        """Less what happens between bars, on which the size of no order depends."""
        return self.model_copy(update={"borrow_column": None, "funding_column": None})

    def uses(self, name: str) -> bool:
        """Whether any symbol has that cost."""
        return any(getattr(costs, name) for costs in (self, *self.by_symbol.values()))

    @property
    def columns(self) -> dict[str, str]:
        """Those that the bars must have, by setting."""
        names = ("spread_column", "borrow_column", "funding_column")
        return {name: column for name in names if (column := getattr(self, name))}

    @property
    def leverage(self) -> float:
        return max(map(abs, self.levels))

    @property
    def levels(self) -> tuple[float, ...]:
        """Of the actions: `positions`, or all in order if some symbol's own add to them."""
        own = {level for each in self.by_symbol.values() for level in each.positions or ()}
        return self.positions if own <= {*self.positions} else (*sorted(own | {*self.positions}),)

    def positions_of(self, symbol: str | None) -> tuple[float, ...]:
        own = self.by_symbol.get(symbol or "")
        return (own and own.positions) or self.positions

    @property
    def is_sized(self) -> bool:
        """Whether the weight of any symbol's levels follows its volatility."""
        return self.uses("target_volatility")

    @property
    def fixed_weights(self) -> tuple[float, ...]:
        """The levels, if each is always the same share of equity; or else none."""
        return () if self.is_sized else self.levels

    def unsized(self, positions: tuple[float, ...]) -> Self:
        """With the same costs, and these plain multiples of equity for every symbol."""
        plain = {"positions": None, "target_volatility": None}
        own = {symbol: each.model_copy(update=plain) for symbol, each in self.by_symbol.items()}
        return self.model_copy(update=plain | {"positions": positions, "by_symbol": own})
