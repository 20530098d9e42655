"""The forced exits of one name: their kinds, their prices and their fills. Scalar Python."""

import math

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.ledger import book_fill, can_fill, trade
from rllib_masked_trading.market.kernel.records import TOUCH, Account, Bar, Fills, Terms

# An account's `exit_due` stores the index, so a new kind goes last.
EXITS = (
    *("", "stop_loss", "trailing_stop", "take_profit", "max_hold_bars"),
    *("ruin", "liquidation", "delisted", "flat_during", "must_exit", "cash_in_lieu"),
)
(
    NO_EXIT, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MAX_HOLD, RUIN, LIQUIDATION, DELISTED,
    FLAT_DURING, MUST_EXIT, CASH_IN_LIEU,
) = range(len(EXITS))  # fmt: skip
WRITE_OFFS = (RUIN, DELISTED, CASH_IN_LIEU)  # which pass no exchange
CAN_BE_DUE = (STOP_LOSS, TRAILING_STOP, MAX_HOLD, LIQUIDATION, FLAT_DURING, MUST_EXIT)


@inlined
def reaches(price: float, limit: float, direction: float) -> bool:
    """Whether `price` has risen to `limit` or, with a `direction` of -1, fallen to it."""
    return direction * (price - limit) >= -TOUCH * price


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
def worst_price(account: Account, bar: Bar) -> float:
    return bar.low if account.quantity > 0 else bar.high


@inlined
def reached_stop(account: Account, bar: Bar, terms: Terms) -> tuple[float, int]:
    """The stop that the bar's range reaches, if any. None while an exit is due."""
    side = math.copysign(1.0, account.quantity)
    stop, kind = stop_price(account, terms)
    reached = not account.exit_due and reaches(worst_price(account, bar), stop, -side)
    return stop, kind if reached else NO_EXIT


@inlined
def exit_in_range(
    account: Account, bar: Bar, stop: float, kind: int, terms: Terms
) -> tuple[float, int, float]:
    """The quote and kind of the exit in a bar that reaches `stop`, unless `kind` is NO_EXIT; and
    the worst price that the position lives to see.

    The order of a bar's prices is unknown, so the worst comes before the best.
    """
    side = math.copysign(1.0, account.quantity)
    quote = stop_quote(bar, side, stop) if kind != NO_EXIT else 0.0
    stopped_at_open = kind != NO_EXIT and bar.has_open and quote == bar.open
    if terms.take_profit > 0 and not stopped_at_open and account.exit_due == NO_EXIT:
        target, best = target_price(account, terms), bar.high if side > 0 else bar.low
        if reaches(best, target, side) and can_fill(account, bar, 0.0, terms):
            if bar.has_open and reaches(bar.open, target, side):
                quote, kind = bar.open, TAKE_PROFIT
            elif kind == NO_EXIT:
                quote, kind = target, TAKE_PROFIT
    before_worst = kind != NO_EXIT and (quote == stop or (bar.has_open and quote == bar.open))
    spared = before_worst and can_fill(account, bar, 0.0, terms)
    return quote, kind, quote if spared else worst_price(account, bar)


@inlined
def stop_quote(bar: Bar, side: float, stop: float) -> float:
    """Where a stop that the bar reached is filled.

    At its own price only if the bar's range shows every touch, and holds that price. Otherwise
    the dips that came back go unseen, and a fill at the stop would win on those that did not.
    """
    if bar.has_open and reaches(bar.open, stop, -side):
        return bar.open
    shown = bar.has_low and bar.high >= stop if side > 0 else bar.has_high and bar.low <= stop
    return stop if shown else bar.close
