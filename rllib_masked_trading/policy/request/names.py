"""A book's bars, name by name, with each name's membership and group."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import MEMBERSHIP, SECTOR
from rllib_masked_trading.market.book_settings import MAX_NAMES, BookSettings
from rllib_masked_trading.policy.request.inputs import NUMBER, InputError, brief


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


def is_member(symbol: str, bars: Any, required: bool = False) -> bool:
    flag = _latest(bars, MEMBERSHIP, None if required else 1)
    if not isinstance(flag, NUMBER) or flag not in (0, 1):
        raise InputError(f"bars.{symbol:.60}.{MEMBERSHIP}", f"must be 0 or 1, not {brief(flag)}")
    return bool(flag)


def group_of(symbol: str, bars: Any, book: BookSettings) -> str:
    """For a book with `max_group`."""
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
    return np.asarray(column, object).ravel()[-1] if np.size(column) else default
