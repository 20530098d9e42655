"""The best policy of a synthetic market, by dynamic programming on its true model.

It judges what is learned, so it shares no code with learning. A `signal` is one symbol's column
of that name; or, if the market has further columns, a table of that symbol's bars.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.synthetic.markets import (
    MAX_SIGNAL,
    SIGNALS,
    SPREAD,
    Columns,
    Panel,
    SyntheticMarket,
)
from rllib_masked_trading.errors import UserError

MAX_SWEEPS = 20_000
MAX_VALUES = 2_000_000  # states × levels × bars of a minimum hold
TIE = 1e-12  # a cost that breaks ties in favour of holding


class Chain(NamedTuple):
    """One of a market's columns, as a Markov chain. They are independent of each other."""

    moves: Any  # [states, states], dense or sparse: the chance of each next state
    returns: np.ndarray  # [states]: what it adds to the expected return
    costs: np.ndarray  # [states]: and to the cost of trading
    locate: Callable[[np.ndarray], np.ndarray]  # the column's states, or places between two


class Optimum:
    """The policy with the highest long-run `expected_gain` a bar.

    `cost` is the share of traded value that is lost: `(fee_bps + slippage_bps) / 10_000`. Half of
    the market's own spread, if it has one, is lost too.
    """

    def __init__(
        self,
        source: str,
        positions: Sequence[float],
        cost: float,
        risk_aversion: float = 0,
        min_hold_bars: int = 0,
    ) -> None:
        self.market, self.cost = SyntheticMarket.from_source(source), cost
        self.positions, self.hold = np.sort(positions).astype(float), max(min_hold_bars, 1)
        self.flat, self.chains = sorted(positions).index(0), _chains(self.market)
        size = np.prod([len(chain.costs) for chain in self.chains]) * len(positions) * self.hold
        if size > MAX_VALUES:
            raise UserError(f"the optimum of {source} has over {MAX_VALUES:,} states, the limit")
        returns = self.market.drift + sum(np.ix_(*(chain.returns for chain in self.chains)))
        gains = np.multiply.outer(returns, self.positions)
        self.worth = self._solve(gains - _risk(self.market, self.positions, risk_aversion))

    def _solve(self, gains: np.ndarray) -> np.ndarray:
        """`[*states, 2, levels]`: the worth of keeping each level, and of trading to it, before
        the trade's cost. By value iteration, relative to being flat in the same state."""
        costs = self.cost + np.sum(np.meshgrid(*(c.costs for c in self.chains), indexing="ij"), 0)
        paid = np.multiply.outer(costs, self.positions)
        # [*states, decisions that are still forced, level]
        value = np.zeros((*gains.shape[:-1], self.hold, len(self.positions)))
        for _ in range(MAX_SWEEPS):
            ahead = value
            for axis, chain in enumerate(self.chains):
                ahead = np.moveaxis(ahead, axis, 0)
                expected = chain.moves @ ahead.reshape(len(ahead), -1)
                ahead = np.moveaxis(expected.reshape(ahead.shape), 0, axis)
            ahead = ahead + gains[..., None, :]
            keep = ahead[..., 0, :]
            enter = np.where(self.positions == 0, keep, ahead[..., -1, :])
            # Costs are linear, so the best sale and the best purchase are running maxima.
            sale = np.maximum.accumulate(enter + paid, -1) - paid
            purchase = np.maximum.accumulate((enter - paid)[..., ::-1], -1)[..., ::-1] + paid
            free = np.maximum(keep, np.maximum(sale, purchase))
            last, value = value, np.concatenate([free[..., None, :], ahead[..., :-1, :]], -2)
            value -= free[..., self.flat, None, None]
            if np.abs(value - last).max() <= 1e-7 * np.abs(gains).max():
                break
        return np.stack([keep, enter], -2)

    def choices(self, signal: Any) -> np.ndarray:
        """`[bars, levels]`: which of the sorted `positions` it takes from each, when free to."""
        return np.stack([worth.argmax(1) for worth in self._worths(signal)], 1)

    def regret(self, signal: Any, levels: np.ndarray) -> float:
        """What choosing `levels` gives up, with no minimum hold. On average that is the gap between
        the two `expected_gain`s, but it holds no luck in where the signal went next."""
        chosen = np.abs(np.subtract.outer(levels, self.positions)).argmin(1)
        held, total = np.append(self.flat, chosen[:-1]), 0.0
        for i, worth in enumerate(self._worths(signal)):
            total += (worth.max(1) - worth[np.arange(len(chosen)), chosen])[held == i].sum()
        return total

    def _worths(self, signal: Any) -> Iterator[np.ndarray]:
        """For each level held, `[bars, levels]`: the worth of each choice, after its cost."""
        from scipy.interpolate import interpn

        columns = _columns(self.market, signal)
        places = [c.locate(x) for c, x in zip(self.chains, columns.values(), strict=True)]
        states = [np.arange(len(chain.costs)) for chain in self.chains]
        keep, enter = interpn(states, self.worth, np.stack(places, 1)).swapaxes(0, 1)
        costs = _costs(columns, self.cost) + TIE
        for i, level in enumerate(self.positions):
            worth = enter - np.outer(costs, np.abs(self.positions - level))
            worth[:, i] = keep[:, i]
            yield worth

    def levels(self, signal: Any) -> np.ndarray:
        """The level that it chooses at each close, starting flat."""
        action, forced, actions = self.flat, 0, []
        for choice in self.choices(signal).tolist():
            forced -= 1
            if forced <= 0 and choice[action] != action:
                action = choice[action]
                forced = 0 if action == self.flat else self.hold
            actions.append(action)
        return self.positions[actions]


def optimal_levels(
    signal: Any,
    positions: Sequence[float],
    cost: float,
    source: str = "synthetic:planted",
    risk_aversion: float = 0,
    min_hold_bars: int = 0,
) -> np.ndarray:
    """The level that the `Optimum` chooses at each close of one symbol, starting flat."""
    return Optimum(source, positions, cost, risk_aversion, min_hold_bars).levels(signal)


def optimal_book(
    signals: np.ndarray, positions: Sequence[float], max_names: int, source: str = "synthetic:panel"
) -> np.ndarray:
    """The levels `[names, bars]` that a book with no costs does best to choose, from `signals` of
    that shape: at each close, the `max_names` positions that are expected to gain most."""
    levels, market = np.asarray(positions, np.float64), SyntheticMarket.from_source(source)
    returns = np.array([market.expected_returns(_columns(market, signal)) for signal in signals])
    best = levels[(returns[..., None] * levels).argmax(2)]
    place = (-best * returns).argsort(0).argsort(0)
    return np.where(place < max_names, best, 0.0)


def expected_gain(
    signal: Any,
    levels: np.ndarray,
    cost: float,
    source: str = "synthetic:planted",
    risk_aversion: float = 0,
) -> float:
    """The sum of expected simple returns after costs, free of price noise, of starting flat and
    choosing `levels[t]` at the close where the signal is `signal[t]`. Each bar also loses
    `risk_aversion / 2 × its variance × level²`."""
    levels, market = np.asarray(levels, np.float64), SyntheticMarket.from_source(source)
    columns = _columns(market, signal)
    paid = _costs(columns, cost) @ np.abs(np.diff(levels, prepend=0))
    risk = _risk(market, levels, risk_aversion).sum()
    return float(levels @ market.expected_returns(columns) - paid - risk)


def _columns(market: SyntheticMarket, signal: Any) -> Columns:
    table = signal if hasattr(signal, "keys") and np.ndim(signal) != 1 else {"signal": signal}
    if missing := [name for name in market.features if name not in table]:
        raise UserError(f"this market also has {', '.join(missing)}; give a table of its bars")
    return {name: np.asarray(table[name], np.float64) for name in market.features}


def _costs(columns: Columns, cost: float) -> np.ndarray:
    return cost + columns.get(SPREAD, np.zeros(len(columns["signal"]))) / 2e4


def _risk(market: SyntheticMarket, levels: np.ndarray, risk_aversion: float) -> np.ndarray:
    return risk_aversion / 2 * market.noise**2 * levels**2


def _chains(market: SyntheticMarket) -> list[Chain]:
    """One for each of `market.features`."""
    if not isinstance(market, Panel):
        return [_announcements(market)]
    if market.lead:
        raise UserError("the optimum of a normal signal is known only with lead=0")
    step = 0.02 if len(market.gains) == 1 else 0.125
    chains = [_normal(market.gains[n], rho, step) for n, rho in market.persistences.items()]
    if market.spread_bps:
        stays, costs = market.spread_persistence, np.array([0, market.spread_bps / 2e4])
        chains.append(Chain(np.where(np.eye(2), stays, 1 - stays), np.zeros(2), costs, np.sign))
    return chains


def _announcements(market: SyntheticMarket) -> Chain:
    """A state is the last lead + 1 signals, as a number in base 3 whose first digit acts next."""
    from scipy.sparse import csr_array

    waiting = 3**market.lead
    states = np.arange(3 * waiting)
    following = 3 * (states % waiting)[:, None] + np.arange(3)
    stays = (states % 3)[:, None] == np.arange(3)
    chance = np.where(stays, market.persistence, (1 - market.persistence) / 2)
    moves = csr_array((chance.ravel(), (states.repeat(3), following.ravel())))

    def locate(signal: np.ndarray) -> np.ndarray:  # before the first bar, every signal is 0
        digits = 3 ** np.arange(market.lead + 1)
        return len(states) // 2 + np.convolve(signal, digits)[: len(signal)]

    returns = market.gains["signal"] * SIGNALS[states // waiting]
    return Chain(moves, returns, np.zeros(len(states)), locate)


def _normal(gain: float, persistence: float, step: float) -> Chain:
    """An AR(1) signal on a grid, which is no coarser than a bar's news so that it can move."""
    news = max(np.sqrt(1 - persistence**2), 0.01)
    grid = np.linspace(-MAX_SIGNAL, MAX_SIGNAL, 2 * round(MAX_SIGNAL / min(step, news)) + 1)
    moves = np.exp(-(((grid - persistence * grid[:, None]) / news) ** 2) / 2)
    moves[moves < 1e-30] = 0  # subnormal numbers are slow
    moves /= moves.sum(1, keepdims=True)
    states = np.arange(len(grid))
    return Chain(moves, gain * grid, np.zeros(len(grid)), lambda x: np.interp(x, grid, states))
