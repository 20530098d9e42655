"""The part of an order that a broker left unfilled, and when it is ordered again.

The policy's latest target always wins. Any new level is sized from the shares that are really
held, so only a hold needs what is here: it becomes an order for the present level.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel import ledger
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import TERMS, Account, Bar, Level, Terms
from rllib_masked_trading.market.rules import hooks, limits
from rllib_masked_trading.market.rules.blocking import MIN_HOLD, adds_exposure, blocked_by
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.policy.decide.step import Scene

TOLERANCE = 0.01


class Owed(NamedTuple):
    quantity: float = 0.0  # still to trade: signed, in contracts. NaN for whatever the level lacks
    level: float = 0.0  # that the order was for. An unfinished exit or flip is not yet at it
    tolerance: float = TOLERANCE  # the share of a level's quantity that is dust

    @classmethod
    def of(cls, holding: Mapping[str, Any], tolerance: float | None = None) -> "Owed":
        """From a validated account, or from a book's position and that book's `tolerance`."""
        level = holding.get("owed_level", holding["level"])
        tolerance = holding.get("tolerance", TOLERANCE) if tolerance is None else tolerance
        return cls(holding.get("owed", 0.0), level, tolerance)

    def paid(self) -> "Owed":
        return Owed(tolerance=self.tolerance)


def nearest_level(positions: Sequence[float], rules: RuleSettings, weight: float) -> float:
    """Among those on the side of a position that is worth `weight` × equity. One that the rules
    permit comes first, since a hold is always legal and would keep any other."""
    side = [level for level in positions if np.sign(level) == np.sign(weight)]
    if not side:
        kind = "long" if weight > 0 else "short"
        raise UserError(f"the position is {kind}, and no level of {list(positions)} is")
    allowed = positions if rules.allowed_positions is None else rules.allowed_positions
    most = min(rules.max_leverage or math.inf, rules.max_real_leverage or math.inf)
    permitted = [level for level in side if level in allowed and abs(level) <= most]
    return min(permitted or side, key=lambda level: abs(level - weight))


def near_enough(quantity: float, terms: Terms, tolerance: float) -> list[float]:
    """The least and the most that pass for `quantity`."""
    slack = tolerance + ledger.ROUNDING
    return sorted(ledger.whole_lots(quantity * (1 + side * slack), terms) for side in (-1, 1))


def lacking(account: Account, price: float, level: float, terms: Terms, tolerance: float) -> float:
    """The level's quantity less the quantity held, in units of the price; or 0, if that is dust."""
    exact = ledger.exact_quantity(account, price, level, 0.0, terms)
    least, most = near_enough(exact, terms, tolerance)
    fits = least <= account.quantity <= most
    return 0.0 if fits else ledger.whole_lots(exact, terms) - account.quantity


def still_owed(account: Account, price: float, terms: Terms, owed: Owed) -> Owed:
    """Sized again at a close, since prices have moved and the same shares might now overdraw."""
    if not (owed.quantity and account.quantity):
        return owed.paid()
    level = 0.0 if account.exit_due else owed.level
    rest = lacking(account, price, level, terms, owed.tolerance)
    overtaken = level == account.level and rest * owed.quantity < 0
    too_small = rest * account.quantity > 0 and abs(rest) * price < terms.min_order_value
    if not rest or overtaken or too_small:
        return owed.paid()
    return Owed(float(rest / terms.multiplier), float(level), owed.tolerance)


def as_order(account: Account, bar: Bar, level: Level, terms: Terms, owed: Owed) -> Account | None:
    """The account for which a hold at this close is an order, if one is owed and its rules allow.

    To the kernel an order is a target that is not the level, so that is off by its last digit.
    """
    if not (owed.quantity and account.quantity) or account.exit_due or bar.absent:
        return None
    rest = lacking(account, bar.close, account.level, terms, owed.tolerance)
    same_order = owed.level == account.level
    if not rest or (same_order and rest * owed.quantity < 0):
        return None
    ordering = account.copy()  # type: ignore[attr-defined]
    ordering.level = math.nextafter(account.level, 2 * account.level)
    # That rule keeps a level, and the rest of its order only reaches it.
    return None if blocked_by(ordering, bar, level, terms) & ~(MIN_HOLD * same_order) else ordering


def reopen(
    scene: Scene,
    accounts: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    owing: Sequence[Owed],
    mask_function: hooks.Hook | None,
    columns: Mapping[str, np.ndarray],
    room: limits.Room | None = None,
) -> None:
    """After the decisions, let `plan_orders` order what the accounts that hold are `owing`.
    In a book each takes the `room` that the decisions left."""
    unfinished = {i: owed for i, owed in enumerate(owing) if owed.quantity}
    banned = np.zeros((len(rows), len(scene.levels)), bool)
    if mask_function and unfinished:
        closes = hooks.Closes(accounts, rows, scene.tape, columns, scene.terms, scene.rates)
        banned = hooks.bans(mask_function, closes, scene.levels)
    for i, owed in unfinished.items():
        account, bar, level = accounts[i], scene.tape[rows[i]], scene.levels[actions[i]]
        terms = terms_at(scene.terms, scene.rates, rows[i], np.empty(1, TERMS), 0)
        holds = level.value == account.level
        ordering = as_order(account, bar, level, terms, owed) if holds else None
        if ordering is None:
            continue
        if banned[i, actions[i]] and adds_exposure(ordering, bar, level.value, terms):
            continue
        if room is None or _takes_room(room, i, ordering, bar, level.value, terms):
            accounts[i] = ordering


def _takes_room(
    room: limits.Room, k: int, ordering: Account, bar: Bar, level: float, terms: Terms
) -> bool:
    if not room.limits[0].has_limits:
        return True
    tally = room.claims, room.total, room.groups
    before = [part.copy() for part in tally]
    limits.count(room, room.claims[k], -1)
    limits.claim_level(room.claims[k], ordering, bar, level, terms)
    limits.count(room, room.claims[k], 1)
    if not limits.breaches(room):
        return True
    for part, was in zip(tally, before, strict=True):
        part[:] = was
    return False
