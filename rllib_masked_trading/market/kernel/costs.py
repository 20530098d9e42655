"""What a fill costs, and the terms that hold at a bar. Scalar Python, like the ledger.

docs/costs.md has each formula. Flat rates stay in the ledger, where an order's size has a closed
form; what is here is compiled out of line, and runs only if `Terms.tiered`.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.records import Terms

# As shares of the quote, so that no sale is at a price of 0 or less.
MAX_HALF_SPREAD = 0.5
MAX_IMPACT = 0.25
SOLVER_STEPS = 100  # about five are usual


@inlined
def terms_at(terms: np.ndarray, rates: np.ndarray, row: int, spare: np.ndarray, i: int) -> Terms:
    """Those from the close of `row` to the next. If they vary, they are written to `spare[i]`."""
    if len(rates) == 0:
        return terms[0]
    given = rates[row]
    spare[i] = terms[given.terms]
    own = spare[i]
    own.spread, own.impact = given.spread, given.impact
    own.fee_per_share, own.max_volume_share = given.fee_per_share, given.max_volume_share
    own.funding, own.short_rate = given.funding, given.short_rate
    own.split, own.dividend = given.split, given.dividend
    own.level_weight, own.rolls, own.next_rate = given.level_weight, given.rolls, given.next_rate
    if given.rate != 1:
        set_rate(own, given.rate)
    return own


@inlined
def set_rate(terms: Terms, rate: float) -> None:
    """Costs by value or by unit follow the quantity. These others are converted here."""
    change, terms.rate = rate / terms.rate, rate
    terms.multiplier, terms.lot_size = terms.own_multiplier * rate, terms.own_lot * rate
    terms.fee_fixed *= change
    terms.fee_min *= change
    terms.fee_max *= change
    terms.least_equity *= change
    terms.max_volume_share *= change
    terms.impact /= math.sqrt(change)


@inlined
def tiered_price_and_fee(traded: float, quote: float, terms: Terms) -> tuple[float, float]:
    """The fee includes any tax."""
    size = abs(traded)
    impact = min(terms.impact * math.sqrt(size), MAX_IMPACT)
    move = quote * (terms.slippage + impact) + min(terms.spread / 2, MAX_HALF_SPREAD * quote)
    price = quote + math.copysign(move, traded)
    value = size * price
    fee = value * terms.fee + terms.fee_fixed + size * terms.fee_per_share
    fee = min(max(fee, terms.fee_min), terms.fee_max)
    if terms.fee_max_share > 0:
        fee = min(fee, terms.fee_max_share * value)
    return price, fee + value * (terms.buy_tax if traded > 0 else terms.sell_tax)


@inlined
def tiered_quantity(held: float, quote: float, target: float, equity: float, terms: Terms) -> float:
    """The q for which q × quote = target × (equity − the cost of trading q − held), or 0 if costs
    leave nothing. By false position, with the Illinois rule of Dowell and Jarratt (1971)."""
    if target == 0 or equity <= 0:
        return 0.0
    side, free = math.copysign(1.0, target), abs(target) * equity / quote
    # The cost has a kink at the present holding, so the search keeps to one side of it.
    near = max(side * held, 0.0)
    at_near = _excess(near, held, quote, target, equity, terms)
    far = free if at_near < 0 else 0.0
    at_far = _excess(far, held, quote, target, equity, terms)
    if at_near == 0 or (at_near < 0) == (at_far < 0):
        return side * (near if at_near == 0 else far)
    for _ in range(SOLVER_STEPS):
        size = (near * at_far - far * at_near) / (at_far - at_near)
        excess = _excess(size, held, quote, target, equity, terms)
        if abs(excess) <= 1e-15 * free or size == far:
            return side * size
        if (excess < 0) == (at_far < 0):
            at_near /= 2
        else:
            near, at_near = far, at_far
        far, at_far = size, excess
    return side * min(near, far)


@inlined
def _excess(
    size: float, held: float, quote: float, target: float, equity: float, terms: Terms
) -> float:
    """By how many shares a position of `size` is larger than its level, after its order's cost."""
    traded = math.copysign(size, target) - held
    price, fee = tiered_price_and_fee(traded, quote, terms)
    return size - abs(target) * (equity - traded * (price - quote) - fee) / quote
