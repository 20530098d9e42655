"""Settings of the account, its rules and its reward."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, field_validator, model_validator

from rllib_masked_trading.data.calendars import names_in
from rllib_masked_trading.data.sessions import zone_of
from rllib_masked_trading.data.settings import MAX_CONTEXTS, DataSettings, Series
from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.market.rules.schedule import minute_of_day, read_window
from rllib_masked_trading.market.symbol_settings import (
    MAX_LEVELS,
    BarsPerYear,
    Bps,
    Cash,
    Currency,
    Interest,
    Margin,
    Multiplier,
    Positions,
    Positive,
    Rate,
    SymbolSettings,
    Volatility,
)
from rllib_masked_trading.settings import Flat, Section

MAX_WINDOWS = 1000
# Yearly, where `borrow_rate` is unset: about what brokers ask for liquid shares, and for a loan.
SHORT_RATE, LOAN_RATE, LOAN_MARKUP = 0.005, 0.05, 0.015
HOME = "USD"  # the account's money, where `currency` does not say


def _check_import_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", path):
        raise ValueError(f"write the function as module:name, not {path!r}")
    return path


ImportPath = Annotated[str, AfterValidator(_check_import_path)]
Share = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=0, le=10**9)]
Column = Annotated[str, Field(min_length=1)]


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


class RuleSettings(Section):
    ADDED: ClassVar[Flat] = {
        "flat_during": (),
        "flat_spare_bars": 1,
        "max_real_leverage": None,
        "observe_limits": False,
        "limit_tolerance": None,
    }

    min_hold_bars: Count = 0
    """The minimum holding period: a non-zero level cannot change until this many closes have passed
    since its fill."""
    stop_loss: Share | None = None
    """Exit when the price is this fraction (0.02 is 2%) worse than the entry price."""
    take_profit: Positive | None = None
    """Exit when the price is this fraction better than the entry price."""
    trailing_stop: Share | None = None
    """Exit when the price is this fraction worse than its best value between the entry and the
    previous bar."""
    max_hold_bars: Annotated[Count, Field(ge=1)] | None = None
    """The maximum holding period: exit at the close of a position's n-th bar."""
    long_only: bool = False
    """Block every short level."""
    allowed_positions: tuple[float, ...] | None = None
    """The levels that this account is allowed to enter."""
    max_leverage: Positive | None = None
    """Block levels whose absolute value is over this, and reduce a position that drifts past it."""
    max_real_leverage: Positive | None = None
    """Reduce a position to its level when a bar opens with its value over this × equity. Default:
    `max_leverage` plus its tolerance."""
    limit_tolerance: Annotated[float, Field(ge=0, le=100)] | None = 0.02
    """How far prices may push exposure past `max_leverage` or a book's limit, as a fraction of that
    limit, before [a forced reduction](book.md#limits). With `null`, limits only block orders that
    increase exposure."""
    lot_size: Positive | None = None
    """Hold whole multiples of this quantity, rounded toward zero."""
    min_order_value: Positive | None = None
    """Block orders worth less than this in cash."""
    max_step: Positive | None = None
    """Block orders that change the level by more than this."""
    max_volume_share: Positive | None = None
    """Block orders larger than this fraction of the last bar's volume."""
    cooldown_bars: Count = 0
    """After a stop-loss or trailing stop, stay flat for this many decisions."""
    max_trades_per_day: Annotated[Count, Field(ge=1)] | None = None
    """After this many fills in a day, exposure can only shrink until the next day."""
    daily_loss_limit: Share | None = None
    """After losing this fraction of the day's opening equity, exposure can only shrink that day."""
    max_drawdown: Share | None = None
    """After equity falls this fraction below its peak, exposure can only shrink from then on."""
    trading_hours: tuple[str, str] | None = None
    """Opening and closing time, as `["09:30", "16:00"]`. They may span midnight."""
    flat_during: tuple[tuple[str, str], ...] = Field((), max_length=MAX_WINDOWS)
    """Hold no position [in these windows](rules.md#being-flat), such as `[["Fri 20:00", "Sun
    22:00"]]`."""
    flat_spare_bars: int = Field(1, ge=0, le=1000)
    """Exit this many bars earlier than `flat_during` requires, in case bars are missing."""
    timezone: str = "UTC"
    """The exchange's time zone, for trading hours, `flat_during` and the end of a day. Default:
    `data.exchange_timezone`, then the zone of a single `data.calendar`, then `data.timezone`."""
    t_plus_one: bool = False
    """Never sell on the day of purchase."""
    mask_function: ImportPath | None = None
    """Your own `module:function` that narrows the mask."""
    min_confidence: float = Field(0, ge=0, le=1)
    """Hold instead of increasing exposure when the greedy action's
    [confidence](rules.md#the-confidence-gate) is under this."""
    confidence_temperature: Positive = 0.1
    """A Q network's confidence is the softmax of its legal Q-values over this temperature."""
    observe_limits: bool = False
    """Add 11 values to the observation, which show [how near each rule is to
    binding](rules.md#observing-the-limits)."""

    @property
    def need_clock(self) -> bool:
        """Whether the mask depends on when a bar ends."""
        daily = self.max_trades_per_day or self.daily_loss_limit or self.t_plus_one
        return bool(daily or self.trading_hours or self.flat_during)

    @field_validator("trading_hours")
    @classmethod
    def _check_hours(cls, hours: tuple[str, str] | None) -> tuple[str, str] | None:
        if hours and minute_of_day(hours[0]) == minute_of_day(hours[1]):
            raise ValueError("the opening and closing times are the same")
        return hours

    @field_validator("flat_during", mode="before")
    @classmethod
    def _one_window_is_a_list_of_one(cls, value: Any) -> Any:
        is_one = isinstance(value, list | tuple) and value and isinstance(value[0], str)
        return [value] if is_one else value or ()

    @field_validator("flat_during")
    @classmethod
    def _check_windows(cls, windows: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        for start, end in windows:
            read_window(start, end)
        return windows

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"unknown time zone {name!r}; write it as America/New_York") from None
        return name


class RewardSettings(Section):
    ADDED: ClassVar[Flat] = {"guide": False, "risk_aversion": 0}

    guide: bool = True
    """If the features predict returns, learn from [each action's expected value](learning.md),
    given that forecast and the costs. Setting `drawdown_penalty`, `function` or `clamp` turns it
    off."""
    risk_aversion: float = Field(0, ge=0, le=1e6)
    """Subtract half this × the [predicted variance](size.md#risk-aversion) of the account's or the
    book's return from each reward."""
    drawdown_penalty: float = Field(0, ge=0)
    """Each step adds this rate × min(0, the open position's unrealized return)."""
    function: ImportPath | None = None
    """Your own `module:function` that reshapes the reward."""
    scale: Positive | None = None
    """The factor by which the learner's reward is multiplied. Default: 1 / (training volatility ×
    leverage), or a scale that the guide sets."""
    clamp: bool = False
    """Clamp scaled rewards between bounds that adapt to the wins and losses seen."""
    clamp_alpha: float = Field(0.4, gt=0, le=1)
    """The weight of the newest value in the clamp's moving averages. Values under 0.4 count as
    0.4."""
    clamp_moving_win_bound: bool = False
    """Let the win bound follow the average win, and scale the loss bound with it."""

    @property
    def may_guide(self) -> bool:
        """A guide knows nothing of a reshaped reward, and would outweigh it."""
        return self.guide and not (self.drawdown_penalty or self.function or self.clamp)


class MarketSettings(Section):
    """The sections of an experiment that make a trading env."""

    ADDED: ClassVar[Flat] = {"book": None}

    data: DataSettings
    account: AccountSettings = AccountSettings()
    rules: RuleSettings = RuleSettings()
    reward: RewardSettings = RewardSettings()
    book: BookSettings | None = None

    @property
    def reads_volatility(self) -> bool:
        """Whether a decision needs the last `account.volatility_bars` returns."""
        return self.account.is_sized or bool(self.book and self.book.max_volatility)

    @model_validator(mode="after")
    def _check_rules_against_book(self) -> Self:
        for name in ("max_leverage", "max_real_leverage"):
            if self.book and getattr(self.rules, name):
                raise ValueError(
                    f"rules.{name} is for an account of one name. In a book, book.max_gross limits "
                    "the leverage, and book.max_position each name"
                )
        for symbol, own in self.account.by_symbol.items():
            if self.book and own.interest_rate is not None:
                raise ValueError(
                    f"account.by_symbol.{symbol}.interest_rate: a book has one pool of cash, and "
                    "so one rate; set account.interest_rate"
                )
        return self

    @model_validator(mode="after")
    def _check_rules_against_account(self) -> Self:
        if unknown := set(self.rules.allowed_positions or ()) - set(self.account.levels):
            raise ValueError(
                f"rules.allowed_positions has {sorted(unknown)}, which account.positions lacks"
            )
        if self.reward.clamp_moving_win_bound and not self.reward.clamp:
            raise ValueError("reward.clamp_moving_win_bound needs reward.clamp: true")
        return self

    @model_validator(mode="after")
    def _share_zone_and_columns(self) -> Self:
        """What one section takes from another still counts as unset, and so follows a change."""
        if "timezone" not in self.rules.model_fields_set:
            own = "exchange_timezone" in self.data.model_fields_set and self.data.exchange_timezone
            self.__dict__["rules"] = self.rules.model_copy()
            names = names_in(self.data.calendar)
            own = own or (len(names) == 1 and zone_of(names.pop()))
            self.rules.__dict__["timezone"] = own or self.data.timezone
        data = self.data.on_exchange(self.rules.timezone)
        data = data.for_book() if self.book else data
        self.__dict__["data"] = data.for_account(
            cost_columns=self.account.columns,
            least_bars=(self.account.volatility_bars + 1) * self.reads_volatility,
            futures=self.account.by_name("future"),
            fx=self.account.fx,
            currencies=self.account.by_name("currency"),
        )
        return self

    def with_data(self, data: DataSettings) -> Self:
        """With its own `data` at other `sources`, of which the exchange rates are the account's."""
        rates = {"account": self.account.model_copy(update={"fx": data.fx})} if data.fx else {}
        return self.model_copy(update={"data": data, **rates})
