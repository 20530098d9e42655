"""What each name of a book sees, and what it is credited with. Scalar, like the ledger."""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.ledger import unrealized_return
from rllib_masked_trading.market.rules.blocking import UNIVERSE
from rllib_masked_trading.market.rules.limits import claim_quantity, clear, count
from rllib_masked_trading.market.sim.account_step import RUIN_FLOOR, MarketArrays, Step, label
from rllib_masked_trading.market.sim.observation import observe
from rllib_masked_trading.market.sim.timeline import Book, Universe, profit, room_of

BOOK_FEATURES = 7  # docs/book.md lists them


@inlined
def book_features(width: int) -> int:
    """How many values a name sees beyond those of an account of its own."""
    return BOOK_FEATURES + 2 * width


@inlined
def observe_book(book: Book, market: MarketArrays, universe: Universe, out: np.ndarray) -> None:
    """`out [K, D]`: each name's own observation, the book's state, and a summary of the others.

    Nothing in it depends on the order of the names, or grows with their number.
    """
    room, terms, width = room_of(book, universe), market.terms[0], market.features.shape[1]
    equity = max(book.equity[1], 1e-100)
    clear(room, equity)
    for k in range(len(book.accounts)):
        account = book.accounts[k]
        claim_quantity(room.claims[k], account, account.quantity, book.bars[k].close, terms)
        count(room, room.claims[k], 1)
    members = _sum_features(book, market.features)
    total, limits = room.total[0], room.limits[0]
    slots = min(limits.max_names, max(members, total.names, 1))
    most = min(limits.max_gross, slots * terms.leverage)
    at = out.shape[1] - book_features(width)
    for k in range(len(book.accounts)):
        seen, row, claim = out[k], book.rows[k], room.claims[k]
        if row < universe.names[k].first:
            for i in range(len(seen)):
                seen[i] = 0
            continue
        observe(book.accounts[k], book.bars[k], market.features, row, terms, seen[:at])
        member = _is_member(book, k)
        seen[at] = member
        seen[at + 1] = _clipped(claim.value / equity / terms.leverage)
        seen[at + 2] = _clipped(total.gross_value / equity / most)
        seen[at + 3] = _clipped(total.net_value / equity / min(limits.max_net, most))
        seen[at + 4] = _clipped(total.names / slots)
        cap = max(room.caps[claim.group], 1e-100)
        seen[at + 5] = _clipped(room.groups[claim.group, 0] / equity / cap)
        seen[at + 6] = 1 - equity / book.accounts[k].peak_equity
        others = max(members - member, 1)
        for i in range(width):
            own = np.float64(market.features[row, i]) * member
            seen[at + BOOK_FEATURES + i] = (book.moments[i, 0] - own) / others
            squares = max(book.moments[i, 1] - own * own, 0.0)
            seen[at + BOOK_FEATURES + width + i] = math.sqrt(squares / others)


@inlined
def write_labels(book: Book, market: MarketArrays, universe: Universe, out: np.ndarray) -> None:
    for k in range(len(out) * (market.horizon > 0)):
        last = universe.names[k].last
        out[k] = math.nan if book.bars[k].absent else label(book.rows[k], last, market)


@inlined
def write_outcome(book: Book, market: MarketArrays, out: Step, first: int) -> None:
    """Rewards and ends, in the rows of `out` from `first`.

    Each name is credited with its own profit, scaled so that all sum to the book's log return.
    """
    before, after, terms = book.equity[0], book.equity[1], market.terms[0]
    whole = math.log(max(after / before, RUIN_FLOOR))
    scale = whole / (after - before) if abs(whole) > 1e-8 else 1 / before
    episode = book.episode[0]
    for k in range(len(book.accounts)):
        account, bar = book.accounts[k], book.bars[k]
        raw = scale * (profit(account, book.lasts[k], bar, book.fills[k]) + book.fills[k].interest)
        loss = min(unrealized_return(account, bar.close), 0.0)
        out.raw_reward[first + k] = raw
        out.reward[first + k] = raw + terms.drawdown_penalty * loss
        out.terminated[first + k] = after <= 0
        out.truncated[first + k] = after > 0 and episode.row == episode.last


@inlined
def _sum_features(book: Book, features: np.ndarray) -> int:
    """Over the names that have a bar and may be held. Returns how many they are."""
    members = 0
    for i in range(features.shape[1]):
        book.moments[i, 0] = book.moments[i, 1] = 0.0
    for k in range(len(book.accounts)):
        if _is_member(book, k):
            members += 1
            for i in range(features.shape[1]):
                value = np.float64(features[book.rows[k], i])
                book.moments[i, 0] += value
                book.moments[i, 1] += value * value
    return members


@inlined
def _is_member(book: Book, k: int) -> bool:
    return not (book.bars[k].absent or book.bars[k].leave & UNIVERSE)


@inlined
def _clipped(value: float) -> float:
    return min(max(value, -10.0), 10.0)
