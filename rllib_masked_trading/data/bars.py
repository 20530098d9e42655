"""Checked bars of one or many symbols, as flat arrays."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rllib_masked_trading.errors import UserError

PRICES = ("open", "high", "low", "close")
# Optional 0/1 columns that the rules read. Where one of the last three is 0, a price is a stand-in.
PRICE_FLAGS = ("has_open", "has_high", "has_low")
FLAGS = ("can_buy", "can_sell", "can_short", *PRICE_FLAGS)
MEMBERSHIP, SECTOR = "in_universe", "sector"  # a book's columns: a flag, and a group's name
MUST_EXIT = "must_exit"
ADJUSTED = "adj_close"
CONTRACT = "contract"  # of a future, at each bar
FX_RATE = "fx_rate"  # the account's money for one unit of a bar's currency, as known at its close
TRADED = "traded_close"  # beside prices that are already adjusted
NO_ZONE = "none"
FLAG_DEFAULTS = dict.fromkeys(FLAGS, 1) | {MUST_EXIT: 0}  # where the column is missing
DAY = 86_400_000_000
UNITS = {"d": DAY, "h": DAY // 24, "m": DAY // 1440, "s": 1_000_000, "ms": 1000, "us": 1}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SAME_INTERVAL = 1.2  # the ratio within which two are one, since months differ in length
MAX_BARS = 50_000_000
MAX_SYMBOLS = 20_000


class Futures(NamedTuple):
    """What the bars of futures have beside the prices of the contract that is held."""

    symbols: np.ndarray  # bool [symbols]: which are futures
    adj_close: np.ndarray  # float64: back-adjusted by differences. A share's is its close
    contract: np.ndarray  # int32: into `names`
    names: tuple[str, ...]  # the first is empty, and stands for none

    def take(self, rows: np.ndarray | slice) -> "Futures":
        return self._replace(adj_close=self.adj_close[rows], contract=self.contract[rows])


@dataclass(frozen=True)
class Bars:
    """Rows are grouped by symbol and oldest first: symbol `i` owns `offsets[i]:offsets[i + 1]`."""

    symbols: tuple[str, ...]
    offsets: np.ndarray  # int64 [symbols + 1]
    time: np.ndarray  # int64 microseconds since 1970, UTC
    open: np.ndarray  # float64, as are the next four
    high: np.ndarray
    low: np.ndarray
    close: np.ndarray
    volume: np.ndarray  # zeros when the source has none
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # the user's own, and FLAGS
    notes: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()  # columns that the user vouches for
    loose_wicks: bool = False  # synthetic highs and lows, which no path of the price reached
    context: "dict[str, Context]" = field(default_factory=dict)
    sectors: tuple[str, ...] = ()
    sector: np.ndarray | None = None  # int32: 0 for none, and 1 for the first of `sectors`
    costs: dict[str, np.ndarray] = field(default_factory=dict)  # columns for the account alone
    # If the source has an adjusted close: that, and the PRICES from before they were scaled to it.
    traded: dict[str, np.ndarray] = field(default_factory=dict)
    moved_back: bool = False  # the source's times were found to be ends, with no setting to say so
    # If no setting names a zone: the offset from UTC that the source's times carry, or NO_ZONE.
    unnamed_zone: str = ""
    aliases: dict[str, str] = field(default_factory=dict)  # former tickers, and their symbols
    # Where a column says whether a small adjustment is in shares: the new ones for one old, or NaN.
    splits: np.ndarray | None = None
    futures: Futures | None = None  # if any symbol is one
    # Once futures' PRICES have been made `continuous`: those of the contracts that were held.
    held: dict[str, np.ndarray] = field(default_factory=dict)
    calendars: tuple[Any, ...] = ()  # each symbol's `MarketCalendar`, with `data.calendar`

    def __len__(self) -> int:
        return len(self.time)

    def rows(self, symbol: int) -> slice:
        return slice(int(self.offsets[symbol]), int(self.offsets[symbol + 1]))

    def symbol_at(self, row: int | np.integer) -> str:
        return self.symbols[np.searchsorted(self.offsets, row, "right") - 1]

    def by_row(self, of_symbols: ArrayLike) -> np.ndarray:
        """Each symbol's value at each of its rows."""
        return np.asarray(of_symbols).repeat(self.offsets[1:] - self.offsets[:-1])

    @property
    def rolls(self) -> np.ndarray:
        """bool [rows]: whether a bar's contract is another than that of its symbol's bar before."""
        if self.futures is None:
            return np.zeros(len(self), bool)
        return np.append(False, (np.diff(self.futures.contract) != 0) & within_symbol(self.offsets))

    @property
    def is_future(self) -> np.ndarray:
        """bool [rows]."""
        return self.by_row(self.futures.symbols) if self.futures else np.zeros(len(self), bool)

    @property
    def unrolled(self) -> "Bars":
        """With each future at the prices of its contracts."""
        return replace(self, **self.held, held={}) if self.held else self  # type: ignore[arg-type]

    @property
    def contract_close(self) -> np.ndarray:
        return self.held.get("close", self.close)

    @property
    def fx_rate(self) -> np.ndarray:
        return self.costs[FX_RATE] if FX_RATE in self.costs else np.ones(len(self))

    @property
    def worth(self) -> np.ndarray:
        """Closes whose returns are a holder's, in the account's money. A future has spent nothing
        that an exchange rate could move."""
        if FX_RATE not in self.costs:
            return self.close
        return self.close * np.where(self.is_future, 1, self.fx_rate)

    def prices_as_traded(self, setting: str = "account.traded_prices") -> dict[str, np.ndarray]:
        if not self.traded:
            raise UserError(
                f"{setting} needs traded prices and an adjusted close beside them, and these bars "
                "have only one kind. Name that column in data.roles.adj_close, and leave "
                "data.adjust on"
            )
        return self.traded

    def adjusted(self, adjusted_close: np.ndarray) -> "Bars":
        """Of bars at traded prices: the same at adjusted ones, as the reader scales them."""
        traded = {name: getattr(self, name) for name in PRICES}
        factor = adjusted_close / self.close
        scaled = {name: prices * factor for name, prices in traded.items()}
        return replace(self, **scaled, traded=traded | {ADJUSTED: adjusted_close})


class Timing(NamedTuple):
    """When a context's rows become known, and for how long they serve. In microseconds."""

    step: int  # between its rows
    delay: int
    max_age: int
    stamped_at_end: bool = False

    @property
    def wait(self) -> int:
        """From a row's timestamp until it is known."""
        return self.delay + (0 if self.stamped_at_end else self.step)


class Context(NamedTuple):
    """A series that is observed and never traded."""

    bars: Bars  # of one symbol. A rate's may be 0 or negative
    timing: Timing
    files: tuple[str, ...] = ()
    places: np.ndarray | None = None  # [rows, 2]: the file that each is from, and its row there

    def where(self, row: int) -> str:
        time = iso_time(self.bars.time[row])
        if self.places is None:
            return f"the row of {time}"
        return f"{self.files[self.places[row, 0]]}, row {self.places[row, 1]} ({time})"


def within_symbol(offsets: np.ndarray) -> np.ndarray:
    """bool [rows - 1]: whether row `i + 1` belongs to the same symbol as row `i`."""
    same = np.ones(max(offsets[-1] - 1, 0), bool)
    same[offsets[1:-1] - 1] = False
    return same


def bar_interval(bars: Bars) -> int:
    """The typical step between bars in microseconds; a day when no symbol has two bars."""
    steps = np.diff(bars.time)
    steps = steps[within_symbol(bars.offsets)] if len(bars.symbols) > 1 else steps
    if not len(steps):
        return DAY
    guess = steps[len(steps) // 2]  # most often the median, and far quicker to check than to find
    if 2 * np.count_nonzero(steps == guess) > len(steps):
        return int(guess)
    return int(np.quantile(steps, 0.5, method="lower"))


def symbol_intervals(bars: Bars) -> np.ndarray:
    """int64 [symbols]: each one's typical step. That of all the bars, if it is near or unknown."""
    common = bar_interval(bars)
    intervals = np.full(len(bars.symbols), common)
    if len(intervals) == 1:
        return intervals
    for symbol in np.flatnonzero(np.diff(bars.offsets) > 1).tolist():
        steps = np.diff(bars.time[bars.rows(symbol)])
        middle = (len(steps) - 1) // 2
        own = np.partition(steps, middle)[middle]
        intervals[symbol] = common if same_interval(own, common) else own
    return intervals


def same_interval(one: int, other: int) -> bool:
    return 1 / SAME_INTERVAL < one / other < SAME_INTERVAL


def iso_time(microseconds: int) -> str:
    return (EPOCH + timedelta(microseconds=int(microseconds))).isoformat()


def duration(microseconds: int) -> str:
    """Its two largest units: `1h`, `2d 17h`."""
    parts = []
    for unit, size in UNITS.items():
        count, microseconds = divmod(microseconds, size)
        parts += [f"{count}{unit}"] if count else []
    return " ".join(parts[:2])
