"""A decision as a caller gets it, with the order that follows from it."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainSerializer

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.kernel import exits, ledger
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import TERMS
from rllib_masked_trading.market.rules.blocking import exchange_rules, rule_names
from rllib_masked_trading.market.rules.cuts import cut_quantity
from rllib_masked_trading.policy.decide.step import GATES, Scene

UNSIZED = np.zeros(0)


@dataclass(frozen=True, slots=True)
class Blocked:
    """An action that the mask forbids, and every rule that does."""

    action: int
    target: float
    rules: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Order:
    """What to send the broker, estimated as if the next bar opened at the last close.

    An exit that is due, or a cut back to a limit, is an order even beside a hold.
    `stop_price` and `target_price` are those of the position after the order, or after a hold.
    They are null when it is flat, or the policy has no such rule.
    """

    side: Literal["buy", "sell", "hold"]
    quantity: float
    stop_price: float | None
    target_price: float | None

    @property
    def signed(self) -> float:
        """Its quantity, negative for a sale."""
        return -self.quantity if self.side == "sell" else self.quantity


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


def assemble(
    positions: tuple[float, ...],
    fingerprint: str,
    symbol: str | None,
    timestamp: str,
    bits: list[int],
    action: int,
    gate: int,
    scores: list[float],
    planned: list[float],
    q_values: list[float] | None = None,
    state: list[float] | None = None,
) -> Decision:
    """From one row of a step's results, and of `plan_orders`."""
    return Decision(
        action=action,
        action_mask=[not row for row in bits],
        scores=scores,
        confidence=max(scores),
        q_values=q_values,
        fingerprint=fingerprint,
        target=float(positions[action]),
        gate=GATES[gate],  # type: ignore[arg-type]
        blocked=[blocked(i, float(positions[i]), b) for i, b in enumerate(bits) if b],
        order=order(*planned),
        symbol=symbol,
        timestamp=timestamp,
        state=state,
    )


@lru_cache(4096)
def blocked(action: int, target: float, bits: int) -> Blocked:
    return Blocked(action, target, tuple(rule_names(bits)))


def order(traded: float, stop: float, target: float) -> Order:
    return Order(
        "buy" if traded > 0 else "sell" if traded < 0 else "hold",
        abs(traded),
        stop if stop > 0 else None,
        target if target > 0 else None,
    )


@compiled
def plan_orders(
    scene: Scene, accounts: np.ndarray, rows: np.ndarray, actions: np.ndarray, sized: np.ndarray
) -> np.ndarray:
    """`[N, 3]`: the arguments of `order`. Leaves `accounts` as their orders would.

    `sized` has the quantity that each is to hold, where a book has settled that; or is UNSIZED.
    """
    orders, spare = np.zeros((len(rows), 3)), np.empty(1, TERMS)
    for i, row in enumerate(rows):
        terms = terms_at(scene.terms, scene.rates, row, spare, 0)
        account, bar, level = accounts[i], scene.tape[row], scene.levels[actions[i]].value
        if len(sized):
            quantity = sized[i]
        elif account.exit_due and not exchange_rules(account, bar, 0.0, terms):
            quantity = 0.0
        elif level != account.level:
            quantity = ledger.sized_quantity(account, bar.close, level, terms)
        else:
            quantity = account.quantity
            if terms.max_real_leverage < math.inf:
                cut = cut_quantity(account, bar.close, terms)
                quantity = quantity if exchange_rules(account, bar, cut, terms) else cut
        if quantity != account.quantity:
            orders[i, 0] = ledger.trade(account, quantity, bar.close, level, terms)[0]
            orders[i, 0] /= terms.multiplier
        if account.quantity != 0:
            orders[i, 1] = exits.stop_price(account, terms)[0]
            orders[i, 2] = exits.target_price(account, terms) if terms.take_profit > 0 else 0.0
    return orders
