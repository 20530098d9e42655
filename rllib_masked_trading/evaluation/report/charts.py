"""Plotly figures as plain dicts, each with a bounded number of points.

Plotly reads tags in its labels, so users' text goes in the page around a chart, or is escaped.
"""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_masked_trading.evaluation.report.wording import baseline_names, setting
from rllib_masked_trading.evaluation.statistics.curve import Curve
from rllib_masked_trading.evaluation.statistics.summary import Analysis

Figure = dict[str, Any]

POINTS = 2000  # of one line
MARKERS = 1500  # trades drawn on one price
LINES = 60  # of one chart
# Middle tones, which read on a white page and on a dark one.
BLUE, GREY, GREEN, RED, AMBER = "#3478e5", "#7d8594", "#23984f", "#e0483a", "#c0841c"
PALE, FAINT = "rgba(52,120,229,0.35)", "rgba(125,133,148,0.5)"
RUNS = (BLUE, AMBER, GREEN, RED, "#9b6ae0", "#17a2b0", "#d95fa7", GREY)
BASELINES = {
    "buy_and_hold": {"color": GREY},
    "long_under_rules": {"color": GREY, "dash": "dot"},
    "equal_weight": {"color": GREY, "dash": "dot"},
    "flat": {"color": "#c4c8d0", "dash": "dash"},
    "random_legal": {"color": AMBER},
    "ridge": {"color": GREEN},
}
LEARNING = {
    "validation_score": "Validation score",
    "episode_return_mean": "Mean episode return in training",
    "entropy": "Entropy",
    "value_loss": "Value loss",
    "q_loss": "Q loss",
}


def colour(run: int) -> str:
    return RUNS[run % len(RUNS)]


def thin(values: np.ndarray, points: int = POINTS) -> np.ndarray:
    """Indices that keep the ends, and each stretch's highest and lowest value."""
    if len(values) <= points:
        return np.arange(len(values))
    width = -(-2 * len(values) // points)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    kept = [starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)]
    return np.unique(np.concatenate([*kept, [0, len(values) - 1]]))


def equity(analysis: Analysis, name: str, seeds: Sequence[Curve] = ()) -> Figure:
    curve, names = analysis.backtest.curve, baseline_names(analysis.summary)
    lines = [
        line(other.time, other.equity, names[key], BASELINES[key])
        for key, other in analysis.baselines.items()
    ]
    for i, seed in enumerate(seeds[:LINES]):
        pale = line(seed.time, seed.equity, "Other seeds", {"color": PALE}, POINTS // 4)
        lines.append(pale | {"legendgroup": "seeds", "showlegend": i == 0, "hoverinfo": "skip"})
    lines.append(line(curve.time, curve.equity, name, {"color": BLUE, "width": 2.2}))
    lines[-1]["legendrank"] = 1
    axis: Figure = {"hoverformat": ",.0f"}
    # Scaled to the policy and the market: random play can lose so much that it flattens both.
    both = np.concatenate([curve.equity, analysis.baselines["buy_and_hold"].equity])
    if both.min() > 0 and both.max() > 20 * both.min():
        axis |= {"type": "log", "range": np.log10([both.min() / 4, both.max() * 2]).tolist()}
    return figure(lines, 340, yaxis=axis, showlegend=True)


def drawdown(analysis: Analysis, name: str) -> Figure:
    curve, held = analysis.backtest.curve, analysis.baselines["buy_and_hold"]
    own = line(curve.time, -curve.drawdown, name, {"color": BLUE})
    own |= {"fill": "tozeroy", "fillcolor": "rgba(29,95,209,0.12)", "legendrank": 1}
    label = baseline_names(analysis.summary)["buy_and_hold"]
    lines = [line(held.time, -held.drawdown, label, {"color": GREY}), own]
    return figure(lines, 220, yaxis={"tickformat": ".1~%"}, showlegend=True)


def trades(analysis: Analysis, symbol: int) -> tuple[Figure, int]:
    """One symbol's price with its latest fills, over its level. Also how many are left out."""
    scenario, log = analysis.backtest.scenario, analysis.backtest.log
    edges = [*np.flatnonzero(log.first), len(log.row)]
    entries = slice(edges[symbol], edges[symbol + 1])
    time, close = scenario.bars.time[log.row[entries]], scenario.bars.close[log.row[entries]]
    fills = analysis.trades
    fills = fills[fills["filled"] & (fills["symbol"] == scenario.symbols[symbol])]
    left_out, fills = max(len(fills) - MARKERS, 0), fills.tail(MARKERS)
    when, level = fills["timestamp"].astype("int64").to_numpy(), log.account["level"][entries]
    if left_out:
        shown = time >= when[0]
        time, close, level = time[shown], close[shown], level[shown]
    lines = [line(time, close, "Close", {"color": GREY})]
    ordered, bought = (fills["reason"] == "order").to_numpy(), (fills["quantity"] > 0).to_numpy()
    for name, chosen, shape, colour in (
        ("Buy", ordered & bought, "triangle-up", GREEN),
        ("Sell", ordered & ~bought, "triangle-down", RED),
        ("Exit by a rule", ~ordered, "x", AMBER),
    ):
        marker = {"symbol": shape, "color": colour, "size": 8 if len(fills) < 200 else 5}
        points = {"x": dates(when[chosen]), "y": _rounded(fills["price"].to_numpy()[chosen])}
        lines.append({**points, "name": name, "mode": "markers", "marker": marker})
    position = line(time, level, "Level", {"color": BLUE, "shape": "hv", "width": 1})
    lines.append(position | {"yaxis": "y2", "fill": "tozeroy", "fillcolor": PALE})
    axes = {
        "xaxis": {"anchor": "y2"},
        "yaxis": {"domain": [0.28, 1]},
        "yaxis2": {"domain": [0, 0.2], "automargin": True, "gridcolor": "#eceef2"},
    }
    return figure(lines, 420, showlegend=True, hovermode="closest", **axes), left_out


def learning(histories: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, Figure]:
    """A chart for each logged metric, with the first history drawn over the others."""
    figures = {}
    for key, title in LEARNING.items():
        lines = []
        for i, history in enumerate(histories[:LINES]):
            points = np.array([(row["steps"], row[key]) for row in history if key in row], float)
            if len(points):
                steps, values = points[thin(points[:, 1], 200 if i else 1000)].T
                mode = "lines+markers" if len(steps) < 30 else "lines"
                style = {"color": "rgba(107,114,128,0.4)", "width": 1} if i else {"color": BLUE}
                trace = {"x": steps.tolist(), "y": _rounded(values), "mode": mode, "line": style}
                lines.append(trace | {"name": "", "marker": {"size": 3 if i else 5}})
        if lines:
            axis = {"title": {"text": "steps"}}
            figures[title] = figure(lines[::-1], 220, xaxis=axis, hovermode="closest")
    return figures


def scores_by_setting(values: Sequence[Any], scores: Sequence[float], best: int) -> Figure:
    numeric = all(isinstance(value, int | float) and type(value) is not bool for value in values)
    axis = {"type": "category"}
    if numeric:
        wide = min(values) > 0 and max(values) > 20 * min(values)
        axis = {"type": "log" if wide else "linear", "exponentformat": "e"}
        axis["minorloglabels"] = "complete"  # not a bare 2 for 2e-3
    x = list(values) if numeric else [html.escape(setting(value), quote=False) for value in values]
    marker = {"color": [BLUE if i == best else "#9ca3af" for i in range(len(x))], "size": 8}
    points = {"x": x, "y": _rounded(np.array(scores)), "mode": "markers", "marker": marker}
    return figure([points | {"name": ""}], 220, xaxis=axis, hovermode="closest")


def figure(lines: list[Figure], height: int, **layout: object) -> Figure:
    return {"data": lines, "layout": {"height": height, **layout}}


def line(
    time: np.ndarray, values: np.ndarray, name: str, style: Figure, points: int = POINTS
) -> Figure:
    kept = thin(values, points)
    trace = {"x": dates(time[kept]), "y": _rounded(values[kept]), "line": {"width": 1.3, **style}}
    return {**trace, "name": name, "mode": "lines"}


def dates(time: np.ndarray) -> list[str]:
    """As text: Plotly would shift numbers to the reader's time zone."""
    return np.datetime_as_string(time.astype("M8[us]"), unit="auto").tolist()


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values.tolist()]
