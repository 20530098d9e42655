"""What a name sees: a window of features, its account, and any book that it shares with others.

Scalar, like the ledger.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.teams import added, leads, mine, part
from rllib_masked_trading.market.arrays import (
    ACCOUNT_FEATURES,
    BOOK_FEATURES,
    LIMIT_FEATURES,
    Book,
    MarketArrays,
    Universe,
    account_features,
    book_features,
)
from rllib_masked_trading.market.kernel.exits import STOP_LOSS, stop_price
from rllib_masked_trading.market.kernel.ledger import equity_at, terms_of, unrealized_return
from rllib_masked_trading.market.kernel.records import Account, Bar, Terms
from rllib_masked_trading.market.rules.blocking import UNIVERSE


@inlined
def observe_book(
    book: Book, market: MarketArrays, universe: Universe | None, out: np.ndarray, first: int
) -> None:
    """Write a row of `out [rows, D]` for each name, from `first`."""
    if universe is None:
        row = book.rows[0]
        account, bar = book.accounts[0], market.tape[row]
        observe(account, bar, market.features, row, market.terms[0], out[first])
    else:
        _observe_together(book, market, universe, out, first)


@inlined
def observe(
    account: Account, bar: Bar, features: np.ndarray, row: int, terms: Terms, out: np.ndarray
) -> None:
    """Write the window of `features` (`[bars, width]`) that ends at `row`, oldest first, and the
    account's state."""
    size = max(out.shape[0] - account_features(terms), 0)
    # A window is one run of memory. Known not to be negative, its copy is vectorised.
    flat, start = features.flat, max((row + 1) * features.shape[1] - size, 0)
    for i in range(size):
        out[i] = flat[start + i]
    gain = unrealized_return(account, bar.close) / (10 * terms.volatility)
    out[size] = account.level / terms.leverage
    out[size + 1] = gain / (1 + abs(gain))
    out[size + 2] = account.bars_in_position / (account.bars_in_position + 16)
    if terms.observe_limits > 0:
        _observe_limits(account, bar, terms, out, size + ACCOUNT_FEATURES)


@inlined
def _observe_limits(account: Account, bar: Bar, terms: Terms, out: np.ndarray, at: int) -> None:
    """Each is 0 when its rule is off or far, and 1 when it binds."""
    equity = equity_at(account, bar.close)
    for i in range(LIMIT_FEATURES):
        out[at + i] = 0
    out[at] = _share(account.cooldown, terms.cooldown_bars)
    out[at + 1] = _used(equity, account.peak_equity, account.max_drawdown, terms.max_drawdown)
    if bar.ends_today:
        out[at + 2] = _used(
            equity, account.day_start_equity, account.day_loss, terms.daily_loss_limit
        )
        out[at + 3] = _share(account.trades_today, terms.max_trades_per_day)
        out[at + 4] = terms.t_plus_one * _share(account.bought_today, account.quantity)
    if account.quantity == 0:
        return
    out[at + 5] = _share(terms.min_hold_bars - account.bars_held, terms.min_hold_bars)
    out[at + 6] = _share(account.bars_in_position, terms.max_hold_bars)
    stop, kind = stop_price(account, terms)
    if account.exit_due:
        out[at + 7] = 1
    elif kind:
        start = account.entry_price if kind == STOP_LOSS else account.best_price
        out[at + 7] = _share((start - bar.close) / (start - stop), 1.0) if start != stop else 1.0
    out[at + 8] = _share(unrealized_return(account, bar.close), terms.take_profit)
    leverage = abs(account.quantity) * bar.close / max(equity, 1e-100)
    out[at + 9] = _share(leverage, terms.max_real_leverage)
    out[at + 10] = _share(leverage * terms.maintenance_margin, 1.0)


@inlined
def _observe_together(
    book: Book, market: MarketArrays, universe: Universe, out: np.ndarray, first: int
) -> None:
    """Each name's own observation, the book's state, and a summary of the others.

    Nothing in it depends on the order of the names, or grows with their number.
    """
    terms, limits, width = market.terms[0], universe.limits[0], market.features.shape[1]
    equity, members = max(book.equity[1], 1e-100), _sum_features(book, market.features)
    gross, net, held = _sum_positions(book)
    slots = min(limits.max_names, max(members, held, 1))
    most = min(limits.max_gross, slots * terms.leverage)
    gross, net = _clipped(gross / equity / most), _clipped(net / equity / min(limits.max_net, most))
    taken, at = _clipped(held / slots), out.shape[1] - book_features(width)
    for k in mine(len(book.rows)):
        seen, row, claim = out[first + k], book.rows[k], book.claims[k]
        if row < universe.names[k].first:
            for i in range(len(seen)):
                seen[i] = 0
            continue
        observe(book.accounts[k], book.bars[k], market.features, row, terms, seen[:at])
        member = _is_member(book, k)
        seen[at] = member
        full = terms.leverage * terms_of(book.terms, k).level_weight
        seen[at + 1] = _clipped(claim.value / equity / max(full, 1e-100))
        seen[at + 2], seen[at + 3], seen[at + 4] = gross, net, taken
        cap = max(universe.caps[claim.group], 1e-100)
        seen[at + 5] = _clipped(book.groups[claim.group, 0] / equity / cap)
        seen[at + 6] = 1 - equity / book.accounts[k].peak_equity
        others = max(members - member, 1)
        for i in range(width):
            own = np.float64(market.features[row, i]) * member
            seen[at + BOOK_FEATURES + i] = (book.moments[i, 0] - own) / others
            squares = max(book.moments[i, 1] - own * own, 0.0)
            seen[at + BOOK_FEATURES + width + i] = math.sqrt(squares / others)


@inlined
def _sum_positions(book: Book) -> tuple[float, float, float]:
    """Their gross and net value, and their number. Writes each one's value, and each group's."""
    names, gross, net, held = len(book.accounts), 0.0, 0.0, 0.0
    for k in mine(names):
        book.claims[k].value = value = book.accounts[k].quantity * book.bars[k].close
        gross, net, held = gross + abs(value), net + value, held + (value != 0)
    if leads(names):
        for group in range(len(book.groups)):
            book.groups[group, 0] = 0.0
        for k in range(names):
            book.groups[book.claims[k].group, 0] += abs(book.claims[k].value)
    return added(names, gross), added(names, net), added(names, held)


@inlined
def _sum_features(book: Book, features: np.ndarray) -> int:
    """Over the names that have a bar and may be held. Returns how many they are."""
    members, names = 0, len(book.accounts)
    for i in part(names, features.shape[1]):
        book.moments[i, 0] = book.moments[i, 1] = 0.0
    for k in range(names):
        if _is_member(book, k):
            members += 1
            for i in part(names, features.shape[1]):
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


@inlined
def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0) if whole > 0 else 0.0


@inlined
def _used(equity: float, start: float, worst: float, limit: float) -> float:
    """How much of a limit on losses the present loss takes. Once reached, it stays so."""
    return 1.0 if worst >= limit else _share(_share(start - equity, start), limit)
