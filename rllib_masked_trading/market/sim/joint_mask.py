"""A book's joint mask: its names choose in turn, each in the room that those before it left."""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.compiled.teams import anyone, leads, least, mine, part, seat, wait
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.rules import blocking
from rllib_masked_trading.market.rules.limits import (
    MODULUS,
    Room,
    lot,
)
from rllib_masked_trading.market.sim.giving_way import give_way
from rllib_masked_trading.market.sim.plan import (
    flat_action,
    narrow,
    plan_exits,
    take,
)
from rllib_masked_trading.market.sim.timeline import (
    draw,
    level_of,
    names_in,
    room_of,
)

# A held name that may lose its place at any step learns nothing of what holding is worth, and so
# takes every trade for a round trip. Most steps of training let the held names choose first.
OPEN_CONTESTS = 0.1
# By a hedge, a short sale or a hold.
FREED_BY_OTHERS = blocking.NET | blocking.VOLATILITY | blocking.CASH | blocking.TURNOVER


@inlined
def choose(
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    as_drawn: bool,
) -> None:
    """Write each name's action and target, given its `preference [K, A]` for each action."""
    if universe is not None and universe.limits[0].has_limits:
        room = room_of(book, universe)
        rank(book, market, preference, greedy)
        line_up(book, market, room)
        take_turns(book, market, room, preference, FREED_BY_OTHERS if greedy else 0, actions)
        if leads(len(book.turns)):
            give_way(book, market, room, actions, as_drawn)
        wait(len(book.turns))
        return
    for k in mine(names_in(book, universe)):
        _choose_alone(book, universe, k, preference, greedy, actions)


@inlined
def _choose_alone(
    book: Book,
    universe: Universe | None,
    k: int,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
) -> None:
    """With no limit across names, they can choose in any order, or at once."""
    actions[k] = best(preference[k], book.own[k])
    book.targets[k] = level_of(book, k, actions[k]).value
    if universe is not None:
        for action in range(book.own.shape[1]):
            book.blocked[k, action] = book.own[k, action]
        if k == 0 and not greedy:  # so that a seed gives the same episodes, with limits or without
            rank_at_random(book)


@inlined
def best(preference: np.ndarray, blocked: np.ndarray) -> int:
    chosen, top = -1, 0.0
    for action in range(len(blocked)):
        better = (blocked[action] == 0) & ((chosen < 0) | (preference[action] > top))
        chosen, top = action if better else chosen, preference[action] if better else top
    return chosen


@shared
def take_turns(
    book: Book,
    market: MarketArrays,
    room: Room,
    preference: np.ndarray,
    patience: int,
    actions: np.ndarray,
) -> None:
    """Each name in `book.turns` takes the legal action that is highest in `preference [K, A]`.

    One whose first choice is blocked only by limits in `patience` lets later names go first, and
    tries again when the plan has changed. It makes do once all that are left are waiting.

    Each thread of a team tries one of the next names, as if those before it left the plan as it
    is. That is so up to the first that changes it, and the rest try again.
    """
    names = len(book.turns)
    thread, threads = seat(names)
    for k in mine(names):
        actions[k] = -1
    position, waiting, makes_do = 0, False, False
    while position < names or (waiting and not makes_do):
        if position == names:
            position, makes_do = 0, True
        wait(names)
        turn, action, waits, changes = position + thread, -1, False, False
        k = book.turns[min(turn, names - 1)]
        if turn < names and actions[k] < 0:
            narrow(book, market, room, k)
            against = book.blocked[k, best(preference[k], book.own[k])] if patience else 0
            waits = against != 0 and not (against & ~patience != 0 or makes_do)
            action = -1 if waits else best(preference[k], book.blocked[k])
            changes = not waits and level_of(book, k, action).value != book.targets[k]
        first = least(names, turn if changes else names)
        if action >= 0 and turn <= first:
            actions[k] = action
            take(book, room, k, level_of(book, k, action).value)
        waiting |= patience != 0 and anyone(names, waits and turn < first)
        position = min(first + 1, position + threads, names)
        if waiting and first < names:
            position, waiting, makes_do = 0, False, False


@inlined
def rank(book: Book, market: MarketArrays, preference: np.ndarray, greedy: bool) -> None:
    if greedy:
        _rank_by_strength(book, market, preference)
    elif leads(len(book.turns)):
        rank_at_random(book)


@inlined
def rank_at_random(book: Book) -> None:
    """Apart from the policy, so that the masks at each turn give the exact log-probability."""
    episode = book.episode[0]
    held_first = draw(episode) > OPEN_CONTESTS * MODULUS
    for k in range(len(book.accounts)):
        book.claims[k].rank = 1.0 * (held_first and book.accounts[k].quantity != 0)
        book.claims[k].lot = draw(episode)


@inlined
def _rank_by_strength(book: Book, market: MarketArrays, preference: np.ndarray) -> None:
    """By how much each prefers a position to none."""
    flat = flat_action(market.levels)
    for k in mine(len(book.accounts)):
        strongest = -math.inf
        for action in range(len(market.levels)):
            if action != flat and not book.own[k, action]:
                strongest = max(strongest, preference[k, action] - preference[k, flat])
        book.claims[k].rank = strongest
        book.claims[k].lot = lot(book.bars[k].close, book.bars[k].time)


@inlined
def sort_turns(book: Book) -> None:
    """Shell's sort, which needs no memory, and whose chains a team can share out."""
    names, gap = len(book.turns), 1
    for k in mine(names):
        book.turns[k] = k
    while 3 * gap < names:
        gap = 3 * gap + 1
    while gap:
        wait(names)
        for first in part(names, gap):
            for end in range(first + gap, names, gap):
                _insert(book.turns, book.claims, end, gap)
        gap //= 3


@inlined
def _insert(turns: np.ndarray, claims: np.ndarray, place: int, gap: int) -> None:
    k = turns[place]
    while place >= gap:
        own, other = claims[k], claims[turns[place - gap]]
        if own.rank < other.rank or (own.rank == other.rank and own.lot <= other.lot):
            break
        turns[place] = turns[place - gap]
        place -= gap
    turns[place] = k


@shared
def line_up(book: Book, market: MarketArrays, room: Room) -> None:
    """Make ready for the turns, in the order of the names' ranks."""
    sort_turns(book)
    plan_exits(book, market, room)
