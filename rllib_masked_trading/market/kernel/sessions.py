"""What a book's orders may know while some of its bars are still open. Scalar, like the ledger.

A book takes each bar whole, at the time when it begins. So where sessions overlap, it already holds
closes that come after the next name's open. Orders at that open see such a name as it stood at its
own open; or at its last close, if its bars have no open.
"""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import mine
from rllib_masked_trading.market.kernel.ledger import terms_of
from rllib_masked_trading.market.kernel.records import SESSION, Account, Bar, Fills, Session, Terms

NEVER = -(2**62)
# Which orders of a step fill together. Those of bars with no open fill at the close.
TOGETHER, AT_OPEN, AT_CLOSE = range(3)


def new_sessions(names: int, length: int) -> np.ndarray:
    """For bars that last `length`. With 0, where none overlap, one record says so."""
    sessions = np.zeros(names if length else 1, SESSION)
    sessions["length"], sessions["ends"] = length, NEVER
    return sessions


@inlined
def fills_now(bar: Bar, moment: int) -> bool:
    return not bar.absent and (moment == TOGETHER or bar.has_open == (moment == AT_OPEN))


@inlined
def is_running(sessions: np.ndarray, k: int) -> bool:
    return len(sessions) > 1 and sessions[k].running


@inlined
def begin_step(
    accounts: Sequence[Account],
    lasts: Sequence[Bar],
    bars: Sequence[Bar],
    terms: Sequence[Terms],
    fills: Sequence[Fills],
    sessions: np.ndarray,
) -> None:
    """After the accruals, and before any price of `bars` has been met."""
    accrued, latest = 0.0, -1
    for k in range(len(accounts)):
        session, bar, own = sessions[k], bars[k], terms_of(terms, k)
        accrued += fills[k].interest - fills[k].borrow_cost
        session.running = session.ends > bar.time if bar.absent else not bar.has_open
        if session.running and not bar.absent:
            _note(session, accounts[k], bar, fills[k], (lasts[k].close - own.dividend) / own.split)
        elif session.running and (latest < 0 or session.ends > sessions[latest].ends):
            latest = k
    if latest >= 0:  # it was worked out at closes that are known only once that bar ends
        sessions[latest].gain += accrued


@inlined
def known_at_open(
    accounts: Sequence[Account], bars: Sequence[Bar], fills: Sequence[Fills], sessions: np.ndarray
) -> tuple[float, float, float]:
    """The part of the equity that is not known yet; and the drawdown and day's loss that are."""
    unknown, drawdown, day_loss, ends = 0.0, accounts[0].max_drawdown, accounts[0].day_loss, -NEVER
    for k in range(len(accounts)):
        session, bar = sessions[k], bars[k]
        if session.running and not bar.absent:
            unknown += _worth(accounts[k], fills[k], bar.close) - session.worth
        elif session.running:
            unknown += session.gain
            if session.ends < ends:
                ends, drawdown = session.ends, session.max_drawdown
                day_loss = session.day_loss * (session.day == bar.day)
    return unknown, drawdown, day_loss


@inlined
def pass_open(
    accounts: Sequence[Account], bars: Sequence[Bar], fills: Sequence[Fills], sessions: np.ndarray
) -> None:
    """The orders that are left fill at the close, when all is known."""
    for k in mine(len(accounts)):
        sessions[k].running = False
        if fills_now(bars[k], AT_OPEN):
            _note(sessions[k], accounts[k], bars[k], fills[k], bars[k].open)


@inlined
def end_step(
    accounts: Sequence[Account], bars: Sequence[Bar], fills: Sequence[Fills], sessions: np.ndarray
) -> None:
    for k in mine(len(accounts)):
        if not bars[k].absent:
            sessions[k].gain = _worth(accounts[k], fills[k], bars[k].close) - sessions[k].worth


@inlined
def _note(session: Session, account: Account, bar: Bar, fills: Fills, price: float) -> None:
    session.ends, session.day = bar.time + session.length, bar.day
    session.value, session.worth = account.quantity * price, _worth(account, fills, price)
    session.max_drawdown, session.day_loss = account.max_drawdown, account.day_loss


@inlined
def _worth(account: Account, fills: Fills, price: float) -> float:
    """The position, less what the bar's fills have spent so far."""
    spent = fills.order_quantity * fills.order_price + fills.order_fee
    spent += fills.exit_quantity * fills.exit_price + fills.exit_fee
    return account.quantity * price - spent
