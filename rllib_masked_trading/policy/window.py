"""A caller's latest bars, in any of their forms, as checked arrays.

The checks and the stand-ins for absent prices are those of `load_bars`, one window at a time.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import (
    EPOCH,
    FLAG_DEFAULTS,
    MEMBERSHIP,
    PRICE_FLAGS,
    PRICES,
    Bars,
    iso_time,
)
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.reading import charges
from rllib_masked_trading.data.reading.checks import PRICE_RANGE, ROUNDING
from rllib_masked_trading.data.reading.times import EARLIEST, LATEST
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.market.rates import THINNESS, thinness
from rllib_masked_trading.policy.inputs import InputError, TooFewBarsError, brief
from rllib_masked_trading.policy.manifest import Manifest
from rllib_masked_trading.policy.spacing import Intervals

MAX_BARS = 2000  # in a request, unless twice the lookback is more
FIELDS = (*PRICES, "volume")
OPEN, HIGH, LOW, CLOSE, VOLUME = range(len(FIELDS))
SOUND, UNORDERED, UNUSABLE, OUTSIDE = range(4)
MICROSECOND = timedelta(microseconds=1)
READING = ("timezone", "outside_range")  # the data settings that apply to live bars too


class Window(NamedTuple):
    time: np.ndarray  # [bars]
    values: np.ndarray  # [FIELDS and then the policy's own columns, bars]
    flags: tuple[float, ...]  # the last bar's, as in FLAG_DEFAULTS; then its THINNESS, for impact
    interval: int  # in microseconds; 0 if the reader knows none
    features: np.ndarray | None = None  # float32 [bars, width], if an `Observer` has added them

    def last(self, count: int) -> Self:
        """Its latest bars, and at least one."""
        start = -max(count, 1)
        return self._replace(time=self.time[start:], values=self.values[:, start:])


@dataclass(frozen=True)
class WindowReader:
    lookback: int = 1
    timezone: str = "UTC"  # of times that carry none
    needed: tuple[str, ...] = ("close",)  # among FIELDS
    own: tuple[str, ...] = ()
    outside_range: str = "error"  # as `data.outside_range`
    intervals: Intervals | None = None
    most: int = MAX_BARS  # the latest bars that are read
    keeps_all: bool = False  # of those, and not just the last `lookback`
    takes_short: bool = False  # fewer than `lookback`, which still count in the others' ranks
    any_sign: bool = False  # a rate's closes, which are all that it has
    costs: tuple[tuple[str, str], ...] = ()  # settings of the account, and their columns in `own`
    impact_bars: int = 0

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Asks for a field only if the policy's decisions depend on it."""
        spec, data = manifest.features, manifest.data
        assert spec and data
        needed = _needed(spec, None)
        account = manifest.account.for_deciding
        if manifest.rules.max_volume_share or account.uses("impact"):
            needed.add("volume")
        if manifest.rules.mask_function:  # it may read any field, and a stand-in would mislead it
            needed |= _had(spec)
        members = [MEMBERSHIP] if data.membership or MEMBERSHIP in (spec.fields or ()) else []
        kept = {key: data.settings[key] for key in READING if key in data.settings}
        reading = DataSettings.parse({"source": "live", **kept}, "policy.json is damaged")
        return cls(
            lookback=spec.lookback,
            timezone=reading.timezone,
            needed=tuple(name for name in FIELDS if name in needed),
            own=tuple(dict.fromkeys([*spec.columns, *members, *account.columns.values()])),
            outside_range=reading.outside_range,
            intervals=Intervals(data.known_spacings, manifest.rules.need_clock),
            most=max(MAX_BARS, 2 * spec.lookback),
            keeps_all=bool(spec.universe),
            takes_short=bool(spec.universe),
            costs=tuple(account.columns.items()),
            impact_bars=account.impact_bars * account.uses("impact"),
        )

    @classmethod
    def of_context(cls, spec: FeatureSpec, name: str) -> Self:
        context, needed = spec.context[name], _needed(spec, name)
        return cls(
            timezone=context.timezone,
            needed=tuple(field for field in FIELDS if field in needed),
            outside_range=context.outside_range,
            most=sys.maxsize,  # its latest rows may all be later than the bars
            keeps_all=True,
            any_sign=not {"open", "high", "low"} & set(context.fields),
        )

    @property
    def columns(self) -> list[str]:
        """What every bar must have."""
        return list(dict.fromkeys(("timestamp", *self.needed, *self.own)))

    @property
    def fewest(self) -> int:
        """The bars that the features need, and the estimate of impact."""
        return max(self.lookback, self.impact_bars + 1)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return (*FIELDS, *self.own)

    @cached_property
    def _optional(self) -> np.ndarray:
        return np.array([name not in self.needed for name in FIELDS])

    def read(self, bars: object, symbol: str | None = None, interval: int | None = None) -> Window:
        """`bars` is a DataFrame, a list of bars or a mapping of columns, oldest first."""
        (stamps, *cells), flags, skipped = _cells(bars, ("timestamp", *self._names), self.most)
        if len(stamps) < self.fewest and not self.takes_short:
            raise self.too_short(len(stamps))
        if not len(stamps):
            return Window(np.zeros(0, np.int64), np.zeros((len(self._names), 0)), flags, 0)
        time, values = self._times(stamps, skipped), self._numbers(cells, skipped)
        closes_only = self.outside_range == "close-only"
        given = [not math.isnan(price) for price in values[:CLOSE, -1].tolist()]
        fault, column, row = _check(
            *(time, values, self._optional, len(time) if MEMBERSHIP in self.own else self.lookback),
            self.any_sign,
            closes_only or self.outside_range == "widen",
            closes_only,
            closes_only and "high" not in self.needed,
        )
        if fault != SOUND:
            name = "timestamp" if fault == UNORDERED else self._names[column]
            problem = _problem(fault, column, time[row - 1 : row + 1], values[:, row])
            raise InputError(f"bars[{row + skipped}].{name}", problem)
        for setting, name in self.costs:
            own = values[self._names.index(name)]
            if (wrong := charges.out_of_range(setting, own, values[CLOSE])).any():
                problem = charges.describe(setting, own[wrong.argmax()])
                raise InputError(f"bars[{wrong.argmax() + skipped}].{name}", problem)
        own_interval = self.intervals.of(time, symbol, interval) if self.intervals else 0
        flags = (*flags[:-1], 0 if pd.isna(flags[-1]) is True else flags[-1])  # must_exit is sparse
        for name, flag in zip(FLAG_DEFAULTS, flags, strict=True):
            if not isinstance(flag, int | float | np.number | np.bool_) or flag not in (0, 1):
                field = f"bars[{len(time) + skipped - 1}].{name}"
                raise InputError(field, f"must be 0 or 1, not {brief(flag)}")
        if closes_only and np.ptp(values[:VOLUME, -1]) == 0:
            given = [False] * len(given)
        if not all(given):
            real = dict(zip(PRICE_FLAGS, given, strict=True))
            named = zip(FLAG_DEFAULTS, flags, strict=True)
            flags = tuple(flag * real.get(name, True) for name, flag in named)
        if self.impact_bars:
            close, volume = values[CLOSE : VOLUME + 1, -self.impact_bars - 1 :]
            flags = (*flags, thinness(close, volume, self.impact_bars)[-1])
        start = 0 if self.keeps_all else -self.lookback
        return Window(time[start:], values[:, start:], flags, own_interval)

    def too_short(self, count: int) -> InputError:
        return TooFewBarsError(
            "bars", f"the policy needs the last {self.fewest} bars, and got {count}"
        )

    def join(self, windows: Sequence[Window]) -> Bars:
        """Each window as a symbol of its own, with its last bar's flags on every row."""
        values = np.concatenate([window.values for window in windows], axis=1)
        lengths = [len(window.time) for window in windows]
        flags = np.array([window.flags for window in windows], float).T.repeat(lengths, 1)
        names = (*FLAG_DEFAULTS, *([THINNESS] if self.impact_bars else []), *self.own)
        columns = zip(names, (*flags, *values[len(FIELDS) :]), strict=True)
        return Bars(
            symbols=("",) * len(windows),
            offsets=np.array([0, *accumulate(lengths)]),
            time=np.concatenate([window.time for window in windows]),
            columns=dict(columns),
            **dict(zip(FIELDS, values, strict=False)),
        )

    def _times(self, stamps: Any, skipped: int) -> np.ndarray:
        if isinstance(stamps, pd.arrays.DatetimeArray) and (stamps.tz or self.timezone == "UTC"):
            whole = np.array(stamps.as_unit("us").asi8)
            if whole.min() >= EARLIEST and whole.max() <= LATEST:
                return whole
        if type(stamps) in (list, tuple):
            with suppress(ValueError, TypeError, OverflowError):  # the loop below says where
                return _from_texts(tuple(stamps), self.timezone).copy()
        time: list[int] = []
        for stamp in stamps:
            try:
                read = _from_text if type(stamp) is str and len(stamp) < 50 else _microseconds
                time.append(read(stamp, self.timezone))
            except (ValueError, TypeError, OverflowError):
                problem = "is missing" if stamp is None else f"{brief(stamp)} is not a time"
                raise InputError(
                    f"bars[{len(time) + skipped}].timestamp",
                    f"{problem}; write it like 2024-01-31T14:30:00Z, or as seconds since 1970",
                ) from None
        return np.array(time, np.int64)

    def _numbers(self, cells: list[Any], skipped: int) -> np.ndarray:
        """NaN stands for what is missing. Numbers may be text, as exchanges send them."""
        try:
            values = np.array(cells, np.float64)
            if values.ndim == 2 and bool not in map(type, cells[CLOSE]):
                return values
        except (ValueError, TypeError, OverflowError):
            pass
        values = np.full((len(cells), len(cells[0])), np.nan)
        for column, name in enumerate(self._names):
            for row, cell in enumerate(cells[column]):
                try:
                    if column == CLOSE and isinstance(cell, bool):
                        raise TypeError
                    values[column, row] = np.nan if cell is None else float(cell)
                except (ValueError, TypeError, OverflowError):
                    field = f"bars[{row + skipped}].{name}"
                    raise InputError(field, f"must be a number, not {brief(cell)}") from None
        return values


def _needed(spec: FeatureSpec, of: str | None) -> set[str]:
    """The fields that the features read, of those that the training data had."""
    if spec.fields is None:  # a mean of exactly 0 shows that the bars lacked what a feature reads
        read = zip(spec.declared, spec.mean, strict=False)
        return {"close"} | {field for feature, mean in read if mean for field in feature.inputs}
    inputs = {field for feature in spec.declared if feature.of == of for field in feature.inputs}
    if inputs & {"open", "high", "low"}:  # each may stand in for another, or widen it
        inputs |= set(PRICES)
    return {"close"} | (inputs & set(spec.context[of].fields if of else spec.fields))


def _had(spec: FeatureSpec) -> set[str]:
    if spec.fields is not None:
        return set(spec.fields)
    read = zip(spec.declared, spec.mean, strict=False)
    lacked = {field for feature, mean in read if not mean for field in feature.inputs}
    return set(FIELDS) - lacked - ({"open"} if "high" in lacked else set())


def _cells(
    bars: object, names: tuple[str, ...], most: int
) -> tuple[list[Any], tuple[Any, ...], int]:
    """Each name's last `most` cells, the last bar's flags, and how many bars were left out."""
    if isinstance(bars, list | tuple) and bars:
        recent = bars[-most:]
        try:
            cells = _transposed(recent, names)
            _one_symbol(bars[0].get("symbol"), bars[-1].get("symbol"))
        except AttributeError:
            raise InputError("bars", "each bar must be an object of names and values") from None
        flags = tuple(bars[-1].get(name, usual) for name, usual in FLAG_DEFAULTS.items())
        return cells, flags, len(bars) - len(recent)
    if isinstance(bars, list | tuple):
        return [[] for _ in names], (), 0
    columns = _columns(bars, (*names, *FLAG_DEFAULTS, "symbol"))
    if "timestamp" not in columns:
        raise InputError("bars.timestamp", "is missing; give a list of bars, or named columns")
    count = len(columns["timestamp"])
    for name, column in columns.items():
        if len(column) != count:
            raise InputError(f"bars.{name}", f"has {len(column)} values for {count} timestamps")
    if count and "symbol" in columns:
        _one_symbol(columns["symbol"][0], columns["symbol"][-1])
    absent = [None] * min(count, most)
    cells = [columns.get(name, absent)[-most:] for name in names]
    flags = tuple(
        columns[name][-1] if count and name in columns else usual
        for name, usual in FLAG_DEFAULTS.items()
    )
    return cells, flags, count - len(absent)


def _transposed(bars: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
    with suppress(KeyError, TypeError):  # three times as fast, if every bar has every name
        return list(zip(*map(itemgetter(*names), bars), strict=True))
    return [[bar.get(name) for bar in bars] for name in names]


def _columns(bars: object, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(bars, pd.DataFrame | Mapping):
        raise InputError("bars", f"must be a list of bars, or named columns, not {brief(bars)}")
    columns = {name: bars[name] for name in names if name in bars}
    if isinstance(bars, pd.DataFrame) and isinstance(bars.index, pd.DatetimeIndex):
        columns.setdefault("timestamp", bars.index)
    if isinstance(columns.get("symbol"), str):
        del columns["symbol"]
    for name, column in columns.items():
        if isinstance(column, pd.Series | pd.Index):
            columns[name] = column.array if name in ("timestamp", "symbol") else column.to_numpy()
        elif not isinstance(column, list | tuple) and getattr(column, "ndim", 0) != 1:
            raise InputError(f"bars.{name}", "must be one list, with a value for each bar")
    return columns


def _one_symbol(first: object, last: object) -> None:
    if first is not last and first != last:
        raise InputError(
            "bars.symbol", f"has both {brief(first)} and {brief(last)}; give one symbol's bars"
        )


def _microseconds(stamp: Any, timezone: str) -> int:
    if isinstance(stamp, str | np.datetime64) or type(stamp) is date:
        stamp = datetime.fromisoformat(str(stamp).strip().upper().replace(" UTC", "Z"))
    if isinstance(stamp, datetime):
        aware = stamp if stamp.tzinfo else stamp.replace(tzinfo=ZoneInfo(timezone))
        time = (aware - EPOCH) // MICROSECOND
    elif stamp < 1e8:  # such as 20240131, or a row number
        raise ValueError
    else:  # seconds, milliseconds, microseconds or nanoseconds
        thousands = sum(bool(stamp >= limit) for limit in (1e11, 1e14, 1e17))
        time = int(stamp) // 1000 if thousands == 3 else round(stamp * 1000 ** (2 - thousands))
    if not EARLIEST <= time <= LATEST:
        raise ValueError
    return time


_from_text = lru_cache(8 * MAX_BARS)(_microseconds)  # symbols and requests repeat the same times


@lru_cache(16)  # the names of a book send the same ones
def _from_texts(stamps: tuple[str, ...], timezone: str) -> np.ndarray:
    if any(type(stamp) is not str or len(stamp) >= 50 for stamp in stamps):
        raise TypeError
    return np.array([_from_text(stamp, timezone) for stamp in stamps], np.int64)


@compiled
def _check(
    time: np.ndarray,
    values: np.ndarray,
    optional: np.ndarray,
    lookback: int,
    any_sign: bool,
    tolerant: bool,
    flatten_if_outside: bool,
    flatten: bool,
) -> tuple[int, int, int]:
    """Complete `values` in place. Returns the first fault, with its column and row."""
    count = len(time)
    for t in range(1, count):
        if time[t] <= time[t - 1]:
            return UNORDERED, 0, t
    opens, high, low, close = values[OPEN], values[HIGH], values[LOW], values[CLOSE]
    for column in (CLOSE, OPEN, HIGH, LOW, VOLUME):
        absent = optional[column] and np.isnan(values[column]).all()
        for t in range(count):
            if absent:
                ends = opens[t], close[t]
                values[column, t] = (close[t], max(ends), min(ends), close[t], 0.0)[column]
            value = abs(values[column, t]) if any_sign else values[column, t]
            may_be_zero = any_sign or column == VOLUME
            if not (PRICE_RANGE[0] < value < PRICE_RANGE[1] or (may_be_zero and value == 0)):
                return UNUSABLE, column, t
    for column in range(VOLUME + 1, len(values)):
        for t in range(max(count - lookback, 0), count):  # earlier, an indicator may be warming up
            if not abs(values[column, t]) < PRICE_RANGE[1]:
                return UNUSABLE, column, t
    for t in range(0 if any_sign else count):
        for column in (CLOSE, OPEN):
            if not low[t] * (1 - ROUNDING) <= values[column, t] <= high[t] * (1 + ROUNDING):
                if not tolerant:
                    return OUTSIDE, column, t
                flatten |= flatten_if_outside
        high[t], low[t] = max(high[t], opens[t], close[t]), min(low[t], opens[t], close[t])
    if flatten or any_sign:
        for t in range(count):
            opens[t] = high[t] = low[t] = close[t]
    return SOUND, 0, 0


def _problem(fault: int, column: int, times: np.ndarray, bar: np.ndarray) -> str:
    if fault == UNORDERED:
        relation = "repeats" if times[0] == times[1] else "is earlier than"
        return f"{iso_time(times[1])} {relation} the time before it; send bars once, oldest first"
    if fault == OUTSIDE:
        return (
            f"{bar[column]:.10g} is outside its bar, low {bar[LOW]:.10g} to high {bar[HIGH]:.10g}"
        )
    wanted = "positive" if column < VOLUME else "0 or more" if column == VOLUME else "a number"
    found = "is missing or NaN" if np.isnan(bar[column]) else f"is {bar[column]:.10g}"
    return f"{found}; it must be {wanted}, and under {PRICE_RANGE[1]:g} in size"
