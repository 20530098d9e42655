"""Trading back to a limit that prices, stops or exits have passed. Scalar, like the ledger."""

import math
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import added, leads, mine, wait
from rllib_masked_trading.market.kernel.covariance import (
    clear_variance,
    count_variance,
    variance_of,
)
from rllib_masked_trading.market.kernel.ledger import (
    ROUNDING,
    can_fill,
    equity_at,
    quantity_of_weight,
    terms_of,
    trading_cost,
    whole_lots,
)
from rllib_masked_trading.market.kernel.records import Account, Bar, Claim, Fills, Terms
from rllib_masked_trading.market.kernel.sessions import fills_now, is_running
from rllib_masked_trading.market.rules.blocking import CUT
from rllib_masked_trading.market.rules.limits import Room, drop_order, limits_risk

CUTS = (
    *("", "max_real_leverage", "max_position", "max_group", "max_gross", "max_net", "min_cash"),
    "max_volatility",
)
NO_CUT, LEVERAGE, POSITION, GROUP, GROSS, NET, CASH, VOLATILITY = range(len(CUTS))
LEAST_CASH_SCALE = 0.1  # of its tolerance, or each day's fees would trade a `min_cash` of 0 back
ROUNDS = 50  # each divides the error by about 1 / cost
Held = tuple[float, float]  # the `_total` for NET and for CASH, before an open's orders


@inlined
def cut_quantity(account: Account, price: float, terms: Terms) -> float:
    """What the limit on an account's leverage leaves of its position: all, unless it is over."""
    limit = terms.max_real_leverage
    if abs(account.quantity) * price <= limit * (1 + ROUNDING) * equity_at(account, price):
        return account.quantity
    limit = min(limit, terms.max_leverage)
    weight = min(max(account.level * terms.level_weight, -limit), limit)
    return whole_lots(quantity_of_weight(account, price, weight, 0.0, terms), terms)


@inlined
def plan_leverage_cut(account: Account, bar: Bar, terms: Terms, fills: Fills) -> None:
    quantity = cut_quantity(account, bar.open, terms)
    if quantity != account.quantity and can_fill(account, bar, quantity, terms):
        fills.order_quantity, fills.cut = quantity, LEVERAGE


@inlined
def plan_cuts(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    room: Room,
    moment: int,
    unknown: float,
) -> None:
    """Where the pending orders would leave the book past a limit at the opens of `bars`, set `cut`
    for the names that must shrink, and `order_quantity` to what each may keep.

    Cuts have costs, which lower the equity and so call for a little more: hence the rounds.
    """
    claims, equity = room.claims, equity_at(accounts[0], bars[0].open) - unknown
    names, left, held, risked = len(accounts), equity, (0.0, 0.0), 0.0
    for k in mine(names):
        account, claim = accounts[k], claims[k]
        locked = terms[0].t_plus_one > 0 and account.bought_today > 0
        claim.can_shrink = fills_now(bars[k], moment) and not locked
        claim.can_shrink = claim.can_shrink and can_fill(account, bars[k], 0.0, terms[0])
        claim.value = _value(room, k, account.quantity, bars[k])
        claim.paid = 1 - terms_of(terms, k).future
    if leads(names):
        held = _total(claims, NET), _total(claims, CASH)
        risked = _tally_variance(room) if limits_risk(room) else 0.0
    wait(names)
    for attempt in range(ROUNDS):
        for k in mine(names):
            quantity = fills[k].order_quantity if fills[k].pending else accounts[k].quantity
            claims[k].quantity, claims[k].cut = quantity, NO_CUT
            claims[k].value = _value(room, k, quantity, bars[k])
        if attempt and leads(names):  # the first only counts the orders' costs
            _shrink_to_limits(bars, terms, room, left, held)
            if limits_risk(room):
                _shrink_to_volatility(bars, terms, room, left, held, risked)
        wait(names)
        after = equity
        for k in mine(names):
            if claims[k].quantity != accounts[k].quantity:
                traded = claims[k].quantity - accounts[k].quantity
                after -= trading_cost(traded, bars[k].open, terms_of(terms, k))
        after = added(names, after, equity)
        if after <= 0 or (attempt and after >= left * (1 - 1e-13)):
            break
        left = after
    for k in mine(names):
        if claims[k].cut and claims[k].quantity == accounts[k].quantity:  # no order is left
            drop_order(fills[k], CUT << int(claims[k].cut))
        elif claims[k].cut:
            fills[k].order_quantity, fills[k].cut = claims[k].quantity, claims[k].cut


@inlined
def _shrink_to_limits(
    bars: Sequence[Bar], terms: Sequence[Terms], room: Room, equity: float, held: Held
) -> None:
    """No step undoes an earlier one."""
    limits, claims, tolerance = room.limits[0], room.claims, terms[0].limit_tolerance
    loose = (1 + tolerance) * (1 + ROUNDING)
    for group in range(len(room.caps)):
        room.groups[group, 0] = 0.0
    for k in range(len(claims)):
        most = limits.max_position * equity
        if claims[k].can_shrink and abs(claims[k].value) > loose * most:
            _keep(claims[k], whole_lots(most / bars[k].open, terms_of(terms, k)), POSITION)
        room.groups[claims[k].group, 0] += abs(claims[k].value)
    for group in range(1, len(room.caps)):
        used, most = room.groups[group, 0], room.caps[group] * equity
        if used > loose * most:
            _shed(terms, claims, used - most, GROUP, group)
    gross = _total(claims, GROSS)
    if gross > loose * limits.max_gross * equity:
        _shed(terms, claims, gross - limits.max_gross * equity, GROSS, 0)
    for limit in range(NET, CASH + 1):  # the cash is 1 less the net that is paid for
        net, before = _total(claims, limit), held[limit - NET]
        side = -1 if net < 0 and limit == NET else 1
        most = limits.max_net if limit == NET else 1 - limits.min_cash
        scale = most if limit == NET else max(abs(limits.min_cash), LEAST_CASH_SCALE)
        traded_past = side * (net - before) > ROUNDING * equity  # only prices get the tolerance
        if side * net > (most + ROUNDING + (0.0 if traded_past else tolerance * scale)) * equity:
            _shed(terms, claims, side * net - most * equity, limit, side)


@inlined
def _shrink_to_volatility(
    bars: Sequence[Bar],
    terms: Sequence[Terms],
    room: Room,
    equity: float,
    held: Held,
    risked: float,
) -> None:
    """Every name that can gives up the same share, so that hedges stay. `risked` is the variance
    before this open's orders. Lots, or names that cannot trade, may unsettle it or the net."""
    total, most = room.total[0], room.limits[0].max_variance * equity * equity
    loose = (1 + terms[0].limit_tolerance) ** 2
    for attempt in range(ROUNDS):
        now = _tally_variance(room)
        drifted = not attempt and now <= risked * (1 + ROUNDING)
        fixed, free, both = total.variance_first, total.variance_second, total.covariance
        if now <= most * (1 + ROUNDING) * (loose if drifted else 1.0) or free <= 0:
            return
        # The largest share that fits; or else the one with the least variance, if it is worth it.
        root = math.sqrt(max(both * both + free * (most - fixed), 0.0))
        kept = min(max((root - both) / free, 0.0), 1.0)
        least = variance_of(total, 1.0, kept)
        if kept == 1 or (least > most * (1 + ROUNDING) and least * loose >= now):
            return
        size = 0.0
        for k in range(len(room.claims)):
            size += abs(room.claims[k].value) * room.claims[k].can_shrink
        _shed(terms, room.claims, (1 - kept) * size, VOLATILITY, 0)
        _shrink_to_limits(bars, terms, room, equity, held)


@inlined
def _tally_variance(room: Room) -> float:
    """Of the claims' values, with those that can shrink as the second part."""
    total = room.total[0]
    clear_variance(total, room.past)
    for k in range(len(room.claims)):
        claim = room.claims[k]
        part = int(claim.can_shrink)
        count_variance(total, room.past, room.returns, claim.row, claim.value, part, 1)
    return variance_of(total, 1.0, 1.0)


@inlined
def _shed(terms: Sequence[Terms], claims: np.ndarray, excess: float, limit: int, key: int) -> None:
    """Take `excess` from the names that add to `limit`, in proportion. Lots are rounded up, or a
    small cut would close every small position, and the largest then give the rest."""
    total, small = 0.0, 1e-12 * excess
    for k in range(len(claims)):
        total += abs(claims[k].value) * _adds_to(claims[k], limit, key)
    kept = 1 - excess / total if total > excess else 0.0
    for k in range(len(claims)):
        if _adds_to(claims[k], limit, key):
            size, lot = kept * abs(claims[k].quantity), terms_of(terms, k).lot_size
            size = float(math.ceil(size / lot - ROUNDING)) * lot if lot > 0 else size
            excess -= _keep(claims[k], size, limit)
    while excess > small + 1e-14 * total:
        largest, value = -1, 0.0
        for k in range(len(claims)):
            in_lots = terms_of(terms, k).lot_size > 0
            if in_lots and _adds_to(claims[k], limit, key) and abs(claims[k].value) > value:
                largest, value = k, abs(claims[k].value)
        if largest < 0:
            return
        claim, lot = claims[largest], terms_of(terms, largest).lot_size
        lots = float(math.ceil(abs(claim.quantity) / lot - ROUNDING))
        shed = _keep(claim, max(lots - 1, 0.0) * lot, limit)
        excess = excess - shed if shed else 0.0


@inlined
def _adds_to(claim: Claim, limit: int, key: int) -> bool:
    """`key` is the group, or the side of the net."""
    if not claim.can_shrink or claim.quantity == 0:
        return False
    if limit in (GROSS, VOLATILITY):
        return True
    return claim.group == key if limit == GROUP else _counted(claim, limit) * key > 0


@inlined
def _keep(claim: Claim, size: float, limit: int) -> float:
    """Shrink to `size`, if that is less. Returns the value given up."""
    share, before = size / abs(claim.quantity), abs(claim.value)
    if share < 1 - 1e-13:
        claim.quantity, claim.cut = math.copysign(size, claim.quantity), limit
        claim.value *= share
    return before - abs(claim.value)


@inlined
def _value(room: Room, k: int, quantity: float, bar: Bar) -> float:
    return room.sessions[k].value if is_running(room.sessions, k) else quantity * bar.open


@inlined
def _counted(claim: Claim, limit: int) -> float:
    """Toward GROSS, NET or CASH."""
    return (
        abs(claim.value) if limit == GROSS else claim.value * (claim.paid if limit == CASH else 1)
    )


@inlined
def _total(claims: np.ndarray, limit: int) -> float:
    total = 0.0
    for k in range(len(claims)):
        total += _counted(claims[k], limit)
    return total
