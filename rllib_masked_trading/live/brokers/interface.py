"""What `trade` asks of a broker. Subclass `Broker` to trade anywhere else.

Quantities are signed: a sale is negative. Times are aware, and amounts are in the account's money.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rllib_masked_trading.errors import UserError

if TYPE_CHECKING:
    import pandas as pd


class RejectedError(UserError):
    """From `send`: the broker has certainly not taken the order. The message says why."""


@dataclass(frozen=True)
class Setup:
    """What a broker is opened with."""

    interval: timedelta
    """Of the bars."""
    live: bool = False
    """Whether `--live` was given. Without it, use the broker's paper account if it has one."""
    folder: Path | None = None
    """That of `--state`. It is there once an order is sent."""
    timezone: str = "UTC"
    """Of times that carry none. A daily bar is stamped at its date's midnight there."""
    symbols: tuple[str, ...] = ()
    """Those of the book, as far as they are known before its bars are read."""


@dataclass(frozen=True)
class Ticket:
    """An order as it is sent: at the market, or with `stop_price` a stop that rests until it is
    cancelled. None takes a position through zero, since a flip comes as two."""

    client_id: str
    """20 letters and digits, the first a letter. A retry repeats it."""
    symbol: str
    quantity: float
    recorded: datetime
    """No order with this `client_id` was sent before then."""
    stop_price: float | None = None
    reduces: bool = False
    """Whether it only closes a position, or part of one."""
    batch: int = 0
    """It must not trade until its bar's orders of lower batches have filled."""
    contract: str | None = None
    """A future's, as the bars name it."""


@dataclass(frozen=True)
class Status:
    """An order so far. Any state but `open` is final, and one that expired is `cancelled`."""

    state: Literal["open", "filled", "cancelled", "rejected"]
    filled: float = 0.0
    """All that it has added to the position, signed, and net of a fee that is taken in kind."""
    price: float = 0.0
    """The average of its fills."""
    fee: float = 0.0
    """Of all its fills."""
    time: datetime | None = None
    """Of its latest fill."""
    reason: str = ""
    """Why it was rejected or cancelled."""


@dataclass(frozen=True)
class Action:
    """A split or a dividend."""

    symbol: str
    time: datetime
    """Any time within the first bar that opens without it, or in the gap before that bar."""
    split: float = 1.0
    """The new shares for one old."""
    dividend: float = 0.0
    """For one old share."""


class Broker(ABC):
    """The interface to a broker. It needs no storage, since `trade` records each ticket first.

    Any error but `RejectedError` means that the outcome is unknown. The step then ends, and the
    next one asks for the ticket's `status` before it sends anything. Give each request a timeout.
    """

    real_money: bool = True
    """If so, `trade` refuses to run without `--live`."""
    has_stops: bool = False
    """Whether it takes tickets with a `stop_price`. If not, stops are judged at each close."""
    keeps_batches: bool = False
    """Whether it takes a bar's tickets all at once, and itself keeps them in their `batch`es."""
    doubt_seconds: float = 0.0
    """How long an order that got no reply may take to show in `status`. Set it unless the broker
    refuses every second order with one `client_id`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def send(self, ticket: Ticket) -> None:
        """Place the order under its `client_id`, once. Never retry a request that may have
        arrived."""

    @abstractmethod
    def status(self, ticket: Ticket) -> Status | None:
        """None only if the broker certainly has no order with that `client_id`."""

    @abstractmethod
    def cancel(self, ticket: Ticket) -> None:
        """Ask to cancel the unfilled part; `status` confirms it. An order that has ended
        meanwhile is not an error.
        """

    @abstractmethod
    def positions(self) -> Mapping[str, float] | None:
        """All that the account holds, by symbol, or None if the broker cannot say."""

    def cash(self) -> float | None:
        """The account's cash, or None if unknown. A new state may not start with more."""
        return None

    def tradable(self, symbol: str, quantity: float, price: float) -> float:
        """The part of an order that the broker would take: rounded towards zero to its step, and
        0 under its minimum. `price` is the last close."""
        return quantity

    def actions(self, symbols: Sequence[str], start: datetime, end: datetime) -> list[Action]:
        """The splits and dividends from `start` to `end`, which may be in the future. They replace
        what the bars imply.
        """
        return []

    def bars(self, symbols: Sequence[str], start: datetime, end: datetime) -> "pd.DataFrame":
        """The bars that begin from `start` and before `end`, at unadjusted prices: `timestamp` (the
        bar's start), `symbol`, `open`, `high`, `low`, `close`, `volume`, and `adj_close` where
        there are splits or dividends. `trade` drops one that is still open.
        """
        raise UserError("this broker supplies no bars; give them with --bars")
