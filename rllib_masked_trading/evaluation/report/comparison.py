"""Several backtests side by side: their figures, the settings that differ, and a paired test."""

from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path

import numpy as np

from rllib_masked_trading import __version__
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.labels import value_of
from rllib_masked_trading.evaluation.report import charts, facts, output
from rllib_masked_trading.evaluation.report.record import Record
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.statistics import paired
from rllib_masked_trading.evaluation.statistics.evidence import MIN_RETURNS
from rllib_masked_trading.evaluation.statistics.summary import json_ready
from rllib_masked_trading.evaluation.wording import MISSING, Summary, count, period

FORMAT_VERSION = 1
KIND = "comparison"
FILES = (output.REPORT, output.SUMMARY)
FIGURES = (
    *("first", "last", "bars", "total_return", "sharpe", "sortino", "max_drawdown", "trades"),
    *("turnover", "exposure", "held_out", "edge"),
)
Records = Mapping[str, Record]  # by name; the others are tested against the first


def summarise(records: Records) -> Summary:
    base, *others = records
    tests = {name: _test(records[base].curve, records[name].curve) for name in others}
    made = [test for test in tests.values() if test["sharpe"]]
    for key in ("sharpe", "mean_return"):
        for test, p in zip(made, paired.holm([test[key]["p"] for test in made]), strict=True):
            test[key]["p"] = p
    summary = {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        **_verdict(base, tests, {n for n, r in records.items() if _is_flattered(r.summary)}),
        "warnings": list(_warnings(records, tests)),
        "runs": {
            name: {key: record.summary[key] for key in FIGURES}
            | {"fingerprint": record.about.get("fingerprint")}
            for name, record in records.items()
        },
        "tests": tests,
        "settings": _differing(records),
    }
    return json_ready(summary)


def _test(first: Curve, second: Curve) -> Summary:
    times = np.intersect1d(first.time, second.time, assume_unique=True)
    test: Summary = {"shared_bars": len(times), "sharpe": None, "mean_return": None}
    if found := paired.differences(paired.on_times(first, times), paired.on_times(second, times)):
        test |= {"first": iso_time(times[0]), "last": iso_time(times[-1])}
        test |= {key: difference._asdict() for key, difference in found.items()}
    return test


def _is_flattered(summary: Summary) -> bool:
    leaks = summary.get("suspect_columns", {}).values()
    return not (summary["held_out"] and all(leak["trusted"] for leak in leaks))


def _verdict(base: str, tests: Mapping[str, Summary], flattered: set[str]) -> Summary:
    made = {name: test["sharpe"] for name, test in tests.items() if test["sharpe"]}
    clear = {name: found["value"] for name, found in made.items() if found["p"] <= paired.LEVEL}
    leaders = {name: name if gap > 0 else base for name, gap in clear.items()}
    unfair = list(dict.fromkeys(leader for leader in leaders.values() if leader in flattered))
    clear = {name: gap for name, gap in clear.items() if leaders[name] not in flattered}
    sides = {
        "higher": [name for name in clear if clear[name] > 0],
        "lower": [name for name in clear if clear[name] < 0],
    }
    if clear:
        verdict = "A difference beyond chance."
        reason = " ".join(
            f"The Sharpe ratio of {' and of '.join(names)} is {side} than that of {base}."
            for side, names in sides.items()
            if names
        )
    elif unfair:
        verdict, reason = "Not a fair test.", ""
    elif made:
        verdict = "No evidence of a difference."
        reason = (
            f"On the bars that they share, no run's Sharpe ratio differs from that of {base} by "
            "more than chance would explain."
        )
    else:
        verdict, reason = "Not tested.", "The runs share too few bars."
    if unfair:
        reason += (
            f" The lead of {' and of '.join(unfair)} does not count: it comes from bars that are "
            "not held out, or with a sign of look-ahead."
        )
    return {"differ": bool(clear), "verdict": verdict, "reason": reason.strip()}


def _warnings(records: Records, tests: Mapping[str, Summary]) -> Iterator[str]:
    base, first = next(iter(records.items()))
    for name, (summary, about, curve) in records.items():
        if not about.get("settings"):
            yield f"The folder of {name} does not record its settings."
        if name == base:
            continue
        shared = tests[name]["shared_bars"]
        if not tests[name]["sharpe"]:
            yield (
                f"{name} shares {count(shared, 'bar')} with {base}, and a test needs "
                f"{MIN_RETURNS + 1}. Backtest both on the same --data."
            )
        elif shared < max(len(curve.time), len(first.curve.time)):
            yield f"{name} and {base} cover different bars; their test uses the {shared:,} in both."
        if summary["symbols"].keys() != first.summary["symbols"].keys():
            yield f"{name} and {base} trade different symbols."


def _differing(records: Records) -> dict[str, Summary]:
    """By key, the value of each run that has one. Targets have no algorithm, for one."""
    recorded = {name: record.about.get("settings", {}) for name, record in records.items()}
    found: dict[str, Summary] = {}
    for key in dict.fromkeys(key for settings in recorded.values() for key in settings):
        values = {name: settings[key] for name, settings in recorded.items() if key in settings}
        if len({value_of(value, key, 15) for value in values.values()}) > 1:
            found[key] = values
    found.pop("data.book_columns", None)  # it follows `book`
    return found


def rebased(records: Records) -> tuple[list[Curve], str]:
    """Each curve from 100, over the times that all share if there are any; and that in words."""
    curves, scope = [record.curve for record in records.values()], "over its own period"
    times = reduce(np.intersect1d, [curve.time for curve in curves])
    if len(times) > 1 and all(paired.on_times(c, times[:1]).equity > 0 for c in curves):
        curves = [paired.on_times(curve, times) for curve in curves]
        scope = f"on the {len(times):,} bars that all share"
    return [Curve(c.time, 100 * c.equity / c.equity[0]) for c in curves], scope


def _conditions(records: Records) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The lines on data, costs and rules that all the runs share; and each run's of the others."""
    each = [
        {"Period": period(summary)} | facts.conditions(summary, about)
        for summary, about, _ in records.values()
    ]
    terms = dict.fromkeys(term for lines in each for term in lines if lines[term])
    texts = {term: [lines.get(term) or MISSING for lines in each] for term in terms}
    differing = {term: own for term, own in texts.items() if len(set(own)) > 1}
    shared = {term: own[0] for term, own in texts.items() if term not in differing}
    if differing:
        shared["Not shared"] = f"{', '.join(differing).capitalize()}: see each run's below"
    return shared, differing


def write_comparison(summary: Summary, records: Records, folder: Path) -> None:
    curves, scope = rebased(records)
    shared, differing = _conditions(records)
    page = render(
        "comparison.html",
        s=summary,
        title=f"Comparison of {len(records)} runs",
        run="",
        facts=shared,
        differing=differing,
        version=__version__,
        equity=charts.runs(dict(zip(records, curves, strict=True))),
        scope=scope,
        scripts=[],
    )
    output.write_page(folder, page, summary)
