"""The values that settings of several sections can take."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

MAX_LEVELS = 101
MAX_LEVERAGE = 100


def _check_positions(positions: tuple[float, ...]) -> tuple[float, ...]:
    if 0 not in positions:
        raise ValueError("0 must be among the levels, so that a position can be closed")
    if len(set(positions)) != len(positions) or not 2 <= len(positions) <= MAX_LEVELS:
        raise ValueError(f"give 2 to {MAX_LEVELS} different levels")
    if max(map(abs, positions)) > MAX_LEVERAGE:
        raise ValueError(f"a level is a multiple of equity, at most {MAX_LEVERAGE} in size")
    return positions


def _check_import_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", path):
        raise ValueError(f"write the function as module:name, not {path!r}")
    return path


Positive = Annotated[float, Field(gt=0)]
Cash = Annotated[float, Field(ge=0, le=1e15)]
Bps = Annotated[float, Field(ge=0, le=1000)]
Rate = Annotated[float, Field(ge=0, le=100)]
Interest = Annotated[float, Field(ge=-0.1, le=1)]
Multiplier = Annotated[float, Field(ge=1e-9, le=1e9)]
Positions = Annotated[tuple[float, ...], AfterValidator(_check_positions)]
Volatility = Annotated[float, Field(gt=0, le=10)]
BarsPerYear = Annotated[float, Field(ge=1, le=1e12)]
Margin = Annotated[float, Field(ge=0, lt=1)]
Currency = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,16}$")]
ImportPath = Annotated[str, AfterValidator(_check_import_path)]
Share = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=0, le=10**9)]
Column = Annotated[str, Field(min_length=1)]
