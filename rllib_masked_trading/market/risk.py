"""The past returns from which an account's or a book's variance is predicted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.features import rolling
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.settings import AccountSettings


class History(NamedTuple):
    """The part of `Bars` that is needed here."""

    symbols: Sequence[str]
    offsets: np.ndarray
    time: np.ndarray
    worth: np.ndarray


def past_returns(bars: Bars | History, most: int) -> np.ndarray:
    """RETURN `[bars]`, over its symbol's last `most` returns, or those that it has. To the last
    bit, none depends on earlier ones."""
    worth, rows, lengths = bars.worth, np.arange(len(bars.time)), np.diff(bars.offsets)
    returns = np.zeros(len(rows), records.RETURN)
    returns["count"] = count = np.minimum(rows - bars.offsets[:-1].repeat(lengths), most)
    returns["value"] = np.where(count, worth / rolling.earlier(worth) - 1, 0)
    rows += most * np.arange(1, len(lengths) + 1).repeat(lengths)  # with zeros before each symbol
    squares = np.zeros(rows[-1] + 1)
    squares[rows] = returns["value"] ** 2
    returns["variance"] = rolling.total(squares, most)[rows] / np.maximum(count, 1)
    return returns


def book_returns(
    bars: Bars | History, account: AccountSettings, wait: int | None = None
) -> tuple[np.ndarray, int]:
    """`past_returns` for a book, and how many slots they take.

    Returns of one time share a slot. Slots are used again, but never by two times that a book can
    need at once, where a name is held for at most `wait` after its last bar.
    """
    returns, lengths = past_returns(bars, account.volatility_bars), np.diff(bars.offsets)
    if usual := account.bars_per_year:  # a name with more bars adds more to a year's variance
        own = [getattr(account.by_symbol.get(s), "bars_per_year", None) for s in bars.symbols]
        pace = np.repeat([(each or usual) / usual for each in own], lengths)
        returns["value"] *= np.sqrt(pace)
        returns["variance"] *= pace
    times, step = np.unique(bars.time, return_inverse=True)
    slots = len(times)
    if wait is not None:
        replaced = np.append(step[1:], slots)
        replaced[bars.offsets[1:] - 1] = slots
        until = np.minimum(replaced, np.searchsorted(times, bars.time + wait))
        slots = min(int((until - step[np.arange(len(step)) - returns["count"]]).max()) + 2, slots)
    returns["slot"] = step % slots
    return records.read_only(returns), slots
