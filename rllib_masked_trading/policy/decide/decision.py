"""A decision as a caller gets it, with the order that follows from it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer

from rllib_masked_trading.market.orders import Order
from rllib_masked_trading.market.rules.blocking import rule_names


@dataclass(frozen=True, slots=True)
class Blocked:
    """An action that the mask forbids, and every rule that does."""

    action: int
    target: float
    rules: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """The greedy action for a ready observation.

    `scores` is the softmax over legal actions, 0 where blocked, and `confidence` is its largest
    value. `q_values` is null for a policy network. `fingerprint` names the policy that answered.
    `state` is a recurrent policy's memory, to be sent back with the next request; otherwise null.
    """

    action: int
    action_mask: list[bool]
    scores: list[float]
    confidence: float
    q_values: list[float] | None
    fingerprint: str
    state: list[float] | None = field(default=None, kw_only=True, repr=False)


def plain(value: Any) -> Any:
    """A value of a Gymnasium space, ready for JSON."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, tuple) else value.tolist()


@dataclass(frozen=True, slots=True)
class CompositeChoice(Choice):
    """The greedy action of any space but Discrete, as the env takes it.

    `action_mask` holds the flags of all discrete parts end to end, with two for each bit, and
    `scores` the probability of each. `confidence` is that of all the discrete choices together.
    """

    action: Annotated[Any, PlainSerializer(plain)]


@dataclass(frozen=True, slots=True)
class Decision(Choice):
    """The level to hold from the next bar's open. `action_mask[action]` is always true.

    `timestamp` is that of the last bar, at whose close it was made.

    `gate` is `held` when the confidence gate turned the greedy action into a hold, and `no_hold`
    when it would have, but the caller's own mask excluded the hold. `warnings` names each feature
    that is outside the range seen in training. `assumed` has the fields of the account that the
    request lacked, with the values that were taken for them.
    """

    target: float
    gate: Literal["open", "held", "no_hold"]
    blocked: list[Blocked]
    order: Order
    symbol: str | None
    timestamp: str
    warnings: list[str] = field(default_factory=list, kw_only=True)
    assumed: dict[str, float] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True, slots=True)
class BookDecision:
    """A decision for each name that has a bar at `timestamp`, the latest in the request. Their
    orders are sized together. `skipped` says why each other name has none. `state` is a recurrent
    policy's memory, to be sent back with the next request; otherwise null.

    `batches` has the same orders as quantities by name, negative for a sale. Send a batch only
    once all before it have filled. Then no limit is broken, whichever of its orders fill.
    """

    timestamp: str
    decisions: dict[str, Decision]
    batches: list[dict[str, float]]
    skipped: dict[str, str]
    fingerprint: str
    state: dict[str, list[float]] | None = field(default=None, repr=False)

    @property
    def targets(self) -> dict[str, float]:
        return {symbol: made.target for symbol, made in self.decisions.items()}


@lru_cache(1024)
def blocked(positions: tuple[float, ...], *rules: int) -> tuple[Blocked, ...]:
    """From the bits of the `rules` that block each action."""
    each = enumerate(zip(positions, rules, strict=True))
    return tuple(Blocked(i, float(to), tuple(rule_names(bits))) for i, (to, bits) in each if bits)
