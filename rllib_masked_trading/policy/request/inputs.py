"""The shapes of requests, and errors that name the field at fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Required

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.masking.checks import check_mask

HUGE = 1e150  # beyond any account, yet every product with a price is finite
NUMBER = (int, float, np.number, np.bool_)

Where = Literal["account", "book"]  # the field that a request has its holdings in
Symbol = Annotated[str, StringConstraints(max_length=200)]
Symbols = Annotated[list[Symbol], Field(max_length=MAX_NAMES)]
# A misspelt `account` must not pass for a new flat one.
_STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class InputError(UserError):
    """A request that cannot be decided. `field` is the part to mend, such as `bars[3].close`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class TooFewBarsError(InputError):
    """In a book, such a name only sits the decision out."""


class _Request(TypedDict, total=False):
    bars: Required[Any]
    context: Any
    complete_context: list[str] | None
    action_mask: Any
    state: Any


@with_config(_STRICT)
class ActRequest(_Request, total=False):
    """One symbol's latest bars, oldest first, and its account (omitted: a new flat one)."""

    symbol: Symbol | None
    account: Any  # an `Account`, or a broker's snapshot
    interval_seconds: Annotated[float, Field(ge=1e-6, le=1e10)] | None


@with_config(_STRICT)
class BookRequest(_Request, total=False):
    """Every name's latest bars, and the book (omitted: a new flat one)."""

    universe: Symbols | None
    book: Any  # a `BookState`, or a broker's snapshot


@with_config(_STRICT)
class ObservationRequest(TypedDict, total=False):
    observation: Required[Any]
    action_mask: Any  # unless the observation holds it
    state: Any


OBSERVATION_REQUEST = TypeAdapter(ObservationRequest)
ACT_REQUEST, BOOK_REQUEST = TypeAdapter(ActRequest), TypeAdapter(BookRequest)
BY_SYMBOL = TypeAdapter(dict[Symbol, Any], config=ConfigDict(coerce_numbers_to_str=True))


def field_of(where: Where, part: str, symbol: str | None) -> str:
    """Where a name's `bars`, `state` or `action_mask` stand. A book has them by symbol."""
    return f"{part}.{symbol:.60}" if where == "book" else part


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


@contextmanager
def blaming(field: str, wording: str = "{}") -> Iterator[None]:
    """A refusal from code that knows nothing of requests is one of that field."""
    try:
        yield
    except UserError as error:
        raise InputError(field, wording.format(error)) from None


def brief(value: object) -> str:
    """A caller's value, short enough for a message."""
    return f"{value.item() if isinstance(value, np.generic) else value!r:.60}"


def check_symbol(symbol: str | None, account: AccountSettings) -> None:
    if symbol is None and account.by_symbol:
        raise InputError("symbol", "is missing, and this policy's account has terms by symbol")


def check_flag(field: str, flag: object) -> None:
    if not isinstance(flag, NUMBER) or flag not in (0, 1):
        raise InputError(field, f"must be 0 or 1, not {brief(flag)}")


def read_mask(field: str, mask: ArrayLike, actions: int) -> np.ndarray:
    try:
        allowed = check_mask(mask, actions, live=False)
    except MaskError as error:
        raise InputError(field, f"{error!s:.200}") from None
    if allowed.ndim != 1 or not allowed.any():
        raise InputError(field, f"give one list of {actions} flags, at least one true")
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
