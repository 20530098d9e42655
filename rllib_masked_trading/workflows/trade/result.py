"""What a step tells its caller."""

from dataclasses import dataclass, field
from typing import Self

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.journal import SKIPPED, Entry
from rllib_masked_trading.workflows.trade.router import Router

_SHOWN = ("target", "reason", "stop_price", "contract", "client_id", "state", "note")


@dataclass(frozen=True)
class Traded:
    """What a step did. An order has its `symbol`, `side`, `quantity`, `filled`, `target`, `reason`,
    `stop_price`, `contract`, `client_id`, `state` and `note`."""

    bar: str
    """The last that has closed."""
    equity: float
    """At its close."""
    orders: list[Json]
    """Those that this step sent, in order."""
    open_orders: list[Json]
    """All that are at the broker, or wait to be sent."""
    positions: dict[str, float]
    """At that close."""
    outside: dict[str, float]
    """The broker's other holdings, which are left alone."""
    booked: int
    """How many bars were new."""
    policy: str
    """The fingerprint of the one that decided."""
    notes: list[str]
    seconds_left: float = field(default=0.0, repr=False, compare=False)
    """Until there may be more to do."""

    @classmethod
    def of(cls, router: Router, booked: int, notes: list[str], left: float) -> Self:
        head = router.head
        own = [entry for entry in router.entries if entry.bar == head.bar]
        failed = [entry for entry in own if entry.state in ("rejected", SKIPPED)]
        notes = notes + [f"the order for {e.symbol} was {e.state}: {e.note}" for e in failed]
        return cls(
            bar=iso_time(head.bar),
            equity=head.equity,
            orders=[_shown(entry) for entry in router.sent],
            open_orders=[_shown(entry) for entry in router.entries if not entry.has_ended],
            positions={s: name["quantity"] for s, name in head.names.items() if name["quantity"]},
            outside=router.outside,
            booked=booked,
            policy=head.policy,
            notes=notes + ["the book is closed, and stays flat until --resume"] * head.flat,
            seconds_left=left,
        )


def _shown(entry: Entry) -> Json:
    shown = {"symbol": entry.symbol, "side": "buy" if entry.quantity > 0 else "sell"}
    sizes = {"quantity": abs(entry.quantity), "filled": abs(entry.filled)}
    return shown | sizes | {key: getattr(entry, key) for key in _SHOWN}
