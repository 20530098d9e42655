"""One page that needs no network: its figures, style and chart library are all inside it."""

import calendar
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.periods import PERIODS
from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import book_charts, charts, facts, messages, trades
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin, describe
from rllib_masked_trading.evaluation.report.band import band
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import Summary

# Of a table.
MAX_ROWS = 200
MAX_YEARS = 40


class _Year(NamedTuple):
    name: str
    months: list[float | None]  # the return of each of the twelve
    total_return: float


class _SettingChart(NamedTuple):
    key: str
    importance: float | None
    figure: charts.Figure


def render_page(
    analysis: Analysis,
    *,
    learning: Mapping[str, charts.Figure],
    seeds: Sequence[Curve] = (),
    trials: Sequence[Summary] = (),
    origin: Origin = UNKNOWN,
) -> str:
    """`seeds` are a walk-forward's other curves. `trials` are a sweep's, best first."""
    summary = analysis.summary
    name = wording.subject(summary)
    symbols = list(summary["symbols"].items())
    symbols.sort(key=lambda item: -(item[1]["total_return"] or 0))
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
        name=name,
        baseline_names=wording.baseline_names(summary),
        what_is_left=wording.what_is_left(summary),
        equity=charts.equity(analysis, name, seeds),
        drawdown=charts.drawdown(analysis, name),
        exposure=book_charts.exposure(analysis.backtest) if "book" in summary else None,
        holdings=book_charts.holdings(analysis.backtest) if "book" in summary else None,
        band=band(analysis, about["settings"]),
        cash=analysis.backtest.scenario.account.cash,
        trades=trades.trades(analysis),
        unfilled=unfilled.nlargest(MAX_ROWS, "timestamp").to_dict("records"),
        symbols=symbols,
        notes=messages.notes(summary),
        extreme_months=_extremes(months),
        fold_spans=_fold_spans(summary),
        delistings=sorted(summary["delistings"], key=lambda row: -abs(row["loss"]))[:MAX_ROWS],
        years=years[-MAX_YEARS:],
        years_left_out=max(len(years) - MAX_YEARS, 0),
        strongest_month=max((abs(v) for year in years for v in year.months if v), default=1),
        learning=learning,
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


def _calendar(months: Mapping[str, float]) -> list[_Year]:
    years = []
    for year in dict.fromkeys(month[:-3] for month in months):
        row = [months.get(f"{year}-{month:02}") for month in range(1, 13)]
        growth = 1.0
        for value in row:
            growth *= 1 + (value or 0)
        years.append(_Year(year, row, growth - 1))
    return years


def _setting_charts(summary: Summary, trials: Sequence[Summary]) -> list[_SettingChart]:
    scored = [trial for trial in trials if trial["score"] is not None][: charts.POINTS]
    scores = [trial["score"] for trial in scored]
    return [
        _SettingChart(
            key, weight, charts.scores_by_setting([t["settings"][key] for t in scored], scores, 0)
        )
        for key, weight in (summary["sweep"]["importance"].items() if scored else ())
    ]
