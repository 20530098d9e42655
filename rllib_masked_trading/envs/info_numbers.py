"""The numbers in an episode's last `info`, such as a makespan."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

MAX_NUMBERS = 100  # of one info; any later ones are left out
Totals = dict[str, tuple[float, int]]  # by name: the sum, and how many episodes gave it


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """Each finite number or flag. Those of a nested dict are named `outer.inner`."""
    return dict(itertools.islice(_numbers(info, ""), MAX_NUMBERS))


def _numbers(info: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.") if prefix.count(".") < 3 else ()
        elif _is_number(value) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def summed(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (value, count) in part.items():
            if name in totals or len(totals) < MAX_NUMBERS:
                before, counted = totals.get(name, (0.0, 0))
                totals[name] = before + value, counted + count
    return totals


def logged_means(totals: Totals) -> dict[str, float]:
    return {f"info/{name}": value / count for name, (value, count) in totals.items() if count}
