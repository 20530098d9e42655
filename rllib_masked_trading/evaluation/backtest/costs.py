"""A backtest's costs, one by one: inside each fill's price and fee, and in total; and what
interest and exchange rates gave."""

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.market.kernel.costs import MAX_HALF_SPREAD, MAX_IMPACT


def of_fills(
    scenario: Scenario, rows: np.ndarray, quantity: np.ndarray, price: np.ndarray
) -> dict[str, np.ndarray]:
    """In cash, for fills that followed the closes of `rows`: `slippage`, and those of `spread`,
    `impact` and `tax` that the account has."""
    account, side, size = scenario.account, np.sign(quantity), np.abs(quantity)
    slippage, half = scenario.term("slippage", rows), scenario.term("spread", rows) / 2
    impact = scenario.term("impact", rows) * np.sqrt(size / scenario.term("next_rate", rows))
    impact = np.minimum(impact, MAX_IMPACT)
    moved = 1 + side * (slippage + impact)
    half = np.minimum(half, MAX_HALF_SPREAD * price / (moved + side * MAX_HALF_SPREAD))
    quote = (price - side * half) / moved
    each = {"slippage": quote * slippage}
    if account.uses("spread") or account.spread_column:
        each["spread"] = half
    if account.uses("impact"):
        each["impact"] = quote * impact
    if account.uses("buy_tax_bps") or account.uses("sell_tax_bps"):
        rates = (scenario.term(name, rows) for name in ("buy_tax", "sell_tax"))
        each["tax"] = price * np.where(side > 0, *rates)
    return {name: np.where(size > 0, size * cost, 0.0) for name, cost in each.items()}


def paid_for(trades: pd.DataFrame) -> pd.Series:
    """All that each row cost. Its tax is in its fee."""
    return trades.filter(["fee", "slippage", "spread", "impact"]).sum(axis=1)


def totals(done: Simulation, trades: pd.DataFrame) -> dict[str, float]:
    """Each cost that the account has, in cash. They do not overlap."""
    scenario, log, found = done.scenario, done.log, {"fees": trades["fee"].sum()}
    found |= {n: trades[n].sum() for n in ("tax", "slippage", "spread", "impact") if n in trades}
    funding = (log.book.closes if log.book else log.fills)["funding"].sum()
    found["fees"] -= found.get("tax", 0)
    rolls = log.fills["roll"].sum()
    found["borrowing"] = (log.fills["borrow_cost"] - log.fills["roll"]).sum() - funding
    found |= {"rolls": rolls} if scenario.bars.futures else {}
    return found | ({"funding": funding} if scenario.account.funding_column else {})


def interest(done: Simulation) -> float:
    return float((done.log.book.closes if done.log.book else done.log.fills)["interest"].sum())


def currency_effects(done: Simulation) -> dict[str, float]:
    """By currency, in the account's money: what each position that was held into a bar came to,
    less what it would have at the last bar's rate. A share's whole value meets the new rate, and
    of a future only that bar's points do."""
    scenario, log, account = done.scenario, done.log, done.scenario.account
    if not account.fx:
        return {}
    entry = np.flatnonzero(~log.first)
    rows, close = log.row[entry] - 1, scenario.tape["close"]
    held = log.account["quantity"][entry - 1] * ~scenario.tape["delisted"][rows]
    worth = close[rows + 1] * scenario.term("split", rows) + scenario.term("dividend", rows)
    worth -= close[rows] * scenario.term("future", rows)
    change = scenario.term("next_rate", rows) / scenario.term("rate", rows) - 1
    each = np.bincount(done.owner[entry], held * worth * change, len(scenario.symbols))
    effects: dict[str, float] = {}
    for symbol, effect in zip(scenario.symbols, each.tolist(), strict=True):
        if (name := account.of(symbol).currency) and name in account.fx:
            effects[name] = effects.get(name, 0.0) + effect
    return effects
