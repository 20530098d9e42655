"""A decision, and the compiled steps that lead to it: the backtest's own, an account at a time."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market import kernel, ledger
from rllib_masked_trading.market.rules import blocked_by, rule_names
from rllib_masked_trading.policy.scoring import Scorer, action_values, choose, gate

GATES = ("open", "held", "no_hold")
OPEN, HELD, NO_HOLD = range(len(GATES))


@dataclass(frozen=True, slots=True)
class Blocked:
    """An action that the mask forbids, and every rule that does."""

    action: int
    target: float
    rules: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Order:
    """What to send the broker, estimated as if the next bar opened at the last close.

    `stop_price` and `target_price` are those of the position after the order, or after a hold.
    They are null when it is flat, or the policy has no such rule.
    """

    side: Literal["buy", "sell", "hold"]
    quantity: float
    stop_price: float | None
    target_price: float | None


@dataclass(frozen=True, slots=True)
class Choice:
    """The greedy action for a ready observation.

    `scores` is the softmax over legal actions, 0 where blocked, and `confidence` is its largest
    value. `q_values` is null for a policy network. `fingerprint` names the policy that answered.
    """

    action: int
    action_mask: list[bool]
    scores: list[float]
    confidence: float
    q_values: list[float] | None
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Decision(Choice):
    """The level to hold from the next bar's open. `action_mask[action]` is always true.

    `gate` is `held` when the confidence gate turned the greedy action into a hold, and `no_hold`
    when it would have, but the caller's own mask excluded the hold.
    """

    target: float
    gate: Literal["open", "held", "no_hold"]
    blocked: list[Blocked]
    order: Order
    symbol: str | None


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
def rule_bits(
    accounts: np.ndarray, tape: np.ndarray, rows: np.ndarray, levels: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """`[N, A]`: the rules that block each action of each account at its row."""
    bits = np.empty((len(accounts), len(levels)), np.int64)
    for i in range(len(accounts)):
        for action in range(len(levels)):
            bits[i, action] = blocked_by(accounts[i], tape[rows[i]], levels[action], terms[0])
    return bits


@compiled
def decide(
    scorer: Scorer,
    threshold: float,
    accounts: np.ndarray,
    masks: np.ndarray,
    world: tuple,
    observation: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Actions, GATES, scores, raw values and orders `[N, (traded, stop, target)]`.

    `observation` is scratch space, and `accounts` are left as their orders would leave them.
    A row with an empty mask has no meaning.
    """
    tape, features, rows, levels, terms = world
    actions, gates = np.zeros(len(rows), np.int64), np.full(len(rows), OPEN)
    scores, values, orders = np.zeros(masks.shape), np.zeros(masks.shape), np.zeros((len(rows), 3))
    for i in range(len(rows)):
        account, bar, term = accounts[i], tape[rows[i]], terms[0]
        if not masks[i].any():
            continue
        kernel.observe(account, bar, features, rows[i], term, observation)
        values[i] = action_values(scorer, observation, masks[i])
        action = choose(values[i], masks[i], scorer.temperature, scores[i])
        gated = gate(action, scores[i, action], threshold, account.level, levels)
        if gated != action:
            gates[i] = HELD if masks[i, gated] else NO_HOLD
        actions[i] = gated if masks[i, gated] else action

        level = levels[actions[i]].value
        if level != account.level:
            quantity = ledger.sized_quantity(account, bar.close, level, term)
            orders[i, 0] = quantity - account.quantity
            price = bar.close * (1 + math.copysign(term.slippage, orders[i, 0]))
            ledger.book_fill(account, quantity, price, 0.0, level)
        if account.quantity != 0:
            orders[i, 1] = ledger.stop_price(account, term)[0]
            orders[i, 2] = ledger.target_price(account, term) if term.take_profit > 0 else 0.0
    return actions, gates, scores, values, orders
