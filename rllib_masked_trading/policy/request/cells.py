"""A caller's bars, as a table, a list or columns: their cells, and those as times and numbers."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache
from operator import itemgetter
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import EPOCH, FLAG_DEFAULTS
from rllib_masked_trading.data.reading.times.parsing import EARLIEST, LATEST
from rllib_masked_trading.policy.request.bar_checks import CLOSE
from rllib_masked_trading.policy.request.inputs import InputError, brief

MICROSECOND = timedelta(microseconds=1)
KEPT_TIMES = 16_000
LISTS = (list, tuple)


def read_cells(
    bars: object, names: tuple[str, ...], most: int
) -> tuple[list[Any], tuple[Any, ...], int]:
    """Each name's last `most` cells, the last bar's flags, and how many bars were left out."""
    if isinstance(bars, LISTS) and bars:
        recent = bars[-most:]
        try:
            cells = _transposed(recent, names)
            _one_symbol(bars[0].get("symbol"), bars[-1].get("symbol"))
        except AttributeError:
            raise InputError("bars", "each bar must be an object of names and values") from None
        flags = tuple(map(bars[-1].get, FLAG_DEFAULTS, FLAG_DEFAULTS.values()))
        return cells, flags, len(bars) - len(recent)
    if isinstance(bars, LISTS):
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
    cells = [columns.get(name, absent) for name in names]
    if count > most:
        cells = [column[-most:] for column in cells]
    flags = tuple(
        columns[name][-1] if count and name in columns else usual
        for name, usual in FLAG_DEFAULTS.items()
    )
    return cells, flags, count - len(absent)


def _transposed(bars: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
    try:  # three times as fast, if every bar has every name
        return list(zip(*map(itemgetter(*names), bars), strict=True))
    except (KeyError, TypeError):
        return [[bar.get(name) for bar in bars] for name in names]


def _columns(bars: object, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(bars, (Mapping, pd.DataFrame)):
        raise InputError("bars", f"must be a list of bars, or named columns, not {brief(bars)}")
    present = bars.keys()
    columns = {name: bars[name] for name in names if name in present}
    if isinstance(bars, pd.DataFrame) and isinstance(bars.index, pd.DatetimeIndex):
        columns.setdefault("timestamp", bars.index)
    if isinstance(columns.get("symbol"), str):
        del columns["symbol"]
    for name, column in columns.items():
        if isinstance(column, LISTS):
            continue
        if isinstance(column, (pd.Series, pd.Index)):
            columns[name] = column.array if name in ("timestamp", "symbol") else column.to_numpy()
        elif getattr(column, "ndim", 0) != 1:
            raise InputError(f"bars.{name}", "must be one list, with a value for each bar")
    return columns


def _one_symbol(first: object, last: object) -> None:
    if first is not last and first != last:
        raise InputError(
            "bars.symbol", f"has both {brief(first)} and {brief(last)}; give one symbol's bars"
        )


def read_numbers(cells: list[Any], names: Sequence[str], skipped: int) -> np.ndarray:
    """NaN stands for what is missing. Numbers may be text, as exchanges send them."""
    try:
        values = np.array(cells, np.float64)
        if values.ndim == 2 and bool not in map(type, cells[CLOSE]):
            return values
    except (ValueError, TypeError, OverflowError):
        pass
    values = np.full((len(cells), len(cells[0])), np.nan)
    for column, name in enumerate(names):
        for row, cell in enumerate(cells[column]):
            try:
                if column == CLOSE and isinstance(cell, bool):
                    raise TypeError
                values[column, row] = np.nan if cell is None else float(cell)
            except (ValueError, TypeError, OverflowError):
                field = f"bars[{row + skipped}].{name}"
                raise InputError(field, f"must be a number, not {brief(cell)}") from None
    return values


def read_times(stamps: Any, timezone: str, skipped: int = 0) -> np.ndarray:
    """Microseconds since 1970. `timezone` is that of stamps that carry none."""
    if isinstance(stamps, pd.arrays.DatetimeArray) and (stamps.tz or timezone == "UTC"):
        whole = (stamps if stamps.unit == "us" else stamps.as_unit("us")).asi8.copy()
        if whole.min() >= EARLIEST and whole.max() <= LATEST:
            return whole
    try:
        return _from_texts(tuple(stamps), timezone).copy()
    except (ValueError, TypeError, OverflowError):  # they are no texts, or the loop says where
        time: list[int] = []
    for stamp in stamps:
        try:
            time.append(_microseconds(stamp, timezone))
        except (ValueError, TypeError, OverflowError):
            problem = "is missing" if stamp is None else f"{brief(stamp)} is not a time"
            raise InputError(
                f"bars[{len(time) + skipped}].timestamp",
                f"{problem}; write it like 2024-01-31T14:30:00Z, or as seconds since 1970",
            ) from None
    return np.array(time, np.int64)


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


class _Times(dict[object, int]):
    """Of texts, which symbols and requests repeat. Other stamps can be equal and yet differ, as
    those of the hour that comes twice do."""

    def __init__(self, timezone: str) -> None:
        self._timezone = timezone

    def __missing__(self, stamp: object) -> int:
        if type(stamp) is not str or len(stamp) >= 50:
            raise TypeError
        if len(self) >= KEPT_TIMES:
            self.clear()
        self[stamp] = time = _microseconds(stamp, self._timezone)
        return time


_known_times = lru_cache(8)(_Times)


@lru_cache(16)  # the names of a book send the same ones
def _from_texts(stamps: tuple[object, ...], timezone: str) -> np.ndarray:
    return np.fromiter(map(_known_times(timezone).__getitem__, stamps), np.int64, len(stamps))
