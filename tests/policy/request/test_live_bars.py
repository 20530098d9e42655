"""Live bars that are unlike those of training, unfinished, or old."""

import re

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Policy, UserError, load_bars
from rllib_masked_trading.policy.request.freshness import Freshness, closing_time
from rllib_masked_trading.policy.request.inputs import InputError
from tests.policies import random_policy
from tests.serving import fixed_policy

BARS = load_bars("synthetic:planted?bars=300&symbols=2").drop(columns="signal")
A, B = BARS["symbol"].unique()
RANKED = ["returns", {"name": "returns", "rank": True}]
NEW_YORK = "America/New_York"


def made(features=("returns",), bars=BARS, **sections):
    split = {"validation": 0.25, "test": 0.25}
    data = {"source": bars, "features": features, "window": 3, "split": split}
    return random_policy({"data": data, **sections})[0]


def latest(policy, change=1.0, ending=None):
    """Calm bars of both symbols, of which A's last but one is `change` × the one before."""
    ending = ending or BARS["timestamp"].max()
    times = pd.date_range(end=ending, periods=policy.lookback, freq="h")
    calm = pd.DataFrame({"timestamp": times, "close": 100.0})
    return {A: calm.assign(close=[100] * (len(calm) - 2) + [100 * change] * 2), B: calm}


def decide(policy, bars):
    if policy.manifest.book:
        return list(policy.act_book(bars).decisions.values())
    return policy.act_many({"symbol": symbol, "bars": own} for symbol, own in bars.items())


@pytest.mark.parametrize("options", [{}, {"features": RANKED}, {"book": {}}], ids=str)
def test_only_the_symbol_whose_feature_leaves_its_range_is_warned(options):
    policy = made(**options)
    end = pd.Timestamp(policy.manifest.data.periods["train"][1], unit="us", tz="UTC")
    returns = np.log(BARS[BARS["timestamp"] < end].groupby("symbol")["close"].pct_change() + 1)
    low, high = returns.min(), returns.max()
    assert policy.manifest.data.feature_ranges[0] == pytest.approx((low, high))
    for value, warns in ((0.99 * high, False), (1.01 * high, True), (1.01 * low, True)):
        bars = latest(policy, np.exp(value))
        ours, theirs = (" ".join(made.warnings) for made in decide(policy, bars))
        time = bars[A]["timestamp"].iloc[-2].isoformat()
        assert (f"returns is {value:.6g} at {time}" in ours) == warns
        assert not re.search(r"returns is", theirs)


def test_the_clip_on_scaled_features_hides_no_crash_that_is_worse_than_trainings():
    bars = BARS.copy()
    bars.loc[50:299, ["open", "high", "low", "close"]] *= 0.8
    policy = made(bars=bars)
    assert not decide(policy, latest(policy, 0.85))[0].warnings
    assert (
        "outside the range seen in training" in decide(policy, latest(policy, 0.7))[0].warnings[0]
    )


def test_a_policy_without_ranges_has_the_same_fingerprint_and_never_warns():
    policy = made()
    data = policy.manifest.data.model_copy(update={"feature_ranges": ()})
    older = Policy(policy.manifest.model_copy(update={"data": data}), policy.tensors)
    assert older.fingerprint == policy.fingerprint
    assert [bool(decide(p, latest(p, 2))[0].warnings) for p in (policy, older)] == [True, False]


def minutes_ago(minutes):
    return pd.Timestamp.now("UTC").floor("s") - pd.Timedelta(minutes=minutes)


@pytest.mark.parametrize(
    ("minutes", "options", "problem"),
    [
        (30, {}, "does not close until"),
        (-600, {}, "is in the future"),
        (30, {"closed_bars": False, "max_bar_age": "1h"}, None),
        (61, {"max_bar_age": "1h"}, None),
        (50_000, {}, None),
        (121, {"max_bar_age": "1h"}, r"closed 1h \dm ago, and max_bar_age is 1h"),
    ],
)
def test_an_open_bar_is_refused_and_an_old_one_on_request(tmp_path, minutes, options, problem):
    for name, policy in (("bars", made()), (f"bars.{A}", made(book={}))):
        policy.save(tmp_path / name)
        policy = Policy.load(tmp_path / name, **options)
        bars = latest(policy, ending=minutes_ago(minutes))
        act = policy.act_book if policy.manifest.book else lambda b, p=policy: p.act(b[A])
        if problem:
            with pytest.raises(InputError, match=rf"{name}\.timestamp: .*{problem}"):
                act(bars)
        else:
            assert act(bars).fingerprint == policy.fingerprint


def test_a_halted_symbol_is_refused_alone_and_holds_up_no_book():
    policy, book, now = made(RANKED), made(book={}), minutes_ago(61)
    bars = latest(policy, ending=now) | {B: latest(policy, ending=now - pd.Timedelta("5h"))[B]}
    bars[A] = pd.concat([bars[B], latest(policy, ending=now - pd.Timedelta("4h"))[A][-1:], bars[A]])
    expected = decide(policy, bars)[0]
    policy.freshness = book.freshness = Freshness(max_bar_age="1h")
    fresh, old = decide(policy, bars)
    assert (fresh, old.field) == (expected, "bars.timestamp")
    assert list(book.act_book(bars).decisions) == [A]


@pytest.mark.parametrize(
    ("begins", "interval", "session", "closes"),
    [
        ("2024-03-08 10:00", "1h", "16:00", "2024-03-08 11:00"),
        ("2024-03-08 15:30", "1h", "16:00", "2024-03-08 16:00"),
        ("2024-03-08 16:00", "1h", "16:00", "2024-03-08 17:00"),
        ("2024-03-08 00:00", "1D", "16:00", "2024-03-08 16:00"),
        ("2024-03-07 19:00", "1D", "16:00", "2024-03-08 16:00"),  # a date, read as UTC
        ("2024-11-03 00:00", "1D", None, "2024-11-04 00:00"),  # 25 hours
        ("2024-03-08 00:00", "1D", "24:00", "2024-03-09 00:00"),
        ("2024-02-01 00:00", "31D", None, "2024-03-01 00:00"),
    ],
)
def test_when_a_bar_closes(begins, interval, session, closes):
    begins, closes = (pd.Timestamp(time, tz=NEW_YORK).value // 1000 for time in (begins, closes))
    assert closing_time(begins, pd.Timedelta(interval).value // 1000, session, NEW_YORK) == closes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bar_age": "soon"}, "max_bar_age.*like 30m"),
        ({"max_bar_age": "0"}, "max_bar_age.*over 0"),
        ({"session_close": "16:00", "closed_bars": False}, "does nothing without"),
        ({"session_close": "4pm"}, "HH:MM"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    fixed_policy([0] * 5).save(tmp_path)
    with pytest.raises(UserError, match=message):
        Policy.load(tmp_path, **options)
