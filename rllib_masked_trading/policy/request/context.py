"""A request's contexts: reading their rows, and refusing one that lacks a row that was due."""

from collections.abc import Iterable, Mapping

import numpy as np

from rllib_masked_trading.data.bars import DAY, Bars, Context, Timing, duration, iso_time
from rllib_masked_trading.data.clock import TO_MONDAY, WEEK
from rllib_masked_trading.data.dataset.planning import needs_positive_closes
from rllib_masked_trading.data.features.spec import ContextSpec, FeatureSpec
from rllib_masked_trading.policy.request.bar_window import WindowReader
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.saved.spacing import LONG, MIN_LONG_RUN, SHORT
from rllib_masked_trading.policy.saved.timetable import Timetable

NEVER = np.iinfo(np.int64).max


def read_contexts(
    spec: FeatureSpec, readers: Mapping[str, WindowReader], given: Iterable[object]
) -> dict[str, Context]:
    """Of symbols that are decided together, and so must each have been `given` the same."""
    distinct, contexts = {id(each): each for each in given}.values(), {}
    for name, reader in readers.items():
        first, *others = (_read(spec, name, reader, each) for each in distinct)
        for field in ("time", *reader.needed):
            if not all(np.array_equal(getattr(first, field), getattr(o, field)) for o in others):
                raise InputError(f"context.{name}", "differs between symbols that are ranked")
        contexts[name] = Context(first, spec.context[name].timing)
    return contexts


def _read(spec: FeatureSpec, name: str, reader: WindowReader, given: object) -> Bars:
    field, own = f"context.{name}", spec.context[name]
    if not isinstance(given, Mapping) or given.get(name) is None:
        raise InputError(
            field,
            f"is missing; send its last {own.lookback:,} rows beside the bars, as "
            f"context: {{{name}: [...]}}, each with {', '.join(reader.columns)}",
        )
    try:
        bars = reader.join([reader.read(given[name])])
    except InputError as error:
        raise InputError(field + error.field.removeprefix("bars"), error.problem) from None
    steps, (shortest, longest) = np.diff(bars.time), own.steps
    if len(steps) >= MIN_LONG_RUN and (
        (typical := np.median(steps)) < SHORT * shortest or steps.min() > longest
    ):
        raise InputError(
            f"{field}.timestamp",
            f"these rows are {duration(int(typical))} apart, but the policy's were "
            f"{duration(own.timing.step)} apart",
        )
    priced = any(f.of == name and needs_positive_closes(f) for f in spec.declared)
    if priced and (wrong := bars.close <= 0).any():
        raise InputError(f"{field}[{wrong.argmax()}].close", "must be positive")
    return bars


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
