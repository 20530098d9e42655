"""A book's charts: its size over time, and its holdings."""

import numpy as np

from rllib_masked_trading.evaluation.backtest import tables
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.charts import BLUE, GREY, RED, Figure

ROWS, COLUMNS = 50, 250  # of the heat map
LABEL = 20  # characters of a name


def exposure(backtest: Backtest) -> Figure:
    """Gross and net weight, over the number of names held."""
    assert backtest.log.book
    time, closes = backtest.curve.time, backtest.log.book.closes
    lines = [
        charts.line(time, closes["gross"], "Gross", {"color": GREY}),
        charts.line(time, closes["net"], "Net", {"color": BLUE}),
        *(part | {"yaxis": "y2"} for part in charts.steps(time, closes["names"], "Names held")),
    ]
    axes = {
        "xaxis": {"anchor": "y2"},
        "yaxis": {"domain": [0.36, 1], "tickformat": ".1~%", "rangemode": "tozero"},
        "legend": {"traceorder": "normal"},
        "yaxis2": {"domain": [0, 0.28], "title": {"text": "Names"}, "rangemode": "tozero"},
    }
    return charts.figure(lines, 340, showlegend=True, **axes)


def holdings(backtest: Backtest) -> Figure | None:
    """The mean weights of the names that were held most, in stretches of closes."""
    scenario, log, time = backtest.scenario, backtest.log, backtest.curve.time
    value = log.account["quantity"] * scenario.tape["close"][log.row]
    sizes = np.abs(value) / np.where(log.equity > 0, log.equity, np.inf)
    totals = np.bincount(tables.owners(log), sizes)
    names = [k for k in np.argsort(-totals, kind="stable")[:ROWS] if totals[k]]
    if not names:
        return None
    starts = np.arange(0, len(time), -(-len(time) // COLUMNS))
    sums = np.array([np.add.reduceat(_weights(backtest, value, k), starts) for k in names])
    means = sums / np.diff(starts, append=len(time))
    strongest = float(np.quantile(np.abs(means[means != 0]), 0.99)) if means.any() else 1.0
    cells = {
        "type": "heatmap",
        "x": charts.dates(time[starts]),
        "z": [[float(f"{weight:.3g}") or 0 for weight in row] for row in means.tolist()],
        "zmin": -strongest,
        "zmax": strongest,
        "colorscale": [[0, RED], [0.5, "rgba(160,160,160,0.05)"], [1, BLUE]],
        "colorbar": {"tickformat": ".1~%", "thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y}, %{x}: %{z:.2~%}<extra></extra>",
    }
    # Rows are numbered, as Plotly would take a name such as 2330 for a number, and join equal ones.
    labels = {"tickvals": list(range(len(names))), "autorange": "reversed", "showgrid": False}
    labels["ticktext"] = [charts.escaped(scenario.symbols[k], LABEL) for k in names]
    height = max(16 * len(names) + 50, 160)
    return charts.figure([cells], height, yaxis=labels, hovermode="closest")


def _weights(backtest: Backtest, value: np.ndarray, name: int) -> np.ndarray:
    """At each of the book's closes. With no bar it keeps its mark, until it is written off."""
    log, step, equity = backtest.log, backtest.timeline[1], backtest.curve.equity
    assert log.book
    start, stop = np.append(np.flatnonzero(log.first), len(log.row))[name : name + 2]
    latest = start + np.searchsorted(step[start:stop], np.arange(len(equity)), "right") - 1
    held = np.where(latest >= start, value[latest], 0)
    entries, steps, fills = log.book.absences
    closed = (start <= entries) & (entries < stop) & (fills["exit"] > 0)
    for entry, since in zip(entries[closed], steps[closed], strict=True):
        held[since:][latest[since:] == entry] = 0
    return held / np.where(equity > 0, equity, np.inf)
