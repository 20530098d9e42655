"""What each action gives up against the best, by the guide. Scalar, like the ledger.

A learner is rewarded with that in place of the bar's profit. Summed over an episode the two differ
by what no action can change, and by the price's surprises, which are all noise.
"""

import math
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.ledger import equity_at, trading_cost
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Outlook, Terms
from rllib_masked_trading.market.rules import blocking

# The rules that the values allow for. Being held back by any other counts as regret, from which a
# learner can see that rule coming.
PLANNED_FOR = blocking.MIN_HOLD | blocking.LEVEL_RULES


@inlined
def expected_gain(level: Any, outlook: Any, terms: Terms) -> Any:
    """One bar's, from holding w = `level`. It takes arrays too.

    w × forecast − what w pays to borrow, and gives up in interest
    − risk_aversion × (w² × variance / 2 + w × covariance) − max(w² − 1, 0) × variance / 2

    The last term is the drag of variance on growth, which counts only beyond a weight of 1. A
    future borrows nothing, and gives up no interest.
    """
    short, loan = (abs(level) - level) / 2, (abs(level - 1) + level - 1) / 2
    rate = short * terms.short_rate + loan * terms.borrow_rate
    rate = (rate + (level - loan) * terms.interest_rate) * (1 - terms.future)
    square, aversion = level * level, terms.risk_aversion
    risk = (aversion * square + (abs(square - 1) + square - 1) / 2) * outlook.variance / 2
    return level * (outlook.forecast - aversion * outlook.covariance) - risk - rate * outlook.years


@inlined
def order_cost(change: float, equity: float, price: float, terms: Terms) -> float:
    """Of changing the weight by so much, as a share of equity."""
    return trading_cost(change * equity / price, price, terms) / equity * (change != 0)


@inlined
def write_regrets(
    account: Account,
    bar: Bar,
    levels: np.ndarray,
    terms: Terms,
    outlook: Outlook,
    values: np.ndarray,
    scale: float,
    blocked: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out [A]`: each action's worth less the best one's, times `scale`, given the rules that have
    `blocked [A]` it. `values` is `[states, 2, A]`, where level 1 has a weight of 1."""
    unit = terms.level_weight
    equity, best = max(equity_at(account, bar.close), 1e-100), -math.inf
    for a in range(len(levels)):
        level = levels[a].value
        worth = expected_gain(level * unit, outlook, terms)
        worth += values[outlook.state, int(level != account.level), a] * unit * outlook.scale
        worth -= min(order_cost((level - account.level) * unit, equity, bar.close, terms), 1.0)
        out[a] = scale * worth
        counts = (level == account.level) | (blocked[a] & PLANNED_FOR == 0)
        best = out[a] if counts & (out[a] > best) else best  # no branch, which no CPU could predict
    for a in range(len(levels)):
        out[a] -= best


@inlined
def unplanned_cost(fills: Fills, equity: float, terms: Terms) -> float:
    """What a roll and a forced exit paid, as a share of the `equity` before. No regret holds it."""
    if fills.exit_quantity == 0:
        return fills.roll / equity
    return (fills.roll + trading_cost(fills.exit_quantity, fills.exit_price, terms)) / equity
