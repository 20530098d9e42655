"""Raising the fields of a caller's account to what its other fields and its bars imply."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.kernel.ledger import mark, note_best


@compiled
def reconcile(accounts: np.ndarray, tape: np.ndarray, offsets: np.ndarray) -> None:
    """In place. Account `i` is at the close of the last of `tape[offsets[i] : offsets[i + 1]]`.

    An account that the ledger kept stays as it is, to the last bit.
    """
    for i in range(len(accounts)):
        account, bars = accounts[i], tape[offsets[i] : offsets[i + 1]]
        close = bars[-1].close
        account.peak_equity = max(account.peak_equity, account.day_start_equity)
        mark(account, close)
        account.max_drawdown = max(account.max_drawdown, account.day_loss)
        if account.quantity == 0:
            continue
        note_best(account, close, close)
        account.bars_in_position = max(account.bars_in_position, account.bars_held)
        if bars[-1].absent:  # its last fill may be of an earlier day
            continue
        closes_today = 0
        for row in range(len(bars)):
            closes_today += bars[row].day == bars[-1].day
        if account.bars_in_position <= closes_today:
            account.bought_today = max(account.quantity, 0.0)
        if account.bars_held <= closes_today or account.bought_today > 0:
            account.trades_today = max(account.trades_today, 1)
