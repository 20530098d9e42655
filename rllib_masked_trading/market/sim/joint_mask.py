"""A book's joint mask: its names choose in turn, each in the room that those before it left.

`book.targets` always holds a legal plan for the whole book. A name that is yet to choose stands in
it with what it can always do: go flat or, if it may not, hold. An action is legal if the plan
stays so with it. Hence no mask is empty, and whatever is drawn is legal. Only exits and holds,
which no limit masks unless a name grows, can pass one together: `give_way` then settles that.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined, shared
from rllib_masked_trading.market.kernel.covariance import clear_variance, count_variance
from rllib_masked_trading.market.kernel.ledger import ROUNDING, terms_of
from rllib_masked_trading.market.kernel.records import Account, Bar, Claim, Terms
from rllib_masked_trading.market.rules import blocking
from rllib_masked_trading.market.rules.limits import (
    MODULUS,
    Room,
    book_variance,
    breaches,
    claim_level,
    clear,
    count,
    limits_risk,
    lot,
    net_of,
    paid_of,
    trades_too_much,
)
from rllib_masked_trading.market.sim.timeline import (
    Book,
    MarketArrays,
    Universe,
    bar_of,
    draw,
    level_of,
    names_in,
    room_of,
    terms_in,
)

# A held name that may lose its place at any step learns nothing of what holding is worth, and so
# takes every trade for a round trip. Most steps of training let the held names choose first.
OPEN_CONTESTS = 0.1
# By a hedge, a short sale or a hold.
FREED_BY_OTHERS = blocking.NET | blocking.VOLATILITY | blocking.CASH | blocking.TURNOVER


@inlined
def write_own(
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    mask: np.ndarray | None = None,
    first: int = 0,
) -> None:
    """What each name's own rules block, and what they allow in the rows of `mask` from `first`."""
    write_own_of(book, market, universe, range(names_in(book, universe)), mask, first)


@inlined
def write_own_of(
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    names: range,
    mask: np.ndarray | None,
    first: int,
) -> None:
    for k in names:
        bar, terms = bar_of(book, market, universe, k), terms_in(book, market, k)
        for action in range(len(market.levels)):
            level = level_of(book, k, action)
            if universe is not None and bar.absent:
                bits = blocking.NO_BAR * (level.value != book.targets[k])
            else:
                bits = blocking.blocked_by(book.accounts[k], bar, level, terms)
                if universe is not None and level.value != 0 and _too_new(book, universe, k):
                    bits |= blocking.VOLATILITY * (level.value != book.accounts[k].level)
            book.own[k, action] = bits
            if mask is not None:
                mask[first + k, action] = bits == 0


@inlined
def _too_new(book: Book, universe: Universe, k: int) -> bool:
    """For `max_volatility` to know its risk."""
    limits = universe.limits[0]
    limited = limits.max_variance < math.inf
    return limited and universe.returns[book.rows[k]].count < limits.volatility_bars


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
    if universe is None:
        actions[0] = best(preference[0], book.own[0])
        book.targets[0] = level_of(book, 0, actions[0]).value
    else:
        room = room_of(book, universe)
        line_up(book, market, room, preference, greedy)
        take_turns(book, market, room, preference, FREED_BY_OTHERS if greedy else 0, actions)
        give_way(book, market, room, actions, as_drawn)


@inlined
def plan_exits(book: Book, market: MarketArrays) -> None:
    """The plan that a policy starts from. Nothing grows in it, so it is legal."""
    flat = flat_action(market.levels)
    for k in range(len(book.accounts)):
        if not book.bars[k].absent:
            book.targets[k] = book.accounts[k].level if book.own[k, flat] else 0.0


@shared
def reserve(book: Book, market: MarketArrays, room: Room) -> None:
    """Tally the plan."""
    clear(room, book.equity[1])
    for k in range(len(book.accounts) * room.limits[0].has_limits):
        claim = room.claims[k]
        claim_level(claim, book.accounts[k], book.bars[k], book.targets[k], terms_of(book.terms, k))
        count(room, claim, 1)


@inlined
def narrow(book: Book, market: MarketArrays, room: Room, k: int) -> None:
    """Write what blocks each action of name `k`, were it to choose now."""
    planned = book.targets[k]
    for action in range(len(market.levels)):
        level, bits = level_of(book, k, action).value, book.own[k, action]
        if (
            room.limits[0].has_limits
            and not book.bars[k].absent
            and level != planned
            and level != 0
        ):
            take(book, market, room, k, level)
            bits |= breaches(room)
        book.blocked[k, action] = bits
    take(book, market, room, k, planned)


@inlined
def take(book: Book, market: MarketArrays, room: Room, k: int, level: float) -> None:
    if room.limits[0].has_limits and level != book.targets[k]:
        _reclaim(room, k, book.accounts[k], book.bars[k], level, terms_of(book.terms, k))
    book.targets[k] = level


@shared
def _reclaim(room: Room, k: int, account: Account, bar: Bar, level: float, terms: Terms) -> None:
    count(room, room.claims[k], -1)
    claim_level(room.claims[k], account, bar, level, terms)
    count(room, room.claims[k], 1)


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
        narrow(book, market, room, k)
        against = book.blocked[k, best(preference[k], book.own[k])] if patience else 0
        if against and not (against & ~patience or makes_do):
            waiting = True
            continue
        actions[k], planned = best(preference[k], book.blocked[k]), book.targets[k]
        take(book, market, room, k, level_of(book, k, actions[k]).value)
        left -= 1
        if waiting and book.targets[k] != planned:
            position, waiting, makes_do = 0, False, False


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
            take(book, market, room, k, book.accounts[k].level)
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
            take(book, market, room, k, 0.0)
            if -side * net_of(total) > limits.max_net + ROUNDING or trades_too_much(room):
                take(book, market, room, k, planned)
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
    reserve(book, market, room)
    for place in range(len(book.turns) - 1, -1, -1):
        k, before, net = book.turns[place], book_variance(total), net_of(total)
        paid = paid_of(total)
        if before <= most:
            return
        planned = book.targets[k]
        if planned != 0 and not (book.bars[k].absent or book.own[k, flat]):
            take(book, market, room, k, 0.0)
            tilts = abs(net_of(total)) > max(abs(net), limits.max_net + ROUNDING)
            tilts |= paid_of(total) > max(paid, 1 - limits.min_cash + ROUNDING)
            if tilts or book_variance(total) >= before or trades_too_much(room):
                take(book, market, room, k, planned)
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


@inlined
def rank_at_random(book: Book) -> None:
    """Apart from the policy, so that the masks at each turn give the exact log-probability."""
    episode = book.episode[0]
    held_first = draw(episode) > OPEN_CONTESTS * MODULUS
    for k in range(len(book.accounts)):
        book.claims[k].rank = 1.0 * (held_first and book.accounts[k].quantity != 0)
        book.claims[k].lot = draw(episode)


@inlined
def rank_by_strength(book: Book, market: MarketArrays, preference: np.ndarray) -> None:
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
def line_up(
    book: Book, market: MarketArrays, room: Room, preference: np.ndarray, greedy: bool
) -> None:
    """Make ready for a policy's turns: the strongest first if it is greedy, or else at random."""
    if greedy:
        rank_by_strength(book, market, preference)
    else:
        rank_at_random(book)
    sort_turns(book)
    plan_exits(book, market)
    reserve(book, market, room)


@inlined
def best(preference: np.ndarray, blocked: np.ndarray) -> int:
    chosen = -1
    for action in range(len(blocked)):
        if not blocked[action] and (chosen < 0 or preference[action] > preference[chosen]):
            chosen = action
    return chosen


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
