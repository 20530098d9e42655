"""Whether a policy has collapsed to one level, and why."""

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest, data_of
from rllib_masked_trading.evaluation.wording import count, share
from rllib_masked_trading.market.guide.forecast import MAX_ROWS, fit_forecast, sample
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.ledger import trading_cost
from rllib_masked_trading.market.kernel.records import TERMS
from rllib_masked_trading.market.rules.blocking import BOOK_LIMITS, RULES

NEARLY = 0.98  # of the bars, at one level
STRONG = 0.99  # the quantile of the forecast's size that counts as a strong signal
COST_BARS = 16  # over which the cost of a round trip is averaged


def is_constant(backtest: Backtest) -> bool:
    """It always wants one level, or never changes its mind after a first order."""
    log = backtest.log
    ordered = log.target != log.account["level"]
    # Names that all want one level still differ in how much, and a limit lets that pick among them.
    limits = sum(1 << RULES.index(name) for name in BOOK_LIMITS)
    one_level = np.ptp(log.wanted) == 0 and not (log.blocked & limits).any()
    return one_level or np.bincount(backtest.owner, ordered).max() <= 1


def warning(backtest: Backtest) -> str | None:
    """Of a policy that is constant, or nearly so."""
    if not (backtest.policies and (what := _symptom(backtest))):
        return None
    return f"{what} {_rules(backtest) or _signal(backtest)}"


def _symptom(backtest: Backtest) -> str | None:
    log = backtest.log
    levels, counts = np.unique(log.target, return_counts=True)
    level, part = levels[counts.argmax()], counts.max() / counts.sum()
    if log.book:  # most names of a sound one may be flat
        level, part = 0, np.mean(log.book.closes["names"] == 0)
    stays = f"it stays at level {level:g}" if level else "it stays flat"
    if is_constant(backtest):
        keeps_names = log.book and part < 1
        return f"Constant policy: {'it keeps the names that it takes' if keeps_names else stays}."
    return f"Nearly constant policy: {stays} on {share(part)} of bars." if part >= NEARLY else None


def _rules(backtest: Backtest) -> str | None:
    log = backtest.log
    if np.mean(log.blocked != 0) > 0.5:
        part, rule = max((np.mean(log.blocked >> bit & 1), rule) for bit, rule in enumerate(RULES))
        return f"{rule} blocked its preferred action on {share(part)} of bars."
    if gated := int(log.gated.sum()):
        return f"rules.min_confidence made {count(gated, 'order')} into holds."
    return None


def _signal(backtest: Backtest) -> str:
    """Tells no signal from one that costs outweigh, and from one that training missed."""
    if (worth := _strong_signal_bps(backtest)) is None:
        return (
            "No signal was found: no forecast from its features holds up on bars that it was not "
            "fitted on. Try other features, or more bars."
        )
    if worth <= 0:
        return "The market's drift outweighs even a strong signal, so holding may be best."
    cost = _round_trip_bps(backtest)
    both = (
        f"A strong signal earns about {worth:.3g} basis points before it fades, and a round trip "
        f"costs {cost:.3g}."
    )
    if worth < cost:
        return f"Costs are above the signal. {both} Check the costs, or try slower features."
    return f"Training missed a signal that could pay. {both} Try more steps, or another seed."


def _strong_signal_bps(backtest: Backtest) -> float | None:
    """A large forecast / (1 − its autocorrelation): the sum of all that it then goes on to predict.
    On the policy's training dates; or on those that it traded, if these bars have none."""
    policy, bars = backtest.policies[-1], backtest.scenario.bars
    spec, (start, end) = policy.manifest.features, data_of(policy).periods["train"]
    assert spec
    rows = np.flatnonzero((bars.time >= start) & (bars.time < end))
    rows = rows if len(rows) else backtest.log.row
    rows = rows[sample(len(rows), MAX_ROWS)]
    rows = rows[rows + 2 < bars.offsets[np.searchsorted(bars.offsets, rows, "right")]]
    features, returns = backtest.features[-1], bars.open[rows + 2] / bars.open[rows + 1] - 1
    if not (forecast := fit_forecast(features, spec.window, rows, returns, bars.time[rows])):
        return None
    values = forecast(features).astype(np.float64)
    drift = values[rows].mean()
    now, then = values[rows] - drift, values[rows + 1] - drift
    given_up = max(drift * np.sign(np.median(backtest.log.account["level"])), 0)  # by leaving
    fading = max(1 - now @ then / (now @ now), 1 / len(rows))
    return 1e4 * float((np.quantile(np.abs(now), STRONG) - given_up) / fading)


def _round_trip_bps(backtest: Backtest) -> float:
    log, scenario = backtest.log, backtest.scenario
    order, costs = log.equity[0] * scenario.account.leverage, []
    for row in log.row[sample(len(log.row), COST_BARS)]:
        terms = terms_at(scenario.terms(1.0), scenario.rates, row, np.empty(1, TERMS), 0)
        price = scenario.tape["close"][row]
        costs.append(sum(trading_cost(side * order / price, price, terms) for side in (1, -1)))
    return 1e4 * float(np.mean(costs) / order)
