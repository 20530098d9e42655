"""Prices from returns: whole tables of them, and what CRSP's holders got at a delisting."""

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, DAY, PRICES
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import DELISTING, RETURN
from rllib_masked_trading.data.settings import DataSettings

START = 100.0
LEAST = 1e-6  # what is left of a price after a return of -100%, since no price may be 0


def settle(rows: Rows, settings: DataSettings) -> None:
    """Give each bar a close, or drop it. `rows` are sorted."""
    if not rows.fields.keys() & {RETURN, DELISTING}:
        return
    for name in (RETURN, DELISTING):
        rows.fields.setdefault(name, np.full(len(rows), np.nan))
    empty = [np.isnan(rows[name]) for name in ("close", RETURN, DELISTING)]
    rows.drop(np.logical_and.reduce(empty), "being empty")
    if settings.returns:
        for own in rows.by_symbol():
            gains = np.maximum(1 + rows[RETURN][own], LEAST)
            rows["close"][own] = np.where(np.isnan(gains), np.nan, START * np.nancumprod(gains))
        rows.notes.append(f"{rows.files[0]}: the returns were compounded from {START:g}")
    _add_delistings(rows)
    rows.drop(np.isnan(rows["close"]), "having no price")


def _add_delistings(rows: Rows) -> None:
    """A last bar, with only a close, at what was paid for a share. No order can escape it."""
    (first, last), delisting = rows.ends(), rows.fields.pop(DELISTING)
    priced = ~np.isnan(rows["close"])
    latest = np.maximum.accumulate(np.where(priced, np.arange(len(rows)), -1))[last]
    returns = np.stack([delisting[last], np.where(priced[last], np.nan, rows[RETURN][last])])
    gain = np.maximum(np.nanprod(1 + returns, axis=0), LEAST)
    ends = (latest >= first) & (gain != 1)
    if not ends.any():
        return
    last, gain, paid = last[ends], gain[ends], (rows["close"][latest] * gain)[ends]
    times = rows["time"][last]
    times = np.where(priced[last], _next_times(rows["time"], times), times)
    copies = np.ones(len(rows), int)
    copies[last] += priced[last]
    rows.take(np.repeat(np.arange(len(rows)), copies))
    last = np.cumsum(copies)[last] - 1
    for name in rows.fields.keys() & {*PRICES, "volume"}:
        rows[name][last] = 0 if name == "volume" else np.nan
    if ADJUSTED in rows.fields:
        rows[ADJUSTED][last] = rows[ADJUSTED][last - 1] * gain
    rows["time"][last], rows["close"][last], rows[RETURN][last] = times, paid, gain - 1
    rows.note(np.isin(np.arange(len(rows)), last), "the delisting return makes a last bar")


def _next_times(every: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The source's next after each. After its last, one of its usual steps later, on a weekday."""
    every = np.unique(every)
    beyond = every[-1] + (int(np.median(np.diff(every))) // DAY if len(every) > 1 else 1) * DAY
    day = np.datetime64(int(max(beyond, every[-1] + DAY) // DAY), "D")
    beyond = np.busday_offset(day, 0, "forward").astype(np.int64) * DAY + every[-1] % DAY
    return np.append(every, beyond)[np.searchsorted(every, times, "right")]
