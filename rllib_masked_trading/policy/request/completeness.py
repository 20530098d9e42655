"""Refusing a request that lacks what its backtest had: a context's row, or a book's name."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import DAY, Timing, iso_time
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK
from rllib_masked_trading.data.features.spec import ContextSpec
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.request.interval import LONG
from rllib_masked_trading.policy.saved.timetable import Listing, Timetable

NEVER = np.iinfo(np.int64).max


class ContextRows:
    """The times of the rows that were sent of one context."""

    def __init__(
        self, name: str, time: np.ndarray, spec: ContextSpec, table: Timetable | None
    ) -> None:
        self._name, self._time, self._table = name, time, table
        self._timing: Timing = spec.timing
        if not table and spec.steps[1] <= LONG * spec.timing.step:
            self._table = Timetable(step=spec.timing.step, slack=spec.steps[1] - spec.steps[0])
        self._following = np.append(time[1:], NEVER)
        self._before_gaps = np.flatnonzero(self._following > time + spec.timing.step)
        self._due: dict[int, int] = {}  # which a book's names share

    def lacking(self, first: int, bars: np.ndarray, step: int, close: int) -> InputError | None:
        """A row after row `first` that the last of these traded bars should have seen by its
        `close`."""
        timing = self._timing
        for row in self._before_gaps[self._before_gaps >= first].tolist():
            time, following = int(self._time[row]), int(self._following[row])
            if time + timing.step + timing.wait > close:
                break
            if row not in self._due:
                self._due[row] = self._table.due(time) if self._table else time + timing.step
            due = self._due[row]
            if due < following and due + timing.wait <= close:
                if self._may_be_closed(time, following, due, bars, step):
                    continue
                return InputError(
                    f"context.{self._name}",
                    f"lacks the row after that of {iso_time(time)}, which was due by the close of "
                    f"the bar of {iso_time(bars[-1])}; ask again when you have it. If there is "
                    f'none, as on a holiday, send complete_context: ["{self._name}"]',
                )
        return None

    def _may_be_closed(
        self, time: int, following: int, due: int, bars: np.ndarray, step: int
    ) -> bool:
        """A series that had holidays has new ones. Later rows show one, as do the traded bars."""
        table, length = self._table, self._timing.step
        if table and not table.may_be_closed(time, min(following, due + length)):
            return False
        begins = due - length * self._timing.stamped_at_end
        traded = ((bars < begins + length) & (bars + step > begins)).any()
        if following != NEVER or (bars[0] < begins and not traded):
            return True
        if table:
            return False
        # With no timetable, weekends and the hours of the rows that were sent stand in for one.
        hours = self._time % DAY
        night = length < DAY < time - self._time[0] and due % DAY not in hours
        return length > DAY or night or (begins + TO_MONDAY) % WEEK >= 5 * DAY


def check_names(
    times: Mapping[str, np.ndarray],
    book: Mapping[str, Any],
    listings: Mapping[str, Listing],
    universe: Collection[str] | None,
    fewest: int,
) -> None:
    """Each name sees a summary of the others and shares their limits, so a flat one counts too.

    `times` are those of each name's bars. A name with none was left out on purpose.
    """
    now = max(int(time[-1]) for time in times.values() if len(time))
    if universe is None:
        listed = {s for s, (first, last) in listings.items() if first <= now <= (last or now)}
        others = listings.keys().isdisjoint(times)  # another universe altogether
        universe = {*book.get("present", ()), *book["names"], *(() if others else listed)}
    elif extra := times.keys() - universe:
        raise InputError("universe", f"lacks {listing(sorted(extra))}, whose bars were sent")
    if absent := sorted(set(universe) - times.keys()):
        raise InputError(
            f"bars.{absent[0]:.60}",
            f"is missing, and each name's decision depends on the others, flat or not; send the "
            f"bars of {listing(absent)}. If the book's names have changed, list them in `universe` "
            "(or in `trade --symbols`)",
        )
    for symbol, time in times.items():
        if 0 < len(time) < fewest and symbol in listings and listings[symbol].first < time[0]:
            raise InputError(
                f"bars.{symbol:.60}",
                f"the policy needs the last {fewest} bars, and got {len(time)}, though this name "
                "has earlier ones; send them, or leave it out of `bars` and of `universe`",
            )
    check_booked(times, book, now)


def check_booked(times: Mapping[str, np.ndarray], book: Mapping[str, Any], now: int) -> None:
    """That a kept book and the request agree on which names have the last bar."""
    if "present" not in book:
        return
    booked = set(book["present"])
    for symbol, time in times.items():
        if len(time) and symbol in booked and time[-1] < now:
            problem = f"lacks the bar of {iso_time(now)}, which the book has booked; send it"
            raise InputError(f"bars.{symbol:.60}", problem)
        if len(time) and symbol in book["names"] and symbol not in booked and time[-1] == now:
            raise InputError(
                f"book.names.{symbol:.60}",
                f"skipped its bar of {iso_time(now)}; go back to the state before, and give "
                "`update` the bars of all names at once",
            )
