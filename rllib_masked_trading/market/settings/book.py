"""The `book` section of an experiment."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.settings.values import Volatility
from rllib_masked_trading.settings import Flat, Section

MAX_NAMES = 5000
MAX_GROUPS = 255
NO_DQN = (
    "DQN cannot train a book: its target is the best action that will be legal, and in a book "
    "that depends on what the other names choose, which a replayed step cannot know. Use "
    "algorithm.name: ppo or a2c"
)

Weight = Annotated[float, Field(gt=0)]
Cap = Annotated[float, Field(ge=0)]


class BookSettings(Section):
    """With this section, even an empty one, the symbols share one pool of cash. A weight is a
    position's value divided by the book's equity. Each limit is off unless set."""

    ADDED: ClassVar[Flat] = {"max_volatility": None}

    max_names: Annotated[int, Field(ge=1)] | None = None
    """The maximum number of names held at once."""
    max_gross: Weight | None = None
    """The maximum gross exposure: the sum of the absolute weights."""
    max_net: Weight | None = None
    """The maximum net exposure, long or short: the absolute sum of the weights."""
    max_position: Weight | None = None
    """The maximum absolute weight of one name."""
    groups: dict[str, str] | None = None
    """A map from each symbol to its group. Default: the bars' `sector` column."""
    max_group: Cap | dict[str, Cap] | None = None
    """The maximum gross exposure of a group, as one number for all groups or a map by group."""
    max_turnover: Weight | None = None
    """The maximum value that one bar's orders trade, as a fraction of equity."""
    min_cash: float | None = None
    """The minimum cash, as a fraction of equity. Short sales add to cash, and 0 forbids
    borrowing."""
    max_volatility: Volatility | None = None
    """The maximum [predicted volatility](book.md#volatility), annualized: 0.15 is 15%."""

    @field_validator("groups", "max_group", mode="before")
    @classmethod
    def _as_text(cls, value: Any, info: Any) -> Any:
        """Tickers and sector codes may be digits, which YAML reads as numbers."""
        if not isinstance(value, Mapping):
            return value
        text = _text if info.field_name == "groups" else lambda cap: cap
        return {_text(key): text(item) for key, item in value.items()}

    def check_levels(
        self, levels: Sequence[float], groups: Sequence[str] = (), in_turn: bool = True
    ) -> None:
        """Refuse limits under which a flat book could take none of these levels. Names that need
        not choose `in_turn` can hedge each other. With no `levels`, nothing is known yet."""
        if not levels:
            return
        sizes = self.model_dump(exclude={"max_names", "groups", "min_cash", "max_volatility"})
        sizes["max_net"] = self.max_net if in_turn else None
        if isinstance(self.max_group, dict) and groups:
            sizes["max_group"] = max(float(self.max_group.get(g, "inf")) for g in groups)
        smallest = min(abs(level) for level in levels if level)
        for name, limit in sizes.items():
            if isinstance(limit, float) and limit < smallest:
                raise UserError(
                    f"book.{name} is {limit:g} and the smallest level {smallest:g}, so the name "
                    "that chooses first could never take a position; raise the limit, or give "
                    "account.positions smaller levels: each is a fraction of the whole book's "
                    "equity"
                )
        if self.min_cash is not None and self.min_cash > 1 - min(filter(None, levels)) + 1e-9:
            raise UserError(
                f"book.min_cash is {self.min_cash:g}, which no position of account.positions "
                "leaves; it is a fraction of equity, so 0.05 keeps 5% in cash"
            )


def _text(value: Any) -> Any:
    return str(value) if type(value) is int else value
