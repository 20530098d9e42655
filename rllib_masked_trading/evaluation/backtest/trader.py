"""Who decides in a backtest. Each kind gives every name a value for each action, and the names
then choose by those under the same masks. A new kind is a field and a branch of `_write_values`."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.kernel.records import SPARE
from rllib_masked_trading.market.rules.limits import breaches, lot
from rllib_masked_trading.market.sim import joint_mask, plan
from rllib_masked_trading.market.sim.giving_way import give_way
from rllib_masked_trading.market.sim.observation import observe_book
from rllib_masked_trading.market.sim.timeline import level_of, names_in, room_of
from rllib_masked_trading.policy.decide import step
from rllib_masked_trading.policy.decide.step import Decisions
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.scorers.scoring import Perceptron, Scorer, Space, write_values

SPARE_LEVELS = 2  # that `offer` writes in
EVERY_LIMIT = -1  # as bits
_NO_NETWORK = Perceptron()


class Trader(NamedTuple):
    """Set one of the first five. One type serves them all, so that the loop is compiled once."""

    targets: np.ndarray = np.zeros(0)  # a level for each bar; NaN keeps the present one
    draws: np.ndarray = np.zeros(0)  # in [0, 1): for each entry, or a book's step, name and action
    preference: np.ndarray = np.zeros(0)  # for each action
    place: Callable[[Book], None] | None = None  # writes `targets` itself: no masks, and no log
    scorer: Scorer = _NO_NETWORK
    features: np.ndarray = np.zeros((0, 0), np.float32)
    observation_size: int = 0  # 0 without a scorer
    volatility: float = 1.0
    # Beside `preference`: level × the bar's forecast − hurdle × |level − present level|.
    forecast: np.ndarray = np.zeros(0)
    hurdle: float = 0.0

    @classmethod
    def of(cls, policy: Policy, features: np.ndarray) -> Self:
        return cls(
            scorer=policy.scorer,
            features=features,
            observation_size=policy.manifest.network.observation_size,
            volatility=float(policy.terms["volatility"][0]),
        )

    def compiled_part(self) -> "Trader":
        """Of a scorer that is Python, only the temperature is left."""
        scorer = self.scorer
        if not isinstance(scorer, Perceptron):
            scorer = Perceptron(temperature=float(scorer.temperature))
        return self._replace(place=None, scorer=scorer, features=Trader().features, volatility=1.0)


class Scratch(NamedTuple):
    """What a decision of one book works in."""

    observations: np.ndarray  # float32 [K, D]
    legal: np.ndarray  # [K, A]
    space: Space
    state: np.ndarray  # float32 [K, S]: a recurrent scorer's


@inlined
def offer(targets: np.ndarray, book: Book) -> None:
    """Write each name's present level, and the one that it asks or waits for, in the spare levels.
    So the masks judge any number as they do the account's own."""
    if book.levels[0, -1].bit != SPARE:
        return
    for k in range(len(book.rows)):
        asked = math.nan if book.bars[k].absent else targets[book.rows[k]]
        book.levels[k, -2].value = book.accounts[k].level
        book.levels[k, -1].value = book.targets[k] if math.isnan(asked) else asked


@inlined
def decide(
    trader: Trader,
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    entry: int,
    scratch: Scratch,
    made: Decisions,
) -> None:
    """Set the book's targets. A scorer that is Python has already written `made.values`."""
    step.write_legal(book.own, names_in(book, universe), scratch.legal)
    _write_values(trader, book, market, universe, entry, scratch, made.values)
    preference = made.values
    if trader.observation_size:
        step.gate(book, market, universe, scratch.legal, trader.scorer.temperature, made)
        preference = made.scores
    if universe is None:
        joint_mask.choose(book, market, None, preference, True, made.action, False)
    else:
        _take_turns(trader, book, market, universe, preference, made.action)


@inlined
def _write_values(
    trader: Trader,
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    entry: int,
    scratch: Scratch,
    values: np.ndarray,
) -> None:
    network: Perceptron = trader.scorer  # type: ignore[assignment]
    if len(network.sizes):
        observe_book(book, market, universe, scratch.observations, 0)
    elif trader.observation_size:
        return
    names, actions = names_in(book, universe), len(market.levels)
    for k in range(names):
        own, present = values[k], universe is None or not book.bars[k].absent
        for action in range(actions):
            own[action] = trader.preference[action] if len(trader.preference) else 0.0
        seen = present
        if universe is not None:  # as in `step.score`
            seen = book.rows[k] >= universe.names[k].first if network.state_size else present
        if len(network.sizes) and seen:
            row, legal = scratch.observations[k], scratch.legal[k]
            write_values(network, row, legal, scratch.state[k], scratch.space, own)
        elif len(trader.forecast) and present:
            forecast, held = trader.forecast[book.rows[k]], book.accounts[k].level
            for action in range(actions):
                level = market.levels[action].value
                own[action] += level * forecast - trader.hurdle * abs(level - held)
        elif len(trader.targets):  # or else a hold, or else an exit
            own[plan.flat_action(market.levels)] = 1
            own[plan.own_action(book, k, book.accounts[k].level)] = 2
            if present and not math.isnan(trader.targets[book.rows[k]]):
                own[plan.own_action(book, k, trader.targets[book.rows[k]])] = 3
        elif len(trader.draws) and universe is None:
            own[_pick(scratch.legal[0], trader.draws[entry])] = 1
        elif len(trader.draws):  # what is legal is known only at its turn
            for action in range(actions):
                own[action] = trader.draws[(book.episode[0].row * names + k) * actions + action]


@inlined
def _pick(legal: np.ndarray, draw: float) -> int:
    count = 0
    for allowed in legal:
        count += allowed
    action, left = -1, int(draw * count)
    while left >= 0 and action < len(legal) - 1:
        action += 1
        left -= legal[action]
    return action


@inlined
def _take_turns(
    trader: Trader,
    book: Book,
    market: MarketArrays,
    universe: Universe,
    preference: np.ndarray,
    actions: np.ndarray,
) -> None:
    """As `joint_mask.choose`, but targets that fit together are all taken. Otherwise exits and
    holds stand, since no target asks to displace a position, and the rest take turns by lot."""
    room, greedy = room_of(book, universe), not len(trader.draws)
    patience = joint_mask.FREED_BY_OTHERS if greedy else 0
    if len(trader.targets):
        patience = EVERY_LIMIT
        for k in range(len(book.rows)):
            bar = book.bars[k]
            book.targets[k] = level_of(book, k, joint_mask.best(preference[k], book.own[k])).value
            book.claims[k].rank, book.claims[k].lot = 0.0, lot(bar.close, bar.time)
        joint_mask.sort_turns(book)
        plan.reserve(book, room)
        if breaches(room):
            for k in range(len(book.rows)):
                if book.claims[k].grows:
                    plan.retake(book, room, k, book.accounts[k].level)
    else:
        joint_mask.rank(book, market, preference, greedy)
        joint_mask.line_up(book, market, room)
    joint_mask.take_turns(book, market, room, preference, patience, actions)
    give_way(book, market, room, actions, False)
