"""The sections of an experiment that make a trading env, and how they must agree."""

from typing import ClassVar, Self

from pydantic import model_validator

from rllib_masked_trading.data.calendars import names_in
from rllib_masked_trading.data.sessions import zone_of
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.market.settings.account import AccountSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.settings.reward import RewardSettings
from rllib_masked_trading.market.settings.rules import RuleSettings
from rllib_masked_trading.market.settings.symbol import SymbolSettings
from rllib_masked_trading.settings import Flat, Section

__all__ = [
    "AccountSettings",
    "BookSettings",
    "MarketSettings",
    "RewardSettings",
    "RuleSettings",
    "SymbolSettings",
]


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
