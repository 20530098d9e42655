"""How a result changes with its costs and, through impact, with its size."""

from rllib_masked_trading.evaluation.backtest.engine import replay
from rllib_masked_trading.evaluation.backtest.run import Backtest, relay
from rllib_masked_trading.evaluation.backtest.scenario import Scenario, shortened
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.policy.decide.scoring import Perceptron

TIMES_COSTS, TIMES_CASH = (0, 1, 2, 4), (1, 10, 100)
MOST_BARS, MOST_SLOW_BARS, MOST_BOOK_STEPS = 250_000, 10_000, 5_000  # of each trading again


def cost_sensitivity(backtest: Backtest) -> Summary:
    """The figures of the same policies or targets, deciding anew. Where that would take long, they
    are of the first `bars`. A multiple at which one order would cost all the equity is left out."""
    policies, account = backtest.policies, backtest.scenario.account
    slow = any(not isinstance(policy.scorer, Perceptron) for policy in policies)
    most = MOST_SLOW_BARS if slow or backtest.scenario.rules.mask_function else MOST_BARS
    scenario = shortened(backtest.scenario, most, MOST_BOOK_STEPS)
    traders = [Trader.of(policy, backtest.features_of(policy)) for policy in policies]

    def trade(changed: Scenario) -> Backtest:
        if changed is backtest.scenario:
            return backtest
        if backtest.targets is None:
            return Backtest(changed, relay(changed, policies, traders, brief=True), "baseline")
        log = replay(changed, Trader(targets=backtest.targets), brief=True)
        return Backtest(changed, log, "baseline")

    as_set = trade(scenario)

    def figures(times: int, changed: Scenario) -> Summary:
        return (as_set if times == 1 else trade(changed)).curve.figures()

    def larger(times: int) -> Scenario:
        return scenario.varied(account=account.model_copy(update={"cash": times * account.cash}))

    return {
        "bars": len(as_set.log.row),
        "times_costs": {
            str(times): figures(times, scenario.varied(times_costs=times))
            for times in TIMES_COSTS
            if account.bears(times)
        },
        "times_cash": {
            str(times): figures(times, larger(times))
            for times in (TIMES_CASH if account.uses("impact") else ())
        },
    }
