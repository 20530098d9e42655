"""The user's bars as docs/rules.md reads them: stand-ins, days, hours and delistings."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tests.audit.tariff import Rates, Tariff
from tests.audit.windows import deadlines

DAY = 86_400 * 10**9


class Bar(NamedTuple):
    time: int
    day: int
    open: float
    high: float
    low: float
    close: float
    volume: float
    has_open: bool
    has_high: bool
    has_low: bool
    can_buy: bool
    can_sell: bool
    can_short: bool
    suspended: bool
    in_hours: bool
    ends_in_hours: bool
    ends_today: bool
    must_exit: bool
    begins_late: bool
    ends_late: bool
    begins_late_to_buy: bool
    ends_late_to_buy: bool
    rates: Rates
    split: float
    dividend: float
    """With `split`: the exchange's own record of what happened just before its open."""
    rolls: bool
    """Into another contract, which was then cheaper than the last by the `dividend`."""
    target: float
    """The level that was asked for at its close; NaN if none was, or that is not known."""
    delisted: int | None
    """When the symbol is delisted, if that falls between this bar and its next."""


def nanoseconds(times):
    return pd.DatetimeIndex(times).as_unit("ns").asi8


def tapes(frame, account, rules, totals):
    """Each symbol, its tariff and its bars, oldest first. `frame.timestamp` carries its zone."""
    frame = frame.assign(time=nanoseconds(frame["timestamp"])).sort_values(["symbol", "time"])
    local = nanoseconds(frame["timestamp"].dt.tz_convert(rules.timezone).dt.tz_localize(None))
    frame = frame.assign(local=local)
    clock = np.unique(frame["time"])
    columns = {name: frame[name].to_numpy() for name in frame if name != "timestamp"}
    rows = frame.groupby("symbol").indices
    steps = {symbol: np.diff(columns["time"][at]) for symbol, at in rows.items()}
    common = _median(np.concatenate(list(steps.values())))
    for symbol, at in rows.items():
        given = {name: values[at] for name, values in columns.items()}
        own = _median(steps[symbol]) if len(at) > 1 else common
        interval = common if max(own, common) < 1.2 * min(own, common) else own
        wait = interval + round(account.delist_after_days * DAY)
        begins, ends = given["local"], given["local"] + interval
        tariff = Tariff(vars(account), rules.lot_size, symbol, totals)
        never = np.zeros(len(at), bool)
        fields = dict.fromkeys(Bar._fields, never) | {
            **(deadlines(begins, interval, vars(rules)) if rules.flat_during else {}),
            "must_exit": given.get("must_exit", never) == 1,
            "rates": pd.Series(tariff.rates(given)),
            "time": given["time"],
            "split": given.get("split", np.ones(len(at))),
            "dividend": given.get("dividend", np.zeros(len(at))),
            "rolls": given.get("rolls", never),
            "day": begins // DAY,
            "in_hours": _in_hours(begins, rules.trading_hours),
            "ends_in_hours": _in_hours(ends, rules.trading_hours),
            "ends_today": ends // DAY == begins // DAY,
            "target": given.get("target", np.full(len(at), np.nan)),
            **_prices(given),
            **{name: _flag(given, name) for name in ("can_buy", "can_sell", "can_short")},
            "volume": given.get("volume", np.zeros(len(at))),
            "delisted": _delistings(given["time"], clock, wait),
        }
        _suspend(fields)
        listed = (fields[name].tolist() for name in Bar._fields)
        yield symbol, tariff, list(map(Bar._make, zip(*listed, strict=True)))


def _suspend(bars):
    """A target is asked for again on each such bar."""
    high, low, close, volume = (bars[name].tolist() for name in ("high", "low", "close", "volume"))
    bars |= {n: bars[n].copy() for n in ("suspended", "target", "open", "high", "low")}
    whole, traded = list(zip(bars["open"], high, low, close, volume, strict=True)), any(volume)
    for i in range(1, len(close)):
        copied = high[i] == low[i] or (high[i], low[i]) == (high[i - 1], low[i - 1])
        idle = traded and not volume[i] and close[i] == close[i - 1] and copied
        if idle or (whole[i] == whole[i - 1] and whole[i][0] != close[i]):
            bars["suspended"][i] = True
            bars["open"][i] = bars["high"][i] = bars["low"][i] = close[i]
            if np.isnan(bars["target"][i]):
                bars["target"][i] = bars["target"][i - 1]


def _median(steps):
    return int(np.sort(steps)[(len(steps) - 1) // 2])


def _in_hours(local, hours):
    if hours is None:
        return np.ones(len(local), bool)
    opens, closes = (pd.Timedelta(f"{hour}:00").value for hour in hours)
    return (local - opens) % DAY < (closes - opens) % DAY


def _flag(given, name):
    return given.get(name, np.ones(len(given["close"]))) != 0


def _prices(given):
    close = given["close"]
    prices = {"close": close}
    long_enough = np.count_nonzero(np.diff(close)) >= 100
    for name, pick in (("open", np.maximum), ("high", np.maximum), ("low", np.minimum)):
        stand_in = pick(prices.get("open", close), close)
        values = given.get(name, np.full(len(close), np.nan))
        real = ~np.isnan(values) & _flag(given, f"has_{name}")
        prices[name] = np.where(real, values, stand_in)
        prices[f"has_{name}"] = real & ~(long_enough & (prices[name] == stand_in).all())
    return prices


def _delistings(time, clock, wait):
    never = np.iinfo(np.int64).max
    declared = np.append(clock, never)[np.searchsorted(clock, time + wait)]
    return np.where(declared < np.append(time[1:], never), declared.astype(object), None)
