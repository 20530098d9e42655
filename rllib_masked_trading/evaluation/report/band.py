"""The no-trade band: the level chosen, against the most used feature and the level held."""

from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.synthetic.markets import SPREAD
from rllib_masked_trading.data.synthetic.optimum import Optimum
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.charts import AMBER, BLUE, GREEN, GREY, RED, Figure
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.settings import Flat

MAX_DECISIONS = 500_000
MIN_BINS, MAX_BINS, MIN_DECISIONS = 8, 80, 3  # the last, for a point
TAIL = 0.005  # of the feature's values, on either side, that are left out
HELD = (0.02, 0.25, 0.5, 0.75, 0.98)  # the quantiles of the level held that get a line
TRUTH = {"color": "rgba(125,133,148,0.35)", "width": 9}


class Band(NamedTuple):
    feature: str
    figure: Figure
    has_truth: bool


def band(analysis: Analysis, settings: Flat) -> Band | None:
    """From the decisions that were made, so it shows any network, in a book and under rules."""
    backtest, use = analysis.backtest, analysis.summary["feature_use"]
    if not use:
        return None
    spec, log = backtest.policies[-1].manifest.features, backtest.log
    assert spec
    # Where none is used, the last: the user's own columns come after the built-in features.
    label = max(reversed(spec.labels), key=lambda k: use["features"][k]["decisions_changed"])
    raw = next(islice(spec.raw(backtest.scenario.bars), spec.labels.index(label), None))
    x, held = raw[log.row[:MAX_DECISIONS]], log.account["level"][:MAX_DECISIONS]
    chosen = log.target[:MAX_DECISIONS]
    if not (own := curves(x, held, chosen)):
        return None
    lines = []
    if best := _best_decisions(backtest, settings):
        group = {"name": "Best policy", "legendgroup": "best", "legendrank": 2000, "line": TRUTH}
        for i, points in enumerate(curves(x, *best).values()):
            lines.append(points | group | {"mode": "lines", "showlegend": i == 0})
    for level, points in own.items():
        style = {"line": {"color": _colour(level, list(own)), "width": 2}, "marker": {"size": 4}}
        lines.append(points | style | {"name": f"Held {level:.3g}", "mode": "lines+markers"})
    positions = backtest.scenario.levels["value"]
    span = [positions.min() - np.ptp(positions) / 20, positions.max() + np.ptp(positions) / 20]
    axes = {
        "xaxis": {"title": {"text": charts.escaped(label, 40)}, "hoverformat": ".3~g"},
        "yaxis": {"title": {"text": "Level chosen"}, "hoverformat": ".3~f", "range": span},
    }
    return Band(label, charts.figure(lines, 320, showlegend=True, **axes), bool(best))


def curves(x: np.ndarray, held: np.ndarray, chosen: np.ndarray) -> dict[float, Figure]:
    """For a few levels held: the mean of `x` and of the level chosen, in equal bins of `x`."""
    if not (known := np.isfinite(x)).any():
        return {}
    low, high = np.quantile(x[known], [TAIL, 1 - TAIL])
    inside = known & ((x >= low) & (x <= high) | (low == high))
    x, held, chosen = x[inside], held[inside], chosen[inside]
    count = int(np.clip(np.sqrt(len(x)) / 2, MIN_BINS, MAX_BINS))
    bins, found = np.searchsorted(np.linspace(low, high, count + 1), x), {}
    for level in np.unique(np.quantile(held, HELD, method="nearest")) if len(x) else ():
        own = held == level
        counts = np.bincount(bins[own])
        if (kept := counts >= MIN_DECISIONS).any():
            means = (np.bincount(bins[own], v[own])[kept] / counts[kept] for v in (x, chosen))
            found[float(level)] = dict(zip("xy", map(charts.rounded, means), strict=True))
    return found


def _colour(level: float, levels: list[float]) -> str:
    """Long is blue and short is red, as in a book's holdings; smaller sizes take other colours."""
    if level == 0:
        return GREY
    larger = sum(other / level > 1 for other in levels)
    own = (BLUE, GREEN) if level > 0 else (RED, AMBER)
    return (*own, *charts.RUNS[4:7])[larger]


def _best_decisions(backtest: Backtest, settings: Flat) -> tuple[np.ndarray, np.ndarray] | None:
    """The levels that the optimum holds and chooses, if these are a costly market's bars."""
    scenario, source = backtest.scenario, str(settings.get("data.source"))
    account, columns = scenario.account, scenario.bars.columns
    unpaid = (SPREAD in columns) != (account.spread_column == "spread")
    if not source.startswith("synthetic:costly") or unpaid or account.by_symbol or account.is_sized:
        return None
    cost, rows = (account.fee_bps + account.slippage_bps) / 1e4, backtest.log.row[:MAX_DECISIONS]
    aversion, hold = settings.get("reward.risk_aversion") or 0, scenario.rules.min_hold_bars
    try:
        optimum = Optimum(source, account.positions, cost, aversion, hold)
        chosen = [
            optimum.levels({name: values[rows[start:stop]] for name, values in columns.items()})
            for start, stop in pairwise([*np.flatnonzero(backtest.log.first[: len(rows)]), None])
        ]
    except UserError:  # it has too many states, or its signal comes early
        return None
    return np.concatenate([np.append(0, own[:-1]) for own in chosen]), np.concatenate(chosen)
