"""The part of an order that a broker left unfilled, and when it is ordered again.

The policy's latest target always wins. Any new level is sized from the shares that are really
held, so only a hold needs what is here: it becomes an order that resizes the present level.
"""

import math
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel import ledger
from rllib_masked_trading.market.kernel.records import Account, Bar, Level, Terms
from rllib_masked_trading.market.orders import OWED, Order
from rllib_masked_trading.market.rates import contracts
from rllib_masked_trading.market.rules import blocking
from rllib_masked_trading.market.settings import RuleSettings

TOLERANCE = 0.01  # the share of a level's quantity that is dust


def nearest_level(
    positions: Sequence[float], rules: RuleSettings, weight: float, level_weight: float = 1.0
) -> float:
    """Among those on the side of a position that is worth `weight` × equity. One that the rules
    permit comes first, since a hold is always legal and would keep any other."""
    side = [level for level in positions if np.sign(level) == np.sign(weight)]
    if not side:
        kind = "long" if weight > 0 else "short"
        raise UserError(f"the position is {kind}, and no level of {list(positions)} is")
    allowed = positions if rules.allowed_positions is None else rules.allowed_positions
    most = min(rules.max_leverage or math.inf, rules.max_real_leverage or math.inf)
    permitted = [level for level in side if level in allowed and abs(level) * level_weight <= most]
    return min(permitted or side, key=lambda level: abs(level * level_weight - weight))


def near_enough(quantity: float, terms: Terms, tolerance: float) -> list[float]:
    """The least and the most that pass for `quantity`."""
    slack = tolerance + ledger.ROUNDING
    return sorted(ledger.whole_lots(quantity * (1 + side * slack), terms) for side in (-1, 1))


def lacking(account: Account, price: float, level: float, terms: Terms, tolerance: float) -> float:
    """The level's quantity less the quantity held, in units of the price; or 0, if that is dust."""
    if level and not terms.level_weight:  # nothing says what it should be
        return 0.0
    exact = ledger.exact_quantity(account, price, level, 0.0, terms)
    least, most = near_enough(exact, terms, tolerance)
    fits = least <= account.quantity <= most
    return 0.0 if fits else ledger.whole_lots(exact, terms) - account.quantity


def still_owed(
    account: Account, price: float, terms: Terms, owed: Order, tolerance: float
) -> Order | None:
    """Sized again at a close, since prices have moved and the same shares might now overdraw."""
    if not account.quantity:
        return None
    level = 0.0 if account.exit_due else owed.target
    rest = lacking(account, price, level, terms, tolerance)
    overtaken = level == account.level and rest * owed.signed < 0
    too_small = rest * account.quantity > 0 and abs(rest) * price < terms.min_order_value
    if not rest or overtaken or too_small:
        return None
    return Order.of(owed.symbol, float(contracts(rest, terms.multiplier)), float(level), OWED)


def resizes(
    account: Account, bar: Bar, level: Level, terms: Terms, owed: Order | None, tolerance: float
) -> bool:
    """Whether choosing `level` at this close is a hold that orders what is `owed`, as the name's
    own rules allow."""
    if not (owed and account.quantity) or level.value != account.level:
        return False
    rest = lacking(account, bar.close, account.level, terms, tolerance)
    same_order = owed.target == account.level
    if account.exit_due or bar.absent or not rest or (same_order and rest * owed.signed < 0):
        return False
    # That rule keeps a level, and the rest of its order only reaches it.
    spared = blocking.MIN_HOLD * same_order
    standing = blocking.standing_of(account, bar, terms)
    return not blocking.blocked_by(account, bar, level, True, terms, standing) & ~spared
