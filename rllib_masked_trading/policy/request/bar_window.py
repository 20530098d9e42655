"""A caller's latest bars as checked arrays: what a policy needs of them, and their reading."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress
from operator import is_
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import (
    ADJUSTED,
    CONTRACT,
    DAY,
    FLAG_DEFAULTS,
    FX_RATE,
    MEMBERSHIP,
    PRICE_FLAGS,
    PRICES,
    TRADED,
    Bars,
    Futures,
)
from rllib_masked_trading.data.calendars import MarketCalendar, Setting, calendars_of
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.futures import continuous
from rllib_masked_trading.data.reading.cleaning import costs
from rllib_masked_trading.data.sessions import sessions_around
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.market.kernel.terms import make_terms
from rllib_masked_trading.market.rates import THINNESS, make_rates
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.policy.request import bar_checks
from rllib_masked_trading.policy.request.bar_checks import CLOSE, FIELDS, VOLUME, check_bars
from rllib_masked_trading.policy.request.cells import read_cells, read_numbers, read_times
from rllib_masked_trading.policy.request.extras import NUMBERS, Extras
from rllib_masked_trading.policy.request.inputs import (
    InputError,
    TooFewBarsError,
    blaming,
    check_flag,
)
from rllib_masked_trading.policy.request.interval import Intervals
from rllib_masked_trading.policy.saved.manifest import Manifest

MAX_BARS = 2000  # in a request, unless twice the lookback is more
READING = ("timezone", "outside_range", "calendar")  # the data settings that live bars keep to


class Window(NamedTuple):
    time: np.ndarray  # [bars]
    values: np.ndarray  # [FIELDS and then the policy's own columns, bars]
    flags: tuple[float, ...]  # the last bar's, as in FLAG_DEFAULTS; then its THINNESS, for impact
    interval: int  # in microseconds; 0 if the reader knows none
    features: np.ndarray | None = None  # float32 [bars, width], if an `Observer` has added them
    warnings: tuple[str, ...] = ()  # about those
    sent: np.ndarray = np.zeros(0, np.int64)  # the times of all the bars that were read
    calendars: tuple[MarketCalendar, ...] = ()  # its own, if the policy has any
    is_future: bool = False
    contract: str = ""  # the last bar's, as is the rate
    earlier_contract: str = ""  # of the bar before
    fx_rate: float = 1.0

    @property
    def close(self) -> float:
        """The last bar's, as it was sent."""
        return float(self.values[CLOSE, -1])

    def last(self, count: int) -> "Window":
        """Its latest bars, and at least one."""
        if len(self.time) <= count:
            return self
        start = -max(count, 1)
        return Window(self.time[start:], self.values[:, start:], *self[2:])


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
    traded: bool = False  # the prices are as traded, and an adjusted close comes with them
    per_share: bool = False  # they are adjusted, and costs or limits count the traded shares
    calendar: Setting = None  # as `data.calendar`
    extras: Extras | None = None

    @classmethod
    def of_account(
        cls, account: AccountSettings, rules: RuleSettings, futures_columns: Any, **rest: Any
    ) -> Self:
        """One that also reads whatever the account's costs, limits and contracts need."""
        priced = any(account.uses(name) for name in ("spread", "fee_per_share", "impact"))
        per_share = any((priced, account.spread_column, rules.max_volume_share))
        return cls(
            costs=tuple(account.columns.items()),
            traded=account.traded_prices,
            per_share=per_share and not account.traded_prices,
            extras=Extras.of(account, futures_columns),
            **rest,
        )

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
        return cls.of_account(
            account,
            manifest.rules,
            data.futures_columns,
            lookback=spec.lookback,
            timezone=reading.timezone,
            needed=tuple(name for name in FIELDS if name in needed),
            own=tuple(dict.fromkeys([*spec.columns, *members, *account.columns.values()])),
            outside_range=reading.outside_range,
            intervals=Intervals(data.known_spacings, manifest.rules.need_clock),
            most=max(MAX_BARS, 2 * spec.lookback),
            keeps_all=bool(spec.universe),
            takes_short=bool(spec.universe),
            impact_bars=account.impact_bars * account.uses("impact"),
            calendar=reading.calendar,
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
        names = ("timestamp", *self.needed, *self.own, *[ADJUSTED] * self.traded)
        return list(dict.fromkeys((*names, *(self.extras.always_needed if self.extras else ()))))

    @property
    def optional_columns(self) -> list[str]:
        names = [name for name in self._names if name not in NUMBERS or name in self.own]
        names += [*(self.extras.ever_needed if self.extras else ()), *FLAG_DEFAULTS]
        return [name for name in names if name not in self.columns]

    @cached_property
    def fewest(self) -> int:
        """The bars that the features need, and the estimate of impact."""
        return max(self.lookback, self.impact_bars + 1)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        last = *[ADJUSTED] * self.traded, *[TRADED] * self.per_share
        return (*FIELDS, *self.own, *(NUMBERS if self.extras else ()), *last)

    @cached_property
    def _headings(self) -> tuple[str, ...]:
        return "timestamp", *self._names, *[CONTRACT] * bool(self.extras)

    @cached_property
    def _extra_rows(self) -> slice:
        return slice(len(FIELDS) + len(self.own), len(FIELDS) + len(self.own) + len(NUMBERS))

    @cached_property
    def _optional(self) -> np.ndarray:
        return np.array([name not in self.needed for name in FIELDS])

    @cached_property
    def _unit_impact(self) -> tuple[AccountSettings, np.ndarray]:
        """The settings and terms whose rate of impact is the THINNESS itself."""
        account = AccountSettings(impact=1, impact_bars=self.impact_bars, traded_prices=self.traded)
        return account, make_terms(account, RuleSettings(), 1.0)

    def read(self, bars: object, symbol: str | None = None, interval: int | None = None) -> Window:
        """`bars` is a DataFrame, a list of bars or a mapping of columns, oldest first."""
        (stamps, *cells), flags, skipped = read_cells(bars, self._headings, self.most)
        contracts = cells.pop() if self.extras else ()
        if len(stamps) < self.fewest and not self.takes_short:
            raise self.too_short(len(stamps))
        if not len(stamps):
            return Window(np.zeros(0, np.int64), np.zeros((len(self._names), 0)), flags, 0)
        time = read_times(stamps, self.timezone, skipped)
        values = read_numbers(cells, self._names, skipped)
        extra: tuple[Any, ...] = ()
        if self.extras:
            self.extras.complete(symbol, values[self._extra_rows], values[CLOSE], skipped)
            named = self.extras.contracts(symbol, contracts, len(time) + skipped - 1)
            extra = self.extras.is_future(symbol), *named, float(values[self._extra_rows][1, -1])
            if extra[0] and (self.traded or self.per_share):  # its prices are as traded
                values[-1] = values[CLOSE]
        if self.per_share:
            np.copyto(values[-1], values[CLOSE], where=np.isnan(values[-1]))
        lacking = list(map(math.isnan, values[:CLOSE, -1].tolist()))
        self._check(time, values, skipped)
        own_interval = self.intervals.of(time, symbol, interval) if self.intervals else 0
        time, calendars = self._by_calendar(time, symbol, own_interval or interval or DAY)
        if self.outside_range == "close-only" and np.ptp(values[:VOLUME, -1]) == 0:
            lacking = [True] * len(lacking)
        flags = _read_flags(flags, lacking, len(time) + skipped - 1)
        window = Window(time, values, flags, own_interval, None, (), time, calendars, *extra)
        if window.is_future:
            with blaming(f"bars.{ADJUSTED}"):
                self.join([window])
        if self.impact_bars:
            recent = self.join([window.last(self.impact_bars + 1)])
            thinness = make_rates(recent, *self._unit_impact)["impact"][-1]
            window = window._replace(flags=(*flags, thinness))
        return window if self.keeps_all else window.last(self.lookback)

    def _check(self, time: np.ndarray, values: np.ndarray, skipped: int) -> None:
        """It fills in the prices that the bars do without. `skipped` bars came before these."""
        lookback = len(time) if MEMBERSHIP in self.own else self.lookback
        closes_only = self.outside_range == "close-only"
        tolerant = closes_only or self.outside_range == "widen"
        flatten = closes_only and "high" not in self.needed
        fault, column, row = check_bars(
            time, values, self._optional, lookback, self.any_sign, tolerant, closes_only, flatten
        )
        if fault != bar_checks.SOUND:
            name = "timestamp" if fault == bar_checks.UNORDERED else self._names[column]
            problem = bar_checks.describe(fault, column, time[row - 1 : row + 1], values[:, row])
            raise InputError(f"bars[{row + skipped}].{name}", problem)
        both = self.traded or self.per_share
        if both and not (usable := (values[-1] > 0) & np.isfinite(values[-1])).all():
            why = ", since the policy has account.traded_prices" * self.traded
            field = f"bars[{usable.argmin() + skipped}].{self._names[-1]}"
            raise InputError(field, f"must be a positive number{why}")
        for setting, name in self.costs:
            own, close = values[self._names.index(name)], values[-1 if self.per_share else CLOSE]
            if (wrong := costs.out_of_range(setting, own, close)).any():
                problem = costs.describe(setting, own[wrong.argmax()])
                raise InputError(f"bars[{wrong.argmax() + skipped}].{name}", problem)

    def _by_calendar(
        self, time: np.ndarray, symbol: str | None, interval: int
    ) -> tuple[np.ndarray, tuple[MarketCalendar, ...]]:
        if not self.calendar:
            return time, ()
        with blaming("symbol", "the policy's {}"):
            (own,) = calendars_of(self.calendar, self.timezone, [symbol])
        with blaming("bars.timestamp"):
            sessions_around(own.name, time)
        return own.stamps(time, interval), (own,)

    def too_short(self, count: int) -> InputError:
        return TooFewBarsError(
            "bars", f"the policy needs the last {self.fewest} bars, and got {count}"
        )

    def join(self, windows: Sequence[Window], as_one: str | None = None) -> Bars:
        """Each window as a symbol of its own, or all `as_one` of that name. Every row has the flags
        and the contract of its window's last bar."""
        values = np.concatenate([window.values for window in windows], axis=1)
        lengths = [len(window.time) for window in windows]
        symbols = windows if as_one is None else windows[-1:]
        flags = np.array([window.flags for window in windows], float).T.repeat(lengths, 1)
        columns = _by_name((*FLAG_DEFAULTS, THINNESS)[: len(flags)], flags)
        bars = Bars(
            symbols=(as_one or "",) * len(symbols),
            offsets=np.array([0, *accumulate(lengths if as_one is None else [sum(lengths)])]),
            time=np.concatenate([window.time for window in windows]),
            columns=columns | _by_name(self.own, values[len(FIELDS) :]),
            calendars=tuple(own for window in symbols for own in window.calendars),
            **_by_name(FIELDS, values),
        )
        if self.per_share and (values[-1] != bars.close).any():
            traded = {name: getattr(bars, name) / bars.close * values[-1] for name in PRICES}
            bars = replace(bars, traded=traded | {ADJUSTED: bars.close})
        elif self.traded:
            bars = bars.adjusted(values[-1])
        return _with_extras(bars, windows, *values[self._extra_rows]) if self.extras else bars


def _by_name(names: Sequence[str], rows: np.ndarray) -> dict[str, Any]:
    return dict(zip(names, rows, strict=False))


def _with_extras(
    bars: Bars, windows: Sequence[Window], adjusted: np.ndarray, rates: np.ndarray
) -> Bars:
    bars = replace(bars, costs={FX_RATE: rates})
    are_futures = np.array([window.is_future for window in windows[: len(bars.symbols)]])
    if not are_futures.any():
        return bars
    names = tuple(dict.fromkeys(("", *(window.contract for window in windows))))
    each = [names.index(window.contract) for window in windows]
    contract = np.repeat(each, [len(window.time) for window in windows])
    return continuous(replace(bars, futures=Futures(are_futures, adjusted, contract, names)))


def _read_flags(flags: tuple[Any, ...], lacking: list[bool], row: int) -> tuple[float, ...]:
    """Of the last bar. Its open, high and low have stand-ins where they are `lacking`."""
    if not all(map(is_, flags, FLAG_DEFAULTS.values())):
        flags = (*flags[:-1], 0 if pd.isna(flags[-1]) is True else flags[-1])  # must_exit is sparse
        for name, flag in zip(FLAG_DEFAULTS, flags, strict=True):
            check_flag(f"bars[{row}].{name}", flag)
    if not any(lacking):
        return flags
    off = set(compress(PRICE_FLAGS, lacking))
    return tuple(f * (name not in off) for name, f in zip(FLAG_DEFAULTS, flags, strict=True))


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
