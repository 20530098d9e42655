"""The decision step: observe, score, gate, choose. Validation, the backtest and the server take it.

All names are scored at once, and in a book they then choose strongest first. `decide` does that
with any `Scorer`. A backtest fuses the same scalar functions into its loop, and a test holds the
two equal.
"""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.kernel.records import Account, Bar, Terms
from rllib_masked_trading.market.rules.blocking import adds_exposure
from rllib_masked_trading.market.sim import joint_mask, own_mask, plan
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.timeline import bar_of, book_at, names_in, terms_in, unpack
from rllib_masked_trading.policy.scorers.scoring import Scorer, choose

GATES = ("open", "held", "no_hold")
OPEN, HELD, NO_HOLD = range(len(GATES))


class Decisions(NamedTuple):
    """A row for each name of each book. One whose mask is empty has no meaning."""

    action: np.ndarray  # [N]
    gate: np.ndarray  # [N], indexing GATES
    scores: np.ndarray  # [N, A]: the softmax over the actions that were legal at its turn
    values: np.ndarray  # [N, A]: logits or Q-values, unmasked


def decide(scorer: Scorer, books: Books, observation_size: int, state: np.ndarray) -> Decisions:
    """Under the masks in `books.state.own`. What blocked each action is then in `blocked`.

    Moves the scorer's `state` (`[N, state_size]`) on, in place.
    """
    values = score(scorer, books, books.all, observation_size, state)
    actions, gates = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    made = Decisions(actions, gates, np.empty(values.shape), values)
    legal = np.empty((books.names, values.shape[1]), bool)
    _conclude(books.arguments, scorer.temperature, legal, tuple(made))
    return made


def score(
    scorer: Scorer, books: Books, chosen: np.ndarray, observation_size: int, state: np.ndarray
) -> np.ndarray:
    """`[N, A]`: the values of the `chosen` books' names that have a bar, and 0 for the rest.

    A scorer with a state also sees the steps at which a listed name has none, as in training.
    """
    legal = books.state.own.reshape(-1, len(books.market.levels)) == 0
    observations = np.empty((len(legal), observation_size), np.float32)
    books.observe(chosen, observations)
    scored, now = chosen, books.state
    if universe := books.market.universe:
        seen = now.rows >= universe.names["first"] if scorer.state_size else ~now.bars["absent"]
        scored = (chosen[:, None] & seen).ravel()
    if np.count_nonzero(scored) == len(scored):
        return scorer.values(observations, legal, state)
    values, memory = np.zeros(legal.shape), state[scored]
    values[scored] = scorer.values(observations[scored], legal[scored], memory)
    state[scored] = memory
    return values


@inlined
def write_legal(blocked: np.ndarray, names: int, legal: np.ndarray) -> None:
    for k in range(names):
        own_mask.write_legal(blocked, k, legal, k)


@inlined
def gate(
    book: Book,
    market: MarketArrays,
    universe: Universe | None,
    legal: np.ndarray,
    temperature: float,
    made: Decisions,
) -> None:
    """Write each name's gate, and in `made.scores` the preference that it leaves of the values.

    Confidence is over a name's own rules: a limit that leaves one choice does not make it sure.
    """
    for k in range(names_in(book, universe)):
        values, preference = made.values[k], made.scores[k]
        account, bar = book.accounts[k], bar_of(book, market, universe, k)
        terms, made.gate[k] = terms_in(book, market, k), OPEN
        if terms.min_confidence > 0:
            made.gate[k] = _strike_out(
                account, bar, terms, market.levels, legal[k], values, temperature, preference
            )
        if terms.min_confidence == 0 or made.gate[k] == NO_HOLD:
            for action in range(len(values)):
                preference[action] = values[action]


@inlined
def _strike_out(
    account: Account,
    bar: Bar,
    terms: Terms,
    levels: np.ndarray,
    legal: np.ndarray,
    values: np.ndarray,
    temperature: float,
    preference: np.ndarray,
) -> int:
    """The unsure orders that add exposure. If the best was one, a hold takes its place."""
    best = choose(values, legal, temperature, preference)
    for action in range(len(levels)):
        unsure = legal[action] and preference[action] < terms.min_confidence
        struck = unsure and adds_exposure(account, bar, levels[action].value, terms)
        preference[action] = -math.inf if struck else values[action]
    if preference[best] != -math.inf:
        return OPEN
    hold = plan.action_of(levels, account.level)
    preference[hold] = np.nextafter(values[best], math.inf)  # above any exit that ties with it
    return HELD if legal[hold] else NO_HOLD


@inlined
def rows_of(made: Decisions, book: int, names: int) -> Decisions:
    rows = slice(book * names, (book + 1) * names)
    return Decisions(made.action[rows], made.gate[rows], made.scores[rows], made.values[rows])


@compiled(allocates=False)
def _conclude(arguments: tuple, temperature: float, legal: np.ndarray, decisions: tuple) -> None:
    market, universe, books = unpack(arguments)
    for i in range(len(books.rows)):
        book, made = book_at(books, i), rows_of(Decisions(*decisions), i, len(legal))
        write_legal(book.own, len(legal), legal)
        gate(book, market, universe, legal, temperature, made)
        joint_mask.choose(book, market, universe, made.scores, True, made.action, False)
        write_legal(book.blocked, len(legal), legal)
        for k in range(len(legal)):
            choose(made.values[k], legal[k], temperature, made.scores[k])
