"""How many bars a year has."""

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.calendars import MarketCalendar
from rllib_masked_trading.data.clock import WEEK

YEAR = 365.25 * DAY
TRADING_DAYS = 252  # a year, of a market that opens on five days a week


def bars_per_year(time: np.ndarray, calendar: MarketCalendar | None = None) -> float:
    """T / years of `[T + 1]` times. Counted, so that holidays and trading hours need no setting.

    A short sample lacks the night and the weekend that follow it. A calendar tells what share of a
    year's trading it holds. Without one it is counted in whole weeks, or else in whole days.
    """
    if len(time) < 2:
        return 0.0
    if calendar and (counted := _by_calendar(time, calendar)):
        return counted
    time, gaps = time - time[0], np.diff(time)
    span = int(time[-1])
    step, usual = np.quantile(gaps, [0.25, 0.5], method="lower").tolist()
    plain = len(gaps) * YEAR / span
    if span >= YEAR or usual > 1.5 * DAY or (span >= DAY and gaps.max() == step):
        return plain
    if span >= 4 * WEEK:
        return _count_in_each(WEEK, time, step) * YEAR / WEEK
    shut = _days_shut(gaps, step)
    daily = _count_in_each(DAY, time - DAY * np.append(0, np.cumsum(shut)), step)
    if not shut.any() and daily * step > 0.9 * DAY:  # round the clock, as far as can be seen
        return plain
    days = 7 - int(_days_shut(np.diff(np.unique(time % WEEK), append=WEEK), step).sum())
    return daily * (days * YEAR / WEEK if days > 5 else TRADING_DAYS)


def _by_calendar(time: np.ndarray, calendar: MarketCalendar) -> float | None:
    """The year is the mean of the calendar years that the sample touches."""
    step = int(np.quantile(np.diff(time), 0.5, method="lower"))
    hours = calendar.hours(time, step)
    if step > DAY or hours.in_session.mean() < 0.9:
        return None
    years = time[[0, -1]].view("M8[us]").astype("M8[Y]") + np.arange(2)
    edges = np.append(hours.opens[[0, -1]], years.astype("M8[us]").view(np.int64))
    sample, whole = np.diff(calendar.trading_time(edges, step).reshape(2, 2))[:, 0].tolist()
    return sample and (len(time) - 1) * whole / int(np.diff(years.view(np.int64))[0]) / sample


def _days_shut(gaps: np.ndarray, step: int) -> np.ndarray:
    """The whole days in each gap. Daylight saving may have taken an hour from it."""
    return np.where(gaps > DAY + step // 2, (gaps - step // 2 + DAY // 24) // DAY, 0)


def _count_in_each(length: int, time: np.ndarray, step: int) -> float:
    """The mean number of bars in the whole periods from time 0, or all of them if there is none."""
    periods = max(int(time[-1] + 1.5 * step) // length, 1)
    return int(np.searchsorted(time, periods * length - step // 2)) / periods
