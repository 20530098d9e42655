"""Plotly figures as plain dicts, each with a bounded number of points.

Plotly reads tags in its labels, so users' text goes in the page around a chart, or is escaped.
"""

import html
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report.packing import floats, milliseconds
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import History, baseline_names, setting, subject

Figure = dict[str, Any]

POINTS = 2000  # of one line on the screen
BARS = 250_000  # that the page holds of a main line; of a baseline, it holds a fifth
LINES = 60  # of one chart
# Middle tones, which read on a white page and on a dark one.
BLUE, GREY, GREEN, RED, AMBER = "#3478e5", "#7d8594", "#23984f", "#e0483a", "#c0841c"
PALE, WASH, FAINT = "rgba(52,120,229,0.35)", "rgba(52,120,229,0.12)", "rgba(125,133,148,0.5)"
COLOURS = {
    **{"blue": BLUE, "grey": GREY, "green": GREEN, "red": RED, "amber": AMBER},
    **{"pale": PALE, "wash": WASH},
}
PURPLE = "#9b6ae0"
RUNS = (BLUE, AMBER, GREEN, RED, PURPLE, "#17a2b0", "#d95fa7", GREY)
BASELINES = {
    "buy_and_hold": {"color": GREY},
    "long_under_rules": {"color": GREY, "dash": "dot"},
    "equal_weight": {"color": GREY, "dash": "dashdot"},
    "flat": {"color": FAINT, "dash": "dash"},
    "random_legal": {"color": AMBER},
    "ridge": {"color": GREEN},
    "trees": {"color": GREEN, "dash": "dot"},
    "trend": {"color": PURPLE},
    "momentum": {"color": PURPLE},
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


def equity(analysis: Analysis, seeds: Sequence[Curve] = ()) -> Figure:
    curve, names = analysis.backtest.curve, baseline_names(analysis.summary)
    lines = [
        line(other.time, other.equity, names[key], BASELINES[key], BARS // 5)
        for key, other in analysis.baselines.items()
    ]
    groups = (("Other seeds", list(seeds), PALE), ("Members", [*analysis.members.values()], FAINT))
    for group, others, tint in groups:
        points = BARS // 2 // int(np.clip(len(others), 1, LINES))
        for i, other in enumerate(others[:LINES]):
            pale = line(other.time, other.equity, group, {"color": tint}, points)
            lines.append(pale | {"legendgroup": group, "showlegend": i == 0, "hoverinfo": "skip"})
    own = line(curve.time, curve.equity, subject(analysis.summary), {"color": BLUE, "width": 2.2})
    lines.append(own | {"legendrank": 1})
    axis: Figure = {"hoverformat": ",.0f"}
    # Scaled to the policy and the market: random play can lose so much that it flattens both.
    both = np.concatenate([curve.equity, analysis.baselines["buy_and_hold"].equity])
    if _needs_log_scale(both):
        axis |= {"type": "log", "range": np.log10([both.min() / 4, both.max() * 2]).tolist()}
    return figure(lines, 340, yaxis=axis, showlegend=True, **fold_marks(analysis))


def runs(curves: Mapping[str, Curve]) -> Figure:
    lines, points = [], min(4 * BARS // len(curves), BARS)
    for i, (name, curve) in enumerate(curves.items()):
        style = {"color": colour(i), "width": 1.6, "dash": "dot" if i >= len(RUNS) else "solid"}
        lines.append(line(curve.time, curve.equity, escaped(name, 30), style, points))
    every = np.concatenate([curve.equity for curve in curves.values()])
    kind = "log" if _needs_log_scale(every) else "linear"
    return figure(lines, 340, yaxis={"hoverformat": ",.1f", "type": kind}, showlegend=True)


def drawdown(analysis: Analysis) -> Figure:
    curve, held = analysis.backtest.curve, analysis.baselines["buy_and_hold"]
    own = line(curve.time, -curve.drawdown, subject(analysis.summary), {"color": BLUE})
    own |= {"fill": "tozeroy", "fillcolor": WASH, "legendrank": 1}
    label = baseline_names(analysis.summary)["buy_and_hold"]
    lines = [line(held.time, -held.drawdown, label, {"color": GREY}, BARS // 5), own]
    shapes = fold_marks(analysis).get("shapes", [])
    return figure(lines, 220, yaxis={"tickformat": ".1~%"}, showlegend=True, shapes=shapes)


def fold_marks(analysis: Analysis) -> Figure:
    """For a layout: each test period of a walk-forward, numbered, and every other one shaded."""
    if not (walk := analysis.summary.get("walk_forward")):
        return {}
    ends = analysis.backtest.curve.time[[0, -1]].astype("M8[us]")
    # As text: Plotly would shift numbers to the reader's time zone.
    folds, (first, last) = walk["folds"], np.datetime_as_string(ends, "auto").tolist()
    cuts = [first, *(fold["bars"]["test"][0][:19] for fold in folds[1:]), last]
    tall = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    look = {"type": "rect", "line": {"width": 0}, "fillcolor": "rgba(125,133,148,0.13)"}
    place = {"yref": "paper", "y": 1, "xanchor": "left", "yanchor": "top", "showarrow": False}
    word = "Fold " * (len(folds) <= 5)  # more would not fit a phone
    return {
        "shapes": [{"x0": a, "x1": b, **tall, **look} for a, b in list(pairwise(cuts))[1::2]],
        "annotations": [
            {"x": cuts[i], "text": f"{word}{i + 1}", **place}
            for i in range(0, len(folds), -(-len(folds) // 12))
        ],
    }


def learning(histories: Sequence[History]) -> dict[str, Figure]:
    """A chart for each logged metric, with the first history drawn over the others."""
    figures = {}
    for key, title in LEARNING.items():
        lines = []
        for i, history in enumerate(histories[:LINES]):
            points = np.array([(row["steps"], row[key]) for row in history if key in row], float)
            if len(points):
                x, values = points[thin(points[:, 1], 100 if i else 1000)].T
                mode = "lines+markers" if len(x) < 30 else "lines"
                style = {"color": FAINT, "width": 1} if i else {"color": BLUE}
                trace = {"x": x.tolist(), "y": rounded(values), "mode": mode, "line": style}
                lines.append(trace | {"name": "", "marker": {"size": 3 if i else 5}})
        if lines:
            axis = {"title": {"text": "steps"}}
            figures[title] = figure(lines[::-1], 220, xaxis=axis, hovermode="closest")
    return figures


def scores_by_setting(values: Sequence[Any], scores: Sequence[float]) -> Figure:
    """Of trials, best first."""
    numeric = all(isinstance(value, int | float) and type(value) is not bool for value in values)
    axis: Figure = {"type": "category"}
    if numeric:
        wide = _needs_log_scale(np.array(values))
        axis = {"type": "log" if wide else "linear", "exponentformat": "e"}
        axis |= {"dtick": 1} if wide and max(values) > 100 * min(values) else {}  # for a phone
        axis["minorloglabels"] = "complete"  # not a bare 2 for 2e-3
    x = list(values) if numeric else [escaped(setting(value), 60) for value in values]
    marker = {"color": [GREY if i else BLUE for i in range(len(x))], "size": 8}
    points = {"x": x, "y": rounded(np.array(scores)), "mode": "markers", "marker": marker}
    return figure([points | {"name": ""}], 220, xaxis=axis, hovermode="closest")


def figure(lines: list[Figure], height: int, **layout: object) -> Figure:
    return {"data": lines, "layout": {"height": height, **layout}}


def line(
    time: np.ndarray, values: np.ndarray, name: str, style: Figure, points: int = BARS
) -> Figure:
    """For timeline.js, which thins it to the dates in view."""
    kept = thin(values, points)
    trace = {"x": milliseconds(time[kept]), "y": floats(values[kept]), "name": name}
    partial = len(kept) < len(values)
    return trace | {"line": {"width": 1.3, **style}, "mode": "lines", "partial": partial}


def escaped(text: str, letters: int) -> str:
    return html.escape(text if len(text) <= letters else f"{text[: letters - 1]}…", quote=False)


def _needs_log_scale(values: np.ndarray) -> bool:
    return values.min() > 0 and values.max() > 20 * values.min()


def rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values.tolist()]
