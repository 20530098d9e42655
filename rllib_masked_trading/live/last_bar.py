"""The last bar of a kept account or book, so that none is booked twice, late or never.

A skip is known in two ways: at once, where the policy's data had no such gap, and otherwise when
the bars of a later request show one that lies in the gap.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.holdings import KEPT_GAPS, STATE_VERSION
from rllib_masked_trading.policy.request.interval import LONG
from rllib_masked_trading.policy.request.last_bar import check_state, read_gaps, read_time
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
        return cls(clock, time, read_gaps(state, where, clock.timezone))

    @property
    def state(self) -> dict[str, Any]:
        state = {"format_version": STATE_VERSION, "last_bar": iso_time(self.time)}
        gaps = [[iso_time(time) for time in gap] for gap in self.gaps]
        return state | ({"gaps": gaps} if gaps else {})

    def to(self, time: int, previous: object) -> "Progress":
        """At a later bar. `previous` is the time of the bar before it, if the caller gave that."""
        last, bar = iso_time(self.time), f"the bar of {iso_time(time)}"
        if previous is not None:
            before = read_time(previous, "previous", self.clock.timezone)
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
