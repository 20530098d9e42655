"""What the figures mean, in plain words."""

import numpy as np

from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.labels import label
from rllib_masked_trading.evaluation.statistics import collapse
from rllib_masked_trading.evaluation.statistics.evidence import MIN_RETURNS, level
from rllib_masked_trading.evaluation.statistics.leak_suspects import look_ahead
from rllib_masked_trading.evaluation.wording import Summary, count, number, p_value, percent

MIN_TRADES = 10
NO_TEST = "Not a test of an edge."
DRIFT = 1.1  # times `max_leverage`, past which real leverage gets a warning
CONFIDENCE = 0.95  # that a deflated Sharpe ratio must reach


def judge(figures: Summary, backtest: Backtest, unfair: str | None = None) -> Summary:
    """`edge`, a one-line `verdict`, and the `reason` for it. `unfair` says why no edge counts."""
    whose = "The targets" if figures["kind"] == "targets" else "The policy"
    held = "an equal-weight buy-and-hold" if "book" in figures else "buy-and-hold"
    result = (
        f"{whose} returned {percent(figures['total_return'])} after costs, and {held} "
        f"returned {percent(figures['baselines']['buy_and_hold']['total_return'])}."
    )
    doubts = look_ahead(figures["suspect_columns"]), _doubt(figures) or _wicks(figures, backtest)
    needed = {"p_needed": level(figures["test_looks"])}
    if doubt := " ".join(filter(None, doubts)):
        headline = "No evidence of an edge." if figures["held_out"] else NO_TEST
        return {"edge": False, "verdict": headline, "reason": f"{result} {doubt}"} | needed
    found = figures["evidence"]
    reason = (
        f"{result} The profit is unlikely to be chance ({p_value(found['p_profit'])}), and so is "
        f"the part that came from {_skill(figures)}, not from the market's drift "
        f"({p_value(found['p_timing'])})."
    )
    if (look := figures["test_looks"] or 0) > 1:
        reason += f" Both pass the stricter threshold for look {look} at the test data."
    if trusted := ", ".join(map(repr, figures["suspect_columns"])):
        reason += f" This relies on trusting {trusted}, which shows signs of look-ahead."
    if figures["kind"] == "targets":
        reason += " That holds only if the targets were fixed without seeing these bars."
    if unfair:
        return {"edge": False, "verdict": NO_TEST, "reason": f"{reason} {unfair}"} | needed
    return {"edge": True, "verdict": "There is evidence of an edge.", "reason": reason} | needed


def passes(figures: Summary) -> bool:
    """Whether this is an edge, or would be if the user vouched for its suspect columns."""
    return _doubt(figures) is None


def _skill(figures: Summary) -> str:
    return "picking names and timing" if "book" in figures else "timing"


def _wicks(figures: Summary, backtest: Backtest) -> str | None:
    at_a_price = figures["exits"].keys() & {"take_profit", "stop_loss", "trailing_stop"}
    if not (backtest.scenario.bars.loose_wicks and at_a_price):
        return None
    return (
        "This synthetic market's highs and lows are drawn apart from its moves, and a stop or "
        "take-profit can earn from that alone. Train on a source with wicks=bridge, the default."
    )


def _doubt(figures: Summary) -> str | None:
    found = figures["evidence"]
    if not figures["held_out"]:
        who, where = "it", "the test period"
        if figures["split"] == "test":
            who, where = "an ancestor or a sweep's winner", "later bars"
        return (
            f"These bars overlap the dates that {who} was trained or chosen on, so they say "
            f"nothing about new ones. Judge it on {where}."
        )
    if not figures["trades"]:
        return "There were no trades."
    if figures["total_return"] <= 0:
        return "There was no profit to explain."
    if figures.get("interest_rate") and figures["sharpe"] <= 0:
        return "The cash would have earned more in interest."
    if not found:
        return f"That is too short to test: it takes {MIN_RETURNS + 1} bars."
    if figures["constant_policy"] and "book" in figures:
        return "Keeping the same names is one decision, too few to tell skill from chance."
    if figures["constant_policy"]:
        return "Holding one position earns only the market's return, which is not an edge."
    if figures["trades"] < MIN_TRADES:
        return f"With fewer than {MIN_TRADES} fills, skill cannot be told from chance."
    look = figures["test_looks"]
    if found["p_profit"] > level(look):
        return f"Chance alone could give that profit ({_short_of(found['p_profit'], look)})."
    if found["p_timing"] > level(look):
        return (
            f"The profit can be explained by the market's own drift: {_skill(figures)} "
            f"added {percent(found['timing_return'])} a year, which is within chance "
            f"({_short_of(found['p_timing'], look)})."
        )
    return None


def _short_of(p: float, look: int | None) -> str:
    found, needed = (np.format_float_positional(v, 3, fractional=False) for v in (p, level(look)))
    if not look or look == 1:
        return f"{p_value(p)}; an edge needs {needed} or less"
    return f"p = {found}; on look {look} at the test data, an edge needs {needed} or less"


def judge_sweep(test: Summary, sweep: Summary) -> Summary:
    """The test period chose nothing, so it decides; the deflated ratio says what to expect."""
    deflated = sweep["deflated_sharpe"]
    picked = (
        f"The best of {count(sweep['trials'], 'trial')} had a validation Sharpe ratio of "
        f"{number(sweep['validation_sharpe'])}; with no skill, the best of "
        f"{count(sweep['tries'], 'scored checkpoint')} would be expected to reach "
        f"{number(sweep['luck_sharpe'])}. Its deflated Sharpe ratio is {number(deflated)}, "
        f"{'above' if deflated >= CONFIDENCE else 'below'} the {CONFIDENCE} that rules out luck."
    )
    if test["edge"]:
        headline = "The winner shows evidence of an edge on the test period."
    elif look_ahead(test.get("suspect_columns", {})):
        headline = "The winner may have seen the future: no evidence of an edge."
    elif test["verdict"] == NO_TEST:
        headline = "The winner was not put to a fair test: no evidence of an edge."
    elif deflated >= CONFIDENCE:
        headline = "The winner led on validation but shows no edge on test: treat it as luck."
    else:
        headline = "The winner is best explained by luck: no evidence of an edge."
    return {
        "luck": not test["edge"],
        "verdict": headline,
        "reason": f"{picked} The test period decides. {test['reason']}",
    }


def warnings(figures: Summary, backtest: Backtest) -> list[str]:
    found = []
    ruined = np.unique(backtest.owner[backtest.log.equity <= 0])
    if backtest.log.book and len(ruined):
        found.append("Ruin: the book lost everything and stopped trading.")
    elif len(ruined):
        found.append(f"Ruin: {count(len(ruined), 'account')} lost everything and stopped trading.")
    if calls := figures["exits"].get("liquidation"):
        found.append(
            f"Liquidated: {count(calls, 'position')}, as equity fell to account.maintenance_margin."
        )
    rules, largest = backtest.scenario.rules, figures["largest_leverage"]
    can_drift = rules.limit_tolerance is None and not rules.max_real_leverage
    if can_drift and (limit := rules.max_leverage) and largest > DRIFT * limit:
        found.append(
            f"Real leverage reached {number(largest)}, although rules.max_leverage is {limit:g}. "
            "Set rules.limit_tolerance, as new runs do, to have a position cut back."
        )
    found += backtest.warnings
    if not passes(figures) and (collapsed := collapse.warning(backtest)):  # an edge may be rare
        found.append(collapsed)
    if figures["blocked"] and figures["kind"] == "targets":
        blocked = count(figures["blocked"], "target")
        found.append(f"The rules blocked {blocked}: {_tally(figures['blocked_by'])}.")
    if figures["unfilled"]:
        orders = count(figures["unfilled"], "order")
        found.append(f"{orders} did not fill: {_tally(figures['unfilled_by'])}.")
    return found


def _tally(times: dict[str, int]) -> str:
    return ", ".join(f"{label(cause).lower()} ({own:,})" for cause, own in times.items())
