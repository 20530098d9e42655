"""How each member of an ensemble would have traded alone."""

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest, relay
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.policy.saved.ensemble import members


def member_figures(backtest: Backtest) -> tuple[dict[int, Curve], list[Summary]]:
    """Over the same bars, rules and costs. In a walk-forward, a seed has a member in every fold.

    `agreement` is the share of bars on which a member asked for the ensemble's level.
    """
    scenario, policies = backtest.scenario, backtest.policies
    if not (policies and policies[0].manifest.network.seeds):
        return {}, []
    by_seed = [members(policy) for policy in policies]
    features = [backtest.features_of(policy) for policy in policies]
    curves, figures = {}, []
    for seed in by_seed[0]:
        traders = (Trader.of(one[seed], seen) for one, seen in zip(by_seed, features, strict=True))
        own = Backtest(scenario, relay(scenario, policies, traders), "baseline")
        curves[seed] = own.curve
        figures.append(
            {
                "seed": seed,
                **own.curve.figures(),
                "trades": int(own.trades_frame()["filled"].sum()),
                "agreement": float(np.mean(own.log.action == backtest.log.action)),
            }
        )
    return curves, figures
