"""Whether a policy beats the baselines that can win, beyond chance."""

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.baselines.tuned import Baseline, names, run_tuned
from rllib_masked_trading.evaluation.curve import ROUNDING, Curve
from rllib_masked_trading.evaluation.statistics.evidence import LEVEL, MIN_RETURNS, bootstrap
from rllib_masked_trading.evaluation.wording import Summary, number, p_value, percent
from rllib_masked_trading.market.guide.forecast import MIN_TREE_ROWS

PHRASES = {
    "ridge": "a ridge regression on the same features",
    "trees": "boosted trees on the same features",
    "trend": "a trend rule",
    "momentum": "momentum across the names",
}
NO_DATES = (
    "There is no {} to compare with: these bars hold too few of the policy's training dates, and "
    "its own source is not available."
)
NO_TREES = f"Boosted trees were left out: they need features, and {MIN_TREE_ROWS:,} training bars."
SEEN = " Both were fitted or chosen on some of these bars."


def against_baselines(
    backtest: Backtest, training_bars: Bars | None = None
) -> tuple[dict[str, Curve], Summary]:
    """Their curves, and the summary's keys: one for each, and `best_baseline` for them all."""
    keys = names(backtest.scenario)
    if not backtest.policies:
        return {}, dict.fromkeys((*keys, "best_baseline"))
    found = run_tuned(backtest, training_bars)
    curves = {name: baseline.backtest.curve for name, baseline in found.items()}
    each = {name: _against(backtest, name, baseline) for name, baseline in found.items()}
    unknown: Summary = {"beaten": None, "p_better": None}
    best = unknown | {"name": None, "verdict": NO_DATES.format("tuned baseline")}
    if found:
        best = _against_all(backtest, curves, each)
    for name in keys:
        why = NO_TREES if found and name == "trees" else NO_DATES.format(f"{name} baseline")
        each.setdefault(name, unknown | {"verdict": why, "settings": []})
    return curves, each | {"best_baseline": best}


def _against(backtest: Backtest, name: str, baseline: Baseline) -> Summary:
    own, theirs = backtest.curve, baseline.backtest.curve
    ahead = backtest.held_out and own.total_return > 0 and own.sharpe > theirs.sharpe
    p = _p_better(own, theirs) if ahead and len(own.returns) >= MIN_RETURNS else None
    beaten = (p is not None and p <= LEVEL) if backtest.held_out else None
    how = {True: "does better than", False: "adds nothing over", None: "cannot be compared with"}
    verdict = f"Reinforcement learning {how[beaten]} {PHRASES[name]}, {_figures(own, theirs)}."
    if p is not None:
        verdict += f" The lead is {'beyond' if beaten else 'within'} chance ({p_value(p)})."
    verdict += SEEN * (not backtest.held_out)
    settings = [rule.settings() for rule in baseline.rules]
    return {"beaten": beaten, "p_better": p, "verdict": verdict, "settings": settings}


def _against_all(backtest: Backtest, curves: dict[str, Curve], each: Summary) -> Summary:
    """It must beat every one, so the largest p-value counts, and needs no correction."""
    name = max(curves, key=lambda key: curves[key].sharpe)
    chances = [one["p_better"] for one in each.values()]
    p = None if None in chances else max(chances)
    beaten = all(one["beaten"] for one in each.values()) if backtest.held_out else None
    how = {
        True: "beats the tuned baselines beyond chance",
        False: "does not beat the tuned baselines" + " beyond chance" * (p is not None),
        None: "cannot be compared with the tuned baselines",
    }
    verdict = (
        f"Reinforcement learning {how[beaten]}{'' if p is None else f' ({p_value(p)})'}: the best "
        f"is {PHRASES[name]}, {_figures(backtest.curve, curves[name])}."
    )
    verdict += SEEN * (not backtest.held_out) + f" {NO_TREES}" * ("trees" not in curves)
    return {"name": name, "beaten": beaten, "p_better": p, "verdict": verdict}


def _figures(own: Curve, theirs: Curve) -> str:
    return (
        f"which returned {percent(theirs.total_return)} with a Sharpe ratio of "
        f"{number(theirs.sharpe)}, against the policy's {percent(own.total_return)} and "
        f"{number(own.sharpe)}"
    )


def _p_better(own: Curve, other: Curve) -> float:
    """The p-value of mean(x / sd(x) − y / sd(y)) > 0, for `[T]` excess returns x and y.

    They are put at equal risk, since holding more of the same is no lead.
    """
    ours, theirs = (
        curve.excess / (risk if (risk := curve.excess.std()) > ROUNDING else np.inf)
        for curve in (own, other)
    )
    return bootstrap(ours - theirs, ours - theirs, own.bars_per_year).p_profit
