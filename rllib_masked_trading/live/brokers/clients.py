"""What the brokers that go through a vendor's library share: keys, states and rate limits."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import requests

from rllib_masked_trading.errors import UserError

TIMEOUT = 20  # seconds, for each request
TRIES = 6  # of a request that meets a rate limit
LONGEST_WAIT = 65.0  # seconds. Limits go by the minute, so a longer one is a ban
COLUMNS = ["timestamp", "symbol", "open", "high", "low", "close", "volume"]
# An order's final states, in the words of alpaca-py and of ccxt.
ENDED: dict[str, Any] = dict.fromkeys(("filled", "closed"), "filled")
ENDED |= dict.fromkeys(("canceled", "expired"), "cancelled") | {"rejected": "rejected"}


def library(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise UserError(f"this broker needs: pip install 'rllib-masked-trading[{extra}]'") from None


def read_keys(*names: str) -> list[str]:
    keys = [os.environ.get(name, "") for name in names]
    if lacking := [name for name, key in zip(names, keys, strict=True) if not key]:
        raise UserError(f"set {' and '.join(lacking)} in the environment")
    for name, key in zip(names, keys, strict=True):
        if key != key.strip() or not key.isascii():  # `requests` would quote it in its error
            raise UserError(f"{name} has a space at one end, or a character that no key has")
    return keys


class Replies:
    """Watches a library's session, since its errors hide the reply's status and headers."""

    def __init__(self, session: requests.Session) -> None:
        self._last: requests.Response | None = None
        session.hooks["response"].append(self._note)

    @property
    def status(self) -> int | None:
        """Of the latest reply in the latest call."""
        return None if self._last is None else self._last.status_code

    def patiently(self, call: Callable[[], Any], limited: tuple[type[Exception], ...] = ()) -> Any:
        """Call again after a 429, which says that the request was not acted on, or after one of
        the `limited` errors. A 418 is Binance's ban for not having waited."""
        for attempt in range(TRIES):
            self._last = None
            try:
                return call()
            except Exception as error:
                waits = self.status == 429 or (isinstance(error, limited) and self.status != 418)
                if not waits or attempt + 1 == TRIES or self._wait(attempt) > LONGEST_WAIT:
                    raise
            time.sleep(self._wait(attempt))

    def _note(self, reply: requests.Response, **_: object) -> None:
        self._last = reply

    def _wait(self, attempt: int) -> float:
        headers: Any = {} if self._last is None else self._last.headers
        if (after := headers.get("Retry-After", "")).isdigit():
            return float(after)
        if (reset := headers.get("X-RateLimit-Reset", "")).isdigit():  # a time, in seconds
            return min(max(int(reset) - time.time(), 2.0**attempt), LONGEST_WAIT)
        return 2.0**attempt
