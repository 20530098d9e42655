"""A book's joint mask: its names choose in turn, each in the room that those before it left."""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined, shared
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
    reserve,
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
        give_way(book, market, room, actions, as_drawn)
        return
    for k in range(names_in(book, universe)):
        choose_alone(book, universe, k, preference, greedy, actions)


@inlined
def choose_alone(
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
    """
    left = names = len(book.turns)
    for k in range(names):
        actions[k] = -1
    position, waiting, makes_do = 0, False, False
    while left:
        if position == names:
            position, makes_do = 0, True
        k = book.turns[position]
        position += 1
        if actions[k] >= 0:
            continue
        level = planned = book.targets[k]
        narrow(book, market, room, k)
        against = book.blocked[k, best(preference[k], book.own[k])] if patience else 0
        if against and not (against & ~patience or makes_do):
            waiting = True
        else:
            actions[k], left = best(preference[k], book.blocked[k]), left - 1
            level = level_of(book, k, actions[k]).value
        take(book, room, k, level)
        if waiting and level != planned:
            position, waiting, makes_do = 0, False, False


@inlined
def rank(book: Book, market: MarketArrays, preference: np.ndarray, greedy: bool) -> None:
    if greedy:
        _rank_by_strength(book, market, preference)
    else:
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
    for k in range(len(book.accounts)):
        strongest = -math.inf
        for action in range(len(market.levels)):
            if action != flat and not book.own[k, action]:
                strongest = max(strongest, preference[k, action] - preference[k, flat])
        book.claims[k].rank = strongest
        book.claims[k].lot = lot(book.bars[k].close, book.bars[k].time)


@inlined
def sort_turns(book: Book) -> None:
    """Shell's sort, which needs no memory and so runs on a GPU too."""
    turns, claims, gap = book.turns, book.claims, 1
    for k in range(len(turns)):
        turns[k] = k
    while 3 * gap < len(turns):
        gap = 3 * gap + 1
    while gap:
        for end in range(gap, len(turns)):
            k, place = turns[end], end
            while place >= gap:
                mine, other = claims[k], claims[turns[place - gap]]
                if mine.rank < other.rank or (mine.rank == other.rank and mine.lot <= other.lot):
                    break
                turns[place] = turns[place - gap]
                place -= gap
            turns[place] = k
        gap //= 3


@shared
def line_up(book: Book, market: MarketArrays, room: Room) -> None:
    """Make ready for the turns, in the order of the names' ranks."""
    sort_turns(book)
    plan_exits(book, market)
    reserve(book, market, room)
