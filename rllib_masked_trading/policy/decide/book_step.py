"""The decision step of a book: all names are scored at once, and then choose strongest first."""

import math

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.kernel.ledger import terms_of
from rllib_masked_trading.market.rules.blocking import adds_exposure
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.policy.decide.scoring import Scorer, choose
from rllib_masked_trading.policy.decide.step import HELD, OPEN, Decisions, hold_action


def decide(scorer: Scorer, books: Books, observation_size: int, state: np.ndarray) -> Decisions:
    """A row for each name of the one book. What blocked each action is in `books.state.blocked`.

    Moves the scorer's `state` (`[K, state_size]`) on in place: at every step from a name's first
    bar, as in training.
    """
    book, market, names = books.state, books.market, books.names
    assert market.universe
    observations = np.empty((names, observation_size), np.float32)
    books.observe(books.all, observations)
    own, bars = book.own[0] == 0, book.bars[0]
    listed = book.rows[0] >= market.universe.names["first"]
    scored = listed if scorer.state_size else ~bars["absent"]
    values, memory = np.zeros(own.shape), state[scored]
    values[scored] = scorer.values(observations[scored], own[scored], memory)
    state[scored] = memory

    made = Decisions(np.empty(names, np.int64), np.full(names, OPEN), np.empty(own.shape), values)
    preference = values.copy()
    if market.terms["min_confidence"][0]:
        _gate(book.accounts[0], bars, own, market.levels, book.terms[0], preference, made.gate)
    books.choose(preference, True, made.action)
    _softmax(values, book.blocked[0] == 0, made.scores)
    return made


@compiled
def _gate(
    accounts: np.ndarray,
    bars: np.ndarray,
    own: np.ndarray,
    levels: np.ndarray,
    terms: np.ndarray,
    preference: np.ndarray,
    gates: np.ndarray,
) -> None:
    """Strike out the unsure orders that add exposure. If the best was one, a hold takes its place.

    Confidence is over a name's own rules: a limit that leaves one choice does not make it sure.
    """
    scores = np.empty(len(levels))
    for k in range(len(accounts)):
        best = choose(preference[k], own[k], 1.0, scores)
        highest = preference[k, best]
        for action in range(len(levels)):
            adds = adds_exposure(accounts[k], bars[k], levels[action].value, terms_of(terms, k))
            if adds and scores[action] < terms[0].min_confidence:
                preference[k, action] = -math.inf
        if preference[k, best] != highest:
            preference[k, hold_action(levels, accounts[k])], gates[k] = highest, HELD


@compiled
def _softmax(values: np.ndarray, masks: np.ndarray, scores: np.ndarray) -> None:
    for k in range(len(values)):
        choose(values[k], masks[k], 1.0, scores[k])
