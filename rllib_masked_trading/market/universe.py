"""A book's names, timeline, groups and limits, made from bars and settings."""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.bars import DAY, MEMBERSHIP, Bars, duration
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.arrays import Universe
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.risk import book_returns
from rllib_masked_trading.market.rules.blocking import UNIVERSE
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.settings.book import MAX_GROUPS, MAX_NAMES, BookSettings


def make_universe(
    bars: Bars,
    periods: np.ndarray,
    intervals: np.ndarray,
    book: BookSettings,
    account: AccountSettings,
) -> Universe:
    """Of the symbols that have rows in `periods`, each one's first and last or (-1, -1)."""
    traded = np.flatnonzero(periods[:, 0] >= 0)
    if len(traded) > MAX_NAMES:
        raise UserError(
            f"a book holds at most {MAX_NAMES:,} names, and these bars have {len(traded):,}; "
            "choose among them with data.symbols"
        )
    fastest, slowest = (traded[pick(intervals[traded])] for pick in (np.argmin, np.argmax))
    if intervals[fastest] != intervals[slowest]:  # one would see the close of a bar still open
        raise UserError(
            f"the names of a book need bars of one interval, but those of {bars.symbols[fastest]} "
            f"are {duration(intervals[fastest])} apart and those of {bars.symbols[slowest]} "
            f"{duration(intervals[slowest])}; resample them, or leave one out with data.symbols"
        )
    names = np.zeros(len(traded), records.SPAN)
    names["first"], names["last"] = periods[traded].T
    groups, group = find_groups(bars, book)
    times = np.unique(np.concatenate([bars.time[a : b + 1] for a, b in periods[traded].tolist()]))
    interval, opened = int(intervals[fastest]), bars.columns.get("has_open", np.ones(1)) != 0
    overlap = (np.diff(times) < interval).any() or opened.any() != opened.all()
    universe = Universe(
        times=times,
        names=names,
        group=group,
        caps=group_caps(book, groups),
        limits=make_limits(book, account),
        wait=interval + round(account.delist_after_days * DAY),
        session=interval if overlap else 0,
    )
    return with_risk_model(universe, bars, account) if book.max_volatility else universe


def with_risk_model(universe: Universe, bars: Bars, account: AccountSettings) -> Universe:
    # A caller's book, at one close, may still hold a name whose bars ended long ago.
    moves = (universe.names["last"] > universe.names["first"]).any()
    returns, slots = book_returns(bars, account, universe.wait if moves else None)
    return universe._replace(returns=returns, slots=slots)


def mark_membership(tape: np.ndarray, bars: Bars) -> None:
    if MEMBERSHIP in bars.columns:
        tape["leave"][bars.columns[MEMBERSHIP] == 0] |= UNIVERSE


def find_groups(bars: Bars, book: BookSettings) -> tuple[list[str], np.ndarray]:
    """The groups' names, and each bar's group: 0 for none, and 1 for the first name. With no
    groups, both are empty."""
    if book.groups:
        names = sorted(set(book.groups.values()))
        code = {symbol: 1 + names.index(name) for symbol, name in book.groups.items()}
        group = bars.by_row([code.get(symbol, 0) for symbol in bars.symbols])
    else:
        names, group = list(bars.sectors), np.zeros(0) if bars.sector is None else bars.sector
    if len(names) > MAX_GROUPS:
        raise UserError(f"a book has at most {MAX_GROUPS} groups, and this has {len(names):,}")
    return names, group.astype(np.uint8)


def check_book(bars: Bars, book: BookSettings, levels: Sequence[float], in_turn: bool) -> None:
    """Refuse limits that nothing can meet, a cap that would bind nothing, or a name that would
    escape the caps unnoticed."""
    names, group = find_groups(bars, book)
    book.check_levels(levels, names, in_turn)
    if book.max_group is None:
        return
    if not names:
        raise UserError(
            "book.max_group needs groups: give the bars a `sector` column, or set book.groups to "
            "a map of each symbol to its group"
        )
    members = np.bincount(group, minlength=len(names) + 1)
    filled = [name for name, bars_in in zip(names, members[1:], strict=True) if bars_in]
    for name in book.max_group if isinstance(book.max_group, dict) else ():
        if name not in filled:
            raise UserError(
                f"book.max_group caps the group {name!r}, which has no members in these bars; "
                f"their groups are {', '.join(filled)[:300] or 'none'}"
            )
    if members[0]:
        symbol = bars.symbol_at(np.argmin(group))
        raise UserError(
            f"{symbol} is in no group, so book.max_group would not bind it; give it one in "
            f"{'book.groups' if book.groups else 'the `sector` column, on every bar'}"
        )


def group_caps(book: BookSettings, groups: list[str]) -> np.ndarray:
    caps = book.max_group
    each = (caps.get(group) if isinstance(caps, dict) else caps for group in groups)
    return np.array([np.inf, *(np.inf if cap is None else cap for cap in each)])


def make_limits(book: BookSettings, account: AccountSettings) -> np.ndarray:
    given = book.model_dump(exclude={"groups"}, exclude_none=True)
    if all(account.by_name("future").values()):  # the cash is then the equity
        given.pop("min_cash", None)
    values = dict.fromkeys(records.Limits.__annotations__, np.inf) | {"min_cash": -np.inf} | given
    values["volatility_bars"] = account.volatility_bars
    if book.max_volatility:
        if not account.bars_per_year:
            raise UserError("book.max_volatility needs account.bars_per_year here")
        values["max_variance"] = book.max_volatility**2 / account.bars_per_year
    values["has_limits"] = bool(given or account.uses("maintenance_margin"))
    return np.array(
        [tuple(values[name] for name in records.Limits.__annotations__)], records.LIMITS
    )
