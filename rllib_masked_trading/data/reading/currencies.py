"""The exchange rate of each bar: the last of `account.fx` that was known when the bar closed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import DAY, FX_RATE, Bars, bar_interval, iso_time
from rllib_masked_trading.data.clock import whole_step
from rllib_masked_trading.data.features.context import join
from rllib_masked_trading.data.reading.cleaning import clocks
from rllib_masked_trading.data.reading.context import read_context
from rllib_masked_trading.data.reading.times.stamps import Clock
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def with_rates(bars: Bars, their_clocks: Sequence[Clock], settings: DataSettings) -> Bars:
    """With the column FX_RATE, which is 1 for a symbol in the account's own money."""
    if not settings.fx:
        return bars
    each = [settings.currencies.get(symbol, settings.currencies[""]) for symbol in bars.symbols]
    rates, notes = np.ones(len(bars)), list(bars.notes)
    as_contexts = settings.model_copy(update={"context": settings.fx})
    for name in filter(each.__contains__, settings.fx):
        rows = np.repeat([own == name for own in each], np.diff(bars.offsets))
        try:
            rates[rows], said = _rates(name, bars, rows, their_clocks, as_contexts)
        except UserError as error:
            raise UserError(_in_account_terms(name, str(error))) from None
        notes += [_in_account_terms(name, note) for note in said]
    return replace(bars, costs=bars.costs | {FX_RATE: rates}, notes=tuple(notes))


def _rates(
    name: str, bars: Bars, rows: np.ndarray, their_clocks: Sequence[Clock], settings: DataSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    """At those `rows`, and the reader's notes."""
    step = whole_step(bar_interval(bars))
    try:
        context, own = read_context(name, settings, step < DAY)
    except UserError as error:
        raise UserError(f"the context {name}: {error}") from None
    clocks.check_context(name, context, own, bars, their_clocks, settings)
    for row in np.flatnonzero(context.bars.close <= 0)[:1]:
        raise UserError(f"the context {name}: {context.where(row)} is no positive rate")
    joined = join(name, replace(bars, context={name: context}), step)
    if (early := rows & (joined.rows < 0)).any():
        raise UserError(
            f"the context {name} has no rate yet at {iso_time(bars.time[early].max())}: it starts "
            f"with {context.where(0)}. Add earlier rows, or leave those bars out with data.start"
        )
    joined = joined._replace(rows=np.where(rows, joined.rows, -1))
    joined.check_age(0)
    joined.check_short_bars()
    return joined.of(context.bars.close)[rows], context.bars.notes


def _in_account_terms(name: str, message: str) -> str:
    message = DataSettings.in_context_terms(name, message)
    return message.replace("data.context.", "account.fx.").replace("the context ", "account.fx.")
