"""Warnings about what was asked for and did not happen."""

from collections.abc import Iterator

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.calendars import bar_hours
from rllib_masked_trading.data.clock import wall_clock
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.evaluation.backtest.log import Log
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.evaluation.backtest.simulation import Simulation
from rllib_masked_trading.evaluation.wording import some
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.settings.schedule import next_start, read_window

SAMPLE = 100_000  # closes that the mask function is asked about again


def about_symbols(done: Simulation) -> Iterator[str]:
    """Those that were delisted, that stop just before the end, or that cannot trade."""
    scenario, closed = done.scenario, done.closures
    account, time, tape = scenario.account, scenario.bars.time, scenario.tape
    if names := scenario.symbols_at(scenario.delistings.row):
        dated = [f"{n} on {iso_time(t)[:10]}" for n, t in zip(names, closed.time, strict=True)]
        yield (
            f"Delisted after {account.delist_after_days:g} days with no bar: {some(dated)}. Any "
            f"position was closed at its last price less {account.delist_loss:.0%} "
            "(account.delist_loss)."
        )
    last, intervals = scenario.spans[:, 1], scenario.intervals[scenario.periods[:, 0] >= 0]
    held = done.still_held(np.flatnonzero(done.last)) != 0
    stopped = time[last] + 2 * intervals <= time[last].max()
    if stale := scenario.symbols_at(last[held & stopped & ~tape["delisted"][last]]):
        yield f"Held, with no bar at the end, and so valued at its last price: {some(stale)}."
    shut = [
        name
        for name, (start, end) in zip(scenario.symbols, scenario.spans, strict=True)
        if not (tape["can_order"][start:end] & tape["can_trade"][start + 1 : end + 1]).any()
    ]
    if shut and scenario.rules.trading_hours:
        yield f"Never traded, having no bars inside rules.trading_hours: {some(shut)}."


def about_rules(done: Simulation) -> Iterator[str]:
    """Exits that did not come, and terms that applied to nothing."""
    scenario = done.scenario
    if scenario.rules.flat_during and len(rows := _held_into_windows(scenario, done.log)):
        yield (
            f"A position was held into a window of rules.flat_during {len(rows):,} time(s), first "
            f"after the bar of {iso_time(scenario.bars.time[rows].min())}: the exit was halted, or "
            "its bars were missing. Set data.calendar for early closes, or raise "
            "rules.flat_spare_bars."
        )
    if _overrides_a_ban(done):
        yield f"{hooks.BAN_OVERRIDDEN}."
    if unknown := sorted(scenario.account.by_symbol.keys() - set(scenario.bars.symbols)):
        yield f"account.by_symbol names {listing(unknown)}, which these bars lack."
    if unused := sorted(scenario.account.fx.keys() - scenario.account.by_name("currency").values()):
        yield f"account.fx has rates for {listing(unused)}, but no symbol has that `currency`."
    first = scenario.spans[:, 0]
    if scenario.term("future", first)[scenario.term("lot_size", first) == 0].any():
        yield "Futures were traded in fractional contracts; to avoid that, set rules.lot_size to 1."


def _held_into_windows(scenario: Scenario, log: Log) -> np.ndarray:
    """The first row of each time."""
    held = (log.account["quantity"][:-1] != 0) & ~log.first[1:]
    rows, rules = log.row[:-1][held], scenario.rules
    opens = bar_hours(scenario.bars, scenario.intervals)[0]
    begins, until = (wall_clock(opens[r], rules.timezone) for r in (rows, rows + 1))
    rows = rows[next_start([read_window(*times) for times in rules.flat_during], begins) < until]
    return rows[np.diff(rows, prepend=-2) > 1]


def _overrides_a_ban(done: Simulation) -> bool:
    scenario, log = done.scenario, done.log
    held = np.flatnonzero(log.account["quantity"])[:SAMPLE] if scenario.mask_function else ()
    if not (scenario.mask_function and len(held)):
        return False
    arrays = scenario.tape, scenario.bars.columns, scenario.terms(1.0), scenario.rates
    closes = hooks.Closes(log.account[held], log.row[held], *arrays, done.futures_value[held])
    banned = hooks.bans(scenario.mask_function, closes, scenario.levels)
    return bool(hooks.overridden_holds(banned, closes, scenario.levels).any())
