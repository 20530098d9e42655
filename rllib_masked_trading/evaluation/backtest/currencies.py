"""What exchange rates did to a backtest's profit."""

import numpy as np

from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario


def currency_effects(scenario: Scenario, log: Log) -> dict[str, float]:
    """By currency, in the account's money: what each position that was held into a bar came to,
    less what it would have at the last bar's rate. A share's whole value meets the new rate, and
    of a future only that bar's points do."""
    account = scenario.account
    if not account.fx:
        return {}
    entry = np.flatnonzero(~log.first)
    rows, close = log.row[entry] - 1, scenario.tape["close"]
    held = log.account["quantity"][entry - 1] * ~scenario.tape["delisted"][rows]
    worth = close[rows + 1] * scenario.term("split", rows) + scenario.term("dividend", rows)
    worth -= close[rows] * scenario.term("future", rows)
    change = scenario.term("next_rate", rows) / scenario.term("rate", rows) - 1
    owners = np.cumsum(log.first)[entry] - 1
    each = np.bincount(owners, held * worth * change, len(scenario.symbols))
    effects: dict[str, float] = {}
    for symbol, effect in zip(scenario.symbols, each.tolist(), strict=True):
        if (name := account.of(symbol).currency) and name in account.fx:
            effects[name] = effects.get(name, 0.0) + effect
    return effects
