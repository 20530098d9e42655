"""Warnings about what was asked for and did not happen: being flat, and a symbol's own terms."""

from collections.abc import Iterator

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.calendars import bar_hours
from rllib_masked_trading.data.clock import wall_clock
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.evaluation.backtest.log import Log, futures_value
from rllib_masked_trading.evaluation.backtest.scenario import Scenario
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.rules.schedule import next_start, read_window

SAMPLE = 100_000  # closes that the mask function is asked about again


def warnings(scenario: Scenario, log: Log) -> Iterator[str]:
    if scenario.rules.flat_during and len(rows := _held_into_windows(scenario, log)):
        yield (
            f"A position was held into a window of rules.flat_during {len(rows):,} time(s), first "
            f"after the bar of {iso_time(scenario.bars.time[rows].min())}: the exit was halted, or "
            "its bars were missing. Set data.calendar for early closes, or raise "
            "rules.flat_spare_bars."
        )
    if _overrides_a_ban(scenario, log):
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


def _overrides_a_ban(scenario: Scenario, log: Log) -> bool:
    held = np.flatnonzero(log.account["quantity"])[:SAMPLE] if scenario.mask_function else ()
    if not (scenario.mask_function and len(held)):
        return False
    arrays = scenario.tape, scenario.bars.columns, scenario.terms(1.0), scenario.rates
    closes = hooks.Closes(
        log.account[held], log.row[held], *arrays, futures_value(scenario, log)[held]
    )
    banned = hooks.bans(scenario.mask_function, closes, scenario.levels)
    return bool(hooks.overridden_holds(banned, closes, scenario.levels).any())
