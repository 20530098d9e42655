"""From a source to checked bars."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, PRICES, SECTOR, TRADED, Bars
from rllib_masked_trading.data.futures import continuous
from rllib_masked_trading.data.jumps import Jump
from rllib_masked_trading.data.reading.cleaning import (
    adjustment,
    anomalies,
    clocks,
    contracts,
    costs,
    renames,
    selection,
    trading_hours,
    validation,
)
from rllib_masked_trading.data.reading.cleaning.rows import IN_POINTS, Rows
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.context import with_series
from rllib_masked_trading.data.reading.merging import brief, sorted_rows
from rllib_masked_trading.data.reading.times.stamps import Clock
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.synthetic.markets import synthetic_bars
from rllib_masked_trading.errors import UserError

_LOOSE = "loose_wicks"  # in a DataFrame's attrs, so that it is judged as its source would be


@dataclass(frozen=True)
class Reading:
    """Bars, and what `inspect` shows of how they were read."""

    bars: Bars
    roles: dict[str, str]  # the heading taken for each role in the first file
    closes: np.ndarray  # [symbols, 2]: the first and last close, before adjustment
    problem: str | None  # why these bars, though understood, must not be traded on
    clocks: Sequence[Clock]
    jumps: Sequence[Jump] = ()  # that `data.jumps` must settle


def read_bars(settings: DataSettings) -> Bars:
    """The bars of `settings.source`, with its feature columns, flags, context and rates."""
    reading = read_source(settings, every_column=False)
    return with_series(continuous(_sound(reading)), reading.clocks, settings)


def load_bars(
    source: str | os.PathLike[str] | pd.DataFrame,
    *,
    traded_prices: bool = False,
    **data_settings: object,
) -> pd.DataFrame:
    """Load checked, adjusted bars, sorted by symbol and time. Keywords are `data.*` settings.

    The columns are `timestamp` (UTC), `symbol`, `open`, `high`, `low`, `close`, `volume` and the
    source's other numeric columns. `.attrs["notes"]` says what was done to the rows. Where prices
    were adjusted, `traded_close` keeps the unadjusted close, for per-share costs. With
    `traded_prices` the prices stay unadjusted, and `adj_close` is added. A future's prices are
    always unadjusted, and come with its `adj_close` and `contract`.
    """
    settings = DataSettings.parse({"source": source, **data_settings}, "data")
    bars = _sound(read_source(settings, every_column=True))
    columns = row_names(bars) | {name: getattr(bars, name) for name in (*PRICES, "volume")}
    if traded_prices:
        columns |= bars.prices_as_traded("traded_prices")
    elif bars.traded and (bars.traded["close"] != bars.close).any():
        columns[TRADED] = bars.traded["close"]
    if held := bars.futures:
        of_shares = np.asarray(columns.get(ADJUSTED, np.nan))
        columns[ADJUSTED] = np.where(bars.is_future, held.adj_close, of_shares)
        columns[CONTRACT] = pd.array([None, *held.names[1:]], "str").take(held.contract)
    frame = pd.DataFrame(columns | {k: v for k, v in bars.columns.items() if k not in columns})
    if bars.sector is not None:
        frame[SECTOR] = pd.array([None, *bars.sectors], "str").take(bars.sector)
    frame.attrs["notes"] = list(bars.notes)
    if bars.loose_wicks:
        frame.attrs[_LOOSE] = True
    return frame


def row_names(bars: Bars) -> dict[str, object]:
    """The first two columns of a table with a row for each bar."""
    owners = bars.by_row(np.arange(len(bars.symbols)))
    return {
        "timestamp": pd.DatetimeIndex(bars.time.view("datetime64[us]"), tz="UTC"),
        "symbol": pd.array(bars.symbols, "str").take(owners),
    }


def _sound(reading: Reading) -> Bars:
    if reading.problem:
        raise UserError(reading.problem)
    return reading.bars


def read_source(settings: DataSettings, *, every_column: bool) -> Reading:
    if settings.source_name.startswith("synthetic:"):
        return _synthetic(settings)
    rows, roles = sorted_rows(settings, every_column)
    misfit = trading_hours.hold_to_calendars(rows, settings)
    contracts.set_apart(rows, settings, roles["close"])
    validation.complete_prices(rows, settings)
    problem = validation.outside_range(rows, settings)
    validation.close_column_gaps(rows, settings)
    charges = costs.set_apart(rows, settings)
    if not len(rows):
        raise UserError(f"{settings.source_name} has no bars left: {rows.notes[-1]}")
    validation.complete_volume(rows)
    closes = rows["close"][np.stack(rows.ends(), axis=1)]
    renamed = renames.unsettled(rows, settings)
    # An open that does not belong to its bar shows no jump.
    traded, splits, jumps = adjustment.adjust(rows, settings, seek_jumps=not problem)
    problem = problem or adjustment.refusal(settings.source_name, jumps)
    problem = problem or misfit or clocks.mismatch(rows.clocks, settings)
    if "symbol" not in roles:
        problem = problem or anomalies.pieces_as_symbols(rows, settings)
    bars = replace(rows.bars(settings.trusted_columns), costs=charges, traded=traded, splits=splits)
    bars = trading_hours.with_calendars(clocks.with_clocks(bars, rows.clocks, settings), settings)
    rows.notes += anomalies.look_ahead(bars, settings)
    rows.notes += anomalies.survivors(rows, settings.source_name)
    rows.notes += anomalies.respelled_symbols(rows, settings.source_name)
    loose = _LOOSE in getattr(settings.source, "attrs", ())
    bars = replace(bars, loose_wicks=loose, notes=brief(rows.notes))
    return Reading(bars, roles, closes, problem or renamed, rows.clocks, jumps)


def _synthetic(settings: DataSettings) -> Reading:
    """Sound by construction, and its signal is meant to predict, so nothing is checked."""
    if settings.calendar:
        raise UserError(f"{settings.source} keeps no exchange's hours; leave data.calendar unset")
    bars = synthetic_bars(settings.source, settings.reader_version)
    for name, setting in settings.needed_columns.items():
        if name not in bars.columns:
            raise headings.no_column(settings.source, dict(enumerate(bars.columns)), name, setting)
    fields = {name: getattr(bars, name) for name in ("time", *PRICES, "volume")}
    fields["symbol"] = bars.by_row(np.arange(len(bars.symbols)))
    rows = Rows(fields, bars.columns, list(bars.symbols), [])
    if held := bars.futures:
        if not all((settings.futures or {}).values()):
            raise UserError(f"{settings.source} has only futures; set account.future to true")
        fields[IN_POINTS] = np.where(bars.is_future, held.adj_close, np.nan)
        fields[CONTRACT], rows.texts[CONTRACT] = held.contract, list(held.names)
    selection.select(rows, settings)
    selection.check_selection(settings, set(bars.symbols), len(rows))
    charges = costs.set_apart(rows, settings)
    selected = rows.bars([*rows.columns, *settings.trusted_columns])
    selected = replace(selected, costs=charges, loose_wicks=bars.loose_wicks)
    closes = rows["close"][np.stack(rows.ends(), axis=1)]
    return Reading(selected, {}, closes, None, [Clock(settings.source)])
