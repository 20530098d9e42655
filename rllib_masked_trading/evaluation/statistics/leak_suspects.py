"""Which of a backtest's inputs may have seen the future."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from rllib_masked_trading.data.leaks import OTHERS, TARGETS, Leak, LeakTest
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.statistics import alignment
from rllib_masked_trading.evaluation.statistics.alignment import Early, Panel
from rllib_masked_trading.evaluation.wording import Summary, some

RESTS_ON = 0.25  # of a profit: the part from which a slight lead counts


def suspect_columns(backtest: Backtest, profitable: bool) -> dict[str, Summary]:
    """All that fails the leak test, trusted or not, by the name that vouches for it: a column, a
    feature, the levels that were asked for, or the other symbols.

    `profitable` says whether the profit is beyond chance, and so whether it can rest on anything.
    """
    bars, spec = backtest.scenario.bars, backtest.spec
    contexts = {feature.label: feature.of for feature in spec.declared} if spec else {}
    found = _too_early(backtest, profitable)
    found |= {
        name: {"finding": str(leak), "correlation": leak.correlation, **leak.stretch._asdict()}
        for name, leak in _leaks(backtest, explained=bool(found)).items()
    }
    return {
        name: {"trusted": not {name, contexts.get(name)}.isdisjoint(bars.trusted), **entry}
        for name, entry in found.items()
    }


def look_ahead(suspects: dict[str, Summary]) -> str | None:
    """Why these rule out an edge, and what settles it. None if all are trusted."""
    doubted = [name for name, entry in suspects.items() if not entry["trusted"]]
    if not doubted:
        return None
    first, *others = doubted
    entry = suspects[first]
    what = f"The level asked for, {first!r}," if first == TARGETS else f"The column {first!r}"
    remedy = "If each value was known at its bar's close, list it in data.trusted_columns."
    if first == OTHERS and "leaders" in entry:
        what = f"The return of {some(entry['leaders'])}"
        remedy = (
            "Their bars seem to end after the others' next have begun. Give each bar its true "
            "start time, and make no column or target from a bar that has not ended. If the lead "
            f"is real, list {OTHERS} in data.trusted_columns."
        )
    elif context := entry.get("context"):
        what = f"The feature {first!r}"
        remedy = (
            f"Check data.stamped and data.timezone, and the same keys of data.context.{context}, "
            f"or give that a delay. If the lead is real, list {context} in data.trusted_columns."
        )
    also = f" Also suspect: {', '.join(map(repr, others))}." if others else ""
    return (
        f"{what} {entry['finding']}, a sign of look-ahead, so the result cannot be "
        f"believed.{also} {remedy}"
    )


def _leaks(backtest: Backtest, explained: bool) -> dict[str, Leak]:
    bars = backtest.scenario.bars
    columns = bars.columns | _outside_features(backtest)
    # Decisions can know more than any one column does: from a file, a mask function or a pair of
    # columns. Where a column is suspect or trusted, they stand or fall with it.
    outside = columns or backtest.scenario.rules.mask_function
    trusts = set(bars.trusted) - {TARGETS, OTHERS}
    test_decisions = backtest.kind == "targets" or (outside and not trusts)
    if not (columns or test_decisions):
        return {}
    tests = [LeakTest(bars, periods) for periods in _places_to_look(backtest)]

    def find(values: np.ndarray) -> Leak | None:
        return next(filter(None, (test.find(values) for test in tests)), None)

    leaks = {name: leak for name, values in columns.items() if (leak := find(values))}
    if test_decisions and not (leaks or explained) and (leak := find(_chosen_levels(backtest))):
        leaks[TARGETS] = leak
    return leaks


def _too_early(backtest: Backtest, profitable: bool) -> dict[str, Summary]:
    """The other symbols, where a symbol can see them, and the features of each context."""
    scenario, spec = backtest.scenario, backtest.spec
    bars, features = scenario.bars, spec.declared if spec else []
    sees_others = bool(scenario.book or any(feature.rank for feature in features))
    # A file of targets or a column may have been made from the others. Only the profit tells.
    may_see = profitable and (backtest.kind == "targets" or bool(spec and spec.columns))
    test_others = len(bars.symbols) > 1 and (sees_others or may_see)
    joins = spec.joins(bars) if spec else {}
    if not (test_others or joins):
        return {}
    levels, profit = np.nan_to_num(_chosen_levels(backtest)), np.inf
    if profitable:  # before costs and drift, in the units of `Early.followers`
        rows = backtest.log.row[~backtest.log.first]
        profit = alignment.timing_profit(bars, rows - 1, levels)

    def panels(staggered: bool) -> Iterator[Panel]:
        for periods in _periods(backtest):
            yield from alignment.panels(bars, periods, levels, staggered)

    found = {}
    if test_others:
        leads = (early for panel in panels(profitable) for early in alignment.early_symbols(panel))
        if early := _worst(leads, profit, in_sight=sees_others):
            named = {"leaders": early.leaders, "followers": list(early.followers)}
            found[OTHERS] = _entry(early, f" of {some(list(early.followers))}") | named
    for name, joined in joins.items():
        leads = (early for p in panels(False) for early in alignment.early_context(p, joined))
        if early := _worst(leads, profit, in_sight=True):
            entry = _entry(early, "") | {"context": name}
            entry["finding"] = f"is of the context {name}, whose move {entry['finding']}"
            found |= {feature.label: entry for feature in features if feature.of == name}
    return found


def _worst(leads: Iterable[Early], profit: float, in_sight: bool) -> Early | None:
    """The clearest lead, if the profit rests on them: a few hours between two clocks look just like
    a real market's lead. One that is blatant, and `in_sight` of the policy, counts in any case."""
    leads, gains = list(leads), defaultdict[str, float](float)
    for early in leads:
        for name, gain in early.followers.items():
            gains[name] = max(gains[name], gain)
    if not 0 < RESTS_ON * profit < sum(gains.values()):
        leads = [early for early in leads if early.blatant and in_sight]
    return max(leads, key=lambda early: (early.blatant, early.lead.surprise), default=None)


def _entry(early: Early, whose: str) -> Summary:
    lead = early.lead
    later = "the next return" if lead.steps == 1 else "a later return"
    finding = (
        f"predicts {later}{whose}, and not the other way round (correlation "
        f"{lead.correlation:.2f}, against {lead.together:.2f} at the same time)"
    )
    stretch = {"after": lead.steps - 1, "length": 1}
    return {"finding": finding, "correlation": abs(lead.correlation), **stretch}


def _outside_features(backtest: Backtest) -> dict[str, np.ndarray]:
    """Those of a context, whose stamps may be wrong, and of a function, which may read a file."""
    spec = backtest.spec
    if not (spec and any(feature.of or feature.is_function for feature in spec.declared)):
        return {}
    values = zip(spec.declared, spec.raw(backtest.scenario.bars), strict=False)
    return {feature.label: raw for feature, raw in values if feature.of or feature.is_function}


def _periods(backtest: Backtest) -> Iterator[np.ndarray]:
    """All the bars, and those that were traded, where a leak in only some would have paid."""
    offsets = backtest.scenario.bars.offsets
    yield (whole := np.stack([offsets[:-1], offsets[1:] - 1], axis=1))
    if not np.array_equal(backtest.scenario.periods, whole):
        yield backtest.scenario.periods


def _places_to_look(backtest: Backtest) -> Iterator[np.ndarray]:
    """Those periods, and the symbol that earned most."""
    scenario, log = backtest.scenario, backtest.log
    whole, *traded = _periods(backtest)
    yield from (whole, *traded)
    if len(whole) > 1:
        earned = (
            np.bincount(backtest.owner, log.book.profit) if log.book else log.equity[backtest.last]
        )
        yield whole[scenario.periods[:, 0] >= 0][[earned.argmax()]]


def _chosen_levels(backtest: Backtest) -> np.ndarray:
    levels = np.full(len(backtest.scenario.bars), np.nan)
    levels[backtest.log.row] = backtest.log.target
    return levels
