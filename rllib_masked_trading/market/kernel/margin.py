"""A book meets a bar's prices: its names' own exits, and the margin and ruin that they share."""

import math
from collections.abc import Sequence

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.compiled.teams import added, anyone, mine, wait
from rllib_masked_trading.market.kernel.exits import (
    LIQUIDATION,
    NO_EXIT,
    RUIN,
    exit_in_range,
    force_exit,
    reached_stop,
    stop_quote,
    worst_price,
    write_off,
)
from rllib_masked_trading.market.kernel.ledger import pool, terms_of
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms


@inlined
def meet_opens(
    accounts: Sequence[Account], bars: Sequence[Bar], terms: Sequence[Terms], fills: Sequence[Fills]
) -> None:
    """What comes before the bar's orders: ruin, exits that are due, or a want of margin."""
    names, cash, net, margin = len(accounts), accounts[0].cash, 0.0, 0.0
    for k in mine(names):
        value = accounts[k].quantity * bars[k].open
        net, margin = net + value, margin + abs(value) * terms_of(terms, k).maintenance_margin
    net, margin = added(names, net), added(names, margin)
    called = cash + net <= margin
    for k in mine(names):
        account, bar = accounts[k], bars[k]
        if account.quantity == 0 or not (called or account.exit_due):
            continue
        if cash + net <= 0:
            write_off(account, bar.open, RUIN, fills[k])
        else:
            kind = account.exit_due if account.exit_due else LIQUIDATION
            force_exit(account, bar, bar.open, kind, terms_of(terms, k), fills[k])
    pool(accounts, cash, bars, False)


@inlined
def meet_ranges(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    opened: bool,
    terms: Sequence[Terms],
    fills: Sequence[Fills],
) -> None:
    """Hold through their ranges the positions whose bars have an open, or else those without."""
    cash = slack = accounts[0].cash
    names, exposed = len(accounts), False
    for k in mine(names):
        account, bar = accounts[k], bars[k]
        moves = _moves(account, bar, opened)
        price = worst_price(account, bar) if moves else bar.open
        slack += _free(account, price, terms_of(terms, k).maintenance_margin)
        exposed |= moves
    if not anyone(names, exposed):
        return
    if added(names, slack, cash) <= 0:
        _meet_in_distress(accounts, bars, opened, terms, fills)
        return
    for k in mine(names):
        account, bar = accounts[k], bars[k]
        if _moves(account, bar, opened):
            stop, kind = reached_stop(account, bar, terms[0])
            quote, kind, _ = exit_in_range(account, bar, stop, kind, terms[0])
            if kind != NO_EXIT:
                force_exit(account, bar, quote, kind, terms_of(terms, k), fills[k])
    pool(accounts, cash, bars, False)


@shared
def _meet_in_distress(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    opened: bool,
    terms: Sequence[Terms],
    fills: Sequence[Fills],
) -> None:
    """The order of prices is unknown, so all names move together, each toward its worst or its
    stop. The book is liquidated, or ruined, where on that way its equity gives out."""
    cash, names, margined = accounts[0].cash, len(accounts), False
    # Until an exit fills, `exit_price` holds where a name's way ends.
    for k in mine(names):
        if accounts[k].quantity != 0:
            fills[k].exit_price = _reach(accounts[k], bars[k], opened, terms[0])
            margined |= terms_of(terms, k).maintenance_margin > 0
    margined = anyone(names, margined)
    call = _crossing(accounts, bars, opened, terms, 1.0, fills) if margined else math.inf
    for k in mine(names):
        if _moves(accounts[k], bars[k], opened):
            fills[k].exit_price = _exit(accounts[k], bars[k], call, terms[0])[2]
    ruin = _crossing(accounts, bars, opened, terms, 0.0, fills)
    gapped = False
    for k in mine(names):
        account, bar, made = accounts[k], bars[k], fills[k]
        if account.quantity == 0:
            continue
        moves, lived, made.exit_price = _moves(account, bar, opened), made.exit_price, 0.0
        if ruin < math.inf:
            zero = _along(account, bar, lived, ruin) if moves else bar.open
            side = math.copysign(1.0, account.quantity)
            write_off(account, stop_quote(bar, side, zero) if moves else zero, RUIN, made)
            gapped |= made.exit_price != zero
        elif moves:
            quote, kind, _ = _exit(account, bar, call, terms[0])
            if kind != NO_EXIT:
                force_exit(account, bar, quote, kind, terms_of(terms, k), made)
        elif call < math.inf and not account.exit_due:
            account.exit_due = LIQUIDATION
    pool(accounts, cash, bars, False)
    if ruin < math.inf:
        gapped = anyone(names, gapped)
        for k in mine(names):
            accounts[k].cash = min(accounts[k].cash, 0.0) if gapped else 0.0  # not 1e-11
        wait(names)


@inlined
def _exit(account: Account, bar: Bar, call: float, terms: Terms) -> tuple[float, int, float]:
    """`exit_in_range`, where the book's margin is called at that share of the way."""
    stop, kind = reached_stop(account, bar, terms)
    if call < math.inf and not account.exit_due:
        stop, kind = (
            _along(account, bar, _reach(account, bar, bar.has_open, terms), call),
            LIQUIDATION,
        )
    return exit_in_range(account, bar, stop, kind, terms)


@inlined
def _crossing(
    accounts: Sequence[Account],
    bars: Sequence[Bar],
    opened: bool,
    terms: Sequence[Terms],
    times: float,
    fills: Sequence[Fills],
) -> float:
    """The share of the way at which equity falls to `times` × the margin, or infinity."""
    names = len(accounts)
    cash = first = last = accounts[0].cash
    for k in mine(names):
        account, bar, margin = accounts[k], bars[k], times * terms_of(terms, k).maintenance_margin
        first += _free(
            account, _start(account, bar) if _moves(account, bar, opened) else bar.open, margin
        )
        last += _free(account, fills[k].exit_price, margin)
    first, last = added(names, first, cash), added(names, last, cash)
    if last > 0:
        return math.inf
    return first / (first - last) if first > 0 else 0.0


@inlined
def _moves(account: Account, bar: Bar, opened: bool) -> bool:
    return account.quantity != 0 and bar.has_open == opened and not bar.absent


@inlined
def _free(account: Account, price: float, margin: float) -> float:
    """What a position adds to equity, less the margin that it needs."""
    return (account.quantity - margin * abs(account.quantity)) * price


@inlined
def _start(account: Account, bar: Bar) -> float:
    return bar.open if bar.has_open else bar.high if account.quantity > 0 else bar.low


@inlined
def _reach(account: Account, bar: Bar, opened: bool, terms: Terms) -> float:
    if not _moves(account, bar, opened):
        return bar.open
    stop, kind = reached_stop(account, bar, terms)
    if kind == NO_EXIT:
        return worst_price(account, bar)
    return bar.open if bar.has_open and account.quantity * (stop - bar.open) > 0 else stop


@inlined
def _along(account: Account, bar: Bar, end: float, share: float) -> float:
    """The price at that share of the way. At 0 the bar began beyond it."""
    if share == 0:
        return math.inf if account.quantity > 0 else 0.0
    start = _start(account, bar)
    return start + share * (end - start)
