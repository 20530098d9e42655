"""An equity curve, and the figures that need nothing else."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from rllib_masked_trading.data.bars import DAY

YEAR = 365.25 * DAY


@dataclass(frozen=True)
class Curve:
    time: np.ndarray  # int64 microseconds, rising
    equity: np.ndarray
    interest_rate: float = 0.0  # what cash earns in 365 days

    @classmethod
    def of_cash(cls, time: np.ndarray, cash: float, interest_rate: float) -> Self:
        growth = 1 + cls(time, np.ones(len(time)), interest_rate).interest
        return cls(time, cash * np.append(1.0, np.cumprod(growth)), interest_rate)

    @cached_property
    def returns(self) -> np.ndarray:
        """Simple returns from each time to the next. Ruin is -1, and each one after it 0."""
        before, after = self.equity[:-1], np.maximum(self.equity[1:], 0)
        return np.divide(after, before, out=np.ones(len(before)), where=before > 0) - 1

    @cached_property
    def excess(self) -> np.ndarray:
        """The returns, less what cash would have earned."""
        if not self.interest_rate:
            return self.returns
        excess = self.returns - self.interest * (self.equity[:-1] > 0)
        return np.where(np.abs(excess) < 1e-14, 0.0, excess)  # a flat account's is rounding

    @property
    def interest(self) -> np.ndarray:
        return self.interest_rate * np.diff(self.time) / (365 * DAY)

    @property
    def years(self) -> float:
        return float(self.time[-1] - self.time[0]) / YEAR

    @property
    def bars_per_year(self) -> float:
        """Counted, so that weekends, holidays and trading hours need no setting."""
        return len(self.returns) / self.years if self.years else 0.0

    @property
    def total_return(self) -> float:
        return float(self.equity[-1] / self.equity[0] - 1)

    @property
    def sharpe(self) -> float:
        """Annualised, and in excess of the interest on cash."""
        return sharpe_per_bar(self.excess) * math.sqrt(self.bars_per_year)

    @property
    def sortino(self) -> float | None:
        """None when no bar lost money."""
        losses = np.minimum(self.excess, 0)
        if not losses.any():
            return None
        return float(self.excess.mean() * np.sqrt(self.bars_per_year / np.mean(losses**2)))

    @property
    def drawdown(self) -> np.ndarray:
        """The share by which equity is below its peak so far."""
        return 1 - self.equity / np.maximum.accumulate(self.equity)

    def figures(self) -> dict[str, float | None]:
        return {
            "total_return": self.total_return,
            "sharpe": self.sharpe,
            "sortino": self.sortino,
            "max_drawdown": float(self.drawdown.max()),
        }

    def monthly_returns(self) -> dict[str, float]:
        """By `YYYY-MM` in UTC. A return belongs to the month of the bar that ends it."""
        months = self.time[1:].astype("M8[us]").astype("M8[M]")
        names, starts = np.unique(months, return_index=True)
        growth = np.multiply.reduceat(1 + self.returns, starts) if len(starts) else ()
        return {str(name): float(value - 1) for name, value in zip(names, growth, strict=True)}


def sharpe_per_bar(returns: np.ndarray) -> float:
    """Mean over standard deviation; 0 for returns that never vary."""
    spread = returns.std(ddof=1) if len(returns) > 1 else 0.0
    return float(returns.mean() / spread) if spread > 1e-15 else 0.0
