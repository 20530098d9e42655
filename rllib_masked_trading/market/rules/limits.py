"""The limits across a book's names: one tally serves the mask and the fill. Scalar Python."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import anyone, leads, mine
from rllib_masked_trading.market.kernel.covariance import (
    clear_variance,
    count_variance,
    covariance_with,
    shift_variance,
    variance_of,
)
from rllib_masked_trading.market.kernel.ledger import (
    ROUNDING,
    adds_shares,
    equity_at,
    sized_quantity,
    terms_of,
    trading_cost,
)
from rllib_masked_trading.market.kernel.records import (
    Account,
    Bar,
    Claim,
    Fills,
    Terms,
    Total,
    no_returns,
)
from rllib_masked_trading.market.kernel.sessions import is_running, new_sessions
from rllib_masked_trading.market.rules import blocking

MODULUS = 2**31 - 1  # a prime whose products fit an int64 on every target


class Room(NamedTuple):
    """A book's limits, and how much of each its names claim."""

    limits: np.ndarray  # LIMITS [1]
    caps: np.ndarray  # [G], of each group's gross weight. Group 0 is that of names with none
    claims: np.ndarray  # CLAIM [K]
    total: np.ndarray  # TOTAL [1]
    groups: np.ndarray  # [G, 2]: each one's gross value and gross level
    sessions: np.ndarray = new_sessions(1, 0)  # SESSION [K]; or [1], where no bars overlap
    returns: np.ndarray = no_returns()  # RETURN [bars], or [0]
    past: np.ndarray = np.zeros((0, 2))  # [slots, 2]: see `covariance`


@inlined
def lot(price: float, time: int) -> int:
    """A draw that favours no ticker: it comes from the last digits of a price, and the time."""
    fraction, exponent = math.frexp(price)
    digits = int(fraction * 2**30) + 69_621 * exponent
    drawn = (digits + time % MODULUS * 48271) % MODULUS
    drawn = (drawn * drawn + digits) % MODULUS
    return drawn * drawn % MODULUS


@inlined
def claim_quantity(
    claim: Claim, account: Account, quantity: float, price: float, terms: Terms
) -> None:
    traded = quantity - account.quantity
    claim.value, claim.traded_value = quantity * price, abs(traded) * price
    claim.level = claim.traded_level = 0.0
    claim.cost = trading_cost(traded, price, terms) if traded != 0 else 0.0
    claim.grows = adds_shares(account, quantity)
    claim.margin, claim.paid = terms.maintenance_margin, 1 - terms.future


@inlined
def claim_level(claim: Claim, account: Account, bar: Bar, target: float, terms: Terms) -> None:
    """For choosing `target` at this close, if the next bar opens there."""
    claim_order(claim, account, bar, target, target != account.level, terms)


@inlined
def claim_order(
    claim: Claim, account: Account, bar: Bar, target: float, ordered: bool, terms: Terms
) -> None:
    """The same, where the present level too can be `ordered`, to resize its position."""
    quantity = sized_quantity(account, bar.close, target, terms) if ordered else account.quantity
    if bar.absent:  # its order may fill now or much later, so it keeps room for both
        larger = quantity if abs(quantity) > abs(account.quantity) else account.quantity
        claim_quantity(claim, account, account.quantity, bar.close, terms)
        claim.value = larger * bar.close
        return
    claim_quantity(claim, account, quantity, bar.close, terms)
    if account.exit_due and quantity == 0:  # no order makes it, so it is no turnover
        claim.traded_value = 0.0
    if quantity != 0 and quantity != account.quantity:
        side, level = math.copysign(1.0, quantity - account.quantity), target * terms.level_weight
        if terms.lot_size > 0:
            level = claim.value / max(equity_at(account, bar.close) - claim.cost, 1e-100)
        claim.value, claim.level = 0.0, level
        claim.traded_value, claim.traded_level = -side * account.quantity * bar.close, side * level


@inlined
def clear(room: Room, equity: float) -> None:
    total = room.total[0]
    total.equity = equity
    total.cost = total.gross_value = total.gross_level = total.net_value = total.net_level = 0.0
    total.paid_value = total.paid_level = total.margin_value = total.margin_level = 0.0
    total.traded_value = total.traded_level = total.largest = 0.0
    total.oversized = total.names = total.growing = 0
    for group in range(len(room.caps)):
        room.groups[group, 0] = room.groups[group, 1] = 0.0
    if limits_risk(room):
        clear_variance(total, room.past)


@inlined
def count(room: Room, claim: Claim, times: int) -> None:
    """Add a claim to the tally, or with `times` -1 take it out."""
    _add(room, claim, times)
    room.groups[claim.group, 0] += times * abs(claim.value)
    room.groups[claim.group, 1] += times * abs(claim.level)
    if limits_risk(room):  # one of the two is 0
        amount, part = claim.value + claim.level, int(claim.level != 0)
        count_variance(room.total[0], room.past, room.returns, claim.row, amount, part, times)


@inlined
def _add(room: Room, claim: Claim, times: int) -> None:
    total, value, level = room.total[0], abs(claim.value), abs(claim.level)
    total.cost += times * claim.cost
    total.gross_value += times * value
    total.gross_level += times * level
    total.net_value += times * claim.value
    total.net_level += times * claim.level
    total.paid_value += times * claim.value * claim.paid
    total.paid_level += times * claim.level * claim.paid
    total.margin_value += times * value * claim.margin
    total.margin_level += times * level * claim.margin
    total.traded_value += times * claim.traded_value
    total.traded_level += times * claim.traded_level
    total.largest = max(total.largest, value)
    total.oversized += times * (level > room.limits[0].max_position + ROUNDING)
    total.names += times * (value + level > 0)
    total.growing += times * claim.grows


@inlined
def limits_risk(room: Room) -> bool:
    return room.limits[0].max_variance < math.inf


@inlined
def book_variance(total: Total) -> float:
    return variance_of(total, 1 / (total.equity - total.cost), 1.0)


@inlined
def breaches(room: Room) -> int:
    """The limits, as bits of `RULES`, that forbid these claims. None binds unless a name grows."""
    return _breaches(room, 0, room.claims[0]) if room.total[0].growing else 0


@inlined
def breaches_with(room: Room, k: int, instead: Claim, spare: np.ndarray) -> int:
    """The same, were name `k` to claim something else. It writes only `spare`, a TOTAL [1]."""
    spare[0], claim = room.total[0], room.claims[k]
    limits, caps, claims, _, groups, sessions, returns, past = room
    trial = Room(limits, caps, claims, spare, groups, sessions, returns, past)
    _add(trial, claim, -1)
    _add(trial, instead, 1)
    if limits_risk(room):
        was, now = (claim.value, claim.level), (instead.value, instead.level)
        shift_variance(spare[0], past, returns, claim.row, was, now)
    return _breaches(trial, k, instead) if spare[0].growing else 0


@inlined
def _breaches(room: Room, k: int, instead: Claim) -> int:
    """The total has that claim in place of name `k`'s, which the claims and the groups have not."""
    total, limits, claim = room.total[0], room.limits[0], room.claims[k]
    equity = total.equity - total.cost
    if equity <= 0:
        return blocking.AFFORDABILITY
    gross, net = total.gross_value / equity + total.gross_level, net_of(total)
    bits = blocking.NAMES * (total.names > limits.max_names)
    bits |= blocking.GROSS * (gross > limits.max_gross + ROUNDING)
    bits |= blocking.NET * (abs(net) > limits.max_net + ROUNDING)
    bits |= blocking.TURNOVER * trades_too_much(room)
    bits |= blocking.CASH * (1 - paid_of(total) < limits.min_cash - ROUNDING)
    bits |= blocking.MARGIN * (total.margin_value >= (1 - ROUNDING - total.margin_level) * equity)
    if limits_risk(room):
        bits |= blocking.VOLATILITY * (book_variance(total) > limits.max_variance * (1 + ROUNDING))
    cap = (limits.max_position + ROUNDING) * equity
    if total.largest > cap:  # it may be that of a claim that has been taken out
        total.largest = abs(instead.value)
        for other in range(len(room.claims)):
            total.largest = max(total.largest, abs(room.claims[other].value) * (other != k))
    bits |= blocking.POSITION * (total.largest > cap or total.oversized > 0)
    more = (abs(instead.value) - abs(claim.value)) / equity + abs(instead.level) - abs(claim.level)
    for group in range(1, len(room.caps)):
        bits |= blocking.GROUP * _group_is_over(room, group, equity, more * (group == claim.group))
    return bits


@inlined
def net_of(total: Total) -> float:
    return total.net_value / (total.equity - total.cost) + total.net_level


@inlined
def paid_of(total: Total) -> float:
    """The net weight of all but futures. The cash is 1 less that."""
    return total.paid_value / (total.equity - total.cost) + total.paid_level


@inlined
def trades_too_much(room: Room) -> bool:
    total = room.total[0]
    turnover = total.traded_value / (total.equity - total.cost) + total.traded_level
    return turnover > room.limits[0].max_turnover + ROUNDING


@inlined
def cancel_misfits(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    room: Room,
    unknown: float,
) -> bool:
    """Judge the pending orders at the open. If they pass a limit, cancel by lot one of those that
    add to it, and say so. Equal lots go together, as do all that grow where none is the cause."""
    if not room.limits[0].has_limits:
        return False
    names, bits = len(accounts), 0
    for k in mine(names):
        claim, made = room.claims[k], fills[k]
        quantity = made.order_quantity if made.pending else accounts[k].quantity
        claim_quantity(claim, accounts[k], quantity, bars[k].open, terms_of(terms, k))
        if is_running(room.sessions, k):
            claim.value = room.sessions[k].value
        if not (made.pending or made.cut):  # its order filled at the open, and this is the close
            claim.traded_value = abs(made.order_quantity) * bars[k].open
    if leads(names):
        clear(room, equity_at(accounts[0], bars[0].open) - unknown)
        for k in range(names):
            count(room, room.claims[k], 1)
        bits = breaches(room)
        if bits:
            _cancel_by_lot(accounts, bars, fills, room, bits)
    return anyone(names, bits != 0)


@inlined
def _cancel_by_lot(
    accounts: Sequence[Account], bars: Sequence[Bar], fills: Sequence[Fills], room: Room, bits: int
) -> None:
    loser = MODULUS
    for k in range(len(accounts)):
        claim = room.claims[k]
        causes = claim.grows and _adds_to(room, claim, accounts[k].quantity * bars[k].open) & bits
        claim.lot = lot(bars[k].open, bars[k].time) if causes else MODULUS
        loser = min(loser, claim.lot)
    for k in range(len(accounts)):
        claim = room.claims[k]
        if claim.grows and claim.lot == loser:
            causes = _adds_to(room, claim, accounts[k].quantity * bars[k].open) & bits
            drop_order(fills[k], causes if causes else bits)


@inlined
def hide_open_bars(room: Room, bars: Sequence[Bar], times: int) -> None:
    """The return of a bar that is still open is not known yet. With `times` -1 it is again."""
    for k in mine(len(bars) * limits_risk(room)):
        room.claims[k].row -= times * (bars[k].absent and is_running(room.sessions, k))


@inlined
def drop_order(fills: Fills, causes: int) -> None:
    """`causes` are bits of rules, and the first is recorded. With none, it had nothing to trade."""
    cause = int(causes != 0)
    while cause and not causes >> cause - 1 & 1:
        cause += 1
    fills.pending, fills.unfilled, fills.cause = False, causes != 0, cause
    fills.order_quantity = fills.order_fee = 0.0


@inlined
def _adds_to(room: Room, claim: Claim, held: float) -> int:
    """The limits that this order, from a position worth `held`, takes the book further past."""
    equity, size = room.total[0].equity - room.total[0].cost, abs(claim.value)
    bits = blocking.TURNOVER | blocking.NAMES * (held == 0)
    bits |= blocking.CASH * ((claim.value - held) * claim.paid > 0)
    bits |= blocking.NET * ((claim.value - held) * room.total[0].net_value > 0)
    bits |= blocking.POSITION * (size > (room.limits[0].max_position + ROUNDING) * equity)
    if limits_risk(room):
        traded, own = claim.value - held, room.returns[claim.row].variance
        with_book = covariance_with(room.past, room.returns, claim.row, claim.value)
        bits |= blocking.VOLATILITY * (traded * (2 * with_book - traded * own) > 0)
    if size > abs(held):
        bits |= (
            blocking.GROSS
            | blocking.MARGIN
            | blocking.GROUP * _group_is_over(room, claim.group, equity, 0.0)
        )
    return bits


@inlined
def _group_is_over(room: Room, group: int, equity: float, more: float) -> bool:
    """With so much `more` weight."""
    left = room.caps[group] + ROUNDING - room.groups[group, 1] - more
    return room.groups[group, 0] > left * equity
