"""A book over one bar: its orders and its exits, as they happen. Scalar, like the ledger.

Each sequence has an entry for each name, but see `terms_of`; rules are the same in all terms. An
account of its own passes tuples of one, whose length the compiler knows, so it pays for no loop.
On a GPU a team of threads shares out the names: see `compiled.teams`.
"""

import math
from collections.abc import Sequence

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.compiled.teams import added, anyone, leads, mine, wait
from rllib_masked_trading.market.kernel import exits, ledger, sessions
from rllib_masked_trading.market.kernel.carry import carry
from rllib_masked_trading.market.kernel.exits import DELISTED, MAX_HOLD, NO_EXIT, RUIN
from rllib_masked_trading.market.kernel.ledger import (
    equity_at,
    pool,
    sized_quantity,
    terms_of,
)
from rllib_masked_trading.market.kernel.margin import meet_opens, meet_ranges
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.kernel.sessions import AT_OPEN, TOGETHER, fills_now
from rllib_masked_trading.market.rules import blocking, cuts
from rllib_masked_trading.market.rules.blocking import (
    BEGAN_LATE,
    daily_rules,
    note_leaving,
    size_rules,
    too_late,
)
from rllib_masked_trading.market.rules.limits import (
    Room,
    cancel_misfits,
    drop_order,
    hide_open_bars,
)

SIZING_ROUNDS = 200  # each divides the error by about 1 / (cost × turnover), so three are usual


@shared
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
    for k in mine(len(accounts)):
        _clear(fills[k], lasts[k])
    if equity_at(accounts[0], lasts[0].close) <= 0:
        return accounts[0].cash
    _open(accounts, lasts, bars, targets, terms, fills)
    overlap = False
    if room is not None:
        overlap = len(room.sessions) > 1
        if overlap:
            if leads(len(accounts)):
                sessions.begin_step(accounts, lasts, bars, terms, fills, room.sessions)
            wait(len(accounts))
            hide_open_bars(room, bars, 1)
    # Without an open, orders fill at the close, and so the bar's range comes before them.
    meet_ranges(accounts, bars, False, terms, fills)
    meet_opens(accounts, bars, terms, fills)
    for k in mine(len(accounts)):
        if fills[k].exit != NO_EXIT or lasts[k].delisted:
            fills[k].unfilled = fills[k].pending and targets[k] != 0
    moment = AT_OPEN if overlap else TOGETHER
    while True:
        _fill_orders(accounts, lasts, bars, targets, terms, fills, room, moment)
        if moment != AT_OPEN:
            break
        if room is not None:
            hide_open_bars(room, bars, -1)
            sessions.pass_open(accounts, bars, fills, room.sessions)
        moment = sessions.AT_CLOSE
    meet_ranges(accounts, bars, True, terms, fills)
    equity = _close(accounts, bars, terms, fills)
    if room is not None and overlap:
        sessions.end_step(accounts, bars, fills, room.sessions)
    return equity


@inlined
def _clear(fills: Fills, last: Bar) -> None:
    fills.order_quantity = fills.exit_quantity = 0.0
    fills.borrow_cost = fills.funding = fills.roll = fills.interest = 0.0
    fills.dividend = fills.cash_in_lieu = fills.split_quantity = 0.0
    fills.order_price = fills.order_fee = fills.exit_price = fills.exit_fee = 0.0
    fills.pending = fills.unfilled = False
    fills.reduce_only &= last.absent  # an order that waits was judged at its own close
    fills.exit, fills.cut, fills.cause = NO_EXIT, cuts.NO_CUT, 0


@inlined
def _open(
    accounts: Sequence[Account],
    lasts: Sequence[Bar],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
) -> None:
    """Between the bars: the orders as they were placed, a new day, accruals, rolls, delisting."""
    cash, funds = accounts[0].cash, ledger.financing(accounts, lasts, terms)
    for k in mine(len(accounts)):
        account, last, made, own = accounts[k], lasts[k], fills[k], terms_of(terms, k)
        made.pending = (targets[k] != account.level) | made.rebalance
        if made.pending and not last.absent:
            at_close = sized_quantity(account, last.close, targets[k], own)
            made.reduce_only = ledger.is_exit(account, targets[k], at_close)
        ledger.open_bar(account, last, bars[k])
        if own.accrues > 0 or account.quantity < 0 or funds[0] < 0:
            ledger.accrue(account, last, bars[k], funds, len(accounts), own, made)
            if own.accrues > 0 and not bars[k].absent:
                carry(account, last, own, made)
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
    moment: int,
) -> None:
    """Those of that moment, and the cuts that the limits then call for: one fill for each name."""
    cash, unknown = accounts[0].cash, 0.0
    drawdown, day_loss = accounts[0].max_drawdown, accounts[0].day_loss
    if room is not None and moment == AT_OPEN:
        unknown, drawdown, day_loss = sessions.known_at_open(accounts, bars, fills, room.sessions)
    to_size = False
    for k in mine(len(accounts)):
        stands = fills[k].exit == NO_EXIT and not lasts[k].delisted
        ordered = (targets[k] != accounts[k].level) | fills[k].rebalance
        # An absent name's order waits for its bar.
        fills[k].pending = stands and ordered and fills_now(bars[k], moment)
        to_size |= fills[k].pending
    # An order that drops out pays no costs, so the rest are sized again.
    to_size = anyone(len(accounts), to_size)
    while to_size:
        _size_orders(accounts, bars, targets, terms, fills, unknown)
        to_size = False
        for k in mine(len(accounts)):
            made, own = fills[k], terms_of(terms, k)
            if made.pending:
                _judge_order(
                    accounts[k], lasts[k], bars[k], targets[k], own, made, drawdown, day_loss
                )
                to_size |= not made.pending and len(accounts) > 1
        to_size = anyone(len(accounts), to_size)
        if room is not None:
            to_size = to_size or cancel_misfits(accounts, bars, terms, fills, room, unknown)
    if room is not None and room.limits[0].has_limits and terms[0].limit_tolerance < math.inf:
        cuts.plan_cuts(accounts, bars, terms, fills, room, moment, unknown)
    if terms[0].max_real_leverage < math.inf and not fills[0].pending:  # refused in a book
        cuts.plan_leverage_cut(accounts[0], bars[0], terms[0], fills[0])
    traded = False
    for k in mine(len(accounts)):
        if (fills[k].pending or fills[k].cut) and fills_now(bars[k], moment):
            _fill(accounts[k], bars[k], targets[k], terms_of(terms, k), fills[k])
            traded = True
    if anyone(len(accounts), traded):
        pool(accounts, cash, bars, False)


@inlined
def _fill(account: Account, bar: Bar, target: float, terms: Terms, fills: Fills) -> None:
    level, bars_held = target if fills.pending else account.level, account.bars_held
    done = ledger.trade(account, fills.order_quantity, bar.open, level, terms)
    if not fills.pending:  # or each cut would lock a losing position in again
        account.bars_held = bars_held
    fills.order_quantity, fills.order_price, fills.order_fee = done
    fills.pending = False


@inlined
def _size_orders(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    targets: Sequence[float],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    unknown: float,
) -> None:
    """So that after the costs of all, each has quantity × open = weight × equity. Each is sized
    given the costs of the others, until those stand still."""
    paid, equity = unknown, equity_at(accounts[0], bars[0].open)
    for k in mine(len(accounts)):
        if fills[k].pending:
            fills[k].order_fee = 0.0
    for _ in range(SIZING_ROUNDS):
        before = paid
        for k in mine(len(accounts)):
            account, price, made, own = accounts[k], bars[k].open, fills[k], terms_of(terms, k)
            if made.pending:
                paid -= made.order_fee
                quantity = ledger.exact_quantity(account, price, targets[k], paid, own)
                made.order_quantity = ledger.whole_lots(quantity, own)
                if len(accounts) > 1:
                    made.order_fee = ledger.trading_cost(quantity - account.quantity, price, own)
                    paid += made.order_fee
        paid = added(len(accounts), paid, before)
        if len(accounts) == 1 or abs(paid - before) <= 1e-15 * equity:
            return


@inlined
def _judge_order(
    account: Account,
    last: Bar,
    bar: Bar,
    target: float,
    terms: Terms,
    fills: Fills,
    drawdown: float,
    day_loss: float,
) -> None:
    """Leave it pending only if it trades, and the name's own rules allow that. The `drawdown` and
    `day_loss` are its book's, which may have grown while it waited."""
    quantity, held = fills.order_quantity, account.quantity
    if quantity == held:  # the holding already fits the new level
        account.level = target if quantity != 0 else 0.0
        drop_order(fills, blocking.AFFORDABILITY * (quantity == 0))
        return
    bits = blocking.fill_rules(account, bar, quantity, terms)
    if ledger.adds_shares(account, quantity):
        # The mask judged the shares of the last close, and the day by the calendar.
        bits |= blocking.REDUCE_ONLY * fills.reduce_only
        bits |= blocking.EXIT_DUE * (account.exit_due != 0)
        if too_late(bar, quantity):
            leave = int(bar.leave) & (blocking.UNIVERSE | blocking.MUST_EXIT)
            bits |= leave if leave else blocking.FLAT_DURING
        bits |= blocking.CAN_SHORT * (quantity < 0 and not bar.can_short)
        if terms.has_limits > 0:
            bits |= size_rules(quantity - held, bar.open, last.volume * terms.split, terms)
            bits |= daily_rules(account, day_loss, terms)
            bits |= blocking.DRAWDOWN * (drawdown >= terms.max_drawdown)
    if bits:
        drop_order(fills, bits)


@inlined
def _close(
    accounts: Sequence[Account], bars: Sequence[Bar], terms: Sequence[Terms], fills: Sequence[Fills]
) -> float:
    cash = accounts[0].cash
    wait(len(accounts))
    for k in mine(len(accounts)):
        account, bar, own = accounts[k], bars[k], terms_of(terms, k)
        if not bar.absent:
            if account.bars_in_position + 1 >= own.max_hold_bars and account.quantity != 0:
                exits.force_exit(account, bar, bar.close, MAX_HOLD, own, fills[k])
            ledger.count_close(account, bar)
            note_leaving(account, bar.leave)
    pool(accounts, cash, bars, True)
    if len(accounts) > 1 and equity_at(accounts[0], bars[0].close) <= 0:  # by some name's costs
        cash = accounts[0].cash
        wait(len(accounts))
        for k in mine(len(accounts)):
            if accounts[k].quantity != 0:
                exits.write_off(accounts[k], bars[k].close, RUIN, fills[k])
        pool(accounts, cash, bars, True)
    return ledger.mark_book(accounts, bars)
