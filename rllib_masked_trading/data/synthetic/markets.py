"""Markets whose truth is known: with a planted signal or trend, with nothing to find, or costly."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, Self
from urllib.parse import parse_qsl

import numpy as np
from pydantic import Field, field_validator, model_validator

from rllib_masked_trading.data.bars import DAY, MAX_BARS, MAX_SYMBOLS, PRICES, Bars, Futures
from rllib_masked_trading.data.clock import WEEK, read_duration
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

SIGNALS = np.array([-1.0, 0.0, 1.0])
MAX_SIGNAL = 5  # of a panel
SPREAD = "spread_bps"
START = 946_684_800_000_000  # 2000-01-01
END, EARLIEST = START + 9132 * DAY, START - 109_000 * DAY  # 2025-01-01, and in 1701

Columns = Mapping[str, np.ndarray]


class SyntheticMarket(Section):
    """The options after the `?` of a synthetic source."""

    seed: int = Field(default=0, ge=0)
    """Seeds the prices and the signal."""
    bars: int = Field(default=200_000, ge=2)
    """Bars of each symbol."""
    symbols: int = Field(default=1, ge=1, le=MAX_SYMBOLS)
    """Independent symbols."""
    volatility: float = Field(default=0.003, gt=0, le=0.2)
    """The standard deviation of the noise in one bar's log return."""
    interval: str = "1h"
    """The time between bars, such as 30s, 5m, 1h or 1d."""
    edge: float = Field(default=0.25, ge=0, le=2)
    """The next bar's expected simple return is `drift + edge × volatility × signal`."""
    drift: float = Field(default=0, ge=-0.1, le=0.1)
    """The expected simple return of a bar when the signal is 0."""
    persistence: float = Field(default=0.9, ge=0, le=1)
    """The chance that the signal keeps its value; the other two share the rest."""
    lead: int = Field(default=0, ge=0, le=8)
    """The signal is announced this many bars before it acts."""
    wicks: Literal["loose", "bridge"] = "bridge"
    """Highs and lows are those of a Brownian bridge, or are drawn apart from the bar's move."""

    @field_validator("interval")
    @classmethod
    def _count_and_unit(cls, value: str) -> str:
        if not re.fullmatch("[1-9][0-9]*(s|m|min|h|d)", value.lower()):
            raise ValueError(f"write it like 30s, 5m, 1h or 1d, not {value!r}")
        return value.lower()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.bars * self.symbols > MAX_BARS:
            raise ValueError(f"bars × symbols is over the limit of {MAX_BARS:,}")
        if self.bars * self.step > 7000 * 365 * DAY:
            raise ValueError("bars × interval is over 7,000 years; lower one of them")
        return self

    @staticmethod
    def from_source(source: str, reader_version: int = 2) -> "SyntheticMarket":
        name, _, query = source.removeprefix("synthetic:").partition("?")
        if name not in KINDS:
            known = ", ".join(f"synthetic:{kind}" for kind in KINDS)
            raise UserError(f"unknown source {source}; use {known}")
        pairs = parse_qsl(query, keep_blank_values=True)
        options: dict[str, object] = dict(pairs)
        if len(options) < len(pairs):
            raise UserError(f"{source}: an option is given twice")
        if name == "random-walk":
            if "edge" in options:
                raise UserError(f"{source}: a random walk has no edge; use synthetic:planted")
            options["edge"] = 0
        if reader_version == 1 and KINDS[name] is SyntheticMarket:
            options.setdefault("wicks", "loose")
        return KINDS[name].parse(options, source)

    @property
    def step(self) -> int:
        return read_duration(self.interval)

    @property
    def start(self) -> int:
        """Earlier by whole weeks if need be, since a policy refuses a bar from the future."""
        start = START + min(END - START - self.bars * self.step, 0) // WEEK * WEEK
        return start if start >= EARLIEST else START

    @property
    def gains(self) -> dict[str, float]:
        """What a unit of each signal adds to the next bar's expected return, by its column."""
        return {"signal": self.edge * self.volatility}

    @property
    def features(self) -> list[str]:
        """The columns that the best policy reads."""
        return list(self.gains)

    def expected_returns(self, columns: Columns) -> np.ndarray:
        """Of the bar after each close. A signal acts `lead` bars after it is announced."""
        announced = np.sum([gain * np.asarray(columns[n]) for n, gain in self.gains.items()], 0)
        return self.drift + np.concatenate([np.zeros(self.lead), announced])[: len(announced)]

    def draw_features(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        change = (1 - self.persistence) / 2
        moves = rng.choice(3, self.bars, p=[self.persistence, change, change])
        return {"signal": SIGNALS[(rng.integers(3) + np.cumsum(moves)) % 3]}

    def shared_moves(self) -> np.ndarray | float:
        """What every symbol adds to its log returns."""
        return 0.0

    @property
    def noise(self) -> float:
        """The deviation of a bar's log return, that included."""
        return self.volatility

    def as_sold(self, bars: Bars) -> Bars:
        """As a vendor would give them."""
        return bars


class Panel(SyntheticMarket):
    """Names that move with one market. Their signals have any strength, so a book must rank."""

    bars: int = Field(default=20_000, ge=2)
    symbols: int = Field(default=20, ge=1, le=MAX_SYMBOLS)
    edge: float = Field(default=0.1, ge=0, le=2)
    persistence: float = Field(default=0.9, ge=0, le=1)
    """The signal is standard normal, and this is its correlation from one bar to the next."""
    market: float = Field(default=1, ge=0, le=10)
    """The volatility of the move that all share, as a multiple of `volatility`."""
    edge2: float = Field(default=0, ge=0, le=2)
    """The edge of a second signal, independent of the first, in the column `signal2`."""
    persistence2: float = Field(default=0.99, ge=0, le=1)
    """That signal's correlation from one bar to the next."""
    spread_bps: float = Field(default=0, ge=0, le=1000)
    """Ask less bid is this half of the time, and else 0. The column `spread_bps` has it as a
    feature, and `spread` in price, for `account.spread_column`."""
    spread_persistence: float = Field(default=0.9, ge=0, le=1)
    """The chance that the spread keeps its value."""

    @property
    def gains(self) -> dict[str, float]:
        return super().gains | ({"signal2": self.edge2 * self.volatility} if self.edge2 else {})

    @property
    def persistences(self) -> dict[str, float]:
        return dict(zip(self.gains, (self.persistence, self.persistence2), strict=False))

    @property
    def features(self) -> list[str]:
        return [*self.gains, *([SPREAD] if self.spread_bps else [])]

    def draw_features(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        from scipy.signal import lfilter  # half a second to import

        columns = {}
        for name, persistence in self.persistences.items():
            news = rng.normal(size=self.bars)
            news[1:] *= np.sqrt(1 - persistence**2)
            columns[name] = np.clip(lfilter([1], [1, -persistence], news), -MAX_SIGNAL, MAX_SIGNAL)
        if self.spread_bps:
            changes = rng.random(self.bars) >= self.spread_persistence
            columns[SPREAD] = (rng.integers(2) + np.cumsum(changes)) % 2 * self.spread_bps
        return columns

    def shared_moves(self) -> np.ndarray:
        sigma, rng = self.market * self.volatility, np.random.default_rng([self.seed, MAX_SYMBOLS])
        return rng.normal(-(sigma**2) / 2, sigma, self.bars)

    @property
    def noise(self) -> float:
        return self.volatility * float(np.hypot(1, self.market))

    @model_validator(mode="after")
    def _keep_prices_positive(self) -> Self:
        if sum(self.gains.values()) * MAX_SIGNAL - self.drift >= 1:
            raise ValueError("a bar could be expected to lose everything; lower edge or volatility")
        return self


class Costly(Panel):
    """One name whose signal gains 3 bp a bar: less than a trade costs, unless the signal lasts."""

    bars: int = Field(default=200_000, ge=2)
    symbols: int = Field(default=1, ge=1, le=MAX_SYMBOLS)
    market: float = Field(default=0, ge=0, le=10)


class Trending(Panel):
    """Daily futures, calm and wild. Their signal is slow and hidden, and so shows as a trend."""

    bars: int = Field(default=8000, ge=2)
    symbols: int = Field(default=12, ge=1, le=MAX_SYMBOLS)
    interval: str = "1d"
    volatility: float = Field(default=0.008, gt=0, le=0.05)
    edge: float = Field(default=0.08, ge=0, le=2)
    persistence: float = Field(default=0.995, ge=0, le=1)
    market: float = Field(default=0.3, ge=0, le=10)
    roll_bars: int = Field(default=91, ge=2)
    """The bars for which each contract is held."""

    @property
    def features(self) -> list[str]:
        return []

    def as_sold(self, bars: Bars) -> Bars:
        """Each contract starts a fifth of the way back to 100, so the adjusted closes stray far."""
        shape, number = (self.symbols, self.bars), np.arange(self.bars) // self.roll_bars
        wildness = np.geomspace(0.5, 2, self.symbols)[:, None]
        prices = {name: getattr(bars, name).reshape(shape) / 100 for name in PRICES}
        prices = {name: 100 * own**wildness for name, own in prices.items()}
        scale = np.ones((self.symbols, number[-1] + 1))
        for i, last in enumerate(prices["close"].T[self.roll_bars - 1 : -1 : self.roll_bars]):
            scale[:, i + 1] = scale[:, i] * (100 / (scale[:, i] * last)) ** 0.2
        gains = np.diff(prices["close"]) * scale[:, number[1:]]
        prices = {name: own * scale[:, number] for name, own in prices.items()}
        later = np.cumsum(np.pad(gains, ((0, 0), (0, 1)))[:, ::-1], 1)[:, ::-1]
        futures = Futures(
            np.ones(self.symbols, bool),
            (prices["close"][:, -1:] - later).ravel(),
            np.tile(number + 1, self.symbols).astype(np.int32),
            ("", *(f"C{n + 1}" for n in range(number[-1] + 1))),
        )
        return replace(bars, **{name: own.ravel() for name, own in prices.items()}, futures=futures)


KINDS: dict[str, type[SyntheticMarket]] = {
    "planted": SyntheticMarket,
    "random-walk": SyntheticMarket,
    "panel": Panel,
    "costly": Costly,
    "futures": Trending,
}


def synthetic_bars(source: str, reader_version: int = 2) -> Bars:
    """The bars of a `synthetic:` source, with its `signal` and any other columns."""
    market = SyntheticMarket.from_source(source, reader_version)
    arrays = np.empty((5 + len(market.features), market.symbols, market.bars))
    for symbol in range(market.symbols):
        rng = np.random.default_rng([market.seed, symbol])
        arrays[:, symbol] = _one_symbol(market, rng)[: len(arrays)]
    opens, high, low, close, volume, *features = arrays.reshape(len(arrays), -1)
    columns = dict(zip(market.features, features, strict=True))
    if SPREAD in columns:
        columns["spread"] = columns[SPREAD] / 1e4 * close
    digits = len(str(market.symbols - 1))
    start = market.start if reader_version > 1 else START
    bars = Bars(
        symbols=tuple(f"SYN{i:0{digits}}" for i in range(market.symbols)),
        offsets=np.arange(market.symbols + 1) * market.bars,
        time=np.tile(start + np.arange(market.bars) * market.step, market.symbols),
        open=opens,
        high=high,
        low=low,
        close=close,
        volume=volume,
        columns=columns,
        loose_wicks=market.wicks == "loose",
    )
    return market.as_sold(bars)


def _one_symbol(market: SyntheticMarket, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    count, sigma = market.bars, market.volatility
    features = market.draw_features(rng)
    # Less half the variance, so that the noise multiplies the price by 1 on average.
    returns = rng.normal(-(sigma**2) / 2, sigma, count) + market.shared_moves()
    returns[1:] += np.log1p(market.expected_returns(features)[:-1])
    path = np.concatenate([[0.0], np.cumsum(returns)])
    if np.ptp(path) > np.log(1e60):
        raise UserError(
            "synthetic prices would span over 60 powers of ten; lower bars, volatility or drift"
        )
    if np.abs(path).max() > np.log(1e4):
        # Pulling prices back would plant a second signal, so move the whole path instead.
        path -= (path.max() + path.min()) / 2
    price = 100 * np.exp(path)
    opens, close = price[:-1], price[1:]
    if market.wicks == "bridge":  # how far a walk goes past its ends, by the reflection principle
        reach = np.sqrt(returns**2 + 2 * market.noise**2 * rng.exponential(size=(2, count)))
        above, below = (reach - np.abs(returns)) / 2
    else:
        above, below = np.abs(rng.normal(0, sigma / 2, (2, count)))
    high = np.maximum(opens, close) * np.exp(above)
    low = np.minimum(opens, close) * np.exp(-below)
    return opens, high, low, close, np.round(rng.lognormal(9, 0.5, count)), *features.values()
