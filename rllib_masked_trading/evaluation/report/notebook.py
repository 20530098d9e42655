"""Results in a notebook. They hold no script, so they also show where it is not trusted."""

import base64
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.rendering import render

WIDTH, HEIGHT, LEFT, TOP = 640, 170, 70, 10  # of the lines' area, and its margins


def render_notebook(summary: wording.Summary, curves: Sequence[Curve]) -> str:
    """Of a backtest, or of a comparison."""
    return render("notebook.html", s=summary, picture=_picture(curves))


def _picture(curves: Sequence[Curve]) -> str:
    """Their equity as an SVG, in a `data:` URI."""
    start, end = min(c.time[0] for c in curves), max(c.time[-1] for c in curves)
    low, high = min(c.equity.min() for c in curves), max(c.equity.max() for c in curves)
    parts = []
    for i, curve in enumerate(curves):
        kept = charts.thin(curve.equity, WIDTH)
        x = LEFT + WIDTH * (curve.time[kept] - start) / max(end - start, 1)
        y = TOP + HEIGHT * (high - curve.equity[kept]) / (high - low or 1)
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in np.column_stack([x, y]))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{charts.colour(i)}"/>')
    digits = 0 if high - low > 20 else 2
    for across, down, anchor, text in (
        (LEFT - 6, TOP + 4, "end", wording.number(high, digits)),
        (LEFT - 6, TOP + HEIGHT, "end", wording.number(low, digits)),
        (LEFT, TOP + HEIGHT + 16, "start", iso_time(start)[:10]),
        (LEFT + WIDTH, TOP + HEIGHT + 16, "end", iso_time(end)[:10]),
    ):
        parts.append(f'<text x="{across}" y="{down}" text-anchor="{anchor}">{text}</text>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 4}" '
        f'height="{TOP + HEIGHT + 22}" font-family="sans-serif" font-size="12" '
        f'fill="{charts.GREY}" stroke-width="1.5">{"".join(parts)}</svg>'
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
