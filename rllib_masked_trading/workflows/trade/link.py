"""The one way to a broker: what it says is checked, and its errors are cleared of keys."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from rllib_masked_trading.credentials import without_keys
from rllib_masked_trading.data.bars import EPOCH
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Action, Broker, RejectedError, Ticket
from rllib_masked_trading.live.brokers.paper import Paper
from rllib_masked_trading.workflows.trade.journal import OPEN, Entry
from rllib_masked_trading.workflows.trade.settings import NotYetError

if TYPE_CHECKING:
    import pandas as pd

STATES = (OPEN, "filled", "cancelled", "rejected")


def moment(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)


def microseconds(time: datetime) -> int:
    if not time.tzinfo:
        raise UserError(f"the broker gave a time with no zone, {time}")
    return (time - EPOCH) // timedelta(microseconds=1)


def guarded(what: str, call: Callable[..., Any], *arguments: object) -> Any:
    """A library's error may quote its request, and a traceback would show it whole."""
    try:
        return call(*arguments)
    except RejectedError as error:
        raise RejectedError(_line(error)) from None
    except UserError as error:
        raise UserError(_line(error)) from None
    except Exception as error:
        raise NotYetError(
            f"the broker failed to {what} ({type(error).__name__}: {_line(error):.300}); the next "
            "call asks it again and continues"
        ) from None


def _line(text: object) -> str:
    return " ".join(without_keys(str(text)).split())


class Link:
    def __init__(self, broker: Broker, venue: Broker) -> None:
        """Orders go to the `venue`, which is the `broker` unless this is a dry run."""
        self._broker, self.venue = broker, venue
        self.on_paper = isinstance(broker, Paper)
        self.has_bars = type(broker).bars is not Broker.bars

    def send(self, entry: Entry) -> None:
        guarded(f"confirm an order for {entry.symbol}", self.venue.send, _ticket(entry))

    def cancel(self, entry: Entry) -> None:
        guarded(f"cancel an order for {entry.symbol}", self.venue.cancel, _ticket(entry))

    def status(self, entry: Entry) -> dict[str, Any] | None:
        """As the fields of an `Entry`."""
        found = guarded(f"report an order for {entry.symbol}", self.venue.status, _ticket(entry))
        if found is None:
            return None
        numbers = {key: float(getattr(found, key)) for key in ("filled", "price", "fee")}
        filled, price, _ = numbers.values()
        sound = found.state in STATES and all(map(math.isfinite, numbers.values()))
        if not sound or filled * entry.quantity < 0 or (filled and price <= 0):
            raise UserError(
                f"the broker's status of {entry.client_id}, for {entry.quantity:g} {entry.symbol}, "
                f"cannot be right: {_line(found)}. A sale's `filled` is negative, and has a price"
            )
        time = found.time and microseconds(found.time)
        return numbers | {"state": found.state, "time": time, "note": _line(found.reason)}

    def positions(self) -> dict[str, float] | None:
        if (found := guarded("list its positions", self._broker.positions)) is None:
            return None
        held = {str(symbol): float(quantity) for symbol, quantity in found.items() if quantity}
        if not all(map(math.isfinite, held.values())):
            raise UserError("the broker gave a position that is not a number")
        return held

    def cash(self) -> float | None:
        return guarded("give its cash", self._broker.cash)

    def tradable(self, symbol: str, quantity: float, price: float) -> float:
        return float(guarded(f"size {symbol}", self._broker.tradable, symbol, quantity, price))

    def actions(self, symbols: Sequence[str], start: int, end: int) -> list[Action]:
        span = moment(start), moment(end)
        return guarded("list splits and dividends", self._broker.actions, symbols, *span)

    def bars(self, symbols: Sequence[str], start: int, end: int) -> "pd.DataFrame":
        return guarded("give bars", self._broker.bars, symbols, moment(start), moment(end))


def _ticket(entry: Entry) -> Ticket:
    what = entry.client_id, entry.symbol, entry.quantity, moment(entry.recorded)
    return Ticket(*what, entry.stop_price, bool(entry.reduces), entry.batch, entry.contract)
