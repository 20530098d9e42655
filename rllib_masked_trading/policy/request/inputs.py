"""What a caller sends for one decision, checked: the request, its account and its mask."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, Required

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.kernel.exits import CAN_BE_DUE, EXITS
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.masking.checks import check_mask

HUGE = 1e150  # beyond any account, yet every product with a price is finite
STATE_VERSION = 2  # of a kept account or book. Format 1 names no version, and no last bar
KEPT_GAPS = 8  # in its state

Amount = Annotated[float, Field(ge=-HUGE, le=HUGE)]
Size = Annotated[float, Field(ge=0, le=HUGE)]
Count = Annotated[int, Field(ge=0, le=2**53)]


def _known_version(version: int) -> int:
    if version > STATE_VERSION:
        raise ValueError(f"upgrade rllib-masked-trading, which reads up to {STATE_VERSION}")
    return version


class InputError(UserError):
    """A request that cannot be decided. `field` is the part to mend, such as `bars[3].close`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class TooFewBarsError(InputError):
    """In a book, such a name only sits the decision out."""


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


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class Account(Funds, Holding):
    """The account at the close of the last bar, as in steps.parquet. `LiveAccount` keeps one.

    `owed` is what an order for `owed_level` lacks, beyond `tolerance` × that level's quantity.
    `last_bar` is the timestamp of the last bar that was booked, and `gaps` has the latest steps
    that may have skipped one.
    """


# A misspelt `account` must not pass for a new flat one.
@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
class ActRequest(TypedDict, total=False):
    """One symbol's latest bars, oldest first, and its account (omitted: a new flat one)."""

    symbol: Annotated[str, StringConstraints(max_length=200)] | None
    bars: Required[Any]
    context: Any
    complete_context: list[str] | None
    account: Any  # an `Account`, or a broker's snapshot
    action_mask: Any
    state: Any
    interval_seconds: Annotated[float, Field(ge=1e-6, le=1e10)] | None


REQUEST, ACCOUNT_SHAPE = TypeAdapter(ActRequest), TypeAdapter(Account)


def validated(shape: TypeAdapter, value: object, *within: str) -> Any:
    """`value` as `shape` wants it, or an `InputError` for its first fault."""
    try:
        return shape.validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
    problem = {"missing": "is missing", "extra_forbidden": "is not a known field; check its name"}
    field = ".".join(f"{part!s:.80}" for part in (*within, *fault["loc"])) or "body"
    limit = fault.get("ctx", {})
    if abs(limit.get("le") or limit.get("ge") or 0) == HUGE:  # pydantic would print every digit
        fault["msg"] = f"must be at most {HUGE:g} in size"
    raise InputError(
        field, problem.get(fault["type"]) or f"{fault['msg']}, not {brief(fault['input'])}"
    )


def brief(value: object) -> str:
    """A caller's value, short enough for a message."""
    return f"{value.item() if isinstance(value, np.generic) else value!r:.60}"


def account_row(account: Mapping[str, Any], positions: Sequence[float]) -> tuple:
    """A validated `Account` as a row of ACCOUNT, unless no run of the ledger could end in it."""
    quantity, level = account["quantity"], account["level"]
    for name in ("level", "owed_level"):
        if (given := account.get(name, 0)) not in positions:
            problem = f"{given:g} is not among the positions {list(positions)}"
            raise InputError(f"account.{name}", problem)
    if (quantity > 0, quantity < 0) != (level > 0, level < 0):
        raise InputError(
            "account.quantity",
            f"{quantity:g} contradicts account.level {level:g}; they have the same sign, and are "
            "both 0 when flat",
        )
    for name in ("entry_price", "best_price"):
        if quantity and account[name] < 1 / HUGE:
            raise InputError(f"account.{name}", "must be positive while a position is open")
    for name in ("entry_price", "best_price", "bars_in_position", "exit_due", "owed"):
        if not quantity and account.get(name):
            raise InputError(f"account.{name}", "must be 0 when the account is flat")
    if account.get("exit_due", 0) not in (0, *CAN_BE_DUE):
        kinds = ", ".join(f"{kind} ({EXITS[kind]})" for kind in CAN_BE_DUE)
        raise InputError("account.exit_due", f"must be 0 or one of {kinds}")
    if account["bought_today"] > max(quantity, 0):
        raise InputError("account.bought_today", "cannot exceed the quantity held long")
    if account["max_drawdown"] < 1:
        for name in ("day_start_equity",) if quantity else ("cash", "day_start_equity"):
            if account[name] <= 0:
                raise InputError(
                    f"account.{name}",
                    "must be positive, unless the account is ruined (max_drawdown of 1 or more)",
                )
    return (*(account.get(name, 0) for name in ACCOUNT_FIELDS), 0.0)


def check_symbol(symbol: str | None, account: AccountSettings) -> None:
    if symbol is None and account.by_symbol:
        raise InputError("symbol", "is missing, and this policy's costs differ by symbol")


def read_mask(mask: ArrayLike, actions: int) -> np.ndarray:
    try:
        allowed = check_mask(mask, actions, live=False)
    except MaskError as error:
        raise InputError("action_mask", f"{error!s:.200}") from None
    if allowed.ndim != 1 or not allowed.any():
        raise InputError("action_mask", f"give one list of {actions} flags, at least one true")
    return allowed


def read_state(state: ArrayLike | None, size: int) -> np.ndarray:
    if state is not None and not size:
        raise InputError("state", "this policy is not recurrent, so it has none; leave it out")
    return np.zeros(size, np.float32) if state is None else read_floats("state", state, size)


def read_floats(field: str, given: ArrayLike, size: int) -> np.ndarray:
    try:
        values = np.asarray(given, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        values = np.zeros(0)
    if len(values) != size:
        raise InputError(field, f"must be an array of {size} numbers")
    wrong = ~(np.abs(values) <= np.finfo(np.float32).max)
    if wrong.any():
        raise InputError(f"{field}[{wrong.argmax()}]", "must be a finite 32-bit float")
    return values.astype(np.float32)
