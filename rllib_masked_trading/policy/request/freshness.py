"""Refusing a last bar that has not closed yet, or that closed too long ago."""

import time
from datetime import datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pydantic import field_validator, model_validator

from rllib_masked_trading.data.bars import DAY, EPOCH, duration, iso_time
from rllib_masked_trading.data.calendars import next_step, step_closes
from rllib_masked_trading.data.clock import MONTHS, read_duration, whole_step
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.market.settings.schedule import minute_of_day
from rllib_masked_trading.policy.request.bar_window import Window
from rllib_masked_trading.policy.request.cells import MICROSECOND
from rllib_masked_trading.settings import Section

CLOCK_ERROR = 1_000_000  # how far this machine's clock may be behind the exchange's


class Freshness(Section):
    """An old bar will do by default, since research asks about those."""

    closed_bars: bool = True
    """Refuse a last bar that is still open, or in the future."""
    max_bar_age: str | None = None
    """Refuse a last bar that closed longer ago than this, such as `5m`. With a calendar, the
    wait for the market to open again does not count, and no later bar may have closed."""
    session_close: str | None = None
    """When a day's last bar closes, in `rules.timezone`. Unset: by `data.calendar`, or else as in
    `rules.trading_hours`."""

    @field_validator("max_bar_age")
    @classmethod
    def _check_age(cls, age: str | None) -> str | None:
        if age is not None and not read_duration(age):
            raise ValueError("must be over 0, or every closed bar would be refused")
        return age

    @model_validator(mode="after")
    def _check_session(self) -> Self:
        if self.session_close is not None:
            minute_of_day(self.session_close)
            if not (self.closed_bars or self.max_bar_age):
                raise ValueError("session_close does nothing without closed_bars or max_bar_age")
        return self

    def problem(self, window: Window, rules: RuleSettings) -> str | None:
        """Why no decision should be made on its last bar now, if none should."""
        begins, now = int(window.time[-1]), time.time_ns() // 1000
        may_be_open = self.closed_bars and now < begins + 2 * window.interval
        if not (may_be_open or self.max_bar_age):
            return None
        session = self.session_close or (rules.trading_hours[1] if rules.trading_hours else None)
        calendars = () if self.session_close else window.calendars
        if calendars:
            closes = step_closes(calendars, begins, window.interval)
        else:
            closes = closing_time(begins, window.interval, session, rules.timezone)
        bar = f"the last bar, of {iso_time(begins)},"
        if self.closed_bars and now + min(CLOCK_ERROR, window.interval // 100) < closes:
            if now < begins - DAY * (window.interval >= DAY):  # a date begins earlier in the east
                return (
                    f"{bar} is in the future, and does not close until {iso_time(closes)}. A "
                    "timestamp is the bar's start; check its time zone, and this machine's clock"
                )
            settles = (
                "If it has closed all the same, set closed_bars=False (serve --no-closed-bars)"
                if session or calendars
                else f"If its session ended sooner, set session_close (serve --session-close) to "
                f"that time in {rules.timezone}, such as 16:00"
            )
            return (
                f"{bar} does not close until {iso_time(closes)}, in {duration(closes - now)}; "
                f"leave it out until then. A timestamp is the bar's start. {settles}"
            )
        if not self.max_bar_age:
            return None
        fills = closes
        if calendars:
            due = next_step(calendars, begins, window.interval)
            if now >= (due := step_closes(calendars, due, window.interval)):
                return f"{bar} is not the latest, since another closed at {iso_time(due)}; add it"
            fills = min(int(own.resumes(np.array([closes]))[0]) for own in calendars)
        if now - fills > read_duration(self.max_bar_age):
            return (
                f"{bar} closed {duration(now - closes)} ago, and max_bar_age is "
                f"{self.max_bar_age}; check that your feed is current"
            )
        return None


def closing_time(begins: int, interval: int, session_close: str | None, timezone: str) -> int:
    """A bar closes after its interval, or with the last session that closes within it."""
    start, zone = EPOCH + begins * MICROSECOND, ZoneInfo(timezone)
    if months := MONTHS.get(whole_step(interval)):
        end = (start.astimezone(zone) + pd.DateOffset(months=months)).to_pydatetime()
    else:  # a day is 23 or 25 hours long when the clocks change
        end = (start.astimezone(zone) if interval >= DAY else start) + interval * MICROSECOND
    if session_close:
        midnight = datetime.combine(end.astimezone(zone).date(), datetime.min.time(), zone)
        bell = midnight + timedelta(minutes=minute_of_day(session_close))
        bell -= timedelta(days=bell > end)
        end = bell if bell > start else end
    return (end - EPOCH) // MICROSECOND
