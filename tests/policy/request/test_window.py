"""Bars as callers really send them, and each way in which they can be wrong."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.policy.request.bar_window import MAX_BARS, WindowReader
from rllib_masked_trading.policy.request.inputs import InputError
from tests.policies import random_policy
from tests.serving import as_json, exchange_bars, fixed_policy, hourly, strict_policy

HISTORY = exchange_bars(MAX_BARS + 500)
MOMENT = 1_706_711_400_000_000  # 2024-01-31 14:30 UTC
MIDNIGHT = MOMENT - int(14.5 * 3600e6)


@pytest.fixture(scope="module")
def policy():
    return strict_policy(HISTORY)[0]


FORMS = {
    "all the history": lambda bars: HISTORY,
    "a time index": lambda bars: bars.set_index("timestamp"),
    "another zone": lambda bars: bars.assign(timestamp=bars["timestamp"].dt.tz_convert("Japan")),
    "no zone": lambda bars: bars.assign(timestamp=bars["timestamp"].dt.tz_localize(None)),
    "nanoseconds": lambda bars: bars.assign(timestamp=bars["timestamp"].dt.as_unit("ns")),
    "arrow columns": lambda bars: bars.convert_dtypes(dtype_backend="pyarrow"),
    "a frame of text": lambda bars: pd.DataFrame(as_json(bars)),
    "rows": lambda bars: bars.to_dict("records"),
    "json rows": as_json,
    "all the history as rows": lambda bars: as_json(HISTORY),
    "numbers as text": lambda bars: [bar | {"close": str(bar["close"])} for bar in as_json(bars)],
    "decimals": lambda bars: [bar | {"close": Decimal(bar["close"])} for bar in as_json(bars)],
    "columns": lambda bars: pd.DataFrame(as_json(bars)).to_dict("list"),
    "arrays": lambda bars: {name: FORMS["no zone"](bars)[name].to_numpy() for name in bars},
    "a warming indicator": lambda bars: HISTORY.assign(signal=bars["signal"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_decision(policy, form):
    bars = HISTORY.tail(policy.lookback)
    assert policy.act(FORMS[form](bars)) == policy.act(bars)


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [
        ("2024-01-31T14:30:00Z", MOMENT),
        ("2024-01-31t14:30:00.000z", MOMENT),
        ("2024-01-31T14:30:00.000000000Z", MOMENT),
        ("2024-01-31T09:30:00-05:00", MOMENT),
        ("2024-01-31 20:00:00+0530", MOMENT),
        ("2024-01-31 14:30:00 UTC", MOMENT),
        (" 2024-01-31 14:30 ", MOMENT),
        ("2024-01-31", MIDNIGHT),
        ("20240131", MIDNIGHT),
        (date(2024, 1, 31), MIDNIGHT),
        (np.datetime64("2024-01-31T14:30", "ns"), MOMENT),
        (MOMENT // 10**6, MOMENT),
        (MOMENT / 10**6 + 0.5, MOMENT + 500_000),
        (MOMENT // 1000, MOMENT),
        (np.int64(MOMENT), MOMENT),
        (MOMENT * 1000 + 1000, MOMENT + 1),
    ],
)
def test_times_in_the_forms_that_feeds_use(stamp, expected):
    assert WindowReader().read([{"timestamp": stamp, "close": 1}]).time.tolist() == [expected]


def test_times_without_a_zone_are_in_that_of_the_training_data():
    naive = load_bars("synthetic:random-walk?bars=99")
    naive["timestamp"] = naive["timestamp"].dt.tz_localize(None)
    policy, _ = random_policy({"data": {"source": naive, "timezone": "Asia/Tokyo", "window": 1}})
    expected = load_bars(naive, timezone="Asia/Tokyo")["timestamp"].array.asi8[-policy.lookback :]
    for bars in (naive, as_json(naive)):
        assert WindowReader.of(policy.manifest).read(bars).time.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("close", float("nan"), "missing or NaN"),
        ("close", None, "missing or NaN"),
        ("open", None, "missing or NaN"),
        ("high", float("inf"), "is inf"),
        ("low", 0, "must be positive"),
        ("close", "n/a", "must be a number"),
        ("close", True, "must be a number"),
        ("close", [1], "must be a number"),
        ("close", 10**400, "must be a number"),
        ("close", 1e6, "outside its bar"),
        ("open", 1e-3, "outside its bar"),
        ("volume", -1, "0 or more"),
        ("signal", float("-inf"), "is -inf"),
        ("can_buy", 2, "0 or 1"),
        ("can_short", None, "0 or 1"),
        ("timestamp", None, "is missing"),
        ("timestamp", "01/02/2024", "not a time"),
        ("timestamp", 20240131, "not a time"),
        ("timestamp", float("nan"), "not a time"),
        ("timestamp", pd.NaT, "not a time"),
        ("timestamp", "9999-12-31T23:00:00-12:00", "not a time"),
        ("timestamp", as_json(HISTORY[26:27])[0]["timestamp"], "repeats"),
        ("timestamp", "2020-01-01", "earlier than"),
    ],
)
def test_a_bad_cell_is_named(policy, name, value, message):
    rows = as_json(HISTORY[:28])
    rows[27][name] = value
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    for bars in (rows, columns):
        with pytest.raises(InputError, match=message) as error:
            policy.act(bars)
        assert error.value.field == f"bars[27].{name}"


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        (HISTORY[:27], "bars: the policy needs the last 28 bars, and got 27"),
        (HISTORY[:0], "got 0"),
        ([], "got 0"),
        (HISTORY[:28][::-1], r"bars\[1\].timestamp: .* oldest first"),
        (HISTORY[:28].drop(columns="high"), r"bars\[0\].high: is missing"),
        (HISTORY[:28].drop(columns="volume"), r"bars\[0\].volume: is missing"),
        (HISTORY[:28].drop(columns="signal"), r"bars\[0\].signal: is missing"),
        (HISTORY[:28].drop(columns="timestamp"), "bars.timestamp: is missing"),
        (HISTORY.assign(low=HISTORY["low"][:-1]), rf"bars\[{len(HISTORY) - 1}\].low"),
        (pd.concat([HISTORY.assign(symbol="A"), HISTORY]), "bars.symbol: has both 'A'"),
        (HISTORY[:28].to_dict("list") | {"low": [1]}, "bars.low: has 1 values for 28"),
        (HISTORY[:28].to_dict(), "bars.timestamp: must be one list"),
        ([[1, 2]] * 28, "each bar must be an object"),
        ("bars.csv", "must be a list of bars"),
    ],
)
def test_a_bad_window_is_named(policy, bars, message):
    with pytest.raises(InputError, match=message):
        policy.act(bars)


@pytest.mark.parametrize("mode", ["widen", "close-only"])
def test_prices_outside_their_bar_are_treated_as_in_training(mode):
    raw = HISTORY[:200].assign(close=HISTORY["close"] * 0.999)
    policy, _ = random_policy({"data": {"source": raw, "outside_range": mode}})
    assert policy.act(raw) == policy.act(load_bars(raw, outside_range=mode))


def test_a_window_is_left_as_it_was_given():
    bars = {"timestamp": [bar["timestamp"] for bar in hourly(1, 2)], "close": np.array([1.0, 2])}
    bars["open"] = np.full(2, np.nan)
    fixed_policy([0, 0, 1, 0, 0]).act(bars)
    assert np.isnan(bars["open"]).all()


def at(times):
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, len(times)).cumsum())
    return pd.DataFrame({"timestamp": times, "close": close})


def policy_for(bars, lookback):
    return random_policy({"data": {"source": bars, "features": ["range"], "window": lookback}})[0]


def after(seconds):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(np.cumsum(seconds), "s")


_rng = np.random.default_rng(0)
_days = pd.bdate_range("2023-01-02", periods=400)
_hours = pd.date_range("2024-02-01", periods=3000, freq="h", tz="America/New_York")
CALENDARS = {
    "days with holidays": _days[_rng.random(400) > 0.1],
    "sessions": _hours[(_hours.day_of_week < 5) & (_hours.hour >= 9) & (_hours.hour < 16)],
    "two bars a day": _hours[(_hours.day_of_week < 5) & _hours.hour.isin([9, 13])],
    "months": pd.date_range("1990-01-01", periods=400, freq="MS"),
    "thin minutes": after(60 * _rng.geometric(np.repeat([0.9, 0.1, 0.9, 0.9], 100))),
    "volume bars": after(1 + _rng.exponential(np.repeat([300, 3, 300, 9000], 100)).round()),
}


@pytest.mark.slow
@pytest.mark.parametrize("lookback", [1, 2, 4, 28])
@pytest.mark.parametrize("calendar", CALENDARS)
def test_no_window_of_the_policys_own_bars_is_a_wrong_interval(calendar, lookback):
    bars = at(CALENDARS[calendar])
    policy, rows = policy_for(bars, lookback), as_json(bars)
    windows = [
        rows[end - size : end]
        for size in (lookback, lookback + 5)
        for end in range(size, len(rows) + 1)
    ]
    results = policy.act_many({"bars": window} for window in windows)
    assert [result for result in results if isinstance(result, InputError)] == []


def test_gaps_that_training_never_saw_are_no_wrong_interval():
    policy = policy_for(at(pd.date_range("2023-01-01", periods=99)), 2)
    friday_monday, with_a_holiday = ["2024-06-28", "2024-07-01"], ["2024-07-03", "2024-07-05"]
    for days in (friday_monday, [*with_a_holiday, "2024-07-08"]):
        assert policy.act(at(days)).action_mask == [True] * 5


@pytest.mark.parametrize(
    ("trained", "sent", "count"),
    [
        ("days with holidays", CALENDARS["sessions"], 28),
        ("days with holidays", pd.date_range("2024-01-01", periods=28, freq="W"), 28),
        ("sessions", CALENDARS["days with holidays"], 4),
        ("sessions", after([7200] * 28), 28),
        ("sessions", after([1800] * 2), 2),
        ("sessions", after([300] * 14 + [60_000] + [300] * 13), 28),
    ],
)
def test_bars_of_another_interval_are_refused(trained, sent, count):
    with pytest.raises(
        InputError, match=r"bars\.timestamp: .* apart, but the policy's bar interval"
    ):
        policy_for(at(CALENDARS[trained]), count).act(at(sent[:count]))
