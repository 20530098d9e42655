"""The `data` section of an experiment."""

import codecs
import glob
import os
import re
import zoneinfo
from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from rllib_masked_trading.data.features.registry import FeatureName
from rllib_masked_trading.settings import Section

MAX_WINDOW = 1024
MAX_COLUMNS = 256

_LOGIN = r"(?<=://)[^/@]*:[^@]*@(?:[^/?]*@)?"
_CREDENTIALS = _LOGIN + r"|(?<=[?&])\w*(key|token|sig|secret|password)\w*=[^&]*&?"

Role = Literal["timestamp", "time", "symbol", "open", "high", "low", "close", "adj_close", "volume"]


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
        raise ValueError(f"{value} is neither a share under 1 (0.15) nor a date (2024-01-31)")
    return share


Names = Annotated[list[str], BeforeValidator(_listed)]
Moment = Annotated[datetime | None, BeforeValidator(_moment)]
Cut = Annotated[float | datetime, BeforeValidator(_share_or_moment)]


class SplitSettings(Section):
    """Training comes first, then validation, then test. Every symbol is cut at the same times."""

    validation: Cut = 0.15
    """The period that picks the best checkpoint: a share of the time span, or its start date."""
    test: Cut = 0.15
    """The period that is only reported on: a share of the time span, or its start date."""

    @model_validator(mode="after")
    def _leave_a_training_period(self) -> Self:
        if sum(cut for cut in (self.validation, self.test) if isinstance(cut, float)) >= 1:
            raise ValueError("validation and test leave nothing to train on; keep the sum under 1")
        return self


class DataSettings(Section):
    """Where the bars are and what the policy sees of them. Keys from `separator` on are needed
    only when a message names them, or when `inspect` shows a wrong guess."""

    source: Any  # str or DataFrame; naming the latter would import pandas with the settings
    """A CSV or Parquet file, a folder, a glob, a URI such as `s3://bucket/bars`, `sample:sp500`,
    `sample:nasdaq`, `synthetic:planted` or `synthetic:random-walk`. From Python, a DataFrame."""
    features: Annotated[list[FeatureName], BeforeValidator(_listed)] = Field(
        default=["returns", "volatility", "range", "volume"]
    )
    """Built-in features. May be empty."""
    columns: Annotated[Names, Field(max_length=MAX_COLUMNS)] | None = None
    """Your own columns, as further features. Each value must be known at its bar's close, or the
    policy sees the future. Unset means none; `synthetic:planted` then supplies `signal`."""
    trusted_columns: Names = Field(default=[])
    """Columns that you vouch for, as known at each bar's close although they predict suspiciously
    well. Until it is listed here, such a column rules out an edge. `target` stands for the levels
    that a policy or a file of targets asks for."""
    window: int = Field(default=8, ge=1, le=MAX_WINDOW)
    """Bars of features in one observation."""
    split: SplitSettings = SplitSettings()
    """The validation and test periods."""
    symbols: Annotated[Names, Field(min_length=1)] | None = None
    """Keep only these symbols."""
    start: Moment = None
    """Keep only bars at or after this time."""
    end: Moment = None
    """Keep only bars before this time."""

    separator: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between fields; write `tab` for a tab. Unset, it is found from the file."""
    encoding: str = "utf-8"
    """The encoding of a text file, such as `utf-16` or `cp1252`."""
    skip_rows: int | None = Field(default=None, ge=0, le=1000)
    """Lines above the header (or above the first bar, without one). Unset, they are found."""
    header: Names | None = None
    """The names of the columns, in order, for a file that has no header."""
    roles: dict[Role, str | None] = Field(default={})
    """Which column holds what, such as `{close: Last, timestamp: Day}`. `time` is a separate
    column for the time of day. `null` ignores a column that was recognised."""
    symbol: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The symbol of files without a symbol column. Unset, it comes from each file's name."""
    decimal: Literal[".", ",", None] = None
    """The decimal mark; write `point` or `comma` on a command line."""
    date_order: Literal["day-first", "month-first", "year-first", None] = None
    """How to read a date such as 01/02/2024."""
    time_format: str | None = None
    """A `strptime` format for the times, or the unit of numeric ones: `s`, `ms`, `us`, `ns`
    since 1970, or `excel` for a spreadsheet's day numbers."""
    timezone: str = "UTC"
    """The zone of times that carry none, such as `America/New_York`."""
    adjust: bool = True
    """Scale prices by `Adj Close / Close` when the source has an adjusted close."""
    duplicates: Literal["error", "first", "last"] = "error"
    """Which to keep of rows that share a symbol and a time but differ."""
    bad_prices: Literal["error", "drop"] = "error"
    """What to do with a bar that has a zero, negative or partly missing price."""
    outside_range: Literal["error", "widen", "close-only", "drop"] = "error"
    """What to do when an open or close lies outside low..high: stretch the bar to hold it, use
    nothing but the closes of that symbol, or drop the bar."""
    column_gaps: Literal["error", "fill", "drop"] = "error"
    """What to do with an empty cell in one of `columns`: carry the last value forward, or drop
    the bar."""

    @field_validator("source")
    @classmethod
    def _text_or_frame(cls, value: object) -> object:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not (value.strip() if isinstance(value, str) else hasattr(value, "iloc")):
            raise ValueError(f"give a path, a URI or sample:sp500, not {value!r:.80}")
        return value

    @field_serializer("source", when_used="json")
    def _name_of_source(self, value: object) -> str:
        return value if isinstance(value, str) else self.source_name

    @field_validator("separator", "decimal", mode="before")
    @classmethod
    def _named_character(cls, value: object) -> object:
        names = {"tab": "\t", "\\t": "\t", "space": " ", "point": ".", "comma": ","}
        return names.get(value, value) if isinstance(value, str) else value

    @field_validator("separator")
    @classmethod
    def _usable_separator(cls, value: str | None) -> str | None:
        if value and (value in '"\r\n\0' or not value.isascii()):
            raise ValueError(f"{value!r} cannot separate fields")
        return value

    @field_validator("roles", mode="before")
    @classmethod
    def _names_are_text(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        return {role: str(name) if type(name) is int else name for role, name in value.items()}

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            "".encode(value)
        except LookupError:
            raise ValueError(f"unknown encoding {value!r}; try utf-16 or cp1252") from None
        return codecs.lookup(value).name

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, value: str) -> str:
        try:
            return value if value == "UTC" else zoneinfo.ZoneInfo(value).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"unknown zone {value!r}; use one like America/New_York") from None

    @property
    def source_name(self) -> str:
        """The source as messages name it."""
        return without_secrets(self.source) if isinstance(self.source, str) else "DataFrame"

    @property
    def feature_columns(self) -> list[str]:
        """`columns`, with the default filled in."""
        if self.columns is not None:
            return self.columns
        return ["signal"] if self.source_name.startswith("synthetic:planted") else []

    def shareable(self) -> dict[str, Any]:
        """These settings as JSON, less any credentials in the URI. Its other options stay."""
        values = self.model_dump(mode="json")
        return values | {"source": re.sub(_CREDENTIALS, "", values["source"])}

    def microseconds(self, moment: datetime) -> int:
        """A time from these settings, as `Bars.time` counts it."""
        aware = moment if moment.tzinfo else moment.replace(tzinfo=zoneinfo.ZoneInfo(self.timezone))
        return round(aware.timestamp() * 1e6)

    def relative_to(self, folder: Path) -> Self:
        """These settings with a local `source` made absolute, counting from `folder`."""
        if not is_local(self.source):
            return self
        source = os.path.expanduser(self.source)
        path = os.path.abspath(folder / source)
        if glob.has_magic(source) and not os.path.exists(path):
            path = os.path.normpath(os.path.join(glob.escape(os.path.abspath(folder)), source))
        return self.model_copy(update={"source": path})


def is_local(source: object) -> bool:
    """Whether `source` is a path or glob on this machine."""
    return (
        isinstance(source, str)
        and "://" not in source
        and not source.startswith(("sample:", "synthetic:"))
    )


def without_secrets(source: str) -> str:
    """A URI without its user, password and options."""
    return re.sub(_LOGIN + r"|\?.*", "", source) if "://" in source else source
