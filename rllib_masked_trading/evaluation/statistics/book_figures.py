"""The `book` part of summary.json: what was held, what earned, and which limits bound."""

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest.costs import paid_for
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.statistics.book_sources import sources
from rllib_masked_trading.evaluation.statistics.evidence import MIN_RETURNS, bootstrap
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.market.rules.blocking import BOOK_LIMITS, RULES
from rllib_masked_trading.market.universe import find_groups


def book_figures(backtest: Backtest, trades: pd.DataFrame) -> Summary:
    """Profits are in cash and after costs, and each way of dividing them sums to `profit`.
    The interest on cash is no part of it."""
    assert backtest.log.book
    closes, profit = backtest.log.book.closes, backtest.log.book.profit
    traded = closes[1:] if len(closes) > 1 else closes  # at the first, no order has filled
    names = np.bincount(backtest.owner, profit)
    return {
        **{
            key: {"mean": traded[key].mean(), "min": traded[key].min(), "max": traded[key].max()}
            for key in ("gross", "net", "names")
        },
        "profit": closes["equity"][-1] - closes["equity"][0] - closes["interest"].sum(),
        "profit_by_name": dict(zip(backtest.scenario.symbols, names, strict=True)),
        "profit_by_group": _by_group(backtest, profit),
        "profit_by_side": _by_side(backtest, profit),
        "limits": _limits(backtest),
        "sources": _sources(backtest, trades),
    }


def _by_group(backtest: Backtest, profit: np.ndarray) -> dict[str, float]:
    """By the group that a name had at each bar, which is "" if it had none."""
    assert backtest.scenario.book
    names, group = find_groups(backtest.scenario.bars, backtest.scenario.book)
    if not names:
        return {}
    group = group[backtest.log.row]
    totals, labels = np.bincount(group, profit), ["", *names]
    return {labels[i]: totals[i] for i in sorted(np.unique(group), key=lambda i: -totals[i])}


def _by_side(backtest: Backtest, profit: np.ndarray) -> dict[str, float]:
    """A flip is divided at its fill, and its fee by the shares on each side."""
    log = backtest.log
    before = np.where(log.first, 0, backtest.opening_quantity(np.arange(len(log.row))))
    after = before + log.fills["order_quantity"]
    flips = np.flatnonzero(before * after < 0)
    held, fills, closing = before[flips], log.fills[flips], np.zeros(len(profit))
    close = backtest.scenario.restated_close(log.row[flips - 1])
    closing[flips] = held * (fills["order_price"] - close)
    closing[flips] += fills["order_fee"] * held / fills["order_quantity"] - fills["borrow_cost"]
    side, rest = np.where(after != 0, after, before), profit - closing
    return {
        "long": rest[side > 0].sum() + closing[side < 0].sum(),
        "short": rest[side < 0].sum() + closing[side > 0].sum(),
    }


def _limits(backtest: Backtest) -> dict[str, Summary]:
    """For each that is set, the closes at which it blocked what some name preferred."""
    (time, step), blocked, found = backtest.timeline, backtest.log.blocked, {}
    for name in BOOK_LIMITS:
        if (limit := getattr(backtest.scenario.book, name)) is not None:
            bound = len(np.unique(step[blocked & (1 << RULES.index(name)) != 0]))
            found[name] = {"limit": limit, "bound": bound, "share": bound / len(time)}
    return found


def _sources(backtest: Backtest, trades: pd.DataFrame) -> Summary | None:
    """Returns a year, not compounded. Here the costs stand apart from picking, and funding goes
    with the price."""
    assert backtest.log.book
    curve = backtest.curve
    if len(curve.returns) < MIN_RETURNS:
        return None
    step = np.searchsorted(curve.time, trades["timestamp"].astype("int64").to_numpy())
    paid, closes = np.bincount(step, paid_for(trades), len(curve.time)), backtest.log.book.closes
    costs = (paid + closes["borrowing"] - closes["funding"])[1:] / curve.divisor[:-1]
    parts = sources(backtest)
    found = bootstrap(parts.picking + costs, parts.timing, curve.bars_per_year)
    series = {
        "market": parts.market,
        "timing": parts.timing,
        "picking": parts.picking + costs,
        "costs": -costs,
    }
    return {
        **{name: values.mean() * curve.bars_per_year for name, values in series.items()},
        "p_timing": found.p_timing,
        "p_picking": found.p_profit,
        "beta": parts.beta,
    }
