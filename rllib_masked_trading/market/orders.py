"""An order, and the fills that answer it. Decisions, backtests and kept accounts share them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel.exits import EXITS, STOP_LOSS, TRAILING_STOP
from rllib_masked_trading.market.rules.cuts import CUTS

# Of a trade: the policy's own order, each forced exit, and each cut back to a limit. An exit has
# the index that it has in EXITS.
REASONS = ("order", *EXITS[1:], *CUTS[1:], "max_leverage")
# Of an order that is still open at a close: the rest of one that was filled in part, and one that
# waits for its name's next bar. If that was an exit when placed, it may only give up shares.
OWED, WAITING, WAITING_EXIT = "owed", "waiting", "waiting_exit"
ROLL = "roll"  # of the two orders that move a position to its next contract


@dataclass(frozen=True)
class Fill:
    """One execution, as a broker reports it."""

    quantity: float
    """Positive for a purchase, negative for a sale; 0 for an order that was rejected."""
    price: float
    """It may be 0 where the quantity is."""
    target: float
    """The level that the order was for: the decision's `target`, or 0 for any exit."""
    fee: float = 0.0
    stop: bool = False
    """Whether a stop-loss or trailing stop sent the order, which starts the cooldown."""
    reason: str = field(default="order", compare=False, repr=False, kw_only=True)
    """Its order's. The ledger only asks whether it is `roll`, which changes no position."""
    contract: str | None = field(default=None, repr=False, kw_only=True)
    """Of a future. Unset, it is that of the bar at whose close the order was made."""

    def __post_init__(self) -> None:
        numbers = {name: getattr(self, name) for name in ("quantity", "price", "fee")}
        priced = all(map(math.isfinite, numbers.values())) and self.price >= 0
        if not (priced and (self.price or not self.quantity)):
            raise UserError(f"{self} needs finite numbers and a positive price")
        for name, value in numbers.items():
            if not isinstance(value, int):  # a Decimal, or 32 bits
                object.__setattr__(self, name, float(value))

    @property
    def roll(self) -> bool:
        return self.reason == ROLL


@dataclass(frozen=True, slots=True)
class Order:
    """What to send the broker, estimated as if the next bar opened at the last close.

    `target` is the level that it trades to. `reason` is `order` for the policy's own, `owed` for
    the rest of one that was filled in part, or else the rule that calls for it: an exit that is
    due, or a cut back to a limit, is an order even beside a hold.

    `stop_price` and `target_price` are those of the position after the order, or after a hold.
    They are null when it is flat, or the policy has no such rule.

    A future's order is for its `contract`. While the position is in an earlier one, `roll` has the
    two orders that close it there and open it in this. Send them first, even beside a hold.
    """

    side: Literal["buy", "sell", "hold"]
    quantity: float
    stop_price: float | None
    target_price: float | None
    symbol: str | None = None
    target: float = 0.0
    reason: str = "order"
    contract: str | None = None
    roll: "tuple[Order, ...]" = ()

    @classmethod
    def of(
        cls,
        symbol: str | None,
        signed: float,
        target: float,
        reason: str = "order",
        stop_price: float = 0.0,
        target_price: float = 0.0,
    ) -> Self:
        """From the kernel's numbers: a sale is negative, and a price of 0 is none."""
        return cls(
            "buy" if signed > 0 else "sell" if signed < 0 else "hold",
            abs(signed),
            stop_price if stop_price > 0 else None,
            target_price if target_price > 0 else None,
            symbol,
            target,
            reason,
        )

    @property
    def signed(self) -> float:
        """Its quantity, negative for a sale."""
        return -self.quantity if self.side == "sell" else self.quantity

    @property
    def legs(self) -> "tuple[Order, ...]":
        """All that there is to send, in turn: any roll, and itself unless it is a hold."""
        return (*self.roll, *[replace(self, roll=())] * (self.side != "hold"))

    def in_contract(self, contract: str, held: float, held_in: str, level: float) -> Self:
        """For that `contract`, of a position that is so much `held_in` this or another."""
        sides = ((held_in, -held), (contract, held)) if held and held_in != contract else ()
        roll = (replace(self.of(self.symbol, q, level, ROLL), contract=name) for name, q in sides)
        return replace(self, contract=contract, roll=tuple(roll))

    def fill(self, price: float, fee: float = 0.0, quantity: float | None = None) -> Fill:
        """The `Fill` that answers it: whole, unless the `quantity` that was traded is given."""
        traded = math.copysign(self.quantity if quantity is None else quantity, self.signed)
        is_stop = self.reason in (EXITS[STOP_LOSS], EXITS[TRAILING_STOP])
        return Fill(
            traded, price, self.target, fee, is_stop, reason=self.reason, contract=self.contract
        )


def read_owed(position: Mapping[str, Any], symbol: str | None = None) -> Order | None:
    """From the validated state of an account, or of a book's name."""
    if not position.get("owed"):
        return None
    return Order.of(symbol, position["owed"], position.get("owed_level", position["level"]), OWED)


def read_waiting(position: Mapping[str, Any], symbol: str | None = None) -> Order | None:
    """From the same. It has no quantity until its name has a price again."""
    if position.get("waiting", position["level"]) == position["level"]:
        return None
    reason = WAITING_EXIT if position.get("waiting_is_exit") else WAITING
    return Order.of(symbol, 0.0, position["waiting"], reason)


def as_state(order: Order | None) -> dict[str, Any]:
    """The fields from which `read_owed` or `read_waiting` reads an open order."""
    if order is None:
        return {}
    if order.reason == OWED:
        return {"owed": order.signed, "owed_level": order.target}
    return {"waiting": order.target, "waiting_is_exit": order.reason == WAITING_EXIT}
