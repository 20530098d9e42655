"""The last bar of a kept account or book, so that none is booked twice, late or never.

A skip is known in two ways: at once, where the policy's data had no such gap, and otherwise when
the bars of a later request show one that lies in the gap.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.cells import read_times
from rllib_masked_trading.policy.request.inputs import KEPT_GAPS, STATE_VERSION, InputError, brief
from rllib_masked_trading.policy.request.interval import LONG
from rllib_masked_trading.policy.saved.timetable import Timetable


def interval_of(about: Mapping[str, Any], symbol: str | None) -> int:
    return round(about.get("symbol_intervals", {}).get(symbol, about["interval_seconds"]) * 1e6)


class Clock(NamedTuple):
    """How a kept account's bars follow one another."""

    interval: int
    timezone: str  # of times that carry none
    timetable: Timetable | None

    @classmethod
    def of(cls, about: Mapping[str, Any], symbol: str | None = None) -> Self:
        """From `Policy.describe`."""
        timetable = about.get("timetable") and Timetable.parse(about["timetable"])
        return cls(interval_of(about, symbol), about["timezone"], timetable)

    def skips(self, last: int, time: int) -> bool:
        """Whether the policy's data says that a bar lies between these two."""
        table = self.timetable
        if not table or time <= table.due(last) or table.may_be_closed(last, time):
            return False
        friday = last - (last + TO_MONDAY) % WEEK + 4 * DAY
        weekend = friday <= last < friday + DAY and friday + 2 * DAY < time < friday + 4 * DAY
        return not (weekend and not table.breaks)  # data that never paused cannot tell its hours


class Progress(NamedTuple):
    clock: Clock
    time: int  # of the last bar
    gaps: tuple[tuple[int, int], ...] = ()  # the latest that nothing vouched for

    @classmethod
    def resume(cls, clock: Clock, time: int, state: Mapping[str, Any], where: str) -> Self:
        """Of a validated state, which must be that of the bar of `time`."""
        check_state(state, where, time, [], clock.timezone)
        return cls(clock, time, _gaps(state, where, clock.timezone))

    @property
    def state(self) -> dict[str, Any]:
        state = {"format_version": STATE_VERSION, "last_bar": iso_time(self.time)}
        gaps = [[iso_time(time) for time in gap] for gap in self.gaps]
        return state | ({"gaps": gaps} if gaps else {})

    def to(self, time: int, previous: object) -> "Progress":
        """At a later bar. `previous` is the time of the bar before it, if the caller gave that."""
        last, bar = iso_time(self.time), f"the bar of {iso_time(time)}"
        if previous is not None:
            before = _read_time(previous, "previous", self.clock.timezone)
            if before != self.time:
                raise UserError(
                    f"{bar} follows that of {iso_time(before)}, but the last that was booked is "
                    f"of {last}; give each bar once and in order, with its fills"
                )
        elif time - self.time > LONG * self.clock.interval:
            if self.clock.skips(self.time, time):
                raise UserError(
                    f"{bar} would skip a bar, since the last that was booked is of {last}; give "
                    f"those between first. If the market had none, pass previous={last!r}"
                )
            return self._replace(time=time, gaps=(*self.gaps, (self.time, time))[-KEPT_GAPS:])
        return self._replace(time=time)


def check_state(
    state: Mapping[str, Any], where: str, now: int, sent: Collection[np.ndarray], timezone: str
) -> None:
    """Refuse one that is of another bar than `now`, or has skipped one of the times `sent`."""
    if "last_bar" not in state:  # a backtest's, a broker's, or of format 1
        return
    last = _read_time(state["last_bar"], f"{where}.last_bar", timezone)
    if last != now:
        remedy = (
            "give `update` each later bar first, with its fills"
            if last < now
            else "that bar and its fills are booked already, so give the bars up to it"
        )
        problem = f"is {iso_time(last)}, but the last bar given is of {iso_time(now)}; {remedy}"
        raise InputError(f"{where}.last_bar", problem)
    for start, end in _gaps(state, where, timezone):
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


def _gaps(state: Mapping[str, Any], where: str, timezone: str) -> tuple[tuple[int, int], ...]:
    field = f"{where}.gaps"
    return tuple(
        (_read_time(start, field, timezone), _read_time(end, field, timezone))
        for start, end in state.get("gaps", ())
    )


def _read_time(stamp: object, field: str, timezone: str) -> int:
    try:
        return int(read_times([stamp], timezone)[0])
    except InputError:
        raise InputError(field, f"must be a bar's timestamp, not {brief(stamp)}") from None
