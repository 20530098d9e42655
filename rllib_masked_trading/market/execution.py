"""One account over one bar: its order and its exits, as they happen. Scalar, like the ledger."""

import math

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market import exits
from rllib_masked_trading.market.exits import DELISTED, MAX_HOLD, NO_EXIT
from rllib_masked_trading.market.ledger import (
    ROUNDING,
    can_fill,
    close_bar,
    equity_at,
    is_exit,
    open_bar,
    sized_quantity,
    trade,
)
from rllib_masked_trading.market.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.rules import daily_rules, size_rules


@inlined
def advance(
    account: Account, last: Bar, bar: Bar, target: float, terms: Terms, fills: Fills
) -> float:
    """Carry the account from the close of `last`, where it chose `target`, to the close of `bar`.

    Writes what happened to `fills` and returns the equity. At or below 0 that is ruin: the
    position has been closed, and the account never changes again.
    """
    fills.order_quantity = fills.exit_quantity = fills.borrow_cost = 0.0
    fills.order_price = fills.order_fee = fills.exit_price = fills.exit_fee = 0.0
    fills.unfilled = fills.reduce_only = fills.cut = False
    fills.exit = NO_EXIT
    if equity_at(account, last.close) <= 0:
        return account.cash
    ordered = target != account.level
    at_close = sized_quantity(account, last.close, target, terms)
    fills.reduce_only = ordered & is_exit(account, target, at_close)
    fills.borrow_cost = open_bar(account, last, bar, terms)
    if last.delisted and account.quantity != 0:  # in the new day, whose rules must see the loss
        exits.write_off(account, exits.delisting_price(last, terms), DELISTED, fills)

    # Without an open, orders fill at the close, and so the bar's range comes before them.
    if not bar.has_open and account.quantity != 0:
        exits.exit_inside(account, bar, terms, fills)
    exits.exit_at_open(account, bar, terms, fills)
    if fills.exit != NO_EXIT or last.delisted:
        fills.unfilled = ordered and target != 0
    elif ordered:
        _fill_order(account, last, bar, target, terms, fills)
    if terms.max_real_leverage < math.inf and account.quantity != 0:
        _cut_leverage(account, bar, terms, fills)
    if account.quantity != 0 and bar.has_open:
        exits.exit_inside(account, bar, terms, fills)
    if account.bars_in_position + 1 >= terms.max_hold_bars and account.quantity != 0:
        exits.force_exit(account, bar, bar.close, MAX_HOLD, terms, fills)
    return close_bar(account, bar)


@inlined
def _fill_order(
    account: Account, last: Bar, bar: Bar, target: float, terms: Terms, fills: Fills
) -> None:
    quantity, held = sized_quantity(account, bar.open, target, terms), account.quantity
    if quantity == held:  # the holding already fits the new level
        account.level = target if quantity != 0 else 0.0
        fills.unfilled = quantity == 0
        return
    allowed = can_fill(account, bar, quantity, terms)
    if abs(quantity) > abs(held) or quantity * held < 0:
        # The mask judged the shares of the last close, and the day by the calendar.
        allowed &= not (fills.reduce_only or account.exit_due)
        allowed &= bar.can_short or quantity >= 0
        if terms.has_limits > 0:
            too_big_or_small = size_rules(quantity - held, bar.open, last.volume, terms)
            allowed &= not (too_big_or_small or daily_rules(account, terms))
    if allowed:
        traded, price, fee = trade(account, quantity, bar.open, target, terms)
        fills.order_quantity, fills.order_price, fills.order_fee = traded, price, fee
    else:
        fills.unfilled = True


@inlined
def cut_quantity(account: Account, price: float, terms: Terms) -> float:
    """What `max_real_leverage` leaves of the position: all of it, unless it is over the limit."""
    limit = terms.max_real_leverage
    if abs(account.quantity) * price <= limit * (1 + ROUNDING) * equity_at(account, price):
        return account.quantity
    return sized_quantity(account, price, min(max(account.level, -limit), limit), terms)


@inlined
def _cut_leverage(account: Account, bar: Bar, terms: Terms, fills: Fills) -> None:
    quantity = cut_quantity(account, bar.open, terms)
    if quantity != account.quantity and can_fill(account, bar, quantity, terms):
        bars_held = account.bars_held  # or each cut would lock a losing position in again
        traded, price, fee = trade(account, quantity, bar.open, account.level, terms)
        fills.order_quantity, fills.order_price, fills.order_fee = traded, price, fee
        fills.cut, account.bars_held = True, bars_held
