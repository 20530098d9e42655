"""A split or a dividend meets a position, just before a bar opens. Scalar, like the ledger."""

import math

from rllib_masked_trading.compiled import shared
from rllib_masked_trading.market.kernel.exits import CASH_IN_LIEU, write_off
from rllib_masked_trading.market.kernel.ledger import ROUNDING
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms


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
        kept = math.copysign(float(math.floor(abs(shares) / unit + ROUNDING)) * unit, held)
    account.quantity = kept if kept != 0 else shares
    account.bought_today = min(account.bought_today * terms.split, max(kept, 0.0))
    fills.dividend += held * terms.dividend
    fills.split_quantity += account.quantity - held
    fills.cash_in_lieu = (shares - account.quantity) * price
    account.cash += held * terms.dividend + fills.cash_in_lieu
    if kept == 0:
        write_off(account, price, CASH_IN_LIEU, fills)
