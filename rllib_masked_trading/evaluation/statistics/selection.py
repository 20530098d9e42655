"""What a sweep's trials say about its winner, and about its settings."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from rllib_masked_trading.data.years import bars_per_year
from rllib_masked_trading.evaluation.curve import sharpe_per_bar
from rllib_masked_trading.evaluation.statistics.overfitting import (
    TrialSums,
    deflated_sharpe,
    overfitting_probability,
)


def luck_figures(
    returns: pd.DataFrame, winner: str, tries: int, blocks: Mapping[str, TrialSums]
) -> dict[str, float | None]:
    """`returns` is `[bars, trials]`, on validation and by time. The formulas are in `overfitting`.

    `tries` counts every checkpoint that was scored: each was a chance to be lucky. `blocks` has
    the sums of those checkpoints, by trial. One that was stored without them cannot be ranked
    without bias, and is left out of the probability of overfitting.
    """
    sums = [trial for name, trial in blocks.items() if name in returns and any(trial)]
    values, column = returns.to_numpy(), returns.columns.get_loc(winner)
    annual = np.sqrt(bars_per_year(returns.index.as_unit("us").asi8))
    deflated, threshold = deflated_sharpe(values, column, tries)
    return {
        "tries": tries,
        "validation_sharpe": sharpe_per_bar(values[:, column]) * annual,
        "luck_sharpe": threshold * annual,
        "deflated_sharpe": deflated,
        "overfitting_probability": overfitting_probability(sums),
    }


def importance(
    points: Sequence[Mapping[str, float]], scores: Sequence[float], choices: Sequence[str]
) -> dict[str, float | None]:
    """For each key, most telling first, the share of the ranking that it explains by itself.

    That is an adjusted R²: of a parabola in the setting's rank, or of a mean for each choice.
    For `[n]` scores and k terms, it is max(0, 1 − (Σ residual² / (n − k)) / variance of the ranks).
    Shares that add up to 1 would name a setting even when all are noise; these can all be 0.
    """
    table, ranks = pd.DataFrame(points), pd.Series(scores).rank().to_numpy()
    shares: dict[str, float | None] = {}
    for key, values in table.items():
        if key in choices:
            design = pd.get_dummies(values).to_numpy(float)
        else:
            design = np.vander(values.rank(pct=True).to_numpy(), 3)
        fit, _, terms, _ = np.linalg.lstsq(design, ranks)
        shares[key] = None
        if len(ranks) >= terms + 2 and ranks.var() > 0:
            unexplained = np.sum((ranks - design @ fit) ** 2) / (len(ranks) - terms)
            shares[key] = max(1 - float(unexplained / ranks.var(ddof=1)), 0.0)
    return dict(sorted(shares.items(), key=lambda item: -(item[1] or 0)))
