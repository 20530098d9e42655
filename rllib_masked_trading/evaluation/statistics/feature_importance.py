"""What a policy's features are worth to it, and what it is worth beside a regression on them."""

from collections.abc import Iterator

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.evaluation.backtest.run import Backtest, features_of, relay
from rllib_masked_trading.evaluation.backtest.scenario import shortened
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.baselines.ridge import run_ridge
from rllib_masked_trading.evaluation.curve import ROUNDING, Curve
from rllib_masked_trading.evaluation.statistics.evidence import LEVEL, MIN_RETURNS, bootstrap
from rllib_masked_trading.evaluation.wording import Summary, number, p_value, percent
from rllib_masked_trading.policy.decide.scoring import Perceptron

# Decisions for all the features together: of compiled code, and of Python.
BUDGET, SLOW_BUDGET = 5_000_000, 50_000
BOOK_STEPS = 30_000  # for all the features together, too
FEWEST_BARS, FEWEST_STEPS = 1000, 250  # for each feature, whatever the budget
NO_RIDGE = (
    "There is no ridge regression to compare with: these bars hold too few of the policy's "
    "training dates, and its own source is not at hand."
)


def feature_use(backtest: Backtest) -> Summary | None:
    """The figures with each feature held at its training mean, and the return that this loses.
    Where that would take long, it is measured on the first `bars` of the period."""
    policies = backtest.policies
    if not (policies and (spec := policies[0].manifest.features) and spec.width):
        return None
    quick = isinstance(policies[0].scorer, Perceptron) and not backtest.scenario.rules.mask_function
    most = max((BUDGET if quick else SLOW_BUDGET) // spec.width, FEWEST_BARS)
    scenario = shortened(backtest.scenario, most, max(BOOK_STEPS // spec.width, FEWEST_STEPS))
    seen = [features_of(policy, scenario.bars) for policy in policies]

    def traders(blanked: slice) -> Iterator[Trader]:
        for policy, features in zip(policies, seen, strict=True):
            kept = features[:, blanked].copy()
            features[:, blanked] = 0
            yield Trader.of(policy, features)
            features[:, blanked] = kept

    def trade(blanked: slice) -> Backtest:
        return Backtest(scenario, relay(scenario, policies, traders(blanked)), "baseline")

    whole = backtest if scenario is backtest.scenario else trade(slice(0))
    features: dict[str, Summary] = {}
    for i, label in enumerate(spec.labels):
        blind = trade(slice(i, i + 1))
        features[label] = {
            "return_lost": whole.curve.total_return - blind.curve.total_return,
            "decisions_changed": float(np.mean(blind.log.action != whole.log.action)),
            **blind.curve.figures(),
        }
    ranked = sorted(features.items(), key=lambda item: -item[1]["return_lost"])
    return {"bars": len(whole.log.row), **whole.curve.figures(), "features": dict(ranked)}


def against_ridge(
    backtest: Backtest, training_bars: Bars | None = None
) -> tuple[dict[str, Curve], Summary | None]:
    """The regression's curve, as a baseline, and whether the policy beat it."""
    if not backtest.policies:
        return {}, None
    if not (found := run_ridge(backtest, training_bars)):
        return {}, {"beaten": None, "p_better": None, "verdict": NO_RIDGE, "settings": []}
    own, theirs = backtest.curve, found[0].curve
    ahead = backtest.held_out and own.total_return > 0 and own.sharpe > theirs.sharpe
    p = _p_better(own, theirs) if ahead and len(own.returns) >= MIN_RETURNS else None
    beaten = (p is not None and p <= LEVEL) if backtest.held_out else None
    how = {True: "does better than", False: "adds nothing over", None: "cannot be judged against"}
    verdict = (
        f"Reinforcement learning {how[beaten]} a ridge regression on the same features, which "
        f"returned {percent(theirs.total_return)} with a Sharpe ratio of {number(theirs.sharpe)}, "
        f"against the policy's {number(own.sharpe)}."
    )
    if p is not None:
        verdict += f" The lead is {'beyond' if beaten else 'within'} chance ({p_value(p)})."
    if not backtest.held_out:
        verdict += " Both were fitted or chosen on some of these bars."
    settings = [ridge.settings() for ridge in found[1]]
    summary = {"beaten": beaten, "p_better": p, "verdict": verdict, "settings": settings}
    return {"ridge": theirs}, summary


def _p_better(own: Curve, other: Curve) -> float:
    """The p-value of mean(x / sd(x) − y / sd(y)) > 0, for `[T]` excess returns x and y.

    They are put at equal risk, since holding more of the same is no lead.
    """
    ours, theirs = (
        curve.excess / (risk if (risk := curve.excess.std()) > ROUNDING else np.inf)
        for curve in (own, other)
    )
    return bootstrap(ours - theirs, ours - theirs, own.bars_per_year).p_profit
