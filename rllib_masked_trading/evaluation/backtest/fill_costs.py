"""A backtest's costs, one by one: inside each fill's price and fee, and in total."""

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.kernel.costs import MAX_HALF_SPREAD, MAX_IMPACT


def parts(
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


def totals(scenario: Scenario, log: Log, trades: pd.DataFrame) -> dict[str, float]:
    """Each cost that the account has, in cash. They do not overlap."""
    found = {"fees": trades["fee"].sum()}
    found |= {n: trades[n].sum() for n in ("tax", "slippage", "spread", "impact") if n in trades}
    funding = (log.book.closes if log.book else log.fills)["funding"].sum()
    found["fees"] -= found.get("tax", 0)
    rolls = log.fills["roll"].sum()
    found["borrowing"] = (log.fills["borrow_cost"] - log.fills["roll"]).sum() - funding
    found |= {"rolls": rolls} if scenario.bars.futures else {}
    return found | ({"funding": funding} if scenario.account.funding_column else {})


def interest(log: Log) -> float:
    return float((log.book.closes if log.book else log.fills)["interest"].sum())
