"""A caller's `book` or `account`, checked. An account is read as a book of one name."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.market.kernel.exits import CAN_BE_DUE, EXITS
from rllib_masked_trading.market.kernel.records import ACCOUNT
from rllib_masked_trading.market.orders import Order, read_owed
from rllib_masked_trading.market.partial_fills import TOLERANCE
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.policy.request.inputs import HUGE, InputError, Symbol, Symbols, Where

STATE_VERSION = 2  # of a kept account or book. Format 1 names no version, and no last bar
KEPT_GAPS = 8  # in its state
SHARED = ("cash", "day_start_equity", "day_loss", "peak_equity", "max_drawdown")

Amount = Annotated[float, Field(ge=-HUGE, le=HUGE)]
Size = Annotated[float, Field(ge=0, le=HUGE)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Known = Literal["gain", "value", "worth", "max_drawdown", "day_loss"]  # of a `records.Session`
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def _known_version(version: int) -> int:
    if version > STATE_VERSION:
        raise ValueError(f"upgrade rllib-masked-trading, which reads up to {STATE_VERSION}")
    return version


class Holding(TypedDict):
    """The fields of an account that each name of a book has its own of."""

    quantity: Amount
    level: Amount
    entry_price: Size
    bars_held: Count
    bars_in_position: Count
    best_price: Size
    cooldown: Count
    trades_today: Count
    bought_today: Size
    exit_due: NotRequired[Count]
    owed: NotRequired[Amount]
    owed_level: NotRequired[Amount]
    contract: NotRequired[Symbol]


class Funds(TypedDict):
    """Those that a book's names share."""

    cash: Amount
    day_start_equity: Amount
    day_loss: Size
    peak_equity: Annotated[Size, Field(gt=0)]
    max_drawdown: Size
    tolerance: NotRequired[Annotated[float, Field(ge=0, lt=1)]]
    format_version: NotRequired[Annotated[int, Field(ge=1), AfterValidator(_known_version)]]
    last_bar: NotRequired[Any]
    gaps: NotRequired[Annotated[list[tuple[Any, Any]], Field(max_length=KEPT_GAPS)]]


@with_config(_STRICT)
class Account(Funds, Holding):
    """The account at the close of the last bar, as in steps.parquet. `LiveAccount` keeps one.

    `owed` is what an order for `owed_level` lacks, beyond `tolerance` × that level's quantity.
    `contract` is the one in which a future is held.
    `last_bar` is the timestamp of the last bar that was booked, and `gaps` has the latest steps
    that may have skipped one.
    """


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


ACCOUNT_SHAPE, BOOK_SHAPE = TypeAdapter(Account), TypeAdapter(BookState)
_FLAT, _ROW = dict.fromkeys(ACCOUNT.names or (), 0), itemgetter(*ACCOUNT.names or ())


class Held(NamedTuple):
    """One name of a book."""

    account: tuple[float, ...]  # a row of ACCOUNT, in contracts and not yet pooled
    target: float  # the level of an order that waits, or else the present one
    owed: Order | None  # the rest of an order that was filled in part
    tolerance: float  # the share of a level's quantity that may stay unfilled
    contract: str = ""  # in which a future is held, if that was said


def flat_book(cash: float) -> dict[str, Any]:
    marks = dict.fromkeys(("cash", "day_start_equity", "peak_equity"), cash)
    return marks | {"day_loss": 0.0, "max_drawdown": 0.0, "names": {}}


def as_book(account: dict[str, Any], symbol: str | None) -> dict[str, Any]:
    """A validated `account` gives up the book's fields, and becomes its one name."""
    book = {field: account.pop(field) for field in Funds.__annotations__ if field in account}
    return book | {"names": {symbol: account}}


def position_field(where: Where, symbol: str | None) -> str:
    """Where in a request that name's own fields stand."""
    return f"book.names.{symbol:.60}" if where == "book" else where


def read_holdings(
    book: Mapping[str, Any],
    symbols: Collection[str | None],
    account: AccountSettings,
    where: Where = "book",
) -> list[Held]:
    """Of a validated `BookState`, unless no run of the ledger could end in it."""
    made, flat, tolerance = [], {**_FLAT, **book}, book.get("tolerance", TOLERANCE)
    for symbol in symbols:
        own = flat
        if name := book["names"].get(symbol):
            _check_position(name, account.positions_of(symbol), position_field(where, symbol))
            own = flat | name
        target, owed = own.get("waiting", own["level"]), read_owed(own, symbol)
        made.append(Held(_ROW(own), target, owed, tolerance, own.get("contract", "")))
    for field in ("cash", "day_start_equity"):
        if book[field] <= 0 and book["max_drawdown"] < 1:
            if field == "cash" and any(name["quantity"] for name in book["names"].values()):
                continue  # it has borrowed
            problem = f"must be positive, unless the {where} is ruined (max_drawdown of 1 or more)"
            raise InputError(f"{where}.{field}", problem)
    return made


def _check_position(name: Mapping[str, Any], positions: Sequence[float], at: str) -> None:
    quantity, level = name["quantity"], name["level"]
    for field in ("level", "owed_level", "waiting"):
        if (given := name.get(field, 0)) not in positions:
            problem = f"{given:g} is not among the positions {list(positions)}"
            raise InputError(f"{at}.{field}", problem)
    if (quantity > 0, quantity < 0) != (level > 0, level < 0):
        raise InputError(
            f"{at}.quantity",
            f"{quantity:g} contradicts {at}.level {level:g}; they have the same sign, and are "
            "both 0 when flat",
        )
    if quantity:
        for field in ("entry_price", "best_price"):
            if name[field] < 1 / HUGE:
                raise InputError(f"{at}.{field}", "must be positive while a position is open")
    else:
        for field in ("entry_price", "best_price", "bars_in_position", "exit_due", "owed"):
            if name.get(field):
                raise InputError(f"{at}.{field}", "must be 0 when the account is flat")
    if name.get("exit_due") and name["exit_due"] not in CAN_BE_DUE:
        kinds = ", ".join(f"{kind} ({EXITS[kind]})" for kind in CAN_BE_DUE)
        raise InputError(f"{at}.exit_due", f"must be 0 or one of {kinds}")
    if name["bought_today"] > max(quantity, 0):
        raise InputError(f"{at}.bought_today", "cannot exceed the quantity held long")


def check_held(book: Mapping[str, Any], known: Collection[str], why: Mapping[str, str]) -> None:
    """Refuse to value a book without the price of a name in it. `why` some are not `known`."""
    for symbol, name in book["names"].items():
        if (name["quantity"] or name.get("waiting")) and symbol not in known:
            raise InputError(
                f"bars.{symbol:.60}",
                f"{why.get(symbol, 'is missing')}, but the book holds this name or has an order "
                "for it; send its latest bars, however old",
            )
