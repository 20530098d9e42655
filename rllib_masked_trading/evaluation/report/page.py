"""One page that needs no network: its figures, style and chart library are all inside it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import book_charts, charts, facts, trades
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin, describe
from rllib_masked_trading.evaluation.report.band import band
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import Summary

# What keeps a page under 10 MB, of which the chart library takes nearly half.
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
    years = _calendar(analysis.backtest.curve)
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
        symbols=symbols,
        delistings=sorted(summary["delistings"], key=lambda row: -abs(row["loss"]))[:MAX_ROWS],
        years=years[-MAX_YEARS:],
        years_left_out=max(len(years) - MAX_YEARS, 0),
        strongest_month=max((abs(v) for year in years for v in year.months if v), default=1),
        learning=learning,
        trials=trials[:MAX_ROWS],
        settings=_setting_charts(summary, trials),
        scripts=["plotly", "page.js", "trades.js"],
    )


def _calendar(curve: Curve) -> list[_Year]:
    months, years = curve.monthly_returns(), []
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
