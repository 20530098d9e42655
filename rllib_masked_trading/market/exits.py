"""Forced exits: stops, the holding limit, margin, ruin and delisting. Scalar, like the ledger."""

import math

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.ledger import book_fill, can_fill, equity_at, trade
from rllib_masked_trading.market.records import Account, Bar, Fills, Terms

# An account's `exit_due` stores the index, so a new kind goes last.
EXITS = (
    *("", "stop_loss", "trailing_stop", "take_profit", "max_hold_bars"),
    *("ruin", "liquidation", "delisted"),
)
(
    NO_EXIT, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MAX_HOLD, RUIN, LIQUIDATION, DELISTED,
) = range(len(EXITS))  # fmt: skip
CAN_BE_DUE = (STOP_LOSS, TRAILING_STOP, MAX_HOLD, LIQUIDATION)


@inlined
def stop_price(account: Account, terms: Terms) -> tuple[float, int]:
    """The nearer of the hard and the trailing stop, and which it is. NO_EXIT if neither is set."""
    side = math.copysign(1.0, account.quantity)
    price, kind = 0.0, NO_EXIT
    if terms.stop_loss > 0:
        price, kind = account.entry_price * (1 - side * terms.stop_loss), STOP_LOSS
    if terms.trailing_stop > 0:
        trail = account.best_price * (1 - side * terms.trailing_stop)
        if kind == NO_EXIT or side * trail > side * price:
            price, kind = trail, TRAILING_STOP
    return price, kind


@inlined
def target_price(account: Account, terms: Terms) -> float:
    return account.entry_price * (1 + math.copysign(terms.take_profit, account.quantity))


@inlined
def margin_price(account: Account, margin: float) -> float:
    """Where equity is that share of the position's value. Not positive if no price is."""
    return -account.cash / (account.quantity - margin * abs(account.quantity))


@inlined
def delisting_price(last: Bar, terms: Terms) -> float:
    return last.close * (1 - terms.delist_loss)


@inlined
def start_cooldown(account: Account, kind: int, terms: Terms) -> None:
    if kind <= TRAILING_STOP:
        account.cooldown = int(terms.cooldown_bars)


@inlined
def write_off(account: Account, price: float, kind: int, fills: Fills) -> None:
    """Close the position without the exchange, and so without costs or halts."""
    fills.exit, fills.exit_quantity, fills.exit_price = kind, -account.quantity, price
    book_fill(account, 0.0, price, 0.0, 0.0)


@inlined
def force_exit(
    account: Account, bar: Bar, quote: float, kind: int, terms: Terms, fills: Fills
) -> None:
    """Close the position at `quote` or, if the exchange forbids it, leave the exit due."""
    if can_fill(account, bar, 0.0, terms):
        traded, price, fee = trade(account, 0.0, quote, 0.0, terms)
        fills.exit, fills.exit_quantity, fills.exit_price, fills.exit_fee = kind, traded, price, fee
        start_cooldown(account, kind, terms)
    elif account.exit_due == NO_EXIT:
        account.exit_due = kind


@inlined
def exit_at_open(account: Account, bar: Bar, terms: Terms, fills: Fills) -> None:
    """What comes before the bar's order: ruin, an exit that is due, or a want of margin."""
    equity = equity_at(account, bar.open)
    needed = terms.maintenance_margin * abs(account.quantity) * bar.open
    if (equity > needed and not account.exit_due) or account.quantity == 0:
        return
    if equity <= 0:
        write_off(account, bar.open, RUIN, fills)
    else:
        kind = account.exit_due if account.exit_due else LIQUIDATION
        force_exit(account, bar, bar.open, kind, terms, fills)


@inlined
def exit_inside(account: Account, bar: Bar, terms: Terms, fills: Fills) -> None:
    """Hold the position through the bar's range. The order of its prices is unknown, so the worst
    comes before the best."""
    side = math.copysign(1.0, account.quantity)
    worst, best = (bar.low, bar.high) if side > 0 else (bar.high, bar.low)
    stop, kind = _nearest_stop(account, side, terms)
    quote, lived = 0.0, worst  # the exit's price, and the worst that the position lives to see
    if kind != NO_EXIT and side * worst <= side * stop:
        quote = _stop_quote(bar, side, stop)
    else:
        kind = NO_EXIT
    stopped_at_open = kind != NO_EXIT and bar.has_open and quote == bar.open
    if terms.take_profit > 0 and not stopped_at_open and account.exit_due == NO_EXIT:
        target = target_price(account, terms)
        if side * best >= side * target and can_fill(account, bar, 0.0, terms):
            if bar.has_open and side * bar.open >= side * target:
                quote, kind = bar.open, TAKE_PROFIT
            elif kind == NO_EXIT:
                quote, kind = target, TAKE_PROFIT
    before_worst = kind != NO_EXIT and (quote == stop or (bar.has_open and quote == bar.open))
    if before_worst and can_fill(account, bar, 0.0, terms):
        lived = quote
    if equity_at(account, lived) <= 0:
        zero = margin_price(account, 0.0)
        write_off(account, _stop_quote(bar, side, zero), RUIN, fills)
        account.cash = 0.0 if fills.exit_price == zero else min(account.cash, 0.0)  # not 1e-11
    elif kind != NO_EXIT:
        force_exit(account, bar, quote, kind, terms, fills)


@inlined
def _nearest_stop(account: Account, side: float, terms: Terms) -> tuple[float, int]:
    """Of the stops and the margin. None while an exit is due, since that needs no price."""
    if account.exit_due:
        return 0.0, NO_EXIT
    stop, kind = stop_price(account, terms)
    if terms.maintenance_margin > 0:
        call = margin_price(account, terms.maintenance_margin)
        if kind == NO_EXIT or side * call > side * stop:
            return call, LIQUIDATION
    return stop, kind


@inlined
def _stop_quote(bar: Bar, side: float, stop: float) -> float:
    """Where a stop that the bar reached is filled.

    At its own price only if the bar's range shows every touch, and holds that price. Otherwise
    the dips that came back go unseen, and a fill at the stop would win on those that did not.
    """
    if bar.has_open and side * bar.open <= side * stop:
        return bar.open
    shown = bar.has_low and bar.high >= stop if side > 0 else bar.has_high and bar.low <= stop
    return stop if shown else bar.close
