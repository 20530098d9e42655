"""The accounting of one account over one bar.

Plain scalar Python: the CPU loop, the CUDA kernel and a live account all call this source.
"""

import math

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.records import YEAR, Record

EXITS = ("", "stop_loss", "trailing_stop", "take_profit", "max_hold_bars", "ruin")
NO_EXIT, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MAX_HOLD, RUIN = range(len(EXITS))
ROUNDING = 1e-9


@inlined
def reset_account(account: Record, cash: float) -> None:
    account.cash = account.day_start_equity = account.peak_equity = cash
    account.quantity = account.level = account.entry_price = account.best_price = 0.0
    account.bought_today = account.day_loss = account.max_drawdown = 0.0
    account.bars_held = account.bars_in_position = account.cooldown = account.trades_today = 0


@inlined
def equity_at(account: Record, price: float) -> float:
    return account.cash + account.quantity * price


@inlined
def unrealized_return(account: Record, price: float) -> float:
    if account.quantity == 0:
        return 0.0
    change = price / account.entry_price - 1
    return change if account.quantity > 0 else -change


@inlined
def toward_flat(level: float, target: float) -> bool:
    """A flip is not such a move: it opens a new position."""
    return abs(target) < abs(level) and target * level >= 0


@inlined
def sized_quantity(account: Record, price: float, target: float, terms: Record) -> float:
    """The quantity q for which, after the order's costs, q × price = target × equity."""
    held = account.quantity * price
    equity = account.cash + held - terms.fee_fixed
    side = 1.0 if target * equity > held else -1.0
    cost = side * (terms.slippage + terms.fee * (1 + side * terms.slippage))
    quantity = target * max(equity + cost * held, 0.0) / ((1 + target * cost) * price)
    if terms.lot_size > 0:
        lots = float(math.floor(abs(quantity) / terms.lot_size + ROUNDING))
        quantity = math.copysign(lots * terms.lot_size, quantity)
    return quantity


@inlined
def sells_todays_purchase(account: Record, quantity: float) -> bool:
    """Whether going to `quantity` would sell more than was carried into the day."""
    return account.bought_today > 0 and quantity < min(account.quantity, account.bought_today)


@inlined
def can_fill(account: Record, bar: Record, quantity: float, terms: Record) -> bool:
    """Whether the exchange lets the account go to `quantity` during this bar."""
    if quantity > account.quantity:
        return bar.in_hours and bar.can_buy
    if terms.t_plus_one > 0 and sells_todays_purchase(account, quantity):
        return False
    return bar.in_hours and bar.can_sell


@inlined
def book_fill(account: Record, quantity: float, price: float, fee: float, level: float) -> None:
    """Trade to a holding of `quantity`, which stands for `level`."""
    before = account.quantity
    traded = quantity - before
    account.cash -= traded * price + fee
    if abs(account.cash) < 1e-13 * abs(quantity * price):  # level 1 leaves zero, not -1e-11
        account.cash = 0.0
    if quantity == 0:
        account.entry_price = account.best_price = 0.0
        account.bars_in_position = 0
    elif before * quantity <= 0:
        account.entry_price = account.best_price = price
        account.bars_in_position = 0
    elif abs(quantity) > abs(before):
        account.entry_price = (before * account.entry_price + traded * price) / quantity
    bought = max(quantity - max(before, 0.0), 0.0)
    account.bought_today = min(account.bought_today + bought, max(quantity, 0.0))
    account.quantity = quantity
    account.level = level if quantity != 0 else 0.0
    account.bars_held = 0
    account.trades_today += 1


@inlined
def _trade(
    account: Record, quantity: float, quote: float, level: float, terms: Record
) -> tuple[float, float, float]:
    traded = quantity - account.quantity
    price = quote * (1 + math.copysign(terms.slippage, traded))
    fee = abs(traded) * price * terms.fee + terms.fee_fixed
    book_fill(account, quantity, price, fee, level)
    return traded, price, fee


@inlined
def open_bar(account: Record, last: Record, bar: Record, terms: Record) -> float:
    """Start a new day if this bar does, and charge for borrowing. Returns the charge."""
    if bar.day != last.day:
        account.day_start_equity = equity_at(account, last.close)
        account.day_loss = account.bought_today = 0.0
        account.trades_today = 0
    account.cooldown = max(account.cooldown - 1, 0)
    borrowed = max(-account.quantity * last.close, 0.0) + max(-account.cash, 0.0)
    charge = borrowed * terms.borrow_rate * (bar.time - last.time) / YEAR
    account.cash -= charge
    return charge


@inlined
def fill_order(account: Record, bar: Record, target: float, terms: Record, fills: Record) -> None:
    quantity = sized_quantity(account, bar.open, target, terms)
    reduces = toward_flat(account.level, target)
    if quantity == account.quantity:  # the holding already fits the new level
        account.level = target if quantity != 0 else 0.0
        fills.unfilled = quantity == 0
        return
    borrows = quantity < min(account.quantity, 0.0) and not reduces
    if not can_fill(account, bar, quantity, terms) or (borrows and not bar.can_short):
        fills.unfilled = True
        return
    traded, price, fee = _trade(account, quantity, bar.open, target, terms)
    fills.order_quantity, fills.order_price, fills.order_fee = traded, price, fee


@inlined
def stop_price(account: Record, terms: Record) -> tuple[float, int]:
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
def target_price(account: Record, terms: Record) -> float:
    return account.entry_price * (1 + math.copysign(terms.take_profit, account.quantity))


@inlined
def find_exit(account: Record, bar: Record, terms: Record) -> tuple[float, int]:
    """The quote at which this bar closes the open position, and why."""
    side = math.copysign(1.0, account.quantity)
    worst, best = (bar.low, bar.high) if side > 0 else (bar.high, bar.low)
    stop, kind = stop_price(account, terms)
    target = target_price(account, terms)
    if kind != NO_EXIT and side * bar.open <= side * stop:
        return bar.open, kind
    if terms.take_profit > 0 and side * bar.open >= side * target:
        return bar.open, TAKE_PROFIT
    if kind != NO_EXIT and side * worst <= side * stop:
        return stop, kind
    if terms.take_profit > 0 and side * best >= side * target:
        return target, TAKE_PROFIT
    if account.bars_in_position + 1 >= terms.max_hold_bars:
        return bar.close, MAX_HOLD
    return 0.0, NO_EXIT


@inlined
def start_cooldown(account: Record, terms: Record) -> None:
    account.cooldown = int(terms.cooldown_bars)


@inlined
def close_bar(account: Record, bar: Record) -> float:
    """Count the close and mark the account to it. Returns the equity."""
    account.bars_held += 1
    if account.quantity != 0:
        account.bars_in_position += 1
        if account.quantity > 0:
            account.best_price = max(account.best_price, bar.high)
        else:
            account.best_price = min(account.best_price, bar.low)
    equity = equity_at(account, bar.close)
    account.peak_equity = max(account.peak_equity, equity)
    account.max_drawdown = max(account.max_drawdown, 1 - equity / account.peak_equity)
    if account.day_start_equity > 0:
        account.day_loss = max(account.day_loss, 1 - equity / account.day_start_equity)
    return equity


@inlined
def advance(
    account: Record, last: Record, bar: Record, target: float, terms: Record, fills: Record
) -> float:
    """Carry the account from the close of `last`, where it chose `target`, to the close of `bar`.

    Writes what happened to `fills` and returns the equity. At or below 0 that is ruin: the
    position is closed at the mark, and the account never changes again.
    """
    fills.order_quantity = fills.exit_quantity = fills.borrow_cost = 0.0
    fills.order_price = fills.order_fee = fills.exit_price = fills.exit_fee = 0.0
    fills.unfilled, fills.exit = False, NO_EXIT
    if equity_at(account, last.close) <= 0:
        return account.cash
    fills.borrow_cost = open_bar(account, last, bar, terms)
    if target != account.level:
        fill_order(account, bar, target, terms, fills)
    if account.quantity != 0:
        quote, kind = find_exit(account, bar, terms)
        if kind != NO_EXIT and can_fill(account, bar, 0.0, terms):
            traded, price, fee = _trade(account, 0.0, quote, 0.0, terms)
            fills.exit_quantity, fills.exit_price, fills.exit_fee = traded, price, fee
            fills.exit = kind
            if kind <= TRAILING_STOP:
                start_cooldown(account, terms)
    equity = close_bar(account, bar)
    if equity <= 0 and account.quantity != 0:
        fills.exit, fills.exit_quantity, fills.exit_price = RUIN, -account.quantity, bar.close
        book_fill(account, 0.0, bar.close, 0.0, 0.0)
    return equity
