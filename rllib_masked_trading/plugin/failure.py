"""Bringing an exception from a remote runner or learner to the driver at once."""

import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from rllib_masked_trading.errors import NonFiniteError, UserError

Answer = TypeVar("Answer")


class Failure:
    """An answer in place of a result. It raises in whoever unpacks or indexes it.

    RLlib meets a runner's exception by waiting a minute and restarting it, up to 1,000 times.
    That suits a crash, but no restart mends a bug.
    """

    def __init__(self, error: Exception) -> None:
        self.error: Exception = error
        if not isinstance(error, UserError | NonFiniteError):  # those say all in their message
            text = "".join(traceback.format_exception(error))
            self.error = RuntimeError(f"a remote worker failed:\n{text}")

    def __iter__(self) -> NoReturn:
        raise self.error

    def __getitem__(self, key: object) -> NoReturn:
        raise self.error


def unwrapped(answer: Answer | Failure) -> Answer:
    if isinstance(answer, Failure):
        raise answer.error
    return answer


def guarded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return Failure(error)
