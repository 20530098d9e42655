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
    """Starting cash, shared equally among the symbols unless they make a `book`."""
    positions: Positions = (-1, -0.5, 0, 0.5, 1)
    """Action i asks for level `positions[i]`, a multiple of equity. 0 must be among them."""
    target_volatility: Volatility | None = None
    """Level 1 is the position whose own [yearly volatility](size.md) is this share of equity."""
    volatility_bars: int = Field(60, ge=2, le=1000)
    """Volatility is the root mean square of this many returns, up to the last close."""
    bars_per_year: BarsPerYear | None = None
    """For a yearly volatility. Unset: counted on the training bars, and kept with the policy."""
    fee_bps: float = Field(1, ge=0, le=1000)
    """Fee on each fill, in basis points of the filled value."""
    fee_fixed: float = Field(0, ge=0)
    """Fee on each fill, in cash."""
    fee_per_share: Cash = 0
    """Fee for each share or contract, in cash. See [Costs](costs.md) for this and what follows."""
    fee_min: Cash = 0
    """An order's whole fee is at least this, in cash."""
    fee_max: Positive | None = None
    """An order's whole fee is at most this, in cash."""
    fee_max_bps: Annotated[Bps, Field(gt=0)] | None = None
    """An order's whole fee is at most this, in basis points of its value, even under `fee_min`."""
    buy_tax_bps: Bps = 0
    """Tax on each purchase, in basis points of the filled value."""
    sell_tax_bps: Bps = 0
    """Tax on each sale, in basis points of the filled value."""
    spread: Cash = 0
    """Ask less bid, in price. A fill pays half."""
    spread_column: Column | None = None
    """The same from a column: a fill pays half of that of the last closed bar."""
    impact: Rate = 0
    """A fill moves the price by this × volatility × √(shares / volume). About 1 is usual."""
    impact_bars: int = Field(20, ge=1, le=1000)
    """The latest bars, over which that volatility and volume are averaged."""
    slippage_bps: float = Field(1, ge=0, le=1000)
    """How far each fill price moves against the account, in basis points."""
    borrow_rate: Rate | None = None
    """Yearly rate (0.03 is 3%) on short value and on negative cash. Unset: 0.5% on shorts, and on
    cash 5%, or 1.5 points over `interest_rate` if that is more."""
    borrow_column: Column | None = None
    """A column with the yearly rate on short value, in place of `borrow_rate` for shorts."""
    funding_column: Column | None = None
    """A column with the share of its value that a long pays a short, at that bar's open."""
    interest_rate: Interest = 0
    """Yearly rate earned on cash. Sharpe ratios are then in excess of it."""
    multiplier: Multiplier = 1
    """A contract is worth this × the price. Quantities, lots and volume then count contracts."""
    future: bool = False
    """Trade [futures](futures.md): profit in points, rolls that cost, and no cash spent."""
    currency: Currency | None = None
    """That of the prices, and of costs in cash. It is the account's money, unless `fx` has a rate
    for it. Unset, the account's money is USD."""
    fx: Series = Field(default={}, max_length=MAX_CONTEXTS)
    """The account's money for one unit of [each other currency](futures.md#currencies), read like
    a context: `{EUR: eurusd.csv}`."""
    by_symbol: dict[str, SymbolSettings] = Field(default={})
    """A symbol's own costs, contract, currency, margin, lot or [levels](size.md):
    `{ES: {multiplier: 50, lot_size: 1}}`."""
    traded_prices: bool = False
    """Trade at [unadjusted prices](live-accounts.md#traded-prices), with splits and dividends."""
    maintenance_margin: Margin = 0
    """Liquidate a position when equity falls to this share of its value."""
    delist_after_days: float = Field(14, gt=0, le=100_000)
    """Close a symbol that has had no bar for this many calendar days while others had."""
    delist_loss: float = Field(0, ge=0, le=1)
    """A delisted symbol is closed at its last price less this share of it."""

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
    """Keep a non-flat level until this many closes have passed since its fill."""
    stop_loss: Share | None = None
    """Exit when the price is this share (0.02 is 2%) worse than the entry price."""
    take_profit: Positive | None = None
    """Exit when the price is this share better than the entry price."""
    trailing_stop: Share | None = None
    """Exit when the price is this share worse than its best, up to the last bar, since entry."""
    max_hold_bars: Annotated[Count, Field(ge=1)] | None = None
    """Exit at the close of a position's n-th bar."""
    long_only: bool = False
    """Block every short level."""
    allowed_positions: tuple[float, ...] | None = None
    """The levels that this account is cleared to enter."""
    max_leverage: Positive | None = None
    """Block levels larger than this in size, and cut back a position that drifts past it."""
    max_real_leverage: Positive | None = None
    """Cut a position back to its level when a bar opens with its value over this × equity. Unset:
    `max_leverage`, with its tolerance."""
    limit_tolerance: Annotated[float, Field(ge=0, le=100)] | None = 0.02
    """How far prices may take `max_leverage` or a book's limit past itself, as a share of it,
    before it is [traded back](book.md#limits). With `null`, limits only block what adds."""
    lot_size: Positive | None = None
    """Hold whole multiples of this quantity, rounded toward flat."""
    min_order_value: Positive | None = None
    """Block orders worth less than this in cash."""
    max_step: Positive | None = None
    """Block orders that change the level by more than this."""
    max_volume_share: Positive | None = None
    """Block orders larger than this share of the last bar's volume."""
    cooldown_bars: Count = 0
    """After a stop-loss or trailing stop, stay flat for this many decisions."""
    max_trades_per_day: Annotated[Count, Field(ge=1)] | None = None
    """After this many fills in a day, exposure can only shrink until the next day."""
    daily_loss_limit: Share | None = None
    """After losing this share of the day's opening equity, exposure can only shrink that day."""
    max_drawdown: Share | None = None
    """After falling this share below peak equity, exposure can only shrink, for good."""
    trading_hours: tuple[str, str] | None = None
    """Opening and closing time, as `["09:30", "16:00"]`. They may span midnight."""
    flat_during: tuple[tuple[str, str], ...] = Field((), max_length=MAX_WINDOWS)
    """Hold nothing [in these windows](rules.md#being-flat): `[["Fri 20:00", "Sun 22:00"]]`."""
    flat_spare_bars: int = Field(1, ge=0, le=1000)
    """Exit this many bars before the last chance, in case that many are missing."""
    timezone: str = "UTC"
    """The exchange's time zone, for trading hours, `flat_during` and where a day ends. Unset:
    `data.exchange_timezone`, that of the one `data.calendar`, or else `data.timezone`."""
    t_plus_one: bool = False
    """Never sell on the day of purchase."""
    mask_function: ImportPath | None = None
    """Your own `module:function` that narrows the mask."""
    min_confidence: float = Field(0, ge=0, le=1)
    """A greedy decision that adds exposure with less confidence than this becomes a hold."""
    confidence_temperature: Positive = 0.1
    """A Q network's confidence is the softmax of its legal Q-values over this temperature."""
    observe_limits: bool = False
    """Let the policy see its cooldown and how near it is to each limit: 11 more observed values."""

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
    """Where the features predict returns, learn from [what each action is worth](learning.md) by
    that forecast and the costs. `drawdown_penalty`, `function` and `clamp` each turn it off."""
    risk_aversion: float = Field(0, ge=0, le=1e6)
    """A step loses half this × the [predicted variance](size.md#risk-aversion) of the account's or
    the book's return."""
    drawdown_penalty: float = Field(0, ge=0)
    """Each step adds this rate × min(0, the open position's unrealized return)."""
    function: ImportPath | None = None
    """Your own `module:function` that reshapes the reward."""
    scale: Positive | None = None
    """What the learner's reward is multiplied by. Unset: 1 / (training volatility × leverage), or
    the guide's own unit."""
    clamp: bool = False
    """Clamp scaled rewards between bounds that adapt to the wins and losses seen."""
    clamp_alpha: float = Field(0.4, gt=0, le=1)
    """Weight of the new value in the clamp's averages. At least 0.4 is used."""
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
