"""`trade --report`: live equity beside the backtest of the same bars, and what stands out."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from rllib_masked_trading import __version__
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.record import read_record
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.statistics.likely import likely_ranges
from rllib_masked_trading.evaluation.wording import (
    Summary,
    count,
    dates,
    number,
    percent,
    share,
    signed,
)
from rllib_masked_trading.files import write_file
from rllib_masked_trading.outputs import local_output
from rllib_masked_trading.workflows.storage.folders import local_copy
from rllib_masked_trading.workflows.trade.deciders import is_served
from rllib_masked_trading.workflows.trade.journal import FILE, Close, copy_of_journal

FORMAT_VERSION = 1
CAUSES = {
    "prices": "Prices",
    "fees": "Fees",
    "missed_fills": "Missed fills",
    "decisions": "Different decisions",
}
FIGURES = {"total_return": "return", "volatility": "volatility a bar", "max_drawdown": "drawdown"}


def trade_report(run: str | os.PathLike[str], state: str | os.PathLike[str]) -> Summary:
    """Write report.html in the `state` folder, and return its figures. `run` is the one whose test
    period gives the expected range of results. It reads no bars and asks no broker.
    """
    folder = local_output(state).expanduser()
    with copy_of_journal(folder) as journal:
        head, closes = journal.head(), journal.closes()
        orders = journal.entries("value > 0 AND state NOT IN ('planned', 'sending', 'open')")
    if not head:
        raise UserError(f"nothing has been traded in {folder / FILE}; check --state")
    live, backtest = (_curve(closes, key) for key in ("equity", "backtest_equity"))
    gap = closes[-1].equity - closes[-1].backtest_equity
    causes = {key: sum(getattr(close, key, 0.0) for close in closes) for key in CAUSES}
    causes["missed_fills"] = gap - sum(causes.values())
    record = None if is_served(os.fspath(run)) else read_record(local_copy(os.fspath(run)))
    likely = likely_ranges(record.curve.returns, live.returns) if record else {}
    flags = [_unlikely(key, own) for key, own in likely.items() if not own["is_likely"]]
    summary = {
        "format_version": FORMAT_VERSION,
        "broker": head.broker,
        "first": iso_time(closes[0].bar),
        "bar": iso_time(closes[-1].bar),
        "bars": len(closes) - 1,
        "policies": list(dict.fromkeys(close.policy for close in closes)),
        "equity": closes[-1].equity,
        "backtest_equity": closes[-1].backtest_equity,
        "total_return": live.total_return,
        "backtest_return": backtest.total_return,
        "gap": {"total": gap, **causes},
        "orders": len(orders),
        "unfilled_orders": sum(order.state != "filled" for order in orders),
        "likely": likely,
        "flags": flags + _odd_features(closes),
        "notes": [] if record else ["There is no test period here to compare the results with."],
        "report": str(folder / "report.html"),
    }
    _write_page(summary, live, backtest, folder)
    return summary


def report_text(summary: Summary) -> str:
    lines = [_headline(summary), f"{'The gap':<22}{signed(summary['gap']['total']):>16}"]
    lines += [f"  {label:<20}{signed(summary['gap'][key]):>16}" for key, label in CAUSES.items()]
    lines += [f"Flag: {flag}" for flag in summary["flags"]] + summary["notes"]
    return "\n".join([*lines, f"Report: {summary['report']}"])


def _curve(closes: list[Close], key: str) -> Curve:
    """From 100, as a fund's unit, so that a deposit is no return."""
    equity, paid = (np.array([getattr(close, k) for close in closes]) for k in (key, "deposit"))
    before = equity[:-1] + paid[1:]
    growth = np.divide(equity[1:], before, out=np.ones(len(before)), where=before > 0)
    return Curve(np.array([close.bar for close in closes]), 100 * np.cumprod([1, *growth]))


def _unlikely(key: str, own: Summary) -> str:
    return (
        f"The live {FIGURES[key]} of the last {count(own['bars'], 'bar')} is {share(own['live'])}. "
        f"The test period made {share(own['low'])} to {share(own['high'])} likely."
    )


def _odd_features(closes: list[Close]) -> list[str]:
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for close in closes:
        for line in close.warnings.splitlines():  # as `SYMBOL: FEATURE is 7 at ...`
            found[line.partition(": ")[2].partition(" is ")[0]][close.bar] = line
    return [
        f"The feature {name} was out of range at {count(len(own), 'close')}; last, {own[max(own)]}."
        for name, own in found.items()
    ]


def _headline(s: Summary) -> str:
    return (
        f"After {count(s['bars'], 'bar')}, equity is {number(s['equity'])} "
        f"({percent(s['total_return'])}), and the backtest's {number(s['backtest_equity'])} "
        f"({percent(s['backtest_return'])})."
    )


def _write_page(summary: Summary, live: Curve, backtest: Curve, folder: Path) -> None:
    flags = summary["flags"]
    verdict = f"{count(len(flags), 'flag')} to look into." if flags else "Nothing stands out."
    top = {"verdict": verdict, "reason": _headline(summary), "warnings": flags + summary["notes"]}
    facts = {
        "Broker": summary["broker"],
        "Bars": dates([summary["first"], summary["bar"]]),
        "Orders": f"{summary['orders']:,}; {summary['unfilled_orders']:,} did not fill completely",
        "Policies": ", ".join(summary["policies"]),
    }
    page = render(
        "live.html",
        s=summary | top,
        title="Trading",
        run=folder.resolve().name,
        facts=facts,
        version=__version__,
        causes=CAUSES,
        figures=FIGURES,
        equity=charts.runs({"Live": live, "Backtest": backtest}),
        scripts=[],
    )
    write_file(Path(summary["report"]), page.encode())
