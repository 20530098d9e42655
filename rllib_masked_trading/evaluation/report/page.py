"""One page that needs no network: its figures, style and chart library are all inside it."""

import calendar
import math
from collections.abc import Mapping, Sequence

import numpy as np

from rllib_masked_trading.data.periods import PERIODS
from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import book_charts, charts, facts, trades
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin, describe
from rllib_masked_trading.evaluation.report.band import band
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import History, Summary

MAX_ROWS, MAX_YEARS = 200, 40  # of a table


def render_page(
    analysis: Analysis,
    *,
    histories: Sequence[History] = (),
    seeds: Sequence[Curve] = (),
    trials: Sequence[Summary] = (),
    origin: Origin = UNKNOWN,
) -> str:
    """`seeds` are a walk-forward's other curves. `trials` are a sweep's, best first."""
    summary = analysis.summary
    symbols = sorted(summary["symbols"].items(), key=lambda item: -(item[1]["total_return"] or 0))
    if len(symbols) > MAX_ROWS:
        symbols = symbols[: MAX_ROWS // 2] + symbols[-MAX_ROWS // 2 :]
    months = analysis.backtest.curve.monthly_returns()
    years, unfilled = _calendar(months), analysis.trades[~analysis.trades["filled"]]
    kind = "Sweep" if "sweep" in summary else "Backtest"
    about = describe(analysis.backtest, origin)
    return render(
        "page.html",
        title="Walk-forward" if "walk_forward" in summary else kind,
        run=origin.name,
        facts=facts.facts(summary, about),
        winner=facts.winner(origin),
        s=summary,
        equity=charts.equity(analysis, seeds),
        drawdown=charts.drawdown(analysis),
        exposure=book_charts.exposure(analysis.backtest) if "book" in summary else None,
        holdings=book_charts.holdings(analysis.backtest) if "book" in summary else None,
        band=band(analysis, about["settings"]),
        cash=analysis.backtest.scenario.account.cash,
        trades=trades.trades(analysis),
        unfilled=unfilled.nlargest(MAX_ROWS, "timestamp").to_dict("records"),
        symbols=symbols,
        extreme_months=_extremes(months),
        fold_spans=_fold_spans(summary),
        delistings=sorted(summary["delistings"], key=lambda row: -abs(row["loss"]))[:MAX_ROWS],
        years=years[-MAX_YEARS:],
        years_left_out=max(len(years) - MAX_YEARS, 0),
        strongest_month=max(map(abs, months.values()), default=1),
        learning=charts.learning(histories),
        trials=trials[:MAX_ROWS],
        settings=_setting_charts(summary, trials),
        scripts=["holdings.js", "trades.js", "trips.js"],
    )


def _fold_spans(summary: Summary) -> list[dict[str, list[float]]]:
    """Where each period of each fold starts and ends, in percent of the time that all take."""
    if not (walk := summary.get("walk_forward")):
        return []
    times = np.array([[[t[:19] for t in fold[k]] for k in PERIODS] for fold in walk["folds"]], "M8")
    places = np.round(100 * ((times - times.min()) / np.ptp(times)), 2)
    return [dict(zip(PERIODS, fold, strict=True)) for fold in places.tolist()]


def _extremes(months: Mapping[str, float]) -> str:
    if len(set(months.values())) < 2:
        return ""
    worst, *_, best = (
        f"{calendar.month_name[int(month[-2:])]} {month[:-3]}, at {wording.percent(months[month])}"
        for month in sorted(months, key=months.__getitem__)
    )
    gains = sum(value > 0 for value in months.values())
    return (
        f"The worst month was {worst}, and the best was {best}. Of {len(months):,} months, "
        f"{gains:,} made a profit."
    )


def _calendar(months: Mapping[str, float]) -> list[tuple[str, list[float | None], float]]:
    """Each year, the returns of its twelve months, and its own."""
    years = dict.fromkeys(month[:-3] for month in months)
    rows = {year: [months.get(f"{year}-{month:02}") for month in range(1, 13)] for year in years}
    return [(year, row, math.prod(1 + (r or 0) for r in row) - 1) for year, row in rows.items()]


def _setting_charts(
    summary: Summary, trials: Sequence[Summary]
) -> list[tuple[str, float | None, charts.Figure]]:
    """Each key that a sweep searched, its importance, and its chart."""
    scored = [trial for trial in trials if trial["score"] is not None][: charts.POINTS]
    scores = [trial["score"] for trial in scored]
    return [
        (key, weight, charts.scores_by_setting([t["settings"][key] for t in scored], scores))
        for key, weight in (summary["sweep"]["importance"].items() if scored else ())
    ]
