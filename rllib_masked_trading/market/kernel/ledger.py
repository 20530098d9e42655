"""Bookkeeping: sizing an order, booking a fill, opening and closing a bar, pooling a book's cash.

Plain scalar Python: the CPU loop, the CUDA kernel and a live account all call this source.
"""

import math
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import inlined, replaced_on_cpu
from rllib_masked_trading.compiled.hints import rarely
from rllib_masked_trading.compiled.teams import added, leads, mine, wait
from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.market.kernel.costs import tiered_price_and_fee, tiered_quantity
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms

ROUNDING = 1e-9
YEAR = 365 * DAY


@inlined
def reset_account(account: Account, cash: float) -> None:
    account.cash = account.day_start_equity = account.peak_equity = cash
    account.quantity = account.level = account.entry_price = account.best_price = 0.0
    account.bought_today = account.day_loss = account.max_drawdown = 0.0
    account.bars_held = account.bars_in_position = account.cooldown = account.trades_today = 0
    account.exit_due = 0
    account.others = 0.0


@inlined
def equity_at(account: Account, price: float) -> float:
    return account.cash + account.others + account.quantity * price


@inlined
def pool(accounts: Sequence[Account], cash: float, bars: Sequence[Bar], at_close: bool) -> None:
    """Each name has changed its own copy of the book's `cash`. Give all of them the sum of those
    changes, and the value of the others at the open or the close."""
    names = len(accounts)
    if names == 1:
        return
    pooled, net, gross = cash, 0.0, 0.0
    for k in mine(names):
        value = accounts[k].quantity * (bars[k].close if at_close else bars[k].open)
        pooled, net, gross = pooled + (accounts[k].cash - cash), net + value, gross + abs(value)
    pooled, net, gross = added(names, pooled, cash), added(names, net), added(names, gross)
    if abs(pooled) < 1e-13 * gross:  # levels that sum to 1 leave zero
        pooled = 0.0
    for k in mine(names):
        value = accounts[k].quantity * (bars[k].close if at_close else bars[k].open)
        accounts[k].cash, accounts[k].others = pooled, net - value
    wait(names)


@inlined
def unrealized_return(account: Account, price: float) -> float:
    if account.quantity == 0:
        return 0.0
    change = price / account.entry_price - 1
    return change if account.quantity > 0 else -change


@inlined
def sized_quantity(account: Account, price: float, target: float, terms: Terms) -> float:
    """The quantity q for which, after the order's costs, q × price = its weight × equity."""
    return whole_lots(exact_quantity(account, price, target, 0.0, terms), terms)


@inlined
def exact_quantity(
    account: Account, price: float, target: float, paid: float, terms: Terms
) -> float:
    """The same before rounding, where the book's other orders cost `paid`."""
    return quantity_of_weight(account, price, target * terms.level_weight, paid, terms)


@inlined
def quantity_of_weight(
    account: Account, price: float, weight: float, paid: float, terms: Terms
) -> float:
    held, equity = account.quantity * price, equity_at(account, price) - paid
    if rarely(terms.tiered > 0):
        return tiered_quantity(account.quantity, price, weight, equity, terms)
    equity -= terms.fee_fixed
    buying = terms.slippage + terms.fee * (1 + terms.slippage)
    selling = terms.slippage + terms.fee * (1 - terms.slippage)
    cost = buying if weight * equity > held else -selling
    return weight * max(equity + cost * held, 0.0) / ((1 + weight * cost) * price)


@replaced_on_cpu(lambda value: np.floor(value))  # which makes no integer on the way
def floor(value: float) -> float:
    return float(math.floor(value))


@inlined
def whole_lots(quantity: float, terms: Terms) -> float:
    if terms.lot_size > 0:
        lots = floor(abs(quantity) / terms.lot_size + ROUNDING)
        quantity = math.copysign(lots * terms.lot_size, quantity)
    return quantity


@inlined
def is_exit(account: Account, target: float, quantity: float) -> bool:
    """Whether an order for `target`, sized to `quantity`, only gives up shares.

    A flip is no exit: it opens a new position. Where lots leave the quantity as it is, the level
    decides.
    """
    held = account.quantity
    smaller = abs(target) < abs(account.level) if quantity == held else abs(quantity) < abs(held)
    return smaller & (target * held >= 0)


@inlined
def adds_shares(account: Account, quantity: float) -> bool:
    """Whether going to `quantity` leaves more shares than now, or shares on the other side."""
    return abs(quantity) > abs(account.quantity) or quantity * account.quantity < 0


@inlined
def sells_todays_purchase(account: Account, quantity: float) -> bool:
    """Whether going to `quantity` would sell more than was carried into the day."""
    return account.bought_today > 0 and quantity < min(account.quantity, account.bought_today)


@inlined
def can_fill(account: Account, bar: Bar, quantity: float, terms: Terms) -> bool:
    """Whether the exchange lets the account go to `quantity` during this bar."""
    if quantity > account.quantity:
        return bar.can_trade and bar.can_buy
    if terms.t_plus_one > 0 and sells_todays_purchase(account, quantity):
        return False
    return bar.can_trade and bar.can_sell


@inlined
def book_fill(account: Account, quantity: float, price: float, fee: float, level: float) -> None:
    """Trade to a holding of `quantity`, which stands for `level`."""
    before = account.quantity
    traded = quantity - before
    account.cash -= traded * price + fee
    if abs(account.cash) < 1e-13 * abs(quantity * price):  # level 1 leaves zero, not -1e-11
        account.cash = 0.0
    if before * quantity <= 0:
        account.entry_price = account.best_price = price if quantity != 0 else 0.0
        account.bars_in_position = account.exit_due = 0
    elif abs(quantity) > abs(before):
        account.entry_price = (before * account.entry_price + traded * price) / quantity
    bought = max(quantity - max(before, 0.0), 0.0)
    account.bought_today = min(account.bought_today + bought, max(quantity, 0.0))
    account.quantity = quantity
    account.level = level if quantity != 0 else 0.0
    account.bars_held = 0
    account.trades_today += 1


@inlined
def trade(
    account: Account, quantity: float, quote: float, level: float, terms: Terms
) -> tuple[float, float, float]:
    """Go to `quantity` at the market's `quote`. Returns what was traded, its price and its fee."""
    traded = quantity - account.quantity
    price, fee = price_and_fee(traded, quote, terms)
    book_fill(account, quantity, price, fee, level)
    return traded, price, fee


@inlined
def price_and_fee(traded: float, quote: float, terms: Terms) -> tuple[float, float]:
    if rarely(terms.tiered > 0):
        return tiered_price_and_fee(traded, quote, terms)
    price = quote * (1 + math.copysign(terms.slippage, traded))
    return price, abs(traded) * price * terms.fee + terms.fee_fixed


@inlined
def trading_cost(traded: float, quote: float, terms: Terms) -> float:
    """What a fill takes from equity."""
    price, fee = price_and_fee(traded, quote, terms)
    return traded * (price - quote) + fee


@inlined
def open_bar(account: Account, last: Bar, bar: Bar) -> None:
    """Start a new day if this bar does."""
    if bar.day != last.day:
        account.day_start_equity = equity_at(account, last.close)
        account.day_loss = account.bought_today = 0.0
        account.trades_today = 0
    if not bar.absent:
        account.cooldown = max(account.cooldown - 1, 0)


@inlined
def financing(
    accounts: Sequence[Account], closes: Sequence[Bar], terms: Sequence[Terms]
) -> tuple[float, float]:
    """A book's cash as its broker counts it, and the value of the shares that it is long."""
    names, cash, longs = len(accounts), accounts[0].cash, 0.0
    for k in mine(names):
        value = accounts[k].quantity * closes[k].close
        if terms_of(terms, k).future > 0:
            cash += value
        else:
            longs += max(value, 0.0)
    return added(names, cash, accounts[0].cash), added(names, longs)


@inlined
def accrue(
    account: Account,
    last: Bar,
    bar: Bar,
    funds: tuple[float, float],
    names: int,
    terms: Terms,
    fills: Fills,
) -> None:
    """Pay borrowing and funding, and earn interest, for the time between two bars.

    `funds` is the book's `financing`. Its long shares share the cost of negative cash. Each of its
    `names` earns on an equal share of the equity, less what it has spent on its position.
    """
    (cash, longs), elapsed = funds, bar.time - last.time
    value = 0.0 if terms.future > 0 else account.quantity * last.close
    if cash > 0:
        idle = equity_at(account, last.close) / names - value if names > 1 else cash
        fills.interest = idle * terms.interest_rate * elapsed / YEAR
    if not last.delisted:
        borrowed = max(-cash, 0.0) * (value / longs) if value > 0 else abs(value)
        rate = terms.borrow_rate if value > 0 else terms.short_rate
        shares = 0.0 if bar.absent else account.quantity * terms.split
        fills.funding = shares * bar.open * terms.funding
        fills.borrow_cost = borrowed * rate * elapsed / YEAR + fills.funding
    account.cash += fills.interest - fills.borrow_cost


@inlined
def terms_of(terms: Sequence[Terms] | np.ndarray, k: int) -> Terms:
    """Name `k`'s. Where a book's names have the same, it keeps just one."""
    return terms[min(k, len(terms) - 1)]


@inlined
def mark(account: Account, price: float) -> float:
    """Bring the peak, the drawdown and the day's loss up to a close. Returns the equity."""
    equity = equity_at(account, price)
    account.peak_equity = max(account.peak_equity, equity)
    account.max_drawdown = max(account.max_drawdown, 1 - equity / account.peak_equity)
    if account.day_start_equity > 0:
        account.day_loss = max(account.day_loss, 1 - equity / account.day_start_equity)
    return equity


@inlined
def note_best(account: Account, high: float, low: float) -> None:
    if account.quantity > 0:
        account.best_price = max(account.best_price, high)
    elif account.quantity < 0:
        account.best_price = min(account.best_price, low)


@inlined
def mark_book(accounts: Sequence[Account], bars: Sequence[Bar]) -> float:
    """`mark` for a pooled book. Once, so that no rounding lets its names disagree on a limit."""
    names, first = len(accounts), accounts[0]
    if leads(names):
        mark(first, bars[0].close)
    wait(names)
    for k in mine(names):
        if k > 0:
            account = accounts[k]
            account.peak_equity, account.max_drawdown = first.peak_equity, first.max_drawdown
            account.day_start_equity, account.day_loss = first.day_start_equity, first.day_loss
    return equity_at(first, bars[0].close)


@inlined
def count_close(account: Account, bar: Bar) -> None:
    account.bars_held += 1
    if account.quantity != 0:
        if bar.has_open or account.bars_in_position > 0:
            note_best(account, bar.high, bar.low)
        else:  # it was opened at this close, after the bar's range
            note_best(account, bar.close, bar.close)
        account.bars_in_position += 1
