"""The kinds of value in the `data` section, and how each is read from YAML or a command line."""

import codecs
import os
import re
import zoneinfo
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

JUMP_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def _listed(value: object) -> object:
    """`--set data.columns=rsi` means a list of one, and YAML reads the ticker 7203 as a number."""
    items = [value] if isinstance(value, str | int) else value
    if not isinstance(items, list | tuple):
        return value
    names = [str(item) if type(item) is int else item for item in items]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is listed twice")
    return names


def _moment(value: object) -> object:
    if isinstance(value, date | None):
        return value
    try:
        return datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a date written like 2024-01-31") from None


def _share_or_moment(value: object) -> object:
    try:
        share = float(str(value))
    except ValueError:
        return _moment(value or "")
    if not 0 <= share < 1:
        raise ValueError(f"{value} is neither a fraction under 1 (0.15) nor a date (2024-01-31)")
    return share


def _jumps(value: object) -> object:
    if not isinstance(value, Mapping):
        if value not in ("adjust", "real", None):
            raise ValueError(f"write adjust or real, not {value!r:.60}")
        return value
    for key, answer in value.items():
        day = str(key).rpartition(" ")[2]
        dated = JUMP_DAY.fullmatch(day) and _moment(day)
        ratio = dated and type(answer) in (int, float) and 1e-9 < answer < 1e9
        if not (ratio or answer in ("adjust", "real")):
            raise ValueError(
                f"{key} is {answer!r:.60}; write adjust or real, or after a date the new shares "
                "for one old"
            )
    return {str(key): answer for key, answer in value.items()}


def _source(value: object) -> object:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (value.strip() if isinstance(value, str) else hasattr(value, "iloc")):
        raise ValueError(f"give a path, a URI or sample:sp500, not {value!r:.80}")
    return value


def _character(value: object) -> object:
    names = {"tab": "\t", "\\t": "\t", "space": " ", "point": ".", "comma": ","}
    return names.get(value, value) if isinstance(value, str) else value


def _separator(value: str | None) -> str | None:
    if value and (value in '"\r\n\0' or not value.isascii()):
        raise ValueError(f"{value!r} cannot separate fields")
    return value


def _names_as_text(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {str(key): str(name) if type(name) is int else name for key, name in value.items()}


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError(f"unknown encoding {value!r}; try utf-16 or cp1252") from None
    return codecs.lookup(value).name


def _zone(value: str) -> str:
    try:
        return value if value == "UTC" else zoneinfo.ZoneInfo(value).key
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown zone {value!r}; use one like America/New_York") from None


BY_NAME, AS_TEXT = BeforeValidator(_character), BeforeValidator(_names_as_text)

Source = Annotated[Any, AfterValidator(_source)]  # naming DataFrame would import pandas
Names = Annotated[list[str], BeforeValidator(_listed)]
Moment = Annotated[datetime | None, BeforeValidator(_moment)]
Cut = Annotated[float | datetime, BeforeValidator(_share_or_moment)]
Jumps = Annotated[str | dict[str, str | float] | None, BeforeValidator(_jumps)]
Separator = Annotated[
    str | None, Field(min_length=1, max_length=1), BY_NAME, AfterValidator(_separator)
]
Encoding = Annotated[str, AfterValidator(_encoding)]
Zone = Annotated[str, AfterValidator(_zone)]
