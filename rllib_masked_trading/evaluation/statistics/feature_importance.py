"""What a policy's features are worth to it."""

from collections.abc import Iterable

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest, blanked, relay
from rllib_masked_trading.evaluation.backtest.scenario import shortened
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.statistics.sensitivity import MOST_BARS
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.policy.decide.scoring import Perceptron

# Decisions for all the features together: of compiled code, and of Python.
BUDGET, SLOW_BUDGET = 5_000_000, 50_000
ENCODER_COST = 20  # a decision behind an encoder is slower, by up to so many times
BOOK_STEPS = 30_000  # for all the features together, too
FEWEST_BARS, FEWEST_STEPS = 1000, 250  # for each feature, whatever the budget


def feature_use(backtest: Backtest) -> Summary | None:
    """The figures with each feature held at its training mean, and the return that this loses.
    Where that would take long, it is measured on the first `bars` of the period."""
    policies = backtest.policies
    if not (policies and (spec := policies[0].manifest.features) and spec.width):
        return None
    quick = isinstance(policies[0].scorer, Perceptron) and not backtest.scenario.rules.mask_function
    budget = BUDGET if policies[0].manifest.network.name == "mlp" else BUDGET // ENCODER_COST
    most = max((budget if quick else SLOW_BUDGET) // spec.width, FEWEST_BARS)
    steps = max(BOOK_STEPS // spec.width, FEWEST_STEPS)
    scenario = shortened(backtest.scenario, min(most, MOST_BARS), steps)
    seen = [backtest.features_of(policy) for policy in policies]

    def trade(features: Iterable[np.ndarray]) -> Backtest:
        traders = map(Trader.of, policies, features)
        return Backtest(scenario, relay(scenario, policies, traders, brief=True), "baseline")

    whole = backtest if scenario is backtest.scenario else trade(seen)
    features: dict[str, Summary] = {}
    for i, label in enumerate(spec.labels):
        blind = trade(blanked(own, i, scenario) for own in seen)
        features[label] = {
            "return_lost": whole.curve.total_return - blind.curve.total_return,
            "decisions_changed": float(np.mean(blind.log.action != whole.log.action)),
            **blind.curve.figures(),
        }
    ranked = sorted(features.items(), key=lambda item: -item[1]["return_lost"])
    return {"bars": len(whole.log.row), **whole.curve.figures(), "features": dict(ranked)}
