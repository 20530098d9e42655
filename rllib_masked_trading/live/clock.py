"""When a kept book's bars close and which comes next, so that none is booked twice, late or never.

A skip is known in two ways: at once, by the calendar or the policy's data, and otherwise when
the bars of a later request show one that lies in the gap.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.data.calendars import (
    MarketCalendar,
    calendars_of,
    next_step,
    skips_a_step,
    step_closes,
)
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.freshness import closing_time
from rllib_masked_trading.policy.request.holdings import KEPT_GAPS, STATE_VERSION
from rllib_masked_trading.policy.request.last_bar import check_state, read_gaps, read_time
from rllib_masked_trading.policy.saved.spacing import LONG
from rllib_masked_trading.policy.saved.timetable import Timetable


def interval_of(about: Mapping[str, Any], symbol: str | None) -> int:
    return round(about.get("symbol_intervals", {}).get(symbol, about["interval_seconds"]) * 1e6)


class Clock(NamedTuple):
    """How a kept account's bars follow one another."""

    interval: int
    timezone: str  # of times that carry none
    timetable: Timetable | None
    calendars: tuple[MarketCalendar, ...] = ()  # its own, or those of a book's names
    bell: tuple[str | None, str] = (None, "UTC")  # when a day ends, and where; it overrules those

    @classmethod
    def of(
        cls, about: Mapping[str, Any], symbol: str | None = None, session_close: str | None = None
    ) -> Self:
        """From `Policy.describe`. A book has one for all its symbols."""
        symbol = None if "book" in about else symbol
        timetable = about.get("timetable") and Timetable.parse(about["timetable"])
        calendar, zone, rules = about.get("calendar"), about["timezone"], about["rules"]
        if symbol is None and isinstance(calendar, Mapping):  # those of all the names that it has
            symbols = about.get("universe") or list(calendar)
        else:
            symbols = [symbol]
        calendars = tuple(sorted(set(calendars_of(calendar, zone, symbols))))
        hours = None if calendars else rules["trading_hours"]
        bell = session_close or (hours[-1] if hours else None), rules["timezone"]
        return cls(interval_of(about, symbol), zone, timetable, calendars, bell)

    def closes(self, time: int) -> int:
        """When the bar of `time` has closed; in a book, every bar that has begun by then."""
        if self.calendars and not self.bell[0]:
            return step_closes(self.calendars, time, self.interval)
        return closing_time(time, self.interval, *self.bell)

    def next_close(self, time: int) -> int:
        """When the bar after that of `time` closes. From then on, it is missing."""
        if self.calendars:
            return self.closes(next_step(self.calendars, time, self.interval))
        return self.closes(self.timetable.due(time) if self.timetable else time + self.interval)

    def skips(self, last: int, time: int) -> bool:
        """Whether a bar was due between these two: by the calendar, or else by the weeks and the
        yearly holidays of the policy's data."""
        table = self.timetable or Timetable(step=self.interval)
        if self.calendars:
            # A gap of the data itself passes, and so do the quiet minutes of a thin market.
            thin = table.slack and self.interval < DAY and time <= table.due(last)
            known = thin or table.gaps.get(last) == time
            return not known and skips_a_step(self.calendars, last, time, self.interval)
        if table.span[1] - table.span[0] < WEEK and _is_weekend(last, time):  # it never met one
            return False
        return time > table.due(last, observed=True)

    def may_be_closed(self, last: int, time: int) -> bool:
        """Whether that may all the same be a closure that no calendar is there to foretell."""
        if self.calendars or not (table := self.timetable):
            return not self.calendars
        return table.may_be_closed(last, time) or (not table.breaks and _is_weekend(last, time))


def _is_weekend(last: int, time: int) -> bool:
    friday = last - (last + TO_MONDAY) % WEEK + 4 * DAY
    return friday <= last < friday + DAY and friday + 2 * DAY < time < friday + 4 * DAY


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
        elif (long := time - self.time > LONG * self.clock.interval) or self.clock.calendars:
            if self.clock.skips(self.time, time) and not self.clock.may_be_closed(self.time, time):
                raise UserError(
                    f"{bar} would skip a bar, since the last that was booked is of {last}; give "
                    f"those between first. If the market had none, pass previous={last!r}"
                )
            if long:
                return self._replace(time=time, gaps=(*self.gaps, (self.time, time))[-KEPT_GAPS:])
        return self._replace(time=time)
