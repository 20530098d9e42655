"""The tape: bars as the kernel reads them, with the exchange's calendar and its delistings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import (
    DAY,
    FLAGS,
    MUST_EXIT,
    PRICES,
    UNITS,
    Bars,
    duration,
    within_symbol,
)
from rllib_masked_trading.data.calendars import MarketCalendar, bar_hours, by_calendar
from rllib_masked_trading.data.clock import check_zone, wall_clock
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel.records import BAR
from rllib_masked_trading.market.rules import blocking as bits
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.schedule import (
    TimeRange,
    minute_of_day,
    next_start,
    read_window,
)

AS_GIVEN = ("time", *PRICES, "volume", *FLAGS)  # a flag that has no column is true
BLOCK = 1 << 16  # records that are written at once, while they are in the cache
WINDOWS_TO_TELL = 4  # so many without a bar to exit on are no accident


class Delistings(NamedTuple):
    row: np.ndarray  # the last bar before each
    time: np.ndarray  # when it is declared


def make_tape(
    bars: Bars,
    rules: RuleSettings,
    intervals: np.ndarray,
    traded_prices: bool = False,
    spans: np.ndarray | None = None,
) -> np.ndarray:
    """A BAR record for each bar, given each symbol's interval. Timestamps mark where bars begin.

    With `spans`, pairs of a first and a last row, those far from any stay 0 and take no memory.
    """
    tape, bars = np.zeros(len(bars), BAR), bars.unrolled
    columns = bars.columns | vars(bars) | (bars.prices_as_traded() if traded_prices else {})
    idle = suspended(bars)
    for start in range(0, len(tape), BLOCK):
        rows = slice(start, start + BLOCK)
        if spans is None or ((spans[:, 0] - 1 < rows.stop) & (spans[:, 1] + 1 >= start)).any():
            block = tape[rows]
            _write_prices(block, columns, rows, idle[rows])
            times = bars if len(tape) <= BLOCK else _times_of(bars, rows)
            _write_hours(block, times, rules, intervals)
    return tape


def _times_of(bars: Bars, rows: slice) -> Bars:
    time = bars.time[rows]
    return replace(bars, time=time, offsets=(bars.offsets - rows.start).clip(0, len(time)))


def _write_prices(
    tape: np.ndarray, columns: dict[str, np.ndarray], rows: slice, idle: np.ndarray
) -> None:
    for name in AS_GIVEN:
        tape[name] = columns[name][rows] if name in columns else True
    if np.count_nonzero(tape["has_open"]) < len(tape):
        np.copyto(tape["open"], tape["close"], where=~tape["has_open"])
    tape["can_trade"] = ~idle
    for name in ("open", "high", "low") if np.count_nonzero(idle) else ():
        tape[name][idle] = tape["close"][idle]  # a copied range would set off a trailing stop
    if MUST_EXIT in columns and np.count_nonzero(leaving := columns[MUST_EXIT][rows]):
        tape["leave"][leaving != 0] = bits.MUST_EXIT


def _write_hours(tape: np.ndarray, bars: Bars, rules: RuleSettings, intervals: np.ndarray) -> None:
    """Of `bars`, only the times, offsets and calendars are read."""
    opens, closes = bar_hours(bars, intervals)
    begins, lasts = wall_clock(opens, rules.timezone), closes - opens
    if bars.calendars:  # the order after a daily bar is for another day, however soon that closes
        whole = bars.by_row(intervals)
        lasts = np.where(whole < DAY, lasts, whole)
    ends = begins + lasts
    tape["day"] = day = begins // DAY
    tape["ends_today"] = ends // DAY == day
    tape["can_order"] = True
    if rules.trading_hours:
        tape["can_trade"] &= _within(begins, rules.trading_hours)
        tape["can_order"] = _within(ends, rules.trading_hours)
    if rules.flat_during and not bars.calendars:
        _mark_windows(tape["leave"], begins, ends, rules)
    for calendar, interval, rows in by_calendar(bars, intervals) if rules.flat_during else ():
        times, at = np.unique(bars.time[rows], return_inverse=True)
        tape["leave"][rows] |= _late_by_calendar(calendar, times, interval, rules)[at]


def suspended(bars: Bars) -> np.ndarray:
    """bool [bars]: those with no volume and a copied price, of symbols that have volume at all, and
    whole copies of the bar before, whose open is a price from before the last close."""
    bars = bars.unrolled

    def copied(name: str) -> np.ndarray:
        same, values = np.zeros(len(bars), bool), getattr(bars, name)
        same[1:] = values[1:] == values[:-1]
        if name in bars.traded:
            same[1:] |= bars.traded[name][1:] == bars.traded[name][:-1]
        same[bars.offsets[1:-1]] = False  # a symbol's first
        return same

    if not np.count_nonzero(same_close := copied("close")):
        return same_close
    same_range, idle = copied("high") & copied("low"), bars.volume == 0
    idle &= bars.by_row(np.logical_or.reduceat(~idle, bars.offsets[:-1]))
    filled_forward = same_range & copied("open") & copied("volume") & (bars.open != bars.close)
    return same_close & (filled_forward | (idle & ((bars.high == bars.low) | same_range)))


def _mark_windows(
    leave: np.ndarray, begins: np.ndarray, ends: np.ndarray, rules: RuleSettings
) -> None:
    """A position that is held from some moment can next be closed one interval later, or under T+1
    on the next day. That must come before the window, with bars to spare."""
    windows, interval = _windows(rules), ends - begins
    for moment, late, locked in (
        (ends, bits.FLAT_DURING, bits.NO_BUY_AFTER),
        (begins, bits.BEGAN_LATE, bits.NO_BUY_DURING),
    ):
        deadline = next_start(windows, moment) - rules.flat_spare_bars * interval
        leave[moment + interval >= deadline] |= late
        if rules.t_plus_one:
            leave[(moment // DAY + 1) * DAY >= deadline] |= locked


def _late_by_calendar(
    calendar: MarketCalendar, time: np.ndarray, interval: int, rules: RuleSettings
) -> np.ndarray:
    """The bits of `_mark_windows`, where the bars to come are known and need not be guessed."""

    def opens(stamps: np.ndarray, bars_later: int) -> np.ndarray:
        for _ in range(bars_later):
            stamps = calendar.following(stamps, interval)
        return wall_clock(calendar.hours(stamps, interval).opens, rules.timezone)

    windows, leave = _windows(rules), np.zeros(len(time), BAR["leave"])
    begins, ends, _ = calendar.hours(time, interval)
    for moment, fills, late, locked in (
        (ends, calendar.following(time, interval), bits.FLAT_DURING, bits.NO_BUY_AFTER),
        (begins, time, bits.BEGAN_LATE, bits.NO_BUY_DURING),
    ):
        deadline = next_start(windows, wall_clock(moment, rules.timezone))
        leave[opens(fills, 1 + rules.flat_spare_bars) >= deadline] |= late
        if rules.t_plus_one:
            bought = calendar.hours(fills, interval).opens
            midnight = bought + DAY - wall_clock(bought, rules.timezone) % DAY
            leave[opens(calendar.resumes(midnight), rules.flat_spare_bars) >= deadline] |= locked
    return leave


def _windows(rules: RuleSettings) -> list[TimeRange]:
    return [read_window(*times).within(rules.trading_hours) for times in rules.flat_during]


def check_tape(bars: Bars, tape: np.ndarray, rules: RuleSettings, intervals: np.ndarray) -> None:
    """Refuse a rule that would keep another clock than these bars, would forbid every order on
    them, or could never be kept."""
    zone = rules.timezone if "timezone" in rules.model_fields_set else None
    by_hour = bool(rules.trading_hours or rules.flat_during)
    check_zone(bars, zone, by_hour=by_hour, by_day=rules.need_clock)
    finest = int(intervals.min())
    if rules.trading_hours and (finest >= DAY or not tape["can_order"].any()):
        raise UserError(
            f"rules.trading_hours needs intraday bars inside those hours in {rules.timezone}; "
            f"these bars are {duration(finest)} apart. Check rules.timezone"
        )
    if rules.max_volume_share and not tape["volume"].any():
        raise UserError("rules.max_volume_share needs volume, and these bars have none")
    if rules.flat_during:
        _check_windows(tape, rules, finest, knows_closes=bool(bars.calendars))


def _check_windows(
    tape: np.ndarray, rules: RuleSettings, interval: int, knows_closes: bool
) -> None:
    free = tape["leave"] & bits.FLAT_DURING == 0
    if not free.any():
        raise UserError(
            f"rules.flat_during leaves no time to hold a position: on bars {duration(interval)} "
            f"apart, each is closed {1 + rules.flat_spare_bars} bar(s) before a window. Shorten "
            "the windows, use finer bars, or lower rules.flat_spare_bars"
        )
    clock = wall_clock(tape["time"][tape["can_trade"]], rules.timezone)
    for start, end in () if knows_closes else rules.flat_during:
        coming = read_window(start, end).within(rules.trading_hours).next_start(clock)
        waits = (coming - clock)[(clock < coming) & (coming < clock.max())]
        many = len(np.unique(coming)) > WINDOWS_TO_TELL
        if many and len(waits) and waits.min() > (1 + rules.flat_spare_bars) * interval:
            raise UserError(
                f"rules.flat_during: no bar begins in the last {duration(waits.min())} before "
                f"{start} in {rules.timezone}, so no exit could fill in time. Start the window "
                "when the market closes, or set data.calendar, rules.trading_hours or "
                "rules.timezone"
            )


def find_delistings(
    bars: Bars, intervals: np.ndarray, periods: np.ndarray, account: AccountSettings
) -> Delistings:
    """Those that are declared within `periods`, each symbol's first and last row.

    A symbol is delisted when another has a bar `delist_after_days` after its own last bar ended.
    Whether its own bars ever come back is not known then, and makes no difference.
    """
    if len(bars.symbols) == 1:
        return Delistings(*np.zeros((2, 0), np.int64))
    last_rows = periods[periods[:, 0] >= 0, 1]
    until = bars.time[last_rows].max()
    waits = intervals + round(account.delist_after_days * DAY)
    earliest = bars.time + bars.by_row(waits)
    # The symbol's own next bar, or the first moment after the period.
    limit = np.append(np.where(within_symbol(bars.offsets), bars.time[1:], until + 1), until + 1)
    np.minimum(limit, until + 1, out=limit)
    row = np.flatnonzero(earliest < limit)
    first, last = periods[np.searchsorted(bars.offsets, row, "right") - 1].T
    row = row[(first <= row) & (row <= last)]
    times = np.unique(bars.time) if len(row) else bars.time[:0]
    time = times[np.searchsorted(times, earliest[row])]
    return Delistings(row[time < limit[row]], time[time < limit[row]])


def _within(clock: np.ndarray, hours: tuple[str, str]) -> np.ndarray:
    opens, closes = (minute_of_day(text) * UNITS["m"] for text in hours)
    return (clock - opens) % DAY < ((closes - opens) % DAY or DAY)
