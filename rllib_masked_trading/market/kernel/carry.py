"""Between two bars a position meets a split, a dividend, a new exchange rate or its next contract.

The ledger keeps a future as if it were a share that was paid for, so that equity is always
cash + quantity × price. Its users' cash is that plus the futures' value. Whatever moves that value
and is no profit, a roll or an exchange rate, is made good in the ledger's cash.
"""

import math

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.market.kernel.costs import set_rate
from rllib_masked_trading.market.kernel.exits import CASH_IN_LIEU, write_off
from rllib_masked_trading.market.kernel.ledger import ROUNDING, floor, trading_cost
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms


@inlined
def carry(account: Account, last: Bar, terms: Terms, fills: Fills) -> None:
    """Into the next bar's money, contract and shares. `terms` are then at that bar's rate."""
    if last.delisted:
        return
    if terms.next_rate != terms.rate:
        revalue(account, last, terms, fills)
    if terms.rolls > 0:
        pay_roll(account, last, terms, fills)
    if terms.split != 1 or terms.dividend != 0:
        restate(account, last, terms, fills)


@shared
def revalue(account: Account, last: Bar, terms: Terms, fills: Fills) -> None:
    """The contracts stay as they are, and each becomes more or fewer units of the price."""
    held, change, lot = account.quantity, terms.next_rate / terms.rate, terms.lot_size
    set_rate(terms, terms.next_rate)
    account.quantity = _converted(held, change, lot, terms)
    account.bought_today = _converted(account.bought_today, change, lot, terms)
    fills.split_quantity = account.quantity - held
    fills.dividend = -terms.future * fills.split_quantity * last.close
    account.cash += fills.dividend


@inlined
def _converted(quantity: float, change: float, lot: float, terms: Terms) -> float:
    """Whole lots stay whole to the last bit, or a hold would be an order of 1e-13."""
    lots = floor(quantity / lot + 0.5) if lot > 0 else 0.0
    whole = lots != 0 and abs(quantity / lot - lots) < ROUNDING
    return lots * terms.lot_size if whole else quantity * change


@shared
def pay_roll(account: Account, last: Bar, terms: Terms, fills: Fills) -> None:
    """For closing the old contract and opening the new, each at its price of the last close."""
    held = account.quantity
    if held != 0:
        fills.roll = trading_cost(-held, last.close, terms)
        fills.roll += trading_cost(held, last.close - terms.dividend, terms)
        fills.borrow_cost += fills.roll
        account.cash -= fills.roll


@shared
def restate(account: Account, last: Bar, terms: Terms, fills: Fills) -> None:
    """Pay the dividend, split the shares, and move the stops as the last close moves. At that
    restated close the equity is what it was."""
    held = account.quantity
    if held == 0 or last.delisted:
        return
    price = (last.close - terms.dividend) / terms.split
    account.entry_price *= price / last.close
    account.best_price *= price / last.close
    shares = kept = held * terms.split
    if terms.split != 1 and terms.lot_size > 0:  # a broker keeps odd lots, but no part of a share
        unit = min(terms.lot_size, terms.multiplier)
        kept = math.copysign(floor(abs(shares) / unit + ROUNDING) * unit, held)
    account.quantity = kept if kept != 0 else shares
    account.bought_today = min(account.bought_today * terms.split, max(kept, 0.0))
    fills.dividend += held * terms.dividend
    fills.split_quantity += account.quantity - held
    fills.cash_in_lieu = (shares - account.quantity) * price
    account.cash += held * terms.dividend + fills.cash_in_lieu
    if kept == 0:
        write_off(account, price, CASH_IN_LIEU, fills)
