"""Whether a backtest's returns are more than chance, and more than the market's own drift."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import stdtr

from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.curve import sharpe_of_sums
from rllib_masked_trading.evaluation.statistics.book_sources import sources
from rllib_masked_trading.evaluation.statistics.resampling import block_length, resample

LEVEL = 0.025  # one-sided, so that it agrees with the lower end of a 95% interval
MIN_RETURNS = 30
RESAMPLES = 2000
MAX_PIECES = 2000  # a longer series is resampled as this many sums of neighbouring bars


def level(look: int | None) -> float:
    """The p-value that an edge needs, 0.025 / look². Over all looks, these add up to 0.041."""
    return LEVEL / (look or 1) ** 2


@dataclass(frozen=True)
class Evidence:
    """A p-value is the share of resampled histories in which that mean is 0 or less.

    In a book, timing takes in the picking of names: all but holding the market.
    """

    p_profit: float
    p_timing: float
    timing_return: float  # a year, not compounded
    sharpe_interval: tuple[float, float]  # 95%
    block_bars: float  # the mean length of a resampled block


def weigh(backtest: Backtest) -> Evidence | None:
    """None when there are too few bars to resample."""
    curve = backtest.curve
    if len(curve.returns) < MIN_RETURNS:
        return None
    parts = sources(backtest) if backtest.log.book else None
    timing = parts.timing + parts.picking if parts else timing_returns(backtest)
    return bootstrap(curve.excess, timing, curve.bars_per_year)


def timing_returns(backtest: Backtest) -> np.ndarray:
    """[T]: what each bar earned after costs, less what the symbol's average level would have.

    For one symbol that is (level - mean level) × (return - mean return), plus the effect of costs,
    gaps and stops. Any fixed level, long or short, earns nothing by this measure, and nor does
    being long at random times in a rising market. It uses the chosen level, not the exposure: that
    drifts with the price, and a drift that follows past prices would pass for skill.
    """
    log, scenario = backtest.log, backtest.scenario
    now = np.flatnonzero(~log.first)
    before, owner = now - 1, backtest.owner[now]
    fills = {name: log.fills[name][now] for name in ("order_quantity", "unfilled", "interest")}
    rows, close, equity = log.row[before], scenario.bars.worth, log.equity[before]
    # Funding is part of what the market gives a holder, and interest is no one's skill.
    funding = scenario.term("funding", rows) * scenario.adjusted_open(rows + 1)
    market, price = (close[rows + 1] - funding) / close[rows] - 1, scenario.tape["close"][rows]
    ordered = fills["order_quantity"] * (scenario.restated_close(rows) / price)  # in old shares
    quantity = log.account["quantity"][before] + ordered
    chosen = log.target[before]
    level = np.where(fills["unfilled"], log.account["level"][before], chosen)
    level *= backtest.level_weights[before]
    frictions = log.equity[now] - equity - fills["interest"] - quantity * price * market
    frictions = np.divide(frictions, equity, out=np.zeros(len(now)), where=equity > 0)

    def centred(values: np.ndarray) -> np.ndarray:
        return values - np.bincount(owner, values)[owner] / np.bincount(owner)[owner]

    timing = centred(level) * centred(market) + frictions
    time, place = backtest.timeline
    return np.bincount(place[now], timing, len(time))[1:] / len(backtest.scenario.symbols)


def bootstrap(returns: np.ndarray, timing: np.ndarray, bars_per_year: float) -> Evidence:
    """Politis and Romano's stationary bootstrap, whose blocks keep runs and volatility clusters.

    `returns` and `timing` are `[T]`, and are resampled together. The interval is the 2.5% and 97.5%
    quantiles of the resamples' Sharpe ratios.
    """
    starts = np.linspace(0, len(returns), min(len(returns), MAX_PIECES), endpoint=False).astype(int)
    series = np.stack([np.ones(len(returns)), returns, returns**2, timing], axis=1)
    pieces = np.add.reduceat(series, starts)
    size = len(pieces)
    block = max(block_length(pieces[:, 1]), block_length(pieces[:, 3]), size ** (1 / 3))
    drawn = _times_drawn(size, round(block))
    count, total, squares, timed = np.array([times @ pieces for times in drawn]).T
    sharpe = sharpe_of_sums(count, total, squares, ddof=1)
    low, high = np.quantile(sharpe, [LEVEL, 1 - LEVEL]) * math.sqrt(bars_per_year)
    return Evidence(
        p_profit=_p_value(total, size / block),
        p_timing=_p_value(timed, size / block),
        timing_return=float(timing.mean() * bars_per_year),
        sharpe_interval=(float(low), float(high)),
        block_bars=round(block) * len(returns) / len(pieces),
    )


@lru_cache(8)  # a policy, its lead over each baseline and a book's sources mostly ask for the same
def _times_drawn(size: int, block: int) -> list[np.ndarray]:
    """For each resample, `[size]`: how often it holds each piece, which is once on average."""
    random = np.random.default_rng(0)
    samples = (resample(size, block, random) for _ in range(RESAMPLES))
    return [np.bincount(sample, minlength=size).astype(np.uint8) for sample in samples]


def _p_value(totals: np.ndarray, blocks: float) -> float:
    """(1 + the number of `[resamples]` totals that are ≤ 0) / (1 + resamples).

    A late look needs a smaller p-value than the resamples can count. So where none of them
    lost, it is the tail of Student's t, for as many observations as there are blocks.
    """
    losses = int((totals <= 1e-12).sum())  # rounding is no profit
    counted = (1 + losses) / (1 + len(totals))
    if losses:
        return counted
    return min(counted, float(stdtr(blocks - 1, -totals.mean() / max(totals.std(), 1e-15))))
