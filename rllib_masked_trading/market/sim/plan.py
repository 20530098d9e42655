"""A book's plan: the level that each name stands to take, and the room that those claim.

`book.targets` always holds a legal plan for the whole book. A name that is yet to choose stands in
it with what it can always do: go flat or, if it may not, hold. An action is legal if the plan
stays so with it. Hence no mask is empty, and whatever is drawn is legal.
"""

import numpy as np

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.compiled.teams import leads, mine, seat, wait
from rllib_masked_trading.market.arrays import Book, MarketArrays
from rllib_masked_trading.market.kernel.ledger import terms_of
from rllib_masked_trading.market.kernel.records import Claim
from rllib_masked_trading.market.rules.limits import (
    Room,
    breaches_with,
    claim_level,
    clear,
    count,
)
from rllib_masked_trading.market.sim.timeline import level_of


@inlined
def plan_exits(book: Book, market: MarketArrays, room: Room) -> None:
    """The plan that a policy starts from. Nothing grows in it, so it is legal."""
    flat, names = flat_action(market.levels), len(book.accounts)
    for k in mine(names):
        if not book.bars[k].absent:
            book.targets[k] = book.accounts[k].level if book.own[k, flat] else 0.0
        if room.limits[0].has_limits:
            _claim(book, room.claims[k], k, book.targets[k])
    if leads(names):
        _tally(book, room)
    wait(names)


@shared
def reserve(book: Book, room: Room) -> None:
    """Tally a plan that was written straight into `book.targets`."""
    for k in range(len(book.accounts) * room.limits[0].has_limits):
        _claim(book, room.claims[k], k, book.targets[k])
    _tally(book, room)


@inlined
def _claim(book: Book, claim: Claim, k: int, level: float) -> None:
    claim_level(claim, book.accounts[k], book.bars[k], level, terms_of(book.terms, k))


@inlined
def _tally(book: Book, room: Room) -> None:
    clear(room, book.equity[1])
    for k in range(len(book.accounts) * room.limits[0].has_limits):
        count(room, room.claims[k], 1)


@inlined
def narrow(book: Book, market: MarketArrays, room: Room, k: int) -> None:
    """Write what blocks each action of name `k`, were it to choose now. The plan stays as it is,
    so each thread of a team can do this for another name."""
    planned, tries = book.targets[k], room.limits[0].has_limits and not book.bars[k].absent
    thread = seat(len(book.accounts))[0]
    for action in range(len(market.levels)):
        level, bits = level_of(book, k, action).value, book.own[k, action]
        if tries and level != planned and level != 0:
            _claim(book, book.tried[thread], k, level)
            bits |= breaches_with(room, k, book.tried[thread], book.total[1 + thread :])
        book.blocked[k, action] = bits


@inlined
def take(book: Book, room: Room, k: int, level: float) -> None:
    if room.limits[0].has_limits and level != book.targets[k]:
        claim = room.claims[k]
        count(room, claim, -1)
        _claim(book, claim, k, level)
        count(room, claim, 1)
    book.targets[k] = level


@shared
def retake(book: Book, room: Room, k: int, level: float) -> None:
    """`take`, compiled once for the places where it is rare."""
    take(book, room, k, level)


@inlined
def flat_action(levels: np.ndarray) -> int:
    return action_of(levels, 0.0)


@inlined
def own_action(book: Book, k: int, level: float) -> int:
    return action_of(book.levels[min(k, len(book.levels) - 1)], level)


@inlined
def action_of(levels: np.ndarray, level: float) -> int:
    action = 0
    while action < len(levels) - 1 and levels[action].value != level:
        action += 1
    return action
