"""The `data` section of an experiment."""

import zoneinfo
from collections.abc import Collection, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, field_serializer, model_validator

from rllib_masked_trading.credentials import without_secrets
from rllib_masked_trading.data.bars import FLAG_DEFAULTS, MAX_BARS, MEMBERSHIP
from rllib_masked_trading.data.calendars import read_setting
from rllib_masked_trading.data.clock import read_duration
from rllib_masked_trading.data.features.entries import MAX_WINDOW, Entries, read_features
from rllib_masked_trading.data.locations import absolute
from rllib_masked_trading.data.settings import values
from rllib_masked_trading.data.settings.values import Names
from rllib_masked_trading.data.synthetic.markets import SyntheticMarket
from rllib_masked_trading.settings import Flat, Section

MAX_COLUMNS = 256
MAX_CONTEXTS = 32
FIRST_FEATURES = ("returns", "volatility", "range", "volume")
# The keys of `data` that a context may have, to say how it is read.
CONTEXT_LAYOUT = (
    *("source", "symbols", "separator", "encoding", "skip_rows", "header", "roles", "decimal"),
    *("date_order", "time_format", "timezone", "adjust", "duplicates", "bad_prices"),
    *("outside_range", "where", "jumps", "returns", "wide"),
)
_CONTEXT_KEYS = ("delay", "max_age", "stamped", *CONTEXT_LAYOUT)

Price = Literal["open", "high", "low", "close", "adj_close"]
Role = Literal["timestamp", "time", "symbol", Price, "volume", "contract", "id"]


def _context(value: object) -> object:
    given = dict(value) if isinstance(value, Mapping) else {"source": value}
    for key in given:
        if key not in _CONTEXT_KEYS:
            raise ValueError(f"unknown key {key!r}; a context takes {', '.join(_CONTEXT_KEYS)}")
    for key in given.keys() & {"delay", "max_age"}:
        read_duration(given[key])
    if given.get("stamped", "start") not in ("start", "end"):
        raise ValueError(f"stamped is start or end, not {given['stamped']!r:.60}")
    layout = DataSettings.parse({key: given[key] for key in given if key in CONTEXT_LAYOUT})
    return given | layout.model_dump(exclude_unset=True)


def _names_of_sources(series: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        name: entry if isinstance(entry["source"], str) else entry | {"source": "DataFrame"}
        for name, entry in series.items()
    }


Series = Annotated[
    dict[str, Annotated[dict[str, Any], BeforeValidator(_context)]],
    PlainSerializer(_names_of_sources, when_used="json"),
]


class SplitSettings(Section):
    """Training comes first, then validation, then test. Every symbol is cut at the same times."""

    validation: values.Cut = 0.15
    """The period that selects the best checkpoint, as a fraction of the time span or a start
    date."""
    test: values.Cut = 0.15
    """The held-out period that is reported, as a fraction of the time span or a start date."""

    @model_validator(mode="after")
    def _leave_a_training_period(self) -> Self:
        if sum(cut for cut in (self.validation, self.test) if isinstance(cut, float)) >= 1:
            raise ValueError("validation and test leave nothing to train on; keep the sum under 1")
        return self


class DataSettings(Section):
    """Where the bars are and what the policy sees of them. Keys from `separator` on are needed
    only when a message names them, or when `inspect` shows a wrong guess."""

    ADDED: ClassVar[Flat] = {
        "trusted_columns": [],
        "context": {},
        "where": {},
        "stamped": None,
        "exchange_timezone": None,
        "book_columns": False,
        "reader_version": 1,
        "jumps": None,
        "returns": None,
        "wide": None,
        "renames": {},
        "calendar": None,
        "off_calendar": "error",
    }

    source: values.Source
    """A [file](data.md#sources), a folder, a glob, a URI such as `s3://bucket/bars`,
    `sample:sp500`, `sample:nasdaq`, `synthetic:planted`, `synthetic:random-walk`,
    `synthetic:panel`, `synthetic:costly` or `synthetic:futures`. From Python, a DataFrame."""
    features: Entries = Field(default=list(FIRST_FEATURES))
    """The [features](features.md) that the policy observes, each given as a name, a name with
    parameters, or a function. The list may be empty. A book with `max_net` [may get two
    more](book.md#defaults)."""
    context: Series = Field(default={}, max_length=MAX_CONTEXTS)
    """[Other series](features.md#context) that are observed but never traded, such as `{index:
    spx.csv}`."""
    calendar: Annotated[str | dict[str, str] | None, BeforeValidator(read_setting)] = None
    """The exchange's [calendar](calendars.md), such as `XNYS`, or one for each symbol:
    `{SONY: XTKS, default: XNYS}`. It gives each bar its true open and close."""
    exchange_timezone: values.Zone | None = None
    """The time zone in which days begin, for resampled bars and time-of-day features. Default:
    `rules.timezone` if that is not UTC, else `data.timezone`."""
    book_columns: bool = False
    """Read the columns `in_universe` and `sector` if they are present. A `book` turns this on."""
    columns: Annotated[Names, Field(max_length=MAX_COLUMNS)] | None = None
    """Your own columns, used as extra features. Each value must be known at its bar's close, or the
    policy sees the future. Default: none, except for a synthetic market's signals."""
    trusted_columns: Names = Field(default=[])
    """Columns that [the leak test](leaks.md) flags, but that you know were available at each bar's
    close. A flagged column rules out an edge until it is listed here. List `target` for the
    targets, `other_symbols` for what each symbol sees of the others, and a context's name for all
    its features."""
    window: int = Field(default=8, ge=1, le=MAX_WINDOW)
    """The number of bars of features in one observation."""
    split: SplitSettings = SplitSettings()
    """The validation and test periods."""
    symbols: Annotated[Names, Field(min_length=1)] | None = None
    """Keep only these symbols."""
    where: dict[str, Annotated[Names, Field(min_length=1)]] = Field(default={})
    """Keep only rows in which each given column has the given value, or one from a list, such as
    `{publisher_id: 41}`."""
    start: values.Moment = None
    """Keep only bars at or after this time."""
    end: values.Moment = None
    """Keep only bars before this time."""
    cost_columns: dict[str, str] = Field(default={}, exclude=True, repr=False)
    """No setting: a copy of `AccountSettings.columns`, for the reader."""
    least_bars: int = Field(default=0, exclude=True, repr=False)
    """No setting: the bars that the account needs for a decision, whatever the features do."""
    futures: dict[str, bool] | None = Field(default=None, exclude=True, repr=False)
    """No setting: `account.future` by symbol, and under "" for the rest. With no account, the
    reader goes by the bars."""
    fx: dict[str, dict[str, Any]] = Field(default={}, exclude=True, repr=False)
    """No setting: a copy of `account.fx`."""
    currencies: dict[str, str | None] = Field(default={}, exclude=True, repr=False)
    """No setting: `account.currency`, in the form of `futures`."""

    separator: values.Separator = None
    """The character between fields; write `tab` for a tab. Default: detected from the file."""
    encoding: values.Encoding = "utf-8"
    """The encoding of a text file, such as `utf-16` or `cp1252`."""
    skip_rows: int | None = Field(default=None, ge=0, le=MAX_BARS)
    """The number of lines above the header, or above the first bar if there is no header. Default:
    detected from the file."""
    header: Names | None = None
    """The names of the columns, in order, for a file that has no header."""
    roles: Annotated[dict[Role, str | None], values.AS_TEXT] = Field(default={})
    """Which column holds what, such as `{close: Last, timestamp: Day}`. `time` is a separate
    column for the time of day, and `id` stays the same when a ticker is renamed. `null` ignores a
    column that was recognised."""
    wide: bool | None = None
    """Whether each column holds one symbol's closes or returns. Default: detected from the
    header."""
    returns: Literal["percent", "fraction", None] = None
    """Set this if the table holds [returns](data.md#returns) in this unit. They are compounded into
    prices that start at 100."""
    renames: Annotated[dict[str, str | None], values.AS_TEXT] = Field(default={})
    """Tickers that were [renamed](data.md#renamed-tickers), such as `{FB: META}`. Map a ticker to
    `null` if it really was delisted."""
    symbol: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The symbol for files that have no symbol column. Default: taken from each file's name."""
    decimal: Annotated[Literal[".", ",", None], values.BY_NAME] = None
    """The decimal mark; write `point` or `comma` on a command line."""
    date_order: Literal["day-first", "month-first", "year-first", None] = None
    """How to read a date such as 01/02/2024."""
    time_format: str | None = None
    """A `strptime` format for the times, or the unit of numeric ones: `s`, `ms`, `us`, `ns`
    since 1970, or `excel` for a spreadsheet's day numbers."""
    timezone: values.Zone = "UTC"
    """The time zone of timestamps that have none, such as `America/New_York`. Such intraday
    timestamps need it when they are combined with a series that has a zone."""
    stamped: Literal["start", "end", None] = None
    """Whether a timestamp marks the start or the end of its bar. With `end`, each one is moved back
    to the start. Default: [detected from the file](data.md#times), or else `start`."""
    adjust: bool = True
    """Adjust prices for [splits and dividends](data.md#splits-and-dividends), where an adjusted
    close or another column shows them."""
    jumps: values.Jumps = None
    """How to treat a price jump that looks like a split: `adjust` if it is a split, or `real` if
    the price really moved. You can answer by symbol, date or both: `{ACME 2020-08-31: adjust, BUST:
    real}`."""
    duplicates: Literal["error", "first", "last"] = "error"
    """Which row to keep when rows have the same symbol and time but different values."""
    bad_prices: Literal["error", "drop"] = "error"
    """What to do with a bar that has a zero or negative price, or with no close."""
    outside_range: Literal["error", "widen", "close-only", "drop"] = "error"
    """What to do when an open or close lies outside the bar's low and high: widen the range, use
    only that symbol's closes, or drop the bar."""
    off_calendar: Literal["error", "drop", "keep"] = "error"
    """What to do with bars outside the sessions of `calendar`, such as extended hours. `error`
    tolerates up to 1% of a symbol's bars, with a note."""
    column_gaps: Literal["error", "fill", "drop"] = "error"
    """What to do with an empty cell in one of `columns`: carry the last value forward, or drop
    the bar."""
    reader_version: Literal[1, 2, 3] = 3
    """Leave this unset. A stored run [records its version](data.md#stored-runs), so that it always
    reads the bars that it was trained on."""

    @field_serializer("source", when_used="json")
    def _name_of_source(self, value: object) -> str:
        return value if isinstance(value, str) else self.source_name

    @model_validator(mode="after")
    def _contexts_exist(self) -> Self:
        for feature in read_features(self.features):
            if feature.of and feature.of not in self.context:
                raise ValueError(
                    f"the feature {feature.name} is `of` {feature.of!r}, but data.context has "
                    + (", ".join(self.context) or f"nothing; add {{{feature.of}: FILE}} there")
                )
        return self

    @property
    def source_name(self) -> str:
        """The source as messages name it."""
        return without_secrets(self.source) if isinstance(self.source, str) else "DataFrame"

    @property
    def feature_columns(self) -> list[str]:
        """`columns`, with the default filled in."""
        if self.columns is not None:
            return self.columns
        name = self.source_name
        planted = name.startswith("synthetic:") and not name.startswith("synthetic:random-walk")
        return SyntheticMarket.from_source(name).features if planted else []

    @property
    def flags(self) -> tuple[str, ...]:
        """The 0/1 columns that are read if they are there."""
        return (*FLAG_DEFAULTS, *([MEMBERSHIP] if self.book_columns else []))

    def for_book(self) -> Self:
        return self.for_account(book_columns=True)

    def shareable(self) -> dict[str, Any]:
        """These settings as JSON, less any credentials in the URI. Its other options stay."""
        return self.model_dump(mode="json")

    @property
    def sources(self) -> dict[str, Any]:
        """The bars', each context's and each exchange rate's, by dotted key."""
        rates = {f"account.fx.{name}.source": own["source"] for name, own in self.fx.items()}
        contexts = {f"data.context.{name}.source": c["source"] for name, c in self.context.items()}
        return {"data.source": self.source, **contexts, **rates}

    def makes_the_bars_of(self, stored: Mapping[str, Any]) -> bool:
        """Whether both are the same synthetic market. Its fingerprint cannot say so, since the
        last bit of its prices differs from one kind of CPU to another."""
        now, then = self.shareable(), self.completed(stored)
        keys = ("source", "context", "symbols", "start", "end", "timezone", "reader_version")
        synthetic = all(
            isinstance(s, str) and s.startswith("synthetic:") for s in self.sources.values()
        )
        return synthetic and all(now[key] == then.get(key) for key in keys)

    def with_sources(self, sources: Mapping[str, Any]) -> Self:
        """A copy in which some of `sources` are replaced."""
        every = self.sources | dict(sources)
        update = {"source": every["data.source"]}
        for field, key in (("context", "data.context"), ("fx", "account.fx")):
            if series := getattr(self, field):
                update[field] = {
                    name: entry | {"source": every[f"{key}.{name}.source"]}
                    for name, entry in series.items()
                }
        return self.model_copy(update=update)

    def context_reading(self, name: str) -> "DataSettings":
        """How to read a context. Only how this user writes dates carries over."""
        own = {key: value for key, value in self.context[name].items() if key in CONTEXT_LAYOUT}
        # A context's times stay as they are, and its own `stamped` says when a row is known.
        stamped = {"stamped": "start"} if "stamped" in self.context[name] else {}
        shared = self.model_dump(
            include={"timezone", "date_order", "reader_version"}, exclude_unset=True
        )
        return DataSettings.parse({**shared, "symbol": name, "columns": [], **own, **stamped})

    def on_exchange(self, timezone: str) -> Self:
        """With the rules' zone for an unset `exchange_timezone`."""
        if self.exchange_timezone or timezone == "UTC" or self.has_first_features:
            return self
        return self.for_account(exchange_timezone=timezone)

    def for_account(self, **copies: Any) -> Self:
        """A copy with what follows from other sections, in fields that still count as unset."""
        settings = self.model_copy()
        settings.__dict__.update(copies)
        return settings

    @property
    def needed_columns(self) -> dict[str, str]:
        """Each that the source must have, with the setting that names it."""
        costs = {column: f"account.{setting}" for setting, column in self.cost_columns.items()}
        return dict.fromkeys(self.feature_columns, "data.columns") | costs

    @property
    def has_first_features(self) -> bool:
        """Whether each is one of the first release's, which need no clock."""
        return all(entry in FIRST_FEATURES for entry in self.features)

    def microseconds(self, moment: datetime) -> int:
        """A time from these settings, as `Bars.time` counts it."""
        aware = moment if moment.tzinfo else moment.replace(tzinfo=zoneinfo.ZoneInfo(self.timezone))
        return round(aware.timestamp() * 1e6)

    def relative_to(self, folder: Path, typed: Collection[str] = ()) -> Self:
        """These settings with local sources made absolute, counting from `folder`; or from the
        working directory, for those that one of the dotted keys in `typed` has set."""
        moved = {}
        for key, source in self.sources.items():
            overridden = any(f"{key}.".startswith(f"{given}.") for given in typed)
            moved[key] = absolute(source, Path.cwd() if overridden else folder)
        return self.with_sources(moved)
