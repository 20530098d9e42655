"""The luck in where a forecast went next, which is most of the noise in a rare trader's score."""

import numpy as np

from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.regrets import expected_gain


def forecast_luck(market: Market, rows: np.ndarray, actions: np.ndarray) -> float:
    """Σ of what each action at `rows` was worth a bar later, less what the guide expected, both
    beside being flat. That is 0 on average, whatever the policy.

    It is 0 too unless the guide's values are exact: for an account with linear costs and no rule.
    """
    terms = market.terms.view(np.recarray)[0]
    ruled = terms.has_limits or terms.min_hold_bars or market.mask_function
    if market.universe or len(market.rates) or terms.tiered or terms.fee_fixed or ruled:
        return 0.0
    levels, outlook = market.levels["value"], market.outlook.view(np.recarray)
    later, now, then = market.values[:, 0], outlook.state[rows], outlook[rows + 1]
    worth = expected_gain(levels, then[:, None], terms) + later[then.state]

    def surprise(held: np.ndarray) -> np.ndarray:
        cost = (terms.fee + terms.slippage) * np.abs(levels - levels[held, None])
        return (worth - cost).max(1) - later[now, held]

    return float(
        (surprise(actions) - surprise(np.full_like(actions, (levels == 0).argmax()))).sum()
    )
