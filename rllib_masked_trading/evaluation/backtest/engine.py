"""The loop of a backtest: one book, or a book of one name for each symbol, close by close.

It moves the books that training does and takes the decision step that the server does, so all
agree. It is compiled, and comes back to Python at each close only for a part that is Python.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.log import Log, new_log, record
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.backtest.trader import Scratch, Trader, decide, offer
from rllib_masked_trading.market.kernel.ledger import reset_account
from rllib_masked_trading.market.sim import timeline
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.own_mask import write_own
from rllib_masked_trading.market.sim.timeline import book_at, names_in, unpack
from rllib_masked_trading.policy.decide import step
from rllib_masked_trading.policy.decide.step import Decisions


def simulate(
    scenario: Scenario,
    traders: Iterable[Trader],
    handovers: Sequence[int] = (),
    *,
    brief: bool = False,
) -> Simulation:
    """At each time of `handovers`, the next trader takes the books over as they stand."""
    log, times = new_log(scenario, brief=brief), scenario.times
    spans = np.array([[0, len(times) - 1]]) if scenario.book else scenario.spans
    each = (times[first : last + 1] for first, last in spans)
    closes = np.diff([[0, *own.searchsorted(handovers), len(own)] for own in each])
    before = None
    for trader, own in zip(traders, closes.T, strict=True):
        market = scenario.market(trader.features, trader.volatility, len(trader.targets) > 0)
        books = Books(market, len(spans), np.random.SeedSequence(0))
        if before:
            for new, old in zip(books.state, before.state, strict=True):
                if new is not books.state.moments:  # which holds nothing, and fits the features
                    new[:] = old
        else:
            _start(books, spans)
        _trade(scenario, trader, books, log, own.copy())
        before = books
    return Simulation(scenario, log)


def _start(books: Books, spans: np.ndarray) -> None:
    """Flat, each at its first close."""
    if books.joint:
        books.start(books.all)
        return
    state = books.state
    reset_account(state.accounts[0, 0], books.market.terms["cash"][0])
    state.accounts[:], state.rows[:] = state.accounts[0, 0], spans[:, :1]
    state.episode["last"] = spans[:, 1:]
    books.resume()


def _trade(scenario: Scenario, trader: Trader, books: Books, log: Log, closes: np.ndarray) -> None:
    """Decide at each book's next `closes`."""
    if len(trader.targets):
        trader = trader._replace(targets=scenario.standing(trader.targets))
        if scenario.spare_levels:
            for i in range(len(closes)):
                offer(trader.targets, book_at(books.state, i))
            books.resume()
    part, scorer, size = trader.compiled_part(), trader.scorer, trader.observation_size
    rows, actions = books.state.rows.size, len(books.market.levels)
    made = Decisions(*np.zeros((2, rows), np.int64), *np.zeros((2, rows, actions)))
    state, now = np.zeros((rows, scorer.state_size), np.float32), books.state.episode["row"][:, 0]
    scratch = Scratch(
        np.empty((books.names, size), np.float32),
        np.empty((books.names, actions), bool),
        part.scorer.new_space(),  # type: ignore[attr-defined]
        state,
    )
    to_entry = (np.flatnonzero(log.first) - scenario.spans[:, 0]).reshape(books.state.rows.shape)
    scores_in_python, first = part.scorer is not scorer, book_at(books.state, 0)
    stride = 1 if scores_in_python or trader.place or scenario.mask_function else closes.max()
    while closes.any():
        if trader.place:
            trader.place(first)
        if scores_in_python:
            made.values[:] = step.score(scorer, books, closes > 0, size, state)
        before, todo = now.copy(), np.minimum(closes, stride)
        failed = _walk(books.arguments, todo, not trader.place, part, scratch, made, log, to_entry)
        if failed >= 0:
            when = iso_time(scenario.times[now[failed]])
            raise UserError(f"the policy's network gives NaN or infinity at the bar of {when}")
        books.apply_mask_function(now > before)
        closes -= todo


@compiled(allocates=False)
def _walk(
    arguments: tuple,
    closes: np.ndarray,
    decides: bool,
    trader: Trader,
    scratch: Scratch,
    decisions: Decisions,
    log: Log,
    to_entry: np.ndarray,
) -> int:
    """At each close: decide, record, move on. Returns a book whose values are not finite, or -1."""
    market, universe, books = unpack(arguments)
    for i in range(len(closes)):
        book, offsets = book_at(books, i), to_entry[i]
        names, episode = names_in(book, universe), book.episode[0]
        made = step.rows_of(decisions, i, names)
        state = scratch.state[i * names : (i + 1) * names]
        own = Scratch(scratch.observations, scratch.legal, scratch.space, state)
        for _ in range(closes[i]):
            if decides:
                decide(trader, book, market, universe, offsets[0] + book.rows[0], own, made)
                for k in range(names if trader.observation_size else 0):
                    for action in range(len(market.levels)):
                        if not math.isfinite(made.values[k, action]):
                            return i
                record(log, book, universe, offsets, made)
            if episode.row < episode.last:
                timeline.move(book, market, universe)
                offer(trader.targets, book)
                write_own(book, market, universe)
    return -1
