"""Alpaca's bars as those of the regular sessions, in which alone its market orders fill.

Its own include extended hours, and its hour from 09:00 opens at a price that no order could get.
"""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import ADJUSTED, DAY, duration
from rllib_masked_trading.data.calendars import MarketCalendar
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.clients import COLUMNS
from rllib_masked_trading.live.brokers.interface import Setup

ZONE = "America/New_York"
SESSIONS = MarketCalendar("XNYS")
_VALUES = COLUMNS[2:]
_JOINED = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}

Listed = Mapping[str, list[Mapping[str, Any]]]  # by symbol, as the API gives them


def minutes_to_ask_for(interval: timedelta) -> int:
    """The longest bars that begin at 09:30 and make up this interval; or 0, for daily ones."""
    minutes, rest = divmod(interval, timedelta(minutes=1))
    if rest or not (0 < minutes < 390 or minutes == 1440):
        shown = duration(interval // timedelta(microseconds=1))
        raise UserError(f"alpaca has bars of minutes, hours or 1d, and not of {shown}")
    return 0 if minutes == 1440 else math.gcd(minutes, 30)


def table(
    raw: Listed, adjusted: Listed, setup: Setup, start: datetime, end: datetime
) -> pd.DataFrame:
    """Those that begin from `start`, and have closed by `end`."""
    frame, later = _frame(raw), _frame(adjusted)[["symbol", "timestamp", "close"]]
    frame = frame.merge(later.rename(columns={"close": ADJUSTED}), on=["symbol", "timestamp"])
    if frame.empty:
        return frame[[*COLUMNS, ADJUSTED]]
    step = setup.interval // timedelta(microseconds=1)
    dates = frame["timestamp"].dt.tz_convert(ZONE).dt.tz_localize(None).dt.normalize()
    opens, closes, _ = SESSIONS.hours(_microseconds(dates), DAY)
    if step < DAY:
        time = _microseconds(frame["timestamp"])
        regular = (opens <= time) & (time < closes)
        time -= (time - opens) % step
        stamps = pd.to_datetime(time, unit="us", utc=True)
        closes = np.minimum(closes, time + step)
    else:
        regular = np.ones(len(frame), bool)
        stamps = pd.DatetimeIndex(dates).tz_localize(setup.timezone)
    kept = regular & (stamps >= start) & (closes <= round(end.timestamp() * 1e6))
    frame = frame.assign(timestamp=stamps.tz_convert("UTC"))[kept]
    joined = frame.groupby(["symbol", "timestamp"]).agg(_JOINED | {ADJUSTED: "last"})
    return joined.reset_index()[[*COLUMNS, ADJUSTED]]


def _frame(listed: Listed) -> pd.DataFrame:
    rows = [(symbol, *map(bar.get, "tohlcv")) for symbol, own in listed.items() for bar in own]
    frame = pd.DataFrame(rows, columns=["symbol", "timestamp", *_VALUES])
    frame["timestamp"] = pd.to_datetime(frame["timestamp"], utc=True).dt.as_unit("us")
    frame = frame.astype(dict.fromkeys(_VALUES, float))
    return frame.drop_duplicates(["symbol", "timestamp"]).sort_values(["symbol", "timestamp"])


def _microseconds(times: pd.Series) -> np.ndarray:
    return pd.DatetimeIndex(times).as_unit("us").asi8.copy()
