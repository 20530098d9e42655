"""A book over one bar: its orders and its exits, as they happen. Scalar, like the ledger.

Each sequence has an entry for each name, but see `terms_of`; rules are the same in all terms. An
account of its own passes tuples of one, whose length the compiler knows, so it pays for no loop.
"""

import math
from collections.abc import Sequence

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market import exits, ledger
from rllib_masked_trading.market.corporate import restate
from rllib_masked_trading.market.exits import DELISTED, MAX_HOLD, NO_EXIT, RUIN
from rllib_masked_trading.market.ledger import (
    ROUNDING,
    can_fill,
    equity_at,
    pool,
    sized_quantity,
    terms_of,
)
from rllib_masked_trading.market.limits import Room, cancel_misfits
from rllib_masked_trading.market.margin import meet_opens, meet_ranges
from rllib_masked_trading.market.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.rules import (
    BEGAN_LATE,
    daily_rules,
    note_leaving,
    size_rules,
    too_late,
)

SIZING_ROUNDS = 200  # each divides the error by about 1 / (cost × turnover), so three are usual


@inlined
def advance(
    account: Account, last: Bar, bar: Bar, target: float, terms: Terms, fills: Fills
) -> float:
    """`advance_book` for a book of one name."""
    return advance_book((account,), (last,), (bar,), (target,), (terms,), (fills,), None)


@inlined
def advance_book(
    accounts: Sequence[Account],
    lasts: Sequence[Bar],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    room: Room | None,
) -> float:
    """Carry a book from the close of `lasts`, with orders for `targets`, to the close of `bars`.

    Writes what happened to `fills` and returns the equity. At or below 0 that is ruin: every
    position has been closed, and the book never changes again.
    """
    for k in range(len(accounts)):
        _clear(fills[k], lasts[k])
    if equity_at(accounts[0], lasts[0].close) <= 0:
        return accounts[0].cash
    _open(accounts, lasts, bars, targets, terms, fills)
    # Without an open, orders fill at the close, and so the bar's range comes before them.
    meet_ranges(accounts, bars, False, terms, fills)
    meet_opens(accounts, bars, terms, fills)
    ordered = False
    for k in range(len(accounts)):
        made, changes = fills[k], targets[k] != accounts[k].level
        if made.exit != NO_EXIT or lasts[k].delisted:
            made.unfilled = made.pending and targets[k] != 0
            changes = False
        made.pending = changes and not bars[k].absent  # an absent name's order waits for its bar
        ordered |= made.pending
    if ordered:
        _fill_orders(accounts, lasts, bars, targets, terms, fills, room)
    if terms[0].max_real_leverage < math.inf and accounts[0].quantity != 0:  # refused in a book
        _cut_leverage(accounts[0], bars[0], terms[0], fills[0])
    meet_ranges(accounts, bars, True, terms, fills)
    return _close(accounts, bars, terms, fills)


@inlined
def _clear(fills: Fills, last: Bar) -> None:
    fills.order_quantity = fills.exit_quantity = 0.0
    fills.borrow_cost = fills.funding = fills.interest = 0.0
    fills.dividend = fills.cash_in_lieu = fills.split_quantity = 0.0
    fills.order_price = fills.order_fee = fills.exit_price = fills.exit_fee = 0.0
    fills.pending = fills.unfilled = fills.cut = False
    fills.reduce_only &= last.absent  # an order that waits was judged at its own close
    fills.exit = NO_EXIT


@inlined
def _open(
    accounts: Sequence[Account],
    lasts: Sequence[Bar],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
) -> None:
    """Between the bars: the orders as they were placed, a new day, accruals, splits, delisting."""
    cash, longs = accounts[0].cash, 0.0
    for k in range(len(accounts)):
        longs += max(accounts[k].quantity * lasts[k].close, 0.0)
    for k in range(len(accounts)):
        account, last, made, own = accounts[k], lasts[k], fills[k], terms_of(terms, k)
        made.pending = targets[k] != account.level
        if not last.absent:
            at_close = sized_quantity(account, last.close, targets[k], own)
            made.reduce_only = made.pending & ledger.is_exit(account, targets[k], at_close)
        ledger.open_bar(account, last, bars[k])
        if own.accrues > 0:
            ledger.accrue(account, last, bars[k], longs, len(accounts), own, made)
            if (own.split != 1 or own.dividend != 0) and not bars[k].absent:
                restate(account, last, own, made)
        note_leaving(account, bars[k].leave & BEGAN_LATE)  # if the bars of its exit were missing
        if last.delisted and account.quantity != 0:  # in the new day, whose rules must see the loss
            exits.write_off(account, exits.delisting_price(last, own), DELISTED, made)
    pool(accounts, cash, bars, False)


@inlined
def _fill_orders(
    accounts: Sequence[Account],
    lasts: Sequence[Bar],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    room: Room | None,
) -> None:
    """An order that drops out pays no costs, so the rest are sized again."""
    cash, dropped = accounts[0].cash, True
    while dropped:
        _size_orders(accounts, bars, targets, terms, fills)
        dropped = False
        for k in range(len(accounts)):
            if fills[k].pending:
                own = terms_of(terms, k)
                _judge_order(accounts[k], lasts[k], bars[k], targets[k], own, fills[k])
                dropped |= not fills[k].pending and len(accounts) > 1
        if room is not None:
            dropped = dropped or cancel_misfits(accounts, bars, terms, fills, room)
    for k in range(len(accounts)):
        made, own, done = fills[k], terms_of(terms, k), (0.0, 0.0, 0.0)
        if made.pending:
            done = ledger.trade(accounts[k], made.order_quantity, bars[k].open, targets[k], own)
        made.order_quantity, made.order_price, made.order_fee = done
        made.pending = False
    pool(accounts, cash, bars, False)


@inlined
def _size_orders(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
) -> None:
    """So that after the costs of all, each has quantity × open = level × equity. Each is sized
    given the costs of the others, until those stand still."""
    paid, equity = 0.0, equity_at(accounts[0], bars[0].open)
    for k in range(len(accounts)):
        fills[k].order_fee = 0.0
    for _ in range(SIZING_ROUNDS):
        before = paid
        for k in range(len(accounts)):
            account, price, made, own = accounts[k], bars[k].open, fills[k], terms_of(terms, k)
            if made.pending:
                paid -= made.order_fee
                quantity = ledger.exact_quantity(account, price, targets[k], paid, own)
                made.order_quantity = ledger.whole_lots(quantity, own)
                made.order_fee = ledger.trading_cost(quantity - account.quantity, price, own)
                paid += made.order_fee
        if len(accounts) == 1 or abs(paid - before) <= 1e-15 * equity:
            return


@inlined
def _judge_order(
    account: Account, last: Bar, bar: Bar, target: float, terms: Terms, fills: Fills
) -> None:
    """Leave it pending only if it trades, and the name's own rules allow that."""
    quantity, held = fills.order_quantity, account.quantity
    if quantity == held:  # the holding already fits the new level
        account.level = target if quantity != 0 else 0.0
        fills.pending, fills.unfilled = False, quantity == 0
        return
    allowed = can_fill(account, bar, quantity, terms)
    if ledger.adds_shares(account, quantity):
        # The mask judged the shares of the last close, and the day by the calendar.
        allowed &= not (fills.reduce_only or account.exit_due or too_late(bar, quantity))
        allowed &= bar.can_short or quantity >= 0
        if terms.has_limits > 0:
            volume = last.volume * terms.split
            too_big_or_small = size_rules(quantity - held, bar.open, volume, terms)
            allowed &= not (too_big_or_small or daily_rules(account, terms))
            allowed &= account.max_drawdown < terms.max_drawdown  # its book's, while it waited
    fills.pending, fills.unfilled = allowed, not allowed


@inlined
def _close(
    accounts: Sequence[Account], bars: Sequence[Bar], terms: Sequence[Terms], fills: Sequence[Fills]
) -> float:
    cash = accounts[0].cash
    for k in range(len(accounts)):
        account, bar, own = accounts[k], bars[k], terms_of(terms, k)
        if not bar.absent:
            if account.bars_in_position + 1 >= own.max_hold_bars and account.quantity != 0:
                exits.force_exit(account, bar, bar.close, MAX_HOLD, own, fills[k])
            ledger.count_close(account, bar)
            note_leaving(account, bar.leave)
    pool(accounts, cash, bars, True)
    if len(accounts) > 1 and equity_at(accounts[0], bars[0].close) <= 0:  # by some name's costs
        cash = accounts[0].cash
        for k in range(len(accounts)):
            if accounts[k].quantity != 0:
                exits.write_off(accounts[k], bars[k].close, RUIN, fills[k])
        pool(accounts, cash, bars, True)
    return ledger.mark_book(accounts, bars)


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
        traded, price, fee = ledger.trade(account, quantity, bar.open, account.level, terms)
        fills.order_quantity, fills.order_price, fills.order_fee = traded, price, fee
        fills.cut, account.bars_held = True, bars_held
