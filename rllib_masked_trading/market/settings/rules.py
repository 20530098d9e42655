"""The `rules` section of an experiment."""

from typing import Annotated, Any, ClassVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator

from rllib_masked_trading.market.settings.schedule import minute_of_day, read_window
from rllib_masked_trading.market.settings.values import Count, ImportPath, Positive, Share
from rllib_masked_trading.settings import Flat, Section

MAX_WINDOWS = 1000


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
