"""One book's part in a step of a vector of episodes: its choice, its outcome and what it shows.

The CPU's loop, the CUDA kernels and the fused rollout all call these. Those that take `arguments`
are a `CompiledStep`'s. Each array in or out has a row for each name of each book. On a GPU,
a team of threads runs them (`compiled.teams`).
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import leads, mine, wait
from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.kernel.covariance import (
    clear_variance,
    count_variance,
    covariance_with,
)
from rllib_masked_trading.market.kernel.exits import LIQUIDATION, delisting_price
from rllib_masked_trading.market.kernel.ledger import equity_at, unrealized_return
from rllib_masked_trading.market.kernel.records import Bar
from rllib_masked_trading.market.sim import joint_mask
from rllib_masked_trading.market.sim.observation import observe_book
from rllib_masked_trading.market.sim.own_mask import write_legal, write_own_of
from rllib_masked_trading.market.sim.regrets import unplanned_cost, write_regrets
from rllib_masked_trading.market.sim.timeline import (
    bar_of,
    book_at,
    draw_episode,
    move,
    names_in,
    profit,
    start,
    terms_in,
    unpack,
)

RUIN_FLOOR = 1e-6  # ruin has no logarithm; its reward is that of keeping a millionth


@inlined
def choose(
    arguments: tuple,
    i: int,
    preference: np.ndarray,
    greedy: bool,
    actions: np.ndarray,
    mask: np.ndarray,
) -> None:
    market, universe, books = unpack(arguments)
    book = book_at(books, i)
    first, stop = i * len(book.rows), (i + 1) * len(book.rows)
    wanted, chosen = preference[first:stop], actions[first:stop]
    joint_mask.choose(book, market, universe, wanted, greedy, chosen, True)
    for k in mine(len(book.rows)):
        write_legal(book.blocked, k, mask, first + k)


@inlined
def advance(
    arguments: tuple, i: int, actions: np.ndarray, out: Step, restarts: bool = True
) -> None:
    market, universe, books = unpack(arguments)
    book = book_at(books, i)
    first = i * names_in(book, universe)
    _place_order(book, market, universe, actions[first])
    move(book, market, universe)
    _write_outcome(book, market, universe, out, first)
    anew = restarts and (out.terminated[first] or out.truncated[first])
    while True:  # so that the view is compiled once
        _write_view(book, market, universe, out, first)
        if not anew:
            return
        _start_episode(book, market, universe, out, first)
        anew = False


@inlined
def restart(arguments: tuple, i: int, out: Step) -> None:
    market, universe, books = unpack(arguments)
    book, first = book_at(books, i), i * books.rows.shape[1]
    _start_episode(book, market, universe, out, first)
    _write_view(book, market, universe, out, first)


@inlined
def locate(arguments: tuple, i: int, rows: np.ndarray) -> None:
    """For a lone name."""
    rows[i] = Book(*arguments[2]).rows[i, 0]


@inlined
def _start_episode(
    book: Book, market: MarketArrays, universe: Universe | None, out: Step, first: int
) -> None:
    names = names_in(book, universe)
    for k in mine(names):
        _keep_as_final(out, first + k)
    if leads(names):
        draw_episode(book.episode[0], market.spans, market.episode_length)
    wait(names)
    start(book, market, universe)


@inlined
def _keep_as_final(out: Step, row: int) -> None:
    for column in range(out.observation.shape[1]):
        out.final_observation[row, column] = out.observation[row, column]
    for action in range(out.mask.shape[1]):
        out.final_mask[row, action] = out.mask[row, action]


@inlined
def _place_order(book: Book, market: MarketArrays, universe: Universe | None, action: int) -> None:
    if universe is None:  # names that share a book placed theirs in turn, as they chose
        book.targets[0] = market.levels[action].value


@inlined
def _write_outcome(
    book: Book, market: MarketArrays, universe: Universe | None, out: Step, first: int
) -> None:
    """Rewards and ends. Each name is credited with its own profit, scaled so that all sum to the
    book's log return. With a guide, the reward is only what its regrets leave out."""
    before, after, episode, terms = book.equity[0], book.equity[1], book.episode[0], market.terms[0]
    worth = after
    if universe is None:
        last = market.tape[episode.row]
        if last.delisted and episode.row == episode.end:  # no later step would bear the loss
            worth = equity_at(book.accounts[0], delisting_price(last, terms))
    whole = math.log(max(worth / before, RUIN_FLOOR))
    for k in mine(names_in(book, universe)):
        account, bar, raw = book.accounts[k], bar_of(book, market, universe, k), whole
        if universe is not None:
            scale = whole / (after - before) if abs(whole) > 1e-8 else 1 / before
            fills = book.fills[k]
            raw = scale * (profit(account, book.lasts[k], bar, fills) + fills.interest)
        loss = min(unrealized_return(account, bar.close), 0.0)
        out.raw_reward[first + k] = raw
        out.reward[first + k] = raw + terms.drawdown_penalty * loss
        if len(market.outlook) and after > 0 and book.fills[k].exit != LIQUIDATION:
            own = terms_in(book, market, k)
            out.reward[first + k] = -unplanned_cost(book.fills[k], before, own)
        out.terminated[first + k] = after <= 0
        out.truncated[first + k] = after > 0 and episode.row == episode.last
    if terms.risk_aversion > 0 and not len(market.outlook):
        _charge_for_risk(book, market, universe, out, first)
    wait(names_in(book, universe))


@inlined
def _charge_for_risk(
    book: Book, market: MarketArrays, universe: Universe | None, out: Step, first: int
) -> None:
    """Each name pays for its weight × its covariance with the book, as predicted at its last close.
    Those sum to the book's variance."""
    rate = market.terms[0].risk_aversion / 2
    if universe is None:
        weight, row = _weight_and_row(book, market.tape[book.rows[0]], 0)
        out.reward[first] -= rate * weight * weight * market.returns[row].variance
        return
    if leads(len(book.rows)):
        clear_variance(book.total[0], book.past)
        for k in range(len(book.rows)):
            weight, row = _weight_and_row(book, book.bars[k], k)
            count_variance(book.total[0], book.past, universe.returns, row, weight, 0, 1)
    wait(len(book.rows))
    for k in mine(len(book.rows)):
        weight, row = _weight_and_row(book, book.bars[k], k)
        if weight != 0 and not book.bars[k].absent:  # or its next return will hold this time too
            with_book = covariance_with(book.past, universe.returns, row, weight)
            out.reward[first + k] -= rate * weight * with_book


@inlined
def _weight_and_row(book: Book, bar: Bar, k: int) -> tuple[float, int]:
    """After the orders at this `bar`'s open, and of the close before that."""
    quantity = book.accounts[k].quantity - book.fills[k].exit_quantity
    return quantity * bar.open / book.equity[0], book.rows[k] - (not bar.absent)


@inlined
def _write_view(
    book: Book, market: MarketArrays, universe: Universe | None, out: Step, first: int
) -> None:
    """The observation, the mask of each name's own rules, the label and the guide."""
    observe_book(book, market, universe, out.observation, first)
    names = mine(names_in(book, universe))
    for k in names:
        write_own_of(book, market, universe, k)
        write_legal(book.own, k, out.mask, first + k)
    for k in names if market.horizon > 0 else range(0):
        end = book.episode[0].end
        if universe is not None:
            end = -1 if book.bars[k].absent else universe.names[k].last
        out.label[first + k] = label(book.rows[k], end, market)
    for k in names if len(market.outlook) else range(0):
        bar, terms = bar_of(book, market, universe, k), terms_in(book, market, k)
        write_regrets(
            book.accounts[k], bar, market.levels, terms, market.outlook[max(book.rows[k], 0)],
            market.values, market.guide_scale, book.own[k], out.guide[first + k],
        )  # fmt: skip


@inlined
def label(row: int, end: int, market: MarketArrays) -> float:
    """The log return over the next `horizon` bars in volatilities, or NaN past the row `end`."""
    if row + market.horizon > end:
        return math.nan
    growth = market.tape[row + market.horizon].close / market.tape[row].close
    if market.rates.shape[0] > 0:
        growth *= market.rates[row + market.horizon].adjustment / market.rates[row].adjustment
    return math.log(growth) / (market.terms[0].volatility * math.sqrt(market.horizon))
