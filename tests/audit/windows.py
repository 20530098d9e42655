"""`flat_during` as docs/rules.md reads it, every window written out. Times are local, in ns."""

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)


def occurrences(flat_during, first, last, hours=None):
    """`[windows, 2]`: when each starts and ends, from a week before `first` to one after `last`."""
    days = pd.date_range(pd.Timestamp(first).normalize() - 8 * DAY, pd.Timestamp(last) + 16 * DAY)
    found = []
    for start, end in flat_during:
        ends = _moments(end, days)
        for begins in _moments(start, days):
            if len(later := ends[ends > begins]):
                found.append((_last_close(begins, hours).value, later[0].value))
    return np.array(found).reshape(-1, 2)


def _moments(text, days):
    *day, clock = text.split()
    if day and day[0][0].isdigit():
        days = pd.DatetimeIndex(day)
    elif day:
        days = days[days.strftime("%a") == day[0]]
    return days + pd.Timedelta(f"{clock}:00")


def _last_close(start, hours):
    """A window that starts while the exchange is shut starts when it shut."""
    if not hours:
        return start
    opens, closes = (start.normalize() + pd.Timedelta(f"{hour}:00") for hour in hours)
    opened = opens if opens < start else opens - DAY
    closed = closes if closes <= start else closes - DAY
    return closed if closed > opened else start


def too_late(windows, held_from, closed_at):
    """Whether a window comes by `closed_at` and has not ended by `held_from`."""
    starts, ends = windows.T
    return ((starts <= closed_at[:, None]) & (held_from[:, None] < ends)).any(1)


def deadlines(begins, interval, rules):
    """For the moments at which bars begin and end: whether it is too late to hold anything, and
    whether it is too late to buy."""
    windows = occurrences(rules["flat_during"], begins[0], begins[-1], rules["trading_hours"])
    spare, found = rules["flat_spare_bars"] * interval, {}
    for name, moment in (("begins", begins), ("ends", begins + interval)):
        tomorrow = (pd.DatetimeIndex(moment).normalize() + DAY).asi8
        found[f"{name}_late"] = too_late(windows, moment, moment + interval + spare)
        locked = too_late(windows, moment, tomorrow + spare)
        found[f"{name}_late_to_buy"] = locked & bool(rules["t_plus_one"])
    return found
