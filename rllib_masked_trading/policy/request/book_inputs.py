"""What a caller sends for a book's decision, checked: the names' bars, and the book."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required

import numpy as np
import pandas as pd
from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.data.bars import MEMBERSHIP, SECTOR
from rllib_masked_trading.live.partial_fills import Owed
from rllib_masked_trading.market.book_settings import MAX_NAMES, BookSettings
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.policy.request.inputs import (
    Amount,
    Funds,
    Holding,
    InputError,
    account_row,
    brief,
)

SHARED = ("cash", "day_start_equity", "day_loss", "peak_equity", "max_drawdown")
Known = Literal["gain", "value", "worth", "max_drawdown", "day_loss"]  # of a `records.Session`
Symbol = Annotated[str, StringConstraints(max_length=200)]
Symbols = Annotated[list[Symbol], Field(max_length=MAX_NAMES)]
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@with_config(_STRICT)
class Position(Holding):
    """One name's own fields of an account. `waiting` is the level of an order that waits for the
    name's next bar, and `waiting_is_exit` says that it was an exit when it was placed."""

    waiting: NotRequired[Amount]
    waiting_is_exit: NotRequired[bool]


@with_config(_STRICT)
class BookState(Funds):
    """The book at the latest close. A name that is left out is flat. `LiveBook` keeps one.

    `present` has the names that had a bar at `last_bar`, and a `new` book has booked none yet.
    Where the names' bars overlap, `sessions` has how each of the latest stood at its open.
    """

    names: Annotated[dict[Symbol, Position], Field(max_length=MAX_NAMES)]
    present: NotRequired[Symbols]
    new: NotRequired[bool]
    sessions: NotRequired[Annotated[dict[Symbol, dict[Known, Amount]], Field(max_length=MAX_NAMES)]]


@with_config(_STRICT)
class BookRequest(TypedDict, total=False):
    """Every name's latest bars, and the book (omitted: a new flat one)."""

    bars: Required[Any]
    context: Any
    complete_context: list[str] | None
    universe: Symbols | None
    book: Any  # a `BookState`, or a broker's snapshot
    state: Any


REQUEST, BOOK_SHAPE = TypeAdapter(BookRequest), TypeAdapter(BookState)
STATES = TypeAdapter(dict[Symbol, Any], config=ConfigDict(coerce_numbers_to_str=True))


class Holdings(NamedTuple):
    """A row for each name."""

    accounts: np.ndarray  # ACCOUNT, in contracts and not yet pooled
    targets: np.ndarray  # the level of an order that waits, or else the present one
    exits: np.ndarray  # whether that order is an exit
    owing: list[Owed]


def flat_book(cash: float) -> dict[str, Any]:
    marks = dict.fromkeys(("cash", "day_start_equity", "peak_equity"), cash)
    return marks | {"day_loss": 0.0, "max_drawdown": 0.0, "names": {}}


def read_holdings(
    book: Mapping[str, Any], symbols: Sequence[str], positions: Sequence[float]
) -> Holdings:
    """Of a validated `BookState`."""
    count = len(symbols)
    accounts, owing = np.zeros(count, records.ACCOUNT), [Owed()] * count
    made = Holdings(accounts, np.zeros(count), np.zeros(count, bool), owing)
    held = any(name["quantity"] for name in book["names"].values())
    for field in ("day_start_equity",) if held else ("cash", "day_start_equity"):
        if book[field] <= 0 and book["max_drawdown"] < 1:
            problem = "must be positive, unless the book is ruined (max_drawdown of 1 or more)"
            raise InputError(f"book.{field}", problem)
    solvent = flat_book(1.0)  # a name's own fields are checked apart from the book's
    for k, symbol in enumerate(symbols):
        if not (name := book["names"].get(symbol)):
            continue
        where = f"book.names.{symbol:.60}"
        try:
            made.accounts[k] = account_row(solvent | name, positions)
        except InputError as error:
            raise InputError(error.field.replace("account", where, 1), error.problem) from None
        made.targets[k] = name.get("waiting", name["level"])
        made.exits[k] = name.get("waiting_is_exit", False)
        owing[k] = Owed.of(name, book.get("tolerance"))
        if made.targets[k] not in positions:
            raise InputError(f"{where}.waiting", f"is not among the positions {list(positions)}")
    for field in SHARED:
        made.accounts[field] = book[field]
    return made


def check_held(book: Mapping[str, Any], known: Collection[str], why: Mapping[str, str]) -> None:
    """Refuse to value a book without the price of a name in it. `why` some are not `known`."""
    for symbol, name in book["names"].items():
        if (name["quantity"] or name.get("waiting")) and symbol not in known:
            raise InputError(
                f"bars.{symbol:.60}",
                f"{why.get(symbol, 'is missing')}, but the book holds this name or has an order "
                "for it; send its latest bars, however old",
            )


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
    if not isinstance(flag, int | float | np.number | np.bool_) or flag not in (0, 1):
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
