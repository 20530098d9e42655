"""The mask of each name's own rules, before the names of a book choose in turn."""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import mine
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe
from rllib_masked_trading.market.rules import blocking
from rllib_masked_trading.market.sim.timeline import (
    bar_of,
    level_of,
    names_in,
    terms_in,
)


@inlined
def write_own(book: Book, market: MarketArrays, universe: Universe | None) -> None:
    for k in mine(names_in(book, universe)):
        write_own_of(book, market, universe, k)


@inlined
def write_own_of(book: Book, market: MarketArrays, universe: Universe | None, k: int) -> None:
    account, bar, terms = (
        book.accounts[k],
        bar_of(book, market, universe, k),
        terms_in(book, market, k),
    )
    standing = blocking.standing_of(account, bar, terms)
    for action in range(len(market.levels)):
        level = level_of(book, k, action)
        if universe is not None and bar.absent:
            bits = blocking.NO_BAR * (level.value != book.targets[k])
        else:
            ordered = level.value != account.level
            bits = blocking.blocked_by(account, bar, level, ordered, terms, standing)
            if universe is not None and level.value != 0 and _too_new(book, universe, k):
                bits |= blocking.VOLATILITY * ordered
        book.own[k, action] = bits


@inlined
def write_legal(blocked: np.ndarray, k: int, mask: np.ndarray, row: int) -> None:
    for action in range(mask.shape[1]):
        mask[row, action] = blocked[k, action] == 0


@inlined
def _too_new(book: Book, universe: Universe, k: int) -> bool:
    """For `max_volatility` to know its risk."""
    limits = universe.limits[0]
    limited = limits.max_variance < math.inf
    return limited and universe.returns[book.rows[k]].count < limits.volatility_bars
