"""One page that needs no network: its figures, style and chart library are all inside it."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from rllib_masked_trading.evaluation.report import book_charts, charts, wording
from rllib_masked_trading.evaluation.report.wording import Summary
from rllib_masked_trading.evaluation.statistics.curve import Curve
from rllib_masked_trading.evaluation.statistics.summary import Analysis

# What keeps a page under 10 MB, of which the chart library takes nearly half.
MAX_PRICE_CHARTS = 8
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
) -> str:
    """`seeds` are a walk-forward's other curves. `trials` are a sweep's, best first."""
    from plotly.offline import get_plotlyjs

    summary = analysis.summary
    name = wording.subject(summary)
    symbols = list(summary["symbols"].items())
    busiest = sorted(range(len(symbols)), key=lambda i: -symbols[i][1]["trades"])
    symbols.sort(key=lambda item: -(item[1]["total_return"] or 0))
    if len(symbols) > MAX_ROWS:
        symbols = symbols[: MAX_ROWS // 2] + symbols[-MAX_ROWS // 2 :]
    years = _calendar(analysis.backtest.curve)
    files = resources.files(__package__)
    return _template().render(
        s=summary,
        name=name,
        baseline_names=wording.baseline_names(summary),
        what_is_left=wording.what_is_left(summary),
        equity=charts.equity(analysis, name, seeds),
        drawdown=charts.drawdown(analysis, name),
        exposure=book_charts.exposure(analysis.backtest) if "book" in summary else None,
        holdings=book_charts.holdings(analysis.backtest) if "book" in summary else None,
        cash=analysis.backtest.scenario.account.cash,
        prices=[
            (analysis.backtest.scenario.symbols[i], *charts.trades(analysis, i))
            for i in sorted(busiest[:MAX_PRICE_CHARTS])
        ],
        symbols=symbols,
        delistings=sorted(summary["delistings"], key=lambda row: -abs(row["loss"]))[:MAX_ROWS],
        years=years[-MAX_YEARS:],
        years_left_out=max(len(years) - MAX_YEARS, 0),
        strongest_month=max((abs(v) for year in years for v in year.months if v), default=1),
        learning=learning,
        trials=trials[:MAX_ROWS],
        settings=_setting_charts(summary, trials),
        style=files.joinpath("page.css").read_text("utf-8"),
        script=files.joinpath("page.js").read_text("utf-8"),
        plotly=get_plotlyjs(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    for name in ("percent", "share", "number", "setting", "period", "p_value"):
        environment.filters[name] = getattr(wording, name)
    return environment.get_template("page.html")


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
