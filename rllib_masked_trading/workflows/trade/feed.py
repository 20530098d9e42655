"""The bars that have closed, cut as a request and a kept book take them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, PRICES, SECTOR, TRADED, Bars
from rllib_masked_trading.data.corporate_actions import (
    NOISE,
    SMALLEST_SPLIT,
    find_actions,
    usual_ratio,
)
from rllib_masked_trading.live.brokers.interface import Action
from rllib_masked_trading.live.clock import Clock
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.link import moment

SPARE = 2  # bars beyond the lookback, which a book's risk needs
COMPARED = 5  # closes, by which a restated history is known
ROUNDED = 0.005  # how far prices in cents may put a split's ratio off
AGREES = 0.25  # how near those closes' changes must be, as a share of the change, to be one action


class Restated(NamedTuple):
    """What a feed that has rewritten its history says has happened to one old share."""

    ratio: float  # the old prices over the new
    close: float  # the last that was booked, as it now reads
    paid: float = 0.0  # in cash; if 0, it has become `ratio` shares


class Feed:
    """A policy sees adjusted prices. A real broker counts traded shares, so for one the book is
    kept `as_traded`, and each request is scaled to end at the price that was traded."""

    def __init__(self, bars: Bars, about: Json, clock: Clock, now: int, on_paper: bool) -> None:
        self._bars, self.clock, self._now = bars.unrolled, clock, now
        self._compounded = bars.close  # in which no roll is a return
        self._sees_traded = about["account"]["traded_prices"]
        self._as_traded = self._sees_traded or bool(bars.traded and not (on_paper or bars.futures))
        self._traded = bars.prices_as_traded() if self._as_traded else bars.traded
        self._reinvests = on_paper and not self._as_traded
        # What its kept books are made from. The reader has judged any jump already.
        self.about = about | {"account": about["account"] | {"traded_prices": self._as_traded}}
        self.about["real_jumps"] = True
        stated = self._as_traded and bars.splits is not None
        self._actions = find_actions(bars) if stated else None
        times = np.unique(bars.time)
        count = int(times.searchsorted(now + clock.interval))
        while count and clock.closes(int(times[count - 1])) > now:
            count -= 1
        self.times: list[int] = times[:count].tolist()
        self._others = {"volume": bars.volume, **bars.costs, **bars.columns}
        self.symbols = bars.symbols
        self._rows = {symbol: bars.rows(i) for i, symbol in enumerate(bars.symbols)}

    def until(self, symbol: str, time: int) -> np.ndarray:
        """The times of a symbol's bars, up to that one."""
        own = self._bars.time[self._rows.get(symbol, slice(0))]
        return own[: own.searchsorted(time, "right")]

    def has(self, symbol: str, time: int) -> bool:
        return time in self.until(symbol, time)[-1:]

    def listed(self, time: int) -> list[str]:
        return [symbol for symbol in self._rows if len(self.until(symbol, time))]

    def present(self, time: int) -> list[str]:
        return [symbol for symbol in self._rows if self.has(symbol, time)]

    def kept(self, symbol: str, time: int, count: int | None = None) -> list[Json]:
        """Its latest bars by `time`, as a kept book takes them."""
        rows = self._last(symbol, time, count or self.about["lookback"] + SPARE)
        columns = self._columns(symbol, rows, self._as_traded, 1.0)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def closes(self, symbol: str, time: int) -> list[float]:
        """Its last few by `time`, in the kept book's units."""
        prices = self._traded["close"] if self._as_traded else self._bars.close
        return prices[self._last(symbol, time, COMPARED)].tolist()

    def gain(self, symbol: str, time: int) -> float:
        """What one share of the bar before made until the close of the bar of `time`."""
        adjusted = self._compounded[self._last(symbol, time, 2)]
        return float(self.closes(symbol, time)[-len(adjusted)] * (adjusted[-1] / adjusted[0] - 1))

    def contract(self, symbol: str, time: int) -> str | None:
        """That of a future's last bar by `time`."""
        if not (held := self._bars.futures):
            return None
        return held.names[held.contract[self._last(symbol, time, 1)][0]] or None

    def basis(self, symbol: str, contract: str | None, time: int) -> float:
        """What to add to a price of an earlier `contract`, for one of that of `time`."""
        held = self._bars.futures
        if not (held and contract in held.names) or contract == self.contract(symbol, time):
            return 0.0
        rows = self._last(symbol, time, len(self._bars))
        above = self._bars.close[rows] - held.adj_close[rows]
        own = above[held.contract[rows] == held.names.index(contract)]
        return float(above[-1] - own[-1]) if len(own) else 0.0

    def stated_splits(self, time: int) -> dict[str, Action]:
        """Those that a column names at `time`, since a small one looks like a dividend."""
        if self._actions is None:
            return {}
        found, (split, dividend) = {}, self._actions
        for symbol in self.present(time):
            rows = self._last(symbol, time, 2)
            if split[rows.start] != 1 and rows.stop - rows.start == 2:
                found[symbol] = Action(
                    symbol, moment(time), split[rows.start], dividend[rows.start]
                )
        return found

    def restated(self, symbol: str, time: int, were: Sequence[float]) -> Restated | None:
        """Since its `closes` by `time` were those. A correction moves one, and an action all."""
        if not self.has(symbol, time):
            return None
        now = self.closes(symbol, time)
        ratio, *others = (old / new for old, new in zip(were[::-1], now[::-1], strict=False))
        near = min(AGREES * abs(ratio - 1), ROUNDED)
        if abs(ratio - 1) <= NOISE or any(abs(other / ratio - 1) > near for other in others):
            return None
        if self._reinvests and not self.about["rules"]["lot_size"]:  # as a backtest's prices do
            return Restated(ratio, now[-1])
        if max(ratio, 1 / ratio) < SMALLEST_SPLIT:
            return Restated(ratio, now[-1], were[-1] - now[-1])
        return Restated(usual_ratio(ratio, ROUNDED), now[-1])

    def windows(self, time: int, held: Collection[str]) -> dict[str, Any]:
        """The `bars` of a request at `time`, by symbol."""
        lookback, symbols = self.about["lookback"], self.listed(time)
        counts = dict.fromkeys(symbols, lookback + SPARE)
        if "ranked_symbols" in self.about:  # each rank needs the others' bars of its own time
            own = {symbol: self.until(symbol, time) for symbol in symbols}
            recent = self.times[max(self.times.index(time) - lookback, 0)]
            alive = [s for s in symbols if s in held or own[s][-1] >= recent]
            start = min(own[symbol][-lookback:][0] for symbol in alive)
            counts = {s: counts[s] + int((own[s] >= start).sum()) for s in alive}
        windows: dict[str, Any] = {symbol: [] for symbol in symbols}
        for symbol, count in counts.items():
            rows, scale = self._last(symbol, time, count), 1.0
            if self._as_traded and not self._sees_traded:
                scale = self._traded["close"][rows][-1] / self._bars.close[rows][-1]
            windows[symbol] = self._columns(symbol, rows, self._sees_traded, scale)
        return windows

    def contexts(self, time: int, windows: Mapping[str, Any]) -> dict[str, Json]:
        """The rows that those `windows` need, and the next few, which show a holiday."""
        sent = {}
        for name, about in self.about.get("context", {}).items():
            bars, wait = self._bars.context[name].bars, about["known_after_seconds"] * 1e6
            oldest = min(self.until(symbol, time)[-1] for symbol, own in windows.items() if own)
            start = bars.time.searchsorted(oldest - wait) - about["lookback"] - SPARE
            stop = bars.time.searchsorted(self.clock.closes(time), "right") + SPARE
            rows = slice(max(start, 0), min(stop, bars.time.searchsorted(self._now, "right")))
            sent[name] = {"timestamp": _stamps(bars.time[rows])} | {
                key: getattr(bars, key)[rows].tolist() for key in about["columns"][1:]
            }
        return sent

    def _last(self, symbol: str, time: int, count: int) -> slice:
        start = self._rows[symbol].start
        stop = start + len(self.until(symbol, time))
        return slice(max(stop - count, start), stop)

    def _columns(self, symbol: str, rows: slice, as_traded: bool, scale: float) -> Json:
        bars = self._bars
        if as_traded:
            arrays = {name: self._traded[name][rows] for name in (*PRICES, ADJUSTED)}
        else:
            arrays = {name: getattr(bars, name)[rows] * scale for name in PRICES}
            arrays |= {TRADED: self._traded["close"][rows]} if self._traded else {}
        arrays |= {name: own[rows] for name, own in self._others.items()}
        if (held := bars.futures) and held.symbols[bars.symbols.index(symbol)]:
            arrays[ADJUSTED] = held.adj_close[rows]
            arrays[CONTRACT] = np.array([None, *held.names[1:]])[held.contract[rows]]
        if bars.sector is not None:
            arrays[SECTOR] = np.array([None, *bars.sectors])[bars.sector[rows]]
        columns = {name: array.tolist() for name, array in arrays.items()}
        stamps = _stamps(bars.time[rows])
        return columns | {"timestamp": stamps, "symbol": [symbol] * len(stamps)}


def _stamps(time: np.ndarray) -> list[str]:
    return np.datetime_as_string(time.view("M8[us]"), timezone="UTC").tolist()
