"""The short report of an env that is no market: a policy's returns beside random legal play."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from rllib_masked_trading.evaluation.episode_metric import EpisodeMetric
from rllib_masked_trading.evaluation.episodes import Episode, figures
from rllib_masked_trading.evaluation.report import console, facts
from rllib_masked_trading.evaluation.report.about import UNKNOWN, Origin
from rllib_masked_trading.evaluation.report.output import REPORT, SUMMARY, write_page
from rllib_masked_trading.evaluation.report.rendering import render
from rllib_masked_trading.evaluation.wording import History, Summary, amount, count

# Of what `evaluate` writes.
FORMAT_VERSION, KIND, ACTIONS = 1, "episodes", "actions.json"
FILES = (REPORT, SUMMARY, ACTIONS)
COLUMNS = ("Policy", "Random legal play")
ROWS = {
    "Mean return": "mean_return",
    "Its standard error": "standard_error",
    "Lowest return": "lowest_return",
    "Highest return": "highest_return",
    "Mean steps": "mean_length",
}


def summarise(
    name: str,
    played: list[Episode],
    random: list[Episode],
    metric: EpisodeMetric,
    samples: int,
    deterministic: bool,
) -> dict[str, Any]:
    """Both played the same instances, so they are compared in pairs: by how often they finish,
    and if that is alike, by their scores."""
    both, split = metric.results([*played, *random]), len(played)
    finished, played, random = 1.0 - metric.unfinished(both), both[:split], both[split:]
    gain, margin = _paired_gain(finished, split)
    reason = (
        f"The policy finished {finished[:split].mean():.0%} of its episodes, and random play "
        f"{finished[split:].mean():.0%}."
    )
    if abs(gain) <= margin:
        gain, margin = _paired_gain(metric.scores(both), split)
        reason = f"The policy's mean {metric.name or 'return'} differs by {metric.sign * gain:+.4g}"
        reason += (
            f" ± {margin:.3g} (95%)." if margin < np.inf else ", and one episode shows little."
        )
    verdict = "No clear difference from" if abs(gain) <= margin else "Better than"
    own, warnings, notes = figures(played), [], []
    if own["cut_short"]:
        warnings.append(
            f"{count(own['cut_short'], 'episode')} of the policy had not ended at env.max_steps or "
            "had got stuck, and count with their return up to there."
        )
    if metric.name and (lacking := sum(metric.name not in each.numbers for each in played)):
        warnings.append(
            f"{count(lacking, 'episode')} of the policy gave no {metric.name}, or were cut before "
            "their end. The table leaves them out, and the verdict counts each as the worst that "
            "was seen."
        )
    if deterministic:
        notes.append("Every seed gives this env the same episode, so the policy played only one.")
    if samples > 1:
        notes.append(
            f"Each side kept the best of {samples:,} plays of an instance. That counts only where "
            "you can try the plays before you act, and so know all that the env will draw."
        )
    return {
        "env": name,
        "episodes": len(played),
        "samples": samples,
        "metric": str(metric),
        "verdict": f"{'Worse than' if gain < -margin else verdict} random legal play.",
        "reason": reason,
        "edge": gain > margin,
        **own,
        "baselines": {"random": figures(random)},
        "warnings": warnings,
        "notes": notes,
    }


def _paired_gain(values: np.ndarray, split: int) -> tuple[float, float]:
    """The mean of the policy's values, before `split`, less random play's; and its 95% margin."""
    from scipy.special import stdtrit  # which a run on a market should not wait for

    gains, margin = values[:split] - values[split:], np.inf
    if (pairs := len(gains)) > 1:
        margin = float(stdtrit(pairs - 1, 0.975) * gains.std(ddof=1) / np.sqrt(pairs))
    return float(gains.mean()), margin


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
        title="Sweep" if "sweep" in summary else "Evaluation" if "kind" in summary else "Run",
        measure=summary["metric"].partition(":")[2] or "return",
        sign=-1 if summary["metric"].startswith("min:") else 1,
        run=origin.name,
        facts=facts.env_facts(summary, origin),
        winner=facts.winner(origin),
        scripts=None,
        columns=COLUMNS,
        rows=_rows(summary),
        validations=[line for line in history if "validation_score" in line],
        trials=trials,
    )
    write_page(folder, page, summary)


def render_returns(summary: Summary) -> RenderableType:
    best = [console.best_trial(summary["sweep"])] if "sweep" in summary else []
    return Group(
        *console.lines([*best, f"{summary['env']}: {count(summary['episodes'], 'test episode')}"]),
        *console.table(("", *COLUMNS), _rows(summary)),
        *console.verdict(summary),
        *console.lines(summary["notes"]),
    )


def _rows(summary: Summary) -> list[tuple[str, ...]]:
    sides = (summary, summary["baselines"]["random"])
    rows = [(label, [side[key] for side in sides]) for label, key in ROWS.items()]
    for name in summary.get("info", ()):
        chooses = summary["metric"].partition(":")[2] == name
        for key in ("mean", "lowest", "highest") if chooses else ("mean",):
            own = [side["info"].get(name, {}).get(key) for side in sides]
            rows.append((f"{key.capitalize()} {name:.80}", own))
    return [(label, *("" if n is None else amount(n, 5) for n in own)) for label, own in rows]
