"""A recurrent policy's `state`: its network's memory, and a stamp that says what it follows from.

The backtest's answer needs the memory of the bar before, from the same policy. The stamp is whole
numbers under 2²⁴, so that it survives being stored as 32-bit floats.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.live.last_bar import first_between
from rllib_masked_trading.policy.request.book_inputs import STATES
from rllib_masked_trading.policy.request.inputs import (
    InputError,
    read_floats,
    read_state,
    validated,
)

if TYPE_CHECKING:
    from rllib_masked_trading.policy.policy import Policy

NEW = "new"
STAMP = 5  # numbers: three for the bar's time, the policy, and how many names were answered
_BASE = 1 << 20
_AFRESH = f'send state: "{NEW}" to start with no memory'


class Memory(NamedTuple):
    values: np.ndarray
    names: int = 0  # that have a state of that bar, by its stamp


def stamped(policy: "Policy", values: list[float], time: int, names: int = 1) -> list[float] | None:
    if not values:
        return None
    rest, low = divmod(int(time), _BASE)
    return [*values, *map(float, (*divmod(rest, _BASE), low, _mark(policy), names))]


def read(policy: "Policy", given: Any, is_new: bool, time: np.ndarray) -> np.ndarray:
    """Of an account of its own, whose bars have these times. A new one may come without."""
    _check_given(policy, given is not None, is_new, "account")
    return _read(policy, given, "state", int(time[-1]) if len(time) else None, [time]).values


def read_book(
    policy: "Policy", given: Any, is_new: bool, times: Mapping[str, np.ndarray]
) -> np.ndarray:
    """A row for each name of `times`. One that the last answer did not have starts afresh."""
    afresh = isinstance(given, str) and given == NEW
    states = {} if afresh or given is None else validated(STATES, given, "state")
    states = {symbol: own for symbol, own in states.items() if own is not None}
    _check_given(policy, afresh or bool(states), is_new, "book")
    if states and not policy.scorer.state_size:
        read_state(states, 0)
    now = max(int(time[-1]) for time in times.values())
    each = [
        _read(policy, states.get(s), f"state.{s:.60}", now, [time]) for s, time in times.items()
    ]
    if policy.checks_requests and (names := max(own.names for own in each)) > len(states):
        problem = f"has {len(states):,} of its answer's {names:,} names; send it back whole"
        raise InputError("state", problem)
    return np.array([own.values for own in each])


def _check_given(policy: "Policy", given: bool, is_new: bool, kept: str) -> None:
    if policy.scorer.state_size and policy.checks_requests and not (given or is_new):
        raise InputError(
            "state",
            f"is missing, and this recurrent policy would forget the bars that the {kept} has "
            f"seen; send the last answer's `state`, or {_AFRESH}",
        )


def _read(
    policy: "Policy", given: Any, field: str, now: int | None, times: Collection[np.ndarray]
) -> Memory:
    size = policy.scorer.state_size
    if given is None or (isinstance(given, str) and given == NEW):
        return Memory(np.zeros(size, np.float32))
    if not size:
        return Memory(read_state(given, size))
    if not (isinstance(given, list | tuple | np.ndarray) and len(given) == size + STAMP):
        return Memory(read_floats(field, given, size))  # with no stamp, it is taken on trust
    values, stamp = np.split(read_floats(field, given, size + STAMP), [size])
    if not (stamp.any() and policy.checks_requests) or now is None:
        return Memory(values)
    high, middle, low, mark, names = map(int, stamp)
    last = (high * _BASE + middle) * _BASE + low
    if mark != _mark(policy):
        raise InputError(field, f"is not one that this policy gave, as after a swap; {_AFRESH}")
    if last >= now:
        problem = f"has seen the bar of {iso_time(now)} already; send that of the bar before it"
        raise InputError(field, problem)
    if (skipped := first_between(times, last, now)) is not None:
        raise InputError(
            field,
            f"has not seen the bar of {iso_time(skipped)}; ask once for each bar, in order, even "
            f"when you will not trade, or {_AFRESH}",
        )
    return Memory(values, names)


def _mark(policy: "Policy") -> int:
    return int(policy.fingerprint[:6], 16)
