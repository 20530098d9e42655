"""Requests that a policy accepts, for its OpenAPI page and for warming a replica."""

from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.calendars import OTHERS
from rllib_masked_trading.data.clock import Interval, wall_clock
from rllib_masked_trading.data.features.series import Calendar
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.serve.settings import ACT, BATCH, BOOK

END = 1_704_067_200_000_000  # 2024-01-01
BAR = {"open": 100.0, "high": 101.0, "low": 99.0, "close": 100.0, "volume": 1e6}


def example_bodies(policy: Policy) -> dict[str, dict[str, Any]]:
    """By route. Of one symbol, or of two if separate accounts have a feature that is a rank."""
    spec, data = policy.manifest.features, policy.manifest.data
    if not (spec and data):
        return {}
    times = _times(policy.lookback, data.interval, spec.calendar)
    request: dict[str, Any] = {"bars": _rows(times, policy.columns)}
    for name, context in spec.context.items():
        timing, columns = context.timing, policy.observer.context_readers[name].columns
        count = context.lookback + (END - times[-spec.window] + timing.wait) // timing.step
        rows = _rows(_times(count, timing.step, context.calendar), columns)
        request.setdefault("context", {})[name] = rows
        request.setdefault("complete_context", []).append(name)
    calendar = policy.observer.reader.calendar
    named = [] if isinstance(calendar, str | None) or OTHERS in calendar else sorted(calendar)
    if book := policy.manifest.book:
        symbol = min(book.groups or named or ["ABC"])
        bars = [bar | {"sector": "Example"} for bar in request["bars"]]
        return {BOOK: request | {"bars": {symbol: bars}, "universe": [symbol]}}
    if policy.observer.ranks:
        symbols = named or ["EXAMPLE-1", "EXAMPLE-2"]
        return {BATCH: {"requests": [{"symbol": symbol, **request} for symbol in symbols]}}
    request = {"symbol": min(named or ["ABC"]), **request}
    return {BATCH: {"requests": [request]}, ACT: request}


def _rows(times: np.ndarray, columns: list[str]) -> list[dict[str, Any]]:
    bar = dict.fromkeys(columns, 1.0) | BAR
    return [bar | {"timestamp": iso_time(time)} for time in times]


def _times(count: int, step: int, calendar: Calendar | None) -> np.ndarray:
    """Up to END, with no more in a slower bar than the policy's own market had."""
    limits = {Interval.read(k): v for k, v in calendar.most_rows.items()} if calendar else {}
    sparsest = max((each.length // (step * most) + 1 for each, most in limits.items()), default=1)
    times = END - step * np.arange(2 * count * sparsest)  # newest first
    for interval in sorted(limits):
        assert calendar
        numbers = -interval.number(wall_clock(times, calendar.timezone))
        times = times[np.arange(len(times)) - np.searchsorted(numbers, numbers) < limits[interval]]
    return times[:count][::-1]
