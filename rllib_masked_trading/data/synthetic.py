"""Markets whose truth is known: with a planted signal, with nothing to find, and a panel."""

import re
from collections.abc import Sequence
from typing import Literal, Self
from urllib.parse import parse_qsl

import numpy as np
from pydantic import Field, field_validator, model_validator

from rllib_masked_trading.data.bars import DAY, MAX_BARS, MAX_SYMBOLS, Bars
from rllib_masked_trading.data.clock import WEEK
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

SIGNALS = np.array([-1.0, 0.0, 1.0])
MAX_SIGNAL = 5  # of a panel
START = 946_684_800_000_000  # 2000-01-01
END, EARLIEST = START + 9132 * DAY, START - 109_000 * DAY  # 2025-01-01, and in 1701
UNITS = {"s": DAY // 86_400, "m": DAY // 1440, "min": DAY // 1440, "h": DAY // 24, "d": DAY}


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
        if not re.fullmatch(rf"[1-9][0-9]*({'|'.join(UNITS)})", value.lower()):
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
        if name not in ("planted", "random-walk", "panel"):
            raise UserError(
                f"unknown source {source}; use synthetic:planted, synthetic:random-walk or "
                "synthetic:panel"
            )
        pairs = parse_qsl(query, keep_blank_values=True)
        options: dict[str, object] = dict(pairs)
        if len(options) < len(pairs):
            raise UserError(f"{source}: an option is given twice")
        if name == "random-walk":
            if "edge" in options:
                raise UserError(f"{source}: a random walk has no edge; use synthetic:planted")
            options["edge"] = 0
        if reader_version == 1 and name != "panel":
            options.setdefault("wicks", "loose")
        return (Panel if name == "panel" else SyntheticMarket).parse(options, source)

    @property
    def step(self) -> int:
        unit = self.interval.lstrip("0123456789")
        return int(self.interval.removesuffix(unit)) * UNITS[unit]

    @property
    def start(self) -> int:
        """Earlier by whole weeks if need be, since a policy refuses a bar from the future."""
        start = START + min(END - START - self.bars * self.step, 0) // WEEK * WEEK
        return start if start >= EARLIEST else START

    def expected_return(self, signal: np.ndarray) -> np.ndarray:
        return self.drift + self.edge * self.volatility * signal

    def acting(self, signal: np.ndarray) -> np.ndarray:
        """The signal that acts on the bar after each close: 0 until one has been announced."""
        return np.concatenate([np.zeros(self.lead), signal])[: len(signal)]

    def draw_signal(self, rng: np.random.Generator) -> np.ndarray:
        change = (1 - self.persistence) / 2
        moves = rng.choice(3, self.bars, p=[self.persistence, change, change])
        return SIGNALS[(rng.integers(3) + np.cumsum(moves)) % 3]

    def shared_moves(self) -> np.ndarray | float:
        """What every symbol adds to its log returns."""
        return 0.0

    @property
    def noise(self) -> float:
        """The deviation of a bar's log return, that included."""
        return self.volatility


class Panel(SyntheticMarket):
    """Names that move with one market. Their signals have any strength, so a book must rank."""

    bars: int = Field(default=20_000, ge=2)
    symbols: int = Field(default=20, ge=1, le=MAX_SYMBOLS)
    edge: float = Field(default=0.1, ge=0, le=2)
    persistence: float = Field(default=0.9, ge=0, le=1)
    """The signal is standard normal, and this is its correlation from one bar to the next."""
    market: float = Field(default=1, ge=0, le=10)
    """The volatility of the move that all share, as a multiple of `volatility`."""

    def draw_signal(self, rng: np.random.Generator) -> np.ndarray:
        from scipy.signal import lfilter  # half a second to import

        news = rng.normal(size=self.bars)
        news[1:] *= np.sqrt(1 - self.persistence**2)
        return np.clip(lfilter([1], [1, -self.persistence], news), -MAX_SIGNAL, MAX_SIGNAL)

    def shared_moves(self) -> np.ndarray:
        sigma, rng = self.market * self.volatility, np.random.default_rng([self.seed, MAX_SYMBOLS])
        return rng.normal(-(sigma**2) / 2, sigma, self.bars)

    @property
    def noise(self) -> float:
        return self.volatility * float(np.hypot(1, self.market))

    @model_validator(mode="after")
    def _keep_prices_positive(self) -> Self:
        if self.edge * self.volatility * MAX_SIGNAL - self.drift >= 1:
            raise ValueError("a bar could be expected to lose everything; lower edge or volatility")
        return self


def synthetic_bars(source: str, reader_version: int = 2) -> Bars:
    """The bars of a `synthetic:` source, with its `signal`."""
    market = SyntheticMarket.from_source(source, reader_version)
    arrays = np.empty((6, market.symbols, market.bars))
    for symbol in range(market.symbols):
        arrays[:, symbol] = _one_symbol(market, np.random.default_rng([market.seed, symbol]))
    opens, high, low, close, volume, signal = arrays.reshape(6, -1)
    digits = len(str(market.symbols - 1))
    start = market.start if reader_version > 1 else START
    return Bars(
        symbols=tuple(f"SYN{i:0{digits}}" for i in range(market.symbols)),
        offsets=np.arange(market.symbols + 1) * market.bars,
        time=np.tile(start + np.arange(market.bars) * market.step, market.symbols),
        open=opens,
        high=high,
        low=low,
        close=close,
        volume=volume,
        columns={"signal": signal},
        loose_wicks=market.wicks == "loose",
    )


def _one_symbol(market: SyntheticMarket, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    count, sigma = market.bars, market.volatility
    signal = market.draw_signal(rng)
    # Less half the variance, so that the noise multiplies the price by 1 on average.
    returns = rng.normal(-(sigma**2) / 2, sigma, count) + market.shared_moves()
    returns[1:] += np.log1p(market.expected_return(market.acting(signal)[:-1]))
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
    return opens, high, low, close, np.round(rng.lognormal(9, 0.5, count)), signal


def optimal_levels(
    signal: np.ndarray, positions: Sequence[float], cost: float, source: str = "synthetic:planted"
) -> np.ndarray:
    """The level that the best policy chooses at each close of one symbol, starting flat.

    `cost` is the share of traded value that is lost: `(fee_bps + slippage_bps) / 10_000`. The
    policy knows its level and the signals so far, and maximises the long-run `expected_gain`.
    """
    levels, market = np.asarray(positions, np.float64), SyntheticMarket.from_source(source)
    # A state is the last lead + 1 signals, as a number in base 3 whose first digit acts next.
    waiting = 3**market.lead
    states = np.arange(3 * waiting)
    returns = market.expected_return(SIGNALS[states // waiting])
    following = 3 * (states % waiting)[:, None] + np.arange(3)
    stays = (states % 3)[:, None] == np.arange(3)
    chance = np.where(stays, market.persistence, (1 - market.persistence) / 2)
    traded = np.abs(levels[:, None] - levels)
    # [state, present level, next level]. The tiny extra cost breaks ties in favour of holding.
    gain = returns[:, None, None] * levels - (cost + 1e-12) * traded
    value = np.zeros((len(states), len(levels)))
    for _ in range(1000):  # relative value iteration
        worth = gain + chance[:, None, :] @ value[following]
        value = worth.max(axis=2) - worth.max()
    policy, action, actions = worth.argmax(axis=2).tolist(), list(positions).index(0), []
    state = len(states) // 2  # every signal 0
    for value_now in np.asarray(signal).astype(int).tolist():
        state = 3 * (state % waiting) + value_now + 1
        action = policy[state][action]
        actions.append(action)
    return levels[actions]


def optimal_book(
    signals: np.ndarray, positions: Sequence[float], max_names: int, source: str = "synthetic:panel"
) -> np.ndarray:
    """The levels `[names, bars]` that a book with no costs does best to choose, from `signals` of
    that shape: at each close, the `max_names` positions that are expected to gain most."""
    levels, market = np.asarray(positions, np.float64), SyntheticMarket.from_source(source)
    returns = market.expected_return(np.array([market.acting(signal) for signal in signals]))
    best = levels[(returns[..., None] * levels).argmax(2)]
    place = (-best * returns).argsort(0).argsort(0)
    return np.where(place < max_names, best, 0.0)


def expected_gain(
    signal: np.ndarray, levels: np.ndarray, cost: float, source: str = "synthetic:planted"
) -> float:
    """The sum of expected simple returns after costs, free of price noise, of starting flat and
    choosing `levels[t]` at the close where the signal is `signal[t]`."""
    levels, market = np.asarray(levels, np.float64), SyntheticMarket.from_source(source)
    returns = market.expected_return(market.acting(np.asarray(signal)))
    return float(levels @ returns - cost * np.abs(np.diff(levels, prepend=0)).sum())
