"""The same period traded again with one thing changed: the costs, the size, a feature, the delay,
or an ensemble's member in its place."""

import numpy as np

from rllib_masked_trading.evaluation.backtest.engine import simulate
from rllib_masked_trading.evaluation.backtest.run import Backtest, relay
from rllib_masked_trading.evaluation.backtest.scenario import shortened
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.backtest.trader import Trader
from rllib_masked_trading.evaluation.backtest.trades import trades_frame
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.policy.ensemble import members
from rllib_masked_trading.policy.scorers.scoring import Perceptron

TIMES_COSTS, TIMES_CASH = (0, 1, 2, 4), (1, 10, 100)
MOST_BARS, MOST_SLOW_BARS, MOST_BOOK_STEPS = 250_000, 10_000, 5_000  # of each trading again
# Decisions for all the features together: of compiled code, and of Python.
BUDGET, SLOW_BUDGET = 5_000_000, 50_000
ENCODER_COST = 20  # a decision behind an encoder is slower, by up to so many times
BOOK_STEPS = 30_000  # for all the features together, too
FEWEST_BARS, FEWEST_STEPS = 1000, 250  # for each feature, whatever the budget


def cost_sensitivity(backtest: Backtest) -> Summary:
    """The figures of the same policies or targets, deciding anew. Where that would take long, they
    are of the first `bars`. A multiple at which one order would cost all the equity is left out."""
    account, most = backtest.scenario.account, MOST_SLOW_BARS if _is_slow(backtest) else MOST_BARS
    as_set = _first_dates(backtest, most, MOST_BOOK_STEPS)

    def figures(times: int, **changes: object) -> Summary:
        done = as_set if times == 1 else backtest.again(as_set.scenario.varied(**changes))
        return done.curve.figures()

    sizes = {
        times: account.model_copy(update={"cash": times * account.cash})
        for times in (TIMES_CASH if account.uses("impact") else ())
    }
    return {
        "bars": len(as_set.log.row),
        "times_costs": {str(n): figures(n, times_costs=n) for n in TIMES_COSTS if account.bears(n)},
        "times_cash": {str(n): figures(n, account=larger) for n, larger in sizes.items()},
    }


def feature_use(backtest: Backtest) -> Summary | None:
    """The figures with each feature held at its training mean, and the return that this loses.
    Where that would take long, it is measured on the first `bars` of the period."""
    if not ((spec := backtest.spec) and spec.width):
        return None
    budget = BUDGET // (1 if backtest.policies[0].manifest.network.name == "mlp" else ENCODER_COST)
    most = max((SLOW_BUDGET if _is_slow(backtest) else budget) // spec.width, FEWEST_BARS)
    steps = max(BOOK_STEPS // spec.width, FEWEST_STEPS)
    whole = _first_dates(backtest, min(most, MOST_BARS), steps)
    features: dict[str, Summary] = {}
    for label in spec.labels:
        blind = backtest.again(whole.scenario, without=label)
        features[label] = {
            "return_lost": whole.curve.total_return - blind.curve.total_return,
            "decisions_changed": float(np.mean(blind.log.action != whole.log.action)),
            **blind.curve.figures(),
        }
    ranked = sorted(features.items(), key=lambda item: -item[1]["return_lost"])
    return {"bars": len(whole.log.row), **whole.curve.figures(), "features": dict(ranked)}


def what_is_left(backtest: Backtest) -> Summary:
    """The figures with every decision one bar late, and with each column blanked in turn."""
    columns = backtest.spec.columns if backtest.spec else ()
    return {
        "one_bar_late": one_bar_late(backtest).curve.figures(),
        "blanked": {name: backtest.again(without=name).curve.figures() for name in columns},
    }


def one_bar_late(backtest: Backtest) -> Simulation:
    """The same decisions, each sent at the symbol's next close, under the same rules and costs."""
    scenario, log = backtest.scenario, backtest.log
    later = np.flatnonzero(~log.first)
    decided = log.target[later - 1]
    # Sent late, a decision to hold would buy back what a stop has closed in the meantime.
    held = decided == log.account["level"][later - 1]
    stopped = log.fills["exit_quantity"][later] != 0
    targets = np.full(len(scenario.bars), np.nan)
    targets[log.row[later]] = np.where(held & stopped, np.nan, decided)
    return simulate(scenario, [Trader(targets=targets)], brief=True)


def member_figures(backtest: Backtest) -> tuple[dict[int, Curve], list[Summary]]:
    """Each trading alone. In a walk-forward, a seed has a member in every fold.

    `agreement` is the share of bars on which a member asked for the ensemble's level.
    """
    by_seed, curves, figures = [members(policy) for policy in backtest.policies], {}, []
    for seed in by_seed[0] if by_seed else ():
        own = relay(backtest.scenario, [fold[seed] for fold in by_seed], backtest.features)
        curves[seed], trades = own.curve, int(trades_frame(own)["filled"].sum())
        agreement = float(np.mean(own.log.action == backtest.log.action))
        figures.append(
            {"seed": seed, **own.curve.figures(), "trades": trades, "agreement": agreement}
        )
    return curves, figures


def _is_slow(backtest: Backtest) -> bool:
    """Whether a part of each decision is Python."""
    compiled = all(isinstance(policy.scorer, Perceptron) for policy in backtest.policies)
    return not compiled or bool(backtest.scenario.rules.mask_function)


def _first_dates(backtest: Backtest, bars: int, book_steps: int) -> Simulation:
    scenario = shortened(backtest.scenario, bars, book_steps)
    return backtest if scenario is backtest.scenario else backtest.again(scenario)
