"""The bars that have closed, cut as a request and a kept book take them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, PRICES, SECTOR, TRADED, Bars
from rllib_masked_trading.data.corporate_actions import NOISE, SMALLEST_SPLIT, usual_ratio
from rllib_masked_trading.live.last_bar import Clock
from rllib_masked_trading.workflows.trade.deciders import Json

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
        self._bars, self._about, self._clock, self._now = bars, about, clock, now
        self._sees_traded = about["account"]["traded_prices"]
        self._as_traded = self._sees_traded or bool(bars.traded and not on_paper)
        self._traded = bars.prices_as_traded() if self._as_traded else bars.traded
        self._reinvests = on_paper and not self._as_traded
        # What its kept books are made from.
        self.about = about | {"account": about["account"] | {"traded_prices": self._as_traded}}
        times = np.unique(bars.time)
        count = int(times.searchsorted(now + clock.interval))
        while count and clock.closes(int(times[count - 1])) > now:
            count -= 1
        self.times: list[int] = times[:count].tolist()
        self.symbols = bars.symbols
        self._rows = {symbol: bars.rows(i) for i, symbol in enumerate(bars.symbols)}

    def until(self, symbol: str, time: int) -> np.ndarray:
        """The times of a symbol's bars, up to that one."""
        own = self._bars.time[self._rows.get(symbol, slice(0))]
        return own[: own.searchsorted(time, "right")]

    def listed(self, time: int) -> list[str]:
        return [symbol for symbol in self._rows if len(self.until(symbol, time))]

    def present(self, time: int) -> list[str]:
        return [symbol for symbol in self._rows if time in self.until(symbol, time)[-1:]]

    def kept(self, symbol: str, time: int, count: int | None = None) -> list[Json]:
        """Its latest bars by `time`, as a kept book takes them."""
        rows = self._last(symbol, time, count or self._about["lookback"] + SPARE)
        columns = self._columns(symbol, rows, self._as_traded, 1.0)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def closes(self, symbol: str, time: int) -> list[float]:
        """Its last few by `time`, in the kept book's units."""
        prices = self._traded["close"] if self._as_traded else self._bars.close
        return prices[self._last(symbol, time, COMPARED)].tolist()

    def gain(self, symbol: str, time: int) -> float:
        """What one share of the bar before made until the close of the bar of `time`."""
        adjusted = self._bars.close[self._last(symbol, time, 2)]
        return float(self.closes(symbol, time)[-len(adjusted)] * (adjusted[-1] / adjusted[0] - 1))

    def restated(self, symbol: str, time: int, were: Sequence[float]) -> Restated | None:
        """Since its `closes` by `time` were those. A correction moves one, and an action all."""
        if time not in self.until(symbol, time)[-1:]:
            return None
        now = self.closes(symbol, time)
        ratio, *others = (old / new for old, new in zip(were[::-1], now[::-1], strict=False))
        near = min(AGREES * abs(ratio - 1), ROUNDED)
        if abs(ratio - 1) <= NOISE or any(abs(other / ratio - 1) > near for other in others):
            return None
        if self._reinvests and not self._about["rules"]["lot_size"]:  # as a backtest's prices do
            return Restated(ratio, now[-1])
        if max(ratio, 1 / ratio) < SMALLEST_SPLIT:
            return Restated(ratio, now[-1], were[-1] - now[-1])
        return Restated(usual_ratio(ratio, ROUNDED), now[-1])

    def windows(self, time: int, held: Collection[str]) -> dict[str, Any]:
        """The `bars` of a request at `time`, by symbol."""
        lookback, symbols = self._about["lookback"], self.listed(time)
        counts = dict.fromkeys(symbols, lookback + SPARE)
        if "ranked_symbols" in self._about:  # each rank needs the others' bars of its own time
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
        for name, about in self._about.get("context", {}).items():
            bars, wait = self._bars.context[name].bars, about["known_after_seconds"] * 1e6
            oldest = min(self.until(symbol, time)[-1] for symbol, own in windows.items() if own)
            start = bars.time.searchsorted(oldest - wait) - about["lookback"] - SPARE
            stop = bars.time.searchsorted(self._clock.closes(time), "right") + SPARE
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
        arrays |= {name: own[rows] for name, own in {"volume": bars.volume, **bars.columns}.items()}
        if bars.sector is not None:
            arrays[SECTOR] = np.array([None, *bars.sectors])[bars.sector[rows]]
        columns = {name: array.tolist() for name, array in arrays.items()}
        stamps = _stamps(bars.time[rows])
        return columns | {"timestamp": stamps, "symbol": [symbol] * len(stamps)}


def _stamps(time: np.ndarray) -> list[str]:
    return np.datetime_as_string(time.view("M8[us]"), timezone="UTC").tolist()
