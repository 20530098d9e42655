"""A recurrent policy's `state`: its network's memory, and a stamp that says what it follows from.

The backtest's answer needs the memory of the bar before, from the same policy. The stamp is whole
numbers under 2²⁴, so that it survives being stored as 32-bit floats.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.policy.request.inputs import (
    BY_SYMBOL,
    InputError,
    Where,
    field_of,
    read_floats,
    read_state,
    validated,
)
from rllib_masked_trading.policy.request.last_bar import first_between
from rllib_masked_trading.policy.request.loaded import LoadedPolicy

NEW = "new"
STAMP = 5  # numbers: three for the bar's time, the policy, and how many names were answered
_NO_MEMORY = np.zeros(0, np.float32)
_BASE = 1 << 20
_AFRESH = f'send state: "{NEW}" to start with no memory'


class Memory(NamedTuple):
    values: np.ndarray
    names: int = 0  # that have a state of that bar, by its stamp


def stamped(policy: LoadedPolicy, values: list[float], time: int, names: int) -> list[float] | None:
    if not values:
        return None
    rest, low = divmod(int(time), _BASE)
    return [*values, *map(float, (*divmod(rest, _BASE), low, _mark(policy), names))]


def read(
    policy: LoadedPolicy, where: Where, given: Any, is_new: bool, times: Mapping[Any, np.ndarray]
) -> list[np.ndarray]:
    """The memory of each name of `times`. One that the last answer did not have starts afresh,
    and a new book may come with no state."""
    size = policy.scorer.state_size
    if given is None and not size:
        return [_NO_MEMORY] * len(times)
    afresh = _is_afresh(given)
    states: Any = {}
    if not (afresh or given is None):
        each = validated(BY_SYMBOL, given, "state") if where == "book" else {min(times): given}
        states = {symbol: own for symbol, own in each.items() if own is not None}
    if not size:
        return [read_state(states or None, size)] * len(times)
    if policy.checks_requests and not (afresh or states or is_new):
        raise InputError(
            "state",
            f"is missing, and this recurrent policy would forget the bars that the {where} has "
            f"seen; send the last answer's `state`, or {_AFRESH}",
        )
    now = max((int(time[-1]) for time in times.values() if len(time)), default=None)
    memories = [
        _read(policy, states.get(symbol), field_of(where, "state", symbol), now, time)
        for symbol, time in times.items()
    ]
    if (names := max(own.names for own in memories)) > len(states):
        problem = f"has {len(states):,} of its answer's {names:,} names; send it back unchanged"
        raise InputError("state", problem)
    return [own.values for own in memories]


def _is_afresh(given: object) -> bool:
    return isinstance(given, str) and given == NEW


def _read(
    policy: LoadedPolicy, given: Any, field: str, now: int | None, time: np.ndarray
) -> Memory:
    size = policy.scorer.state_size
    if given is None or _is_afresh(given):
        return Memory(np.zeros(size, np.float32))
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
    if (skipped := first_between([time], last, now)) is not None:
        raise InputError(
            field,
            f"has not seen the bar of {iso_time(skipped)}; ask once for each bar, in order, even "
            f"when you will not trade, or {_AFRESH}",
        )
    return Memory(values, names)


def _mark(policy: LoadedPolicy) -> int:
    return int(policy.fingerprint[:6], 16)
