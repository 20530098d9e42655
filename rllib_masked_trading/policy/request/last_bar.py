"""Refusing a kept account or book that is of another bar than the request, or has skipped one."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.policy.request.cells import read_times
from rllib_masked_trading.policy.request.inputs import InputError, brief


def check_state(
    state: Mapping[str, Any], where: str, now: int, sent: Collection[np.ndarray], timezone: str
) -> None:
    """Refuse one that is of another bar than `now`, or has skipped one of the times `sent`."""
    if "last_bar" not in state:  # a backtest's, a broker's, or of format 1
        return
    last = read_time(state["last_bar"], f"{where}.last_bar", timezone)
    if last != now:
        remedy = (
            "give `update` each later bar first, with its fills"
            if last < now
            else "that bar and its fills are booked already, so give the bars up to it"
        )
        problem = f"is {iso_time(last)}, but the last bar given is of {iso_time(now)}; {remedy}"
        raise InputError(f"{where}.last_bar", problem)
    for start, end in read_gaps(state, where, timezone):
        if (skipped := first_between(sent, start, end)) is not None:
            raise InputError(
                f"{where}.gaps",
                f"it skipped the bar of {iso_time(skipped)}; go back to the state of "
                f"{iso_time(start)}, and give `update` each bar since. To go on without that "
                "bar, remove `gaps` from the state",
            )


def first_between(times: Iterable[np.ndarray], start: int, end: int) -> int | None:
    """Among rising `times`, one that is after `start` and before `end`."""
    for own in times:
        at = own.searchsorted(start, "right")
        if at < len(own) and own[at] < end:
            return int(own[at])
    return None


def read_gaps(state: Mapping[str, Any], where: str, timezone: str) -> tuple[tuple[int, int], ...]:
    field = f"{where}.gaps"
    return tuple(
        (read_time(start, field, timezone), read_time(end, field, timezone))
        for start, end in state.get("gaps", ())
    )


def read_time(stamp: object, field: str, timezone: str) -> int:
    try:
        return int(read_times([stamp], timezone)[0])
    except InputError:
        raise InputError(field, f"must be a bar's timestamp, not {brief(stamp)}") from None
