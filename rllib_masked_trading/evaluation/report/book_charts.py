"""A book's charts: its size over time, and its holdings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.charts import BLUE, GREY, PALE, Figure
from rllib_masked_trading.evaluation.report.packing import milliseconds

ROWS = 50  # of the chart of holdings
WEIGHTS = 2_000_000  # that a page holds, in about 3 MB
UNIT = 1e-5  # of a weight: a tenth of the last digit that is shown


def exposure(backtest: Backtest) -> Figure:
    """Gross and net weight, over the number of names held."""
    assert backtest.log.book
    time, closes = backtest.curve.time, backtest.log.book.closes
    style = {"color": BLUE, "shape": "hv", "width": 1}
    below = {"yaxis": "y2", "fill": "tozeroy", "fillcolor": PALE}
    lines = [
        charts.line(time, closes["gross"], "Gross", {"color": GREY}),
        charts.line(time, closes["net"], "Net", {"color": BLUE}),
        charts.line(time, closes["names"], "Names held", style) | below,
    ]
    names = {"domain": [0, 0.28], "title": {"text": "Names"}, "rangemode": "tozero"}
    axes = {
        "xaxis": {"anchor": "y2"},
        "yaxis": {"domain": [0.36, 1], "tickformat": ".1~%", "rangemode": "tozero"},
        "legend": {"traceorder": "normal"},
        "yaxis2": names | {"fixedrange": True},
    }
    return charts.figure(lines, 340, showlegend=True, **axes)


def holdings(backtest: Backtest) -> dict[str, Any] | None:
    """For holdings.js: by name, each close at which it was held, and its weight then. Where those
    are too many, only the latest closes have theirs.

    A weight is rounded away from zero, so that it stays a holding, and rounds as it would have.
    """
    assert backtest.log.book
    time = backtest.curve.time
    so_far = np.cumsum(np.maximum(backtest.log.book.closes["names"][::-1], 1))
    first = len(time) - max(int(np.searchsorted(so_far, WEIGHTS, "right")), 1)
    names, steps, units = [], [], []
    for name, weights in zip(backtest.scenario.symbols, _weights(backtest), strict=True):
        if len(held := np.flatnonzero(weights[first:])):
            own = weights[first:][held]
            names.append(name)
            steps.append(held.astype("i4"))
            units.append((np.ceil(np.abs(own) / UNIT).clip(max=2e9) * np.sign(own)).astype("i4"))
    if not names:
        return None
    return {
        "time": milliseconds(time[first:]),
        "names": names,
        "edges": np.cumsum([0, *map(len, steps)]).tolist(),
        "step": np.concatenate(steps),
        "units": np.concatenate(units),
        "unit": UNIT,
        "rows": ROWS,
        "closes_left_out": first,
        "colours": charts.COLOURS,
    }


def _weights(backtest: Backtest) -> Iterator[np.ndarray]:
    """Of each name, at each of the book's closes. With no bar it keeps its last price, until it is
    written off."""
    log, step, equity = backtest.log, backtest.timeline[1], backtest.curve.divisor
    assert log.book
    value, (entries, steps, fills) = backtest.value, log.book.absences
    for own in backtest.entries.values():
        latest = own.start + np.searchsorted(step[own], np.arange(len(equity)), "right") - 1
        held = np.where(latest >= own.start, value[latest], 0)
        closed = (own.start <= entries) & (entries < own.stop) & (fills["exit"] > 0)
        for entry, since in zip(entries[closed], steps[closed], strict=True):
            held[since:][latest[since:] == entry] = 0
        yield held / equity
