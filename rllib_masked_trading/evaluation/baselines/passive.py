"""The baselines that forecast nothing: holding, staying flat, and trading at random."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import MUST_EXIT
from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.baselines import equal_weight
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings

MAX_RANDOM_PLAYS = 15
BOOK_STEP = 50  # what a step of a book counts for in the budget, in bars, beside its names


def baselines(backtest: Backtest) -> dict[str, Curve]:
    """Each pays the account's costs, on the same bars.

    A holder who is stopped out no longer holds, so `buy_and_hold` obeys only the exchange. Where
    the account's own rules would change it, `long_under_rules` obeys those too. In a book it is
    equal weights, held, and `equal_weight` rebalances them; neither obeys the book's limits.
    """
    scenario, time = backtest.scenario, backtest.curve.time
    exchange = scenario.rules.model_dump(include={"lot_size", "trading_hours", "timezone"})
    columns = {name: values for name, values in scenario.bars.columns.items() if name != MUST_EXIT}
    holder = scenario.varied(
        bars=replace(scenario.bars, columns=columns),
        account=scenario.account.unsized((0.0, 1.0)),
        rules=RuleSettings(**exchange),
    )
    if scenario.book:
        holder = holder.varied(book=BookSettings())
        curves = {
            "buy_and_hold": equal_weight.held(holder),
            "equal_weight": equal_weight.rebalanced(holder),
        }
        if scenario.bars.futures:  # at equal weights, the wildest would be all of the risk
            curves["long_under_rules"] = _stay_long(scenario)
    else:
        curves = {"buy_and_hold": _stay_long(holder), "long_under_rules": _stay_long(scenario)}
        if np.array_equal(curves["buy_and_hold"].equity, curves["long_under_rules"].equity):
            del curves["long_under_rules"]
    curves["flat"] = Curve.of_cash(time, scenario.account.cash, scenario.interest_rate)
    curves["random_legal"] = _random_play(scenario, len(backtest.log.row))
    return curves


def _play(scenario: Scenario, trader: Trader) -> Curve:
    return simulate(scenario, [trader], brief=True).curve


def _stay_long(scenario: Scenario) -> Curve:
    """At each bar, the legal long level nearest to 1."""
    levels = scenario.levels["value"]
    preference = np.where(levels > 0, -np.abs(levels - 1), levels - 1e3)
    return _play(scenario, Trader(preference=preference))


def _random_play(scenario: Scenario, entries: int) -> Curve:
    """The median of several plays, or of fewer where each is slow."""
    budget = 10_000 if scenario.rules.mask_function else 1_000_000
    cost = entries
    if scenario.book:  # a name takes its turn at every step, with a bar or without
        cost = len(scenario.times) * (len(scenario.symbols) + BOOK_STEP)
    count = min(budget // cost | 1, MAX_RANDOM_PLAYS)
    rng = np.random.default_rng(0)
    plays = [_play(scenario, _at_random(scenario, rng.random(entries))) for _ in range(count)]
    return sorted(plays, key=lambda curve: curve.total_return)[count // 2]


def _at_random(scenario: Scenario, draws: np.ndarray) -> Trader:
    """A book needs more than a draw for each entry, and takes the first as the seed of those."""
    if scenario.book:
        count = len(scenario.times) * len(scenario.symbols) * len(scenario.levels)
        draws = np.random.default_rng(draws[:1].view(np.uint64)).random(count)
    return Trader(draws=draws)
