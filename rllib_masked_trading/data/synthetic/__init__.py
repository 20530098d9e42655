"""Markets whose truth is known, and their best policies."""

from rllib_masked_trading.data.synthetic.markets import synthetic_bars
from rllib_masked_trading.data.synthetic.optimum import (
    Optimum,
    expected_gain,
    optimal_book,
    optimal_levels,
)

__all__ = ["Optimum", "expected_gain", "optimal_book", "optimal_levels", "synthetic_bars"]
