"""The short report of an env that is no market: a policy's returns beside random legal play."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rllib_masked_trading.evaluation.episodes import Episode, figures, returns_of
from rllib_masked_trading.evaluation.report import facts
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin
from rllib_masked_trading.evaluation.report.console import printable
from rllib_masked_trading.evaluation.report.output import History, write_page
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.wording import Summary, count, setting

COLUMNS = ("Policy", "Random legal play")
ROWS = {
    "Mean return": "mean_return",
    "Its standard error": "standard_error",
    "Lowest return": "lowest_return",
    "Highest return": "highest_return",
    "Mean length": "mean_length",
}


def summarise(name: str, greedy: list[Episode], random: list[Episode]) -> dict[str, Any]:
    """Both played the same seeds, so their returns are compared in pairs."""
    from scipy.special import stdtrit  # which a run on a market should not wait for

    gains = returns_of(greedy) - returns_of(random)
    gain = float(gains.mean())
    margin = float(stdtrit(len(gains) - 1, 0.975) * gains.std(ddof=1) / np.sqrt(len(gains)))
    verdict = "No clear difference from" if abs(gain) <= margin else "Better than"
    own, warnings = figures(greedy), []
    if own["cut_short"]:
        warnings.append(
            f"{count(own['cut_short'], 'episode')} of the policy had not ended at env.max_steps or "
            "had got stuck, and count with their return up to there."
        )
    return {
        "env": name,
        "episodes": len(greedy),
        "verdict": f"{'Worse than' if gain < -margin else verdict} random legal play.",
        "reason": f"The policy's mean return differs by {gain:+.4g} ± {margin:.3g} (95%).",
        "edge": gain > margin,
        **own,
        "baselines": {"random": figures(random)},
        "warnings": warnings,
        "notes": [],
    }


def write_returns(
    summary: Summary,
    folder: Path,
    history: History,
    trials: Sequence[Mapping[str, Any]] = (),
    *,
    origin: Origin = UNKNOWN,
) -> None:
    page = render(
        "returns.html",
        s=summary,
        title="Sweep" if "sweep" in summary else "Run",
        run=origin.name,
        facts=facts.env_facts(summary, origin),
        winner=facts.winner(origin),
        scripts=[],
        columns=COLUMNS,
        rows=_rows(summary),
        validations=[line for line in history if "validation_score" in line],
        trials=trials,
    )
    write_page(folder, page, summary)


def render_returns(summary: Summary) -> RenderableType:
    table = Table("", *COLUMNS, box=None, padding=(0, 2, 0, 0))
    for column in table.columns[1:]:
        column.justify = "right"
    for row in _rows(summary):
        table.add_row(*row)
    style = "bold green" if summary["edge"] else "bold yellow"
    return Group(
        *(Text(printable(line)) for line in _lines(summary)),
        table,
        Text(),
        Text.assemble((summary["verdict"], style), " ", summary["reason"]),
        *(Text(f"Warning: {printable(warning)}", "yellow") for warning in summary["warnings"]),
    )


def _rows(summary: Summary) -> list[tuple[str, ...]]:
    sides = (summary, summary["baselines"]["random"])
    return [(label, *(f"{side[key]:,.5g}" for side in sides)) for label, key in ROWS.items()]


def _lines(summary: Summary) -> list[str]:
    lines = [f"{summary['env']}: {summary['episodes']:,} test episodes"]
    if sweep := summary.get("sweep"):
        chosen = ", ".join(f"{k}={setting(v)}" for k, v in sweep["best_settings"].items())
        lines.insert(0, f"Best of {count(sweep['trials'], 'trial')}: {chosen}")
    return lines
