"""Times in every spelling, as microseconds since 1970 in UTC.

Text is cut into a day and a time of day, and only the distinct values of each are parsed: ten
million minute bars have 7,000 days and 1,440 times.
"""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.clock import SECOND
from rllib_masked_trading.data.reading.formats.cells import (
    SAMPLE,
    Cells,
    Column,
    as_numpy,
    decimal_mark,
    distinct,
    numbers,
)
from rllib_masked_trading.data.reading.times import zones
from rllib_masked_trading.data.reading.times.zones import NONE
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}  # in microseconds
EXCEL_1970 = 25569
EARLIEST, FAR_OFF, LATEST = np.array(["1700", "2100", "9999"], "datetime64[us]").view(np.int64)

# Formats apply to a day's words and numbers with single spaces between them.
WITH_MONTHS = ("%b %d %Y", "%d %b %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
ANY_ORDER = ("%Y %m %d", *WITH_MONTHS, "%Y %m", "%b %Y")
ORDERS = {
    "month-first": ("%m %d %Y", "%m %d %y"),
    "day-first": ("%d %m %Y", "%d %m %y"),
    "year-first": ("%y %m %d",),
}
_DAY_AND_CLOCK = (
    r"(?i)^(?P<day>.*?\d.*?)(?:(?:t|,? at |[\pZ,_]+)(?P<clock>"
    r"\d\d?:\d.*|\d\d?[- ]?[ap]m|\d{6}.*|\d\d?\.\d\d(?:\.\d\d)?))?$"
)
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?:[:.]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,: ]?(?P<part>\d+))?)?)?"
    r"[-\s]*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: utc)?"
)
_NUMBER = r"^-?(\d+|\d{1,3}([.,\pZ]\d{3}){2,})([.,]\d+)?([eE]\+?\d+)?$"
_YEAR_LAST = r"^(.*) (\d\d?:\d\S*(?: [A-Z]+)?) (\d{4})$"  # as C and Java print a time
_FIX = "fix it, or set data.time_format or data.roles.timestamp"

Distinct = tuple[list[str], np.ndarray]  # the different texts, and which of them each row has


class _Wall(NamedTuple):
    """Times as a clock shows them, and which clock that is."""

    time: np.ndarray
    offset: np.ndarray | int = NONE  # from UTC
    zones: Distinct | None = None  # that are given by name


class RoundedTimesError(UserError):
    """A spreadsheet saved 1651032000000 as 1.65E+12. Another column may still have the time."""


def read_times(
    column: Column, clock: Column | None, settings: DataSettings, usual_order: str | None = None
) -> tuple[np.ndarray, bool]:
    """The times, and whether any had no zone. `clock` is a separate time of day; `usual_order` is
    the vendor's, for dates that could be read either way."""
    column.refuse(column.missing, "is empty, so the row has no time; fix or delete the row")
    wall, offset, named = _wall_times(column, settings, usual_order)
    column.refuse((wall < EARLIEST) | (wall > LATEST), f"is not a time after 1700; {_FIX}")
    if clock is not None and not (wall % DAY).any():
        since, offset, named = _clock_column(clock)
        wall = wall + since
    naive = np.full(len(wall), offset == NONE)
    times = wall - np.where(offset == NONE, 0, offset)
    names, which = named or ([], None)
    unsaid = settings.reader_version > 2 and "timezone" not in settings.model_fields_set
    if not names and unsaid and (name := zones.in_heading((clock or column).name)):
        names, which = [name] * bool((wall % DAY).any()), np.zeros(len(wall), int)
    for i, name in enumerate(names):
        if name and (rows := naive & (which == i)).any():
            times[rows] = zones.from_named(column.only(rows), wall[rows], name, names, settings)
            naive &= ~rows
    if settings.timezone != "UTC" and naive.any():
        times[naive] = zones.localise(column.only(naive), wall[naive], settings.timezone)
    return times, bool(naive.any())


def _wall_times(column: Column, settings: DataSettings, usual_order: str | None) -> _Wall:
    kind, form = column.cells.type, settings.time_format
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _cast(column.cells, getattr(kind, "tz", None))
    if form and form not in (*UNITS, "excel"):
        return _formatted(column, form)
    if form or not column.is_text or _mostly(column, _NUMBER):
        return _numeric(column, settings)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601, by far the most common and the fastest
            _cast(column.cells[:1], zone)  # failing is slow, cell by cell
            return _cast(column.cells, zone)
    cells = column.cells
    if _mostly(column, _YEAR_LAST):
        cells = pc.replace_substring_regex(cells, _YEAR_LAST, r"\1 \3 \2")
    day, clock = _cut_at_a_space(cells) or _cut(cells)
    days = _days(column, day, settings, usual_order)
    since = _clocks(*clock)
    column.refuse(
        since.time == NONE,
        "has a time of day or a zone that is not understood. Write zones like +01:00 or "
        "Europe/Paris, or give data.time_format and data.timezone",
    )
    return since._replace(time=days + since.time)


def _cast(cells: Cells, zone: str | None) -> _Wall:
    moments = pc.cast(cells, pa.timestamp("us", zone), safe=False)
    return _Wall(as_numpy(pc.cast(moments, pa.int64())), 0 if zone else NONE)


def _cut(cells: Cells) -> tuple[Distinct, Distinct]:
    """Each cell's day and time of day."""
    parts = pc.extract_regex(cells, _DAY_AND_CLOCK)
    day, clock = (pc.struct_field(parts, name).fill_null("") for name in ("day", "clock"))
    return distinct(day), distinct(clock)


def _cut_at_a_space(cells: Cells) -> tuple[Distinct, Distinct] | None:
    """`_cut` in a tenth of the time, where all cells have no space, or are cut at their first."""
    if len(cells) < SAMPLE:
        return None
    halves = pc.split_pattern(cells, " ", max_splits=1)
    if (count := pc.min_max(pc.list_value_length(halves)).as_py())["max"] == 1:
        texts, which = distinct(cells)
        (days, day), (clocks, clock) = _cut(pa.array(texts))
        return (days, day[which]), (clocks, clock[which])
    if count["min"] == 1:
        return None
    (days, day), (clocks, clock) = (distinct(pc.list_element(halves, i)) for i in (0, 1))
    pairs = [(each, clocks[0]) for each in days] + [(days[0], each) for each in clocks]
    found = _cut(pa.array([" ".join(pair) for pair in pairs]))
    agrees = (found[0][0], found[1][0]) == (days, clocks)
    return ((days, day), (clocks, clock)) if agrees else None


def _mostly(column: Column, pattern: str) -> bool:
    return bool(column.sample.matches(pattern).mean() > 0.5)


def _formatted(column: Column, form: str) -> _Wall:
    texts, which = column.distinct()
    try:
        wall = _parse(texts, form)[which]
    except (ValueError, re.error) as error:
        raise UserError(f"data.time_format {form!r} is not a strptime format: {error}") from None
    column.refuse(wall == NONE, f"does not match data.time_format {form!r}")
    return _Wall(wall, 0 if "%z" in form.lower() else NONE)


def _parse(texts: list[str], form: str) -> np.ndarray:
    moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return np.array(moments.as_unit("us").asi8)


def _numeric(column: Column, settings: DataSettings) -> _Wall:
    exponent = column.matches("[eE]")
    if exponent.any() and not column.matches(r"\d{6}[eE]").any():
        first = int(exponent.argmax())
        raise RoundedTimesError(
            f"{column.file}, row {column.rows[first]}: a spreadsheet has rounded {column.name} to "
            f"{column.cells[first]}. Use the original file, or format the column as a number"
        )
    values = numbers(column, decimal_mark([column]))
    size, form = np.abs(values), settings.time_format
    if form == "excel" or (not form and values.min() >= 10_000 and values.max() < 80_000):
        return _Wall(_integers((values - EXCEL_1970) * 86_400, SECOND))
    if not form:
        if (wall := _as_calendar(column, values, settings.reader_version)) is not None:
            return _Wall(wall)
        column.refuse(np.full(len(size), size.max() < 1e8), f"is too small to be a time; {_FIX}")
    wall = _integers(values * (UNITS[form] if form else _epoch_scale(size)))
    if not form and settings.reader_version > 2 and wall.min() > FAR_OFF:
        column.refuse(wall > FAR_OFF, f"is not a date, and is out of range as a Unix time; {_FIX}")
    return _Wall(wall, offset=0)


def _as_calendar(column: Column, values: np.ndarray, version: int) -> np.ndarray | None:
    """Figures such as 202401 or 20240102093500000, if that is what they are."""
    digits = len(str(int(min(abs(values.min()), 1e30))))
    centuries = values.min() / 10 ** (digits - 2), values.max() / 10 ** (digits - 2)
    # From 2027 a count since 1970 also begins with 18.
    first = 18 if digits in (6, 8, 12, 14, 17) else 19 if version > 2 else 22
    whole_fields = digits >= 14 or digits in (6, 8, 10, 12)
    if not (whole_fields and first <= centuries[0] <= centuries[1] < 22):
        return None
    exact = digits > 14 and not column.matches(r"\D").any()  # a float holds 15 figures
    if not exact or pa.types.is_floating(column.cells.type):
        column = replace(column, cells=pa.array(values.clip(max=9e18).astype(np.int64)))
    texts, which = column.distinct()
    cuts = [*range(4, min(digits, 15), 2), digits]  # strptime would take 1 of 13 for a month
    form = " ".join(("%Y", "%m", "%d", "%H", "%M", "%S", "%f")[: len(cuts)])
    wall = _parse([" ".join(t[a:b] for a, b in pairwise([0, *cuts])) for t in texts], form)[which]
    if digits != 8 and (wall != NONE).mean() <= 0.9:
        return None
    column.refuse(wall == NONE, f"is not a date; {_FIX}")
    return wall


def _epoch_scale(size: np.ndarray) -> np.ndarray:
    """Each value's unit, since CryptoDataDownload changes it within a file. But values that fit no
    unit are a long history passing through 1970, all in the unit of the largest."""
    unit = np.searchsorted([1e11, 1e14, 1e17], size)
    scales = np.array(list(UNITS.values()))
    seconds = size * scales[unit] / SECOND
    if ((seconds > 1e10) | (seconds < 1e8)).any():
        return scales[unit.max()]
    return scales[unit]


def _integers(values: np.ndarray, times: int = 1) -> np.ndarray:
    return np.round(np.clip(values, -1e18 / times, 1e18 / times)).astype(np.int64) * times


def _days(
    column: Column, written: Distinct, settings: DataSettings, usual_order: str | None
) -> np.ndarray:
    words, which = [_words(text) for text in written[0]], written[1]
    known = _first_match(words, ANY_ORDER)
    readings = {
        order: np.where(known == NONE, _first_match(words, ORDERS[order]), known)
        for order in ([settings.date_order] if settings.date_order else ORDERS)
    }
    valid = {order: days[which] for order, days in readings.items() if (days != NONE).all()}
    if not valid:
        order = min(readings, key=lambda order: (readings[order] == NONE).sum())
        if (readings[order] == known).all() and not settings.date_order:
            column.refuse(known[which] == NONE, f"is not a date; {_FIX}")
        column.refuse(
            readings[order][which] == NONE,
            f"is not a {order} date; fix it, or set data.date_order or data.time_format",
        )
    if "year-first" in valid and len(valid) > 1:
        # Every day-first 31/01/24 is also a year-first date, but then the rows are out of order.
        turns = {order: _turns(days) for order, days in valid.items()}
        year_first = turns.pop("year-first")
        if year_first < min(turns.values()):
            return valid["year-first"]
        if year_first > min(turns.values()):
            del valid["year-first"]
    if usual_order in valid:
        return valid[usual_order]
    first, *others = valid.values()
    for other in others:
        column.refuse(
            first != other,
            f"could be {' or '.join(valid)}, and no other row resolves it; set data.date_order",
        )
    return first


def _turns(days: np.ndarray) -> int:
    steps = np.diff(days)
    return int(min((steps < 0).sum(), (steps > 0).sum()))


def _words(day: str) -> str:
    """`Tuesday, January 2nd, 2024` becomes `jan 2 2024`, and `20240102` becomes `2024 01 02`."""
    day = re.sub(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", day.lower())
    day = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", day)
    return " ".join(word if word.isdigit() else word[:3] for word in re.findall(r"[a-z]+|\d+", day))


def _first_match(words: list[str], forms: tuple[str, ...]) -> np.ndarray:
    days = np.full(len(words), NONE)
    for form in forms:
        left = np.flatnonzero(days == NONE)
        found = _parse([words[i] for i in left], form)
        if "%y" in form:  # strptime reads 1/3/50 as 2050, but bars are from the past
            moments = pd.DatetimeIndex(found.view("datetime64[us]"))
            future = moments.year > date.today().year + 5
            found[future] = (moments[future] - pd.DateOffset(years=100)).asi8
        days[left] = found
    return days


def _clock_column(column: Column) -> _Wall:
    texts, which = column.distinct()
    if all(re.fullmatch(r"0([.,]\d+)?", text) for text in texts):  # a spreadsheet's share of a day
        texts = [str(timedelta(seconds=round(float(t.replace(",", ".")) * 86_400))) for t in texts]
    digits = 4 if max(map(len, texts)) <= 4 else 6  # a spreadsheet drops leading zeros
    texts = [text.zfill(digits) if text.isdigit() else text for text in texts]
    since = _clocks([re.sub(r"^1899\S+[T ]", "", text) for text in texts], which)
    column.refuse(since.time == NONE, "is not a time of day; fix it, or set data.roles.time")
    return since


def _clocks(texts: list[str], which: np.ndarray) -> _Wall:
    clocks, names = zip(*map(zones.split, texts), strict=True)
    parsed = np.array([_clock(text) for text in clocks], np.int64)
    kinds, kind = np.unique(names, return_inverse=True)
    named = (kinds.tolist(), kind[which]) if any(names) else None
    return _Wall(parsed[which, 0], parsed[which, 1], named)


def _clock(text: str) -> tuple[int, int]:
    """The time since midnight, and the offset from UTC."""
    if not (match := _CLOCK.fullmatch(text.lower() or "0")):
        return NONE, NONE
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if hour > (12 if match["half"] else 24) or minute > 59 or second > 59:
        return NONE, NONE
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p")
    since = (hour * 3600 + minute * 60 + second) * SECOND + int(f"{match['part'] or '':0<6.6}")
    if not match["sign"]:
        return since, 0 if match["utc"] else NONE
    offset = (int(match["hours"]) * 3600 + int(match["minutes"] or 0) * 60) * SECOND
    return since, -offset if match["sign"] == "-" else offset
