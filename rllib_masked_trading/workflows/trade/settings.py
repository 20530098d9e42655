"""How an account or a book is traded, and the refusals that pass by themselves."""

from typing import Any, Self

from pydantic import Field, model_validator

from rllib_masked_trading.data.settings import Names
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.settings import Section


class NotYetError(UserError):
    """A refusal that may pass by itself, so `--follow` tries again."""


class TradeSettings(Section):
    """The flags of `masked-trading trade`, and the keywords of `trade`."""

    bars: Any = None
    """The latest bars: anything that `data.source` may be. Unset, they come from the broker, or
    else from the policy's own source."""
    symbols: Names | None = None
    """Trade only these. The state remembers them."""
    context: dict[str, Any] = Field(default={})
    """The latest rows of each context, by name. Unset, the policy's own sources are read again."""
    overrides: dict[str, Any] = Field(default={})
    """How the bars are read, such as `{"data.separator": ";"}`; and `account.fx`'s files."""
    cash: float | None = Field(None, gt=0, le=1e15)
    """All that has been paid in: the policy's `account.cash` if unset. A later change is a deposit
    or a withdrawal."""
    now: Any = None
    """The time to go by, in place of this machine's clock."""
    live: bool = False
    """Allow real money."""
    dry_run: bool = False
    """Show the orders, and send and store nothing."""
    flatten: bool = False
    """Close every position, and stay flat until `resume`."""
    resume: bool = False
    """Trade again from the next bar, after `flatten`."""
    accept_positions: bool = False
    """Take the broker's positions where they differ from the book's."""
    allow_gaps: bool = False
    """Go on although a bar or a context's row is missing, or a booked close has changed."""
    max_order: float | None = Field(None, gt=0)
    """The most that an order may be worth, unless it only reduces a position."""
    max_turnover: float | None = Field(None, gt=0)
    """The most that a day's orders may be worth, after which positions are only reduced."""
    max_bar_age: str | None = None
    """A last bar is stale this long after its close. Unset: when the next one should close."""
    session_close: str | None = None
    """When a day's last bar closes, in `rules.timezone`, for a policy with no calendar."""
    wait: float = Field(30, ge=0, le=86_400)
    """Seconds to wait for the fills on which other orders depend."""
    allow_imports: bool = False
    """Run the code that the policy names."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        Freshness.parse(self.model_dump(include={"max_bar_age", "session_close"}))
        if self.flatten and self.resume:
            raise ValueError("give flatten or resume, not both")
        if other := [key for key in self.overrides if not key.startswith(("data.", "account.fx."))]:
            raise ValueError(
                f"{other[0]} is the policy's own; trading sets only data.* and account.fx.*"
            )
        return self
