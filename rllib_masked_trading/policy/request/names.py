"""A book's bars, name by name: that none is left out, and each one's membership and group."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import MEMBERSHIP, SECTOR, iso_time
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.market.settings.book import MAX_NAMES, BookSettings
from rllib_masked_trading.policy.request.inputs import InputError, brief, check_flag
from rllib_masked_trading.policy.saved.timetable import Listing


def by_symbol(bars: object) -> dict[str, Any]:
    """Each name's bars, in the order of the symbols. From a mapping of them, or one long table."""
    names: dict[Any, Any] = {}
    if isinstance(bars, pd.DataFrame) and "symbol" in bars:
        names = _split_frame(bars)
    elif isinstance(bars, list | tuple):
        for row, bar in enumerate(bars):
            symbol = bar.get("symbol") if isinstance(bar, Mapping) else None
            if not isinstance(symbol, str | int):
                raise InputError(f"bars[{row}].symbol", "each bar of a long list must name one")
            names.setdefault(symbol, []).append(bar)
    elif isinstance(bars, Mapping) and "timestamp" not in bars:
        names = dict(bars)
    if not names:
        raise InputError(
            "bars", f"give each symbol's bars by name, or a table with `symbol`, not {brief(bars)}"
        )
    if len(names) > MAX_NAMES:
        raise InputError("bars", f"a book holds at most {MAX_NAMES:,} names, not {len(names):,}")
    return {str(symbol): names[symbol] for symbol in sorted(names, key=str)}


def _split_frame(frame: pd.DataFrame) -> dict[Any, Any]:
    if "timestamp" not in frame:
        frame = frame.reset_index(names="timestamp")
    codes, symbols = pd.factorize(frame["symbol"], use_na_sentinel=False)
    frame = frame.drop(columns="symbol").take(np.argsort(codes, kind="stable"))
    columns = {n: c.array if n == "timestamp" else c.to_numpy() for n, c in frame.items()}
    spans = pairwise([0, *np.bincount(codes).cumsum().tolist()])
    return {
        symbol: {name: column[start:stop] for name, column in columns.items()}
        for symbol, (start, stop) in zip(symbols, spans, strict=True)
    }


def check_names(
    times: Mapping[str, np.ndarray],
    now: int,
    book: Mapping[str, Any],
    listings: Mapping[str, Listing],
    universe: Collection[str] | None,
    fewest: int,
) -> None:
    """Each name sees a summary of the others and shares their limits, so a flat one counts too.

    `times` are those of each name's bars, up to `now`. A name with none was left out on purpose.
    """
    if universe is None:
        listed = {s for s, (first, last) in listings.items() if first <= now <= (last or now)}
        others = listings.keys().isdisjoint(times)  # another universe altogether
        universe = {*book.get("present", ()), *book["names"], *(() if others else listed)}
    elif extra := times.keys() - universe:
        raise InputError("universe", f"lacks {listing(sorted(extra))}, whose bars were sent")
    if absent := sorted(set(universe) - times.keys()):
        raise InputError(
            f"bars.{absent[0]:.60}",
            f"is missing, and each name's decision depends on the others, flat or not; send the "
            f"bars of {listing(absent)}. If the book's names have changed, list them in `universe` "
            "(or in `trade --symbols`)",
        )
    for symbol, time in times.items():
        if 0 < len(time) < fewest and symbol in listings and listings[symbol].first < time[0]:
            raise InputError(
                f"bars.{symbol:.60}",
                f"the policy needs the last {fewest} bars, and got {len(time)}, though this name "
                "has earlier ones; send them, or leave it out of `bars` and of `universe`",
            )
    check_booked(times, book, now)


def check_booked(times: Mapping[str, np.ndarray], book: Mapping[str, Any], now: int) -> None:
    """That a kept book and the request agree on which names have the last bar."""
    if "present" not in book:
        return
    booked = set(book["present"])
    for symbol, time in times.items():
        if len(time) and symbol in booked and time[-1] < now:
            problem = f"lacks the bar of {iso_time(now)}, which the book has booked; send it"
            raise InputError(f"bars.{symbol:.60}", problem)
        if len(time) and symbol in book["names"] and symbol not in booked and time[-1] == now:
            raise InputError(
                f"book.names.{symbol:.60}",
                f"skipped its bar of {iso_time(now)}; go back to the state before, and give "
                "`update` the bars of all names at once",
            )


def is_member(symbol: str, bars: Any, required: bool = False) -> bool:
    flag = _latest(bars, MEMBERSHIP, None if required else 1)
    check_flag(f"bars.{symbol:.60}.{MEMBERSHIP}", flag)
    return bool(flag)


def group_of(symbol: str, bars: Any, book: BookSettings) -> str | None:
    """None unless the book has `max_group`."""
    if book.max_group is None:
        return None
    group = book.groups.get(symbol) if book.groups else _latest(bars, SECTOR, None)
    if isinstance(group, float) and group.is_integer():  # a code, in a column that has gaps
        group = int(group)
    if isinstance(group, str | int | np.integer) and str(group).strip():
        return str(group).strip()
    if book.groups:
        raise InputError(f"bars.{symbol:.60}", "is not in the policy's book.groups; leave it out")
    raise InputError(f"bars.{symbol:.60}.{SECTOR}", "is missing, and book.max_group needs it")


def _latest(bars: Any, name: str, default: object) -> Any:
    """Of bars that a `WindowReader` has accepted."""
    if isinstance(bars, list | tuple):
        return bars[-1].get(name, default)
    column = bars.get(name, default)
    return np.asarray(column, object).ravel()[-1] if name in bars and np.size(column) else default
