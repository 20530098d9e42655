"""Settings of the account, its rules and its reward."""

import re
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, field_validator, model_validator

from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.settings import Section

MAX_LEVELS = 101
MAX_LEVERAGE = 100


def _check_import_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", path):
        raise ValueError(f"write the function as module:name, not {path!r}")
    return path


ImportPath = Annotated[str, AfterValidator(_check_import_path)]
Share = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=0, le=10**9)]


def minute_of_day(clock: str) -> int:
    match = re.fullmatch(r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)", clock)
    if not match:
        raise ValueError(f"write a time of day as HH:MM, not {clock!r}")
    return int(match[1]) * 60 + int(match[2])


class AccountSettings(Section):
    cash: float = Field(100_000, gt=0, le=1e15)
    """Starting cash, shared equally among the symbols unless they make a `book`."""
    positions: tuple[float, ...] = (-1, -0.5, 0, 0.5, 1)
    """Action i asks for level `positions[i]`, a multiple of equity. 0 must be among them."""
    fee_bps: float = Field(1, ge=0, le=1000)
    """Fee on each fill, in basis points of the filled value."""
    fee_fixed: float = Field(0, ge=0)
    """Fee on each fill, in cash."""
    slippage_bps: float = Field(1, ge=0, le=1000)
    """How far each fill price moves against the account, in basis points."""
    borrow_rate: float = Field(0, ge=0, le=100)
    """Yearly rate (0.03 is 3%) on short value and on negative cash; a year is 365 days."""
    maintenance_margin: float = Field(0, ge=0, lt=1)
    """Liquidate a position when equity falls to this share of its value."""
    delist_after_days: float = Field(14, gt=0, le=100_000)
    """Close a symbol that has had no bar for this many calendar days while others had."""
    delist_loss: float = Field(0, ge=0, le=1)
    """A delisted symbol is closed at its last price less this share of it."""

    @field_validator("positions")
    @classmethod
    def _check_positions(cls, positions: tuple[float, ...]) -> tuple[float, ...]:
        if 0 not in positions:
            raise ValueError("0 must be among the levels, so that a position can be closed")
        if len(set(positions)) != len(positions) or not 2 <= len(positions) <= MAX_LEVELS:
            raise ValueError(f"give 2 to {MAX_LEVELS} different levels")
        if max(map(abs, positions)) > MAX_LEVERAGE:
            raise ValueError(f"a level is a multiple of equity, at most {MAX_LEVERAGE} in size")
        return positions

    @model_validator(mode="after")
    def _check_costs(self) -> Self:
        if self.leverage * (1.1 * self.fee_bps + self.slippage_bps) >= 1e4:
            raise ValueError("one order at the largest level would cost more than all the equity")
        return self

    @property
    def leverage(self) -> float:
        return max(map(abs, self.positions))


class RuleSettings(Section):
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
    """Block levels larger than this in size. A losing position can still drift past it."""
    max_real_leverage: Positive | None = None
    """Cut a position back to its level when a bar opens with its value over this × equity."""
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
    timezone: str = "UTC"
    """The exchange's time zone, for trading hours and for where a day ends."""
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
        return bool(daily or self.trading_hours)

    @field_validator("trading_hours")
    @classmethod
    def _check_hours(cls, hours: tuple[str, str] | None) -> tuple[str, str] | None:
        if hours and minute_of_day(hours[0]) == minute_of_day(hours[1]):
            raise ValueError("the opening and closing times are the same")
        return hours

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"unknown time zone {name!r}; write it as America/New_York") from None
        return name


class RewardSettings(Section):
    drawdown_penalty: float = Field(0, ge=0)
    """Each step adds this rate × min(0, the open position's unrealized return)."""
    function: ImportPath | None = None
    """Your own `module:function` that reshapes the reward."""
    scale: Positive | None = None
    """What the learner's reward is multiplied by. Unset: 1 / (training volatility × leverage)."""
    clamp: bool = False
    """Clamp scaled rewards between bounds that adapt to the wins and losses seen."""
    clamp_alpha: float = Field(0.4, gt=0, le=1)
    """Weight of the new value in the clamp's averages. At least 0.4 is used."""
    clamp_moving_win_bound: bool = False
    """Let the win bound follow the average win, and scale the loss bound with it."""


class MarketSettings(Section):
    """The sections of an experiment that make a trading env."""

    data: DataSettings
    account: AccountSettings = AccountSettings()
    rules: RuleSettings = RuleSettings()
    reward: RewardSettings = RewardSettings()
    book: BookSettings | None = None

    @model_validator(mode="after")
    def _check_rules_against_book(self) -> Self:
        for name in ("max_leverage", "max_real_leverage"):
            if self.book and getattr(self.rules, name):
                raise ValueError(
                    f"rules.{name} is for an account of one name. In a book, book.max_gross limits "
                    "the leverage, book.max_position each name, and account.maintenance_margin "
                    "their drift"
                )
        return self

    @model_validator(mode="after")
    def _check_rules_against_account(self) -> Self:
        unknown = set(self.rules.allowed_positions or ()) - set(self.account.positions)
        if unknown:
            raise ValueError(
                f"rules.allowed_positions has {sorted(unknown)}, which account.positions lacks"
            )
        if self.reward.clamp_moving_win_bound and not self.reward.clamp:
            raise ValueError("reward.clamp_moving_win_bound needs reward.clamp: true")
        return self

    @model_validator(mode="after")
    def _share_the_exchanges_zone(self) -> Self:
        self.__dict__["data"] = self.data.on_exchange(self.rules.timezone)
        return self
