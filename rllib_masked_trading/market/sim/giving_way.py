"""No limit masks an exit or a hold, so together they can pass one. This then changes the plan."""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.market.arrays import Book, MarketArrays
from rllib_masked_trading.market.kernel.covariance import clear_variance, count_variance
from rllib_masked_trading.market.kernel.ledger import ROUNDING, terms_of
from rllib_masked_trading.market.kernel.records import Claim
from rllib_masked_trading.market.rules import blocking
from rllib_masked_trading.market.rules.limits import (
    Room,
    book_variance,
    limits_risk,
    net_of,
    paid_of,
    trades_too_much,
)
from rllib_masked_trading.market.sim.plan import (
    flat_action,
    own_action,
    reserve,
    retake,
)


@shared
def give_way(
    book: Book, market: MarketArrays, room: Room, actions: np.ndarray, as_drawn: bool
) -> None:
    """After the turns, change the plan if its exits and holds pass a limit. `actions` and
    `book.blocked` show that, unless a learner needs them `as_drawn`.

    Under `max_turnover`, exits wait, but for the most wanted. Under `max_net`, `min_cash` and
    `max_volatility` they stand, and the weakest names of the heavy side leave too. `cuts` trims
    whatever is left over.
    """
    limits, loose = room.limits[0], 1 + book.terms[0].limit_tolerance
    if not limits.has_limits or loose == math.inf or room.total[0].equity <= room.total[0].cost:
        return
    orders = 0
    for k in range(len(book.turns)):
        orders += _trades(book.claims[k])
    for k in book.turns:
        if orders <= 1 or not trades_too_much(room):
            break
        hold = own_action(book, k, book.accounts[k].level)
        if _trades(book.claims[k]) and not book.own[k, hold]:
            retake(book, room, k, book.accounts[k].level)
            _overrule(book, k, hold, blocking.TURNOVER, actions, as_drawn)
            orders -= 1
    cash_first = 1 - limits.min_cash < limits.max_net
    for turn in range(2):  # the tighter first
        _give_way_to_net(book, market, room, cash_first == (turn == 0), actions, as_drawn)
    if limits_risk(room) and book_variance(room.total[0]) > limits.max_variance * loose * loose:
        _give_way_to_volatility(book, market, room, actions, as_drawn)


@inlined
def _give_way_to_net(
    book: Book,
    market: MarketArrays,
    room: Room,
    for_cash: bool,
    actions: np.ndarray,
    as_drawn: bool,
) -> None:
    """That of `max_net`, or `for_cash` the net long that is paid for."""
    total, limits, flat = room.total[0], room.limits[0], flat_action(market.levels)
    most = (1 - limits.min_cash if for_cash else limits.max_net) + ROUNDING
    side, asked = math.copysign(1.0, paid_of(total) if for_cash else net_of(total)), 0.0
    if most == math.inf or (for_cash and side < 0):
        return
    for k in range(len(book.turns)):
        asked += side * _asked(book, k, for_cash)
    for place in range(len(book.turns) - 1, -1, -1):
        net = side * (paid_of(total) if for_cash else net_of(total))
        # If the levels fit, it is only prices that have drifted, and no name need leave for that.
        if asked <= most or net <= most * (1 + book.terms[0].limit_tolerance):
            return
        k = book.turns[place]
        planned, own = book.targets[k], side * _asked(book, k, for_cash)
        if own > 0 and not (book.bars[k].absent or book.own[k, flat]):
            retake(book, room, k, 0.0)
            if -side * net_of(total) > limits.max_net + ROUNDING or trades_too_much(room):
                retake(book, room, k, planned)
            else:
                bits = blocking.CASH if for_cash else blocking.NET
                _overrule(book, k, flat, bits, actions, as_drawn)
                asked -= own


@inlined
def _asked(book: Book, k: int, for_cash: bool) -> float:
    terms = terms_of(book.terms, k)
    return book.targets[k] * terms.level_weight * (1 - for_cash * terms.future)


@inlined
def _give_way_to_volatility(
    book: Book, market: MarketArrays, room: Room, actions: np.ndarray, as_drawn: bool
) -> None:
    """No name need leave for a volatility that the book would have had without its exits."""
    total, limits, flat = room.total[0], room.limits[0], flat_action(market.levels)
    clear_variance(total, room.past)
    for k in range(len(book.turns)):
        weight = book.accounts[k].quantity * book.bars[k].close / total.equity
        count_variance(total, room.past, room.returns, book.claims[k].row, weight, 0, 1)
    most = max(total.variance_first, limits.max_variance) * (1 + book.terms[0].limit_tolerance) ** 2
    reserve(book, room)
    for place in range(len(book.turns) - 1, -1, -1):
        k, before, net = book.turns[place], book_variance(total), net_of(total)
        paid = paid_of(total)
        if before <= most:
            return
        planned = book.targets[k]
        if planned != 0 and not (book.bars[k].absent or book.own[k, flat]):
            retake(book, room, k, 0.0)
            tilts = abs(net_of(total)) > max(abs(net), limits.max_net + ROUNDING)
            tilts |= paid_of(total) > max(paid, 1 - limits.min_cash + ROUNDING)
            if tilts or book_variance(total) >= before or trades_too_much(room):
                retake(book, room, k, planned)
            else:
                _overrule(book, k, flat, blocking.VOLATILITY, actions, as_drawn)


@inlined
def _trades(claim: Claim) -> bool:
    return claim.traded_value != 0 or claim.traded_level != 0


@inlined
def _overrule(
    book: Book, k: int, action: int, bits: int, actions: np.ndarray, as_drawn: bool
) -> None:
    if not as_drawn:
        actions[k] = action
        for other in range(book.blocked.shape[1]):
            book.blocked[k, other] = 0 if other == action else book.blocked[k, other] | bits
