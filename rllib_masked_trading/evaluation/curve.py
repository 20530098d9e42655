"""An equity curve, and the figures that need nothing else."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.years import bars_per_year

ROUNDING = 1e-12  # a return or a spread of returns below this is none


@dataclass(frozen=True)
class Curve:
    time: np.ndarray  # int64 [T + 1], in microseconds and rising
    equity: np.ndarray  # [T + 1]
    interest_rate: float = 0.0  # what cash earns in 365 days
    yearly: float = 0.0  # its bars a year, where more is known of that than its times tell

    @classmethod
    def of_cash(cls, time: np.ndarray, cash: float, interest_rate: float) -> Self:
        growth = 1 + cls(time, np.ones(len(time)), interest_rate).interest
        return cls(time, cash * np.append(1.0, np.cumprod(growth)), interest_rate)

    @cached_property
    def returns(self) -> np.ndarray:
        """[T]: r[t] = equity[t + 1] / equity[t] − 1. Ruin is -1, and each one after it 0."""
        before, after = self.equity[:-1], np.maximum(self.equity[1:], 0)
        return np.divide(after, before, out=np.ones(len(before)), where=before > 0) - 1

    @cached_property
    def excess(self) -> np.ndarray:
        """[T]: x[t] = r[t] − interest[t], the return less what cash would have earned."""
        if not self.interest_rate:
            return self.returns
        excess = self.returns - self.interest * (self.equity[:-1] > 0)
        return np.where(np.abs(excess) < 1e-14, 0.0, excess)  # a flat account's is rounding

    @property
    def interest(self) -> np.ndarray:
        """[T]: the rate × the days from each time to the next / 365."""
        return self.interest_rate * np.diff(self.time) / (365 * DAY)

    @property
    def divisor(self) -> np.ndarray:
        """[T + 1]: the equity, or infinity where there is none, so that any share of it is 0."""
        return np.where(self.equity > 0, self.equity, np.inf)

    @property
    def years(self) -> float:
        """Of trading, so that a week's five sessions count as a week."""
        return len(self.returns) / self.bars_per_year if self.bars_per_year else 0.0

    @cached_property
    def bars_per_year(self) -> float:
        return self.yearly or bars_per_year(self.time)

    @property
    def objective(self) -> float:
        """Σ log(1 + return) / years, where ruin keeps a millionth."""
        growth = np.log(max(self.equity[-1] / self.equity[0], 1e-6))
        return float(growth / self.years) if self.years else 0.0

    @property
    def total_return(self) -> float:
        """equity[T] / equity[0] − 1."""
        return float(self.equity[-1] / self.equity[0] - 1)

    @property
    def sharpe(self) -> float:
        """mean(x) / sd(x) × √(bars a year), of the excess returns x."""
        return sharpe_per_bar(self.excess) * math.sqrt(self.bars_per_year)

    @property
    def sortino(self) -> float | None:
        """mean(x) / √mean(min(x, 0)²) × √(bars a year). None when no bar lost money."""
        losses = np.minimum(self.excess, 0)
        if not (losses < -ROUNDING).any():
            return None
        return float(self.excess.mean() * np.sqrt(self.bars_per_year / np.mean(losses**2)))

    @property
    def drawdown(self) -> np.ndarray:
        """[T + 1]: 1 − equity[t] / max(equity[0..t]), the share lost since the peak."""
        return 1 - self.equity / np.maximum.accumulate(self.equity)

    def figures(self) -> dict[str, float | None]:
        return {
            "total_return": self.total_return,
            "sharpe": self.sharpe,
            "sortino": self.sortino,
            "max_drawdown": float(self.drawdown.max()),
        }

    def monthly_returns(self) -> dict[str, float]:
        """∏(1 + r) − 1 by `YYYY-MM` in UTC. A return belongs to the month in which it ends."""
        months = self.time[1:].astype("M8[us]").astype("M8[M]")
        names, starts = np.unique(months, return_index=True)
        growth = np.multiply.reduceat(1 + self.returns, starts) if len(starts) else ()
        return {str(name): float(value - 1) for name, value in zip(names, growth, strict=True)}


def sharpe_per_bar(returns: np.ndarray) -> float:
    """mean / sd of `[T]` returns, with T − 1 degrees of freedom; 0 if they never vary."""
    spread = returns.std(ddof=1) if len(returns) > 1 else 0.0
    return float(returns.mean() / spread) if spread > ROUNDING else 0.0


def sharpe_of_sums(
    count: np.ndarray, total: np.ndarray, squares: np.ndarray, ddof: int = 0
) -> np.ndarray:
    """m / √((Σ r² − m Σ r) / (count − ddof)) with m = Σ r / count, element by element."""
    mean = total / np.maximum(count, 1)
    spread = np.sqrt(np.maximum(squares - total * mean, 0) / np.maximum(count - ddof, 1))
    # That difference keeps only half of the digits, so equal returns leave a spread of rounding.
    varies = spread > np.maximum(ROUNDING, 1e-6 * np.abs(mean))
    return np.divide(mean, spread, out=np.zeros(total.shape), where=varies)
