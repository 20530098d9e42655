"""Each built-in feature: its definition, that it is causal, and that it forgets."""

import numpy as np
import pandas as pd
import pytest
import talib

from rllib_masked_trading.data.features import series
from rllib_masked_trading.data.features.entries import read_feature
from rllib_masked_trading.data.features.registry import FEATURES
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from tests.data.features.markets import FOR_PRICES, NEW_YORK, column, session_hours, table, walk

BARS = walk(session_hours(200))
PRICES = ["open", "high", "low", "close"]
OPEN, HIGH, LOW, CLOSE, VOLUME = (BARS[name].to_numpy().copy() for name in (*PRICES, "volume"))
LOCAL = BARS["timestamp"].dt.tz_convert(NEW_YORK).dt
RETURNS = np.log(talib.ROCR(CLOSE, 1))
UPPER, _, LOWER = talib.BBANDS(CLOSE, 33, 1.5, 1.5)
EXACT = [
    ({"name": "returns", "bars": 3}, np.log(talib.ROCR(CLOSE, 3))),
    ({"name": "momentum", "bars": 60}, np.log(talib.ROCR(CLOSE, 60))),
    ({"name": "volatility", "bars": 45}, talib.SMA(RETURNS**2, 45) ** 0.5),
    (
        {"name": "trend", "bars": 45},
        np.log(talib.ROCR(CLOSE, 45)) / talib.SUM(RETURNS**2, 45) ** 0.5,
    ),
    ({"name": "carry", "bars": 45}, 0 * talib.ROCR(CLOSE, 45)),  # of shares; see test_futures.py
    ("range", np.log(HIGH / LOW)),
    ({"name": "volume", "bars": 7}, np.log1p(VOLUME / talib.SMA(VOLUME, 7))),
    ({"name": "ma_distance", "bars": 200}, np.log(CLOSE / talib.SMA(CLOSE, 200))),
    ({"name": "bollinger", "bars": 33, "deviations": 1.5}, (CLOSE - LOWER) / (UPPER - LOWER)),
    ({"name": "stochastic", "smooth": 3}, talib.STOCH(HIGH, LOW, CLOSE, 14, 3, 0, 1, 0)[0]),
    ("zscore", (CLOSE - talib.SMA(CLOSE, 20)) / talib.STDDEV(CLOSE, 20)),
    ("volume_zscore", (VOLUME - talib.SMA(VOLUME, 20)) / talib.STDDEV(VOLUME, 20)),
    (
        "vwap_distance",
        np.log(CLOSE * talib.SUM(VOLUME, 20))
        - np.log(talib.SUM(talib.TYPPRICE(HIGH, LOW, CLOSE) * VOLUME, 20)),
    ),
    ({"name": "high_distance", "bars": 55}, np.log(CLOSE / talib.MAX(HIGH, 55))),
    ({"name": "low_distance", "bars": 7}, np.log(CLOSE / talib.MIN(LOW, 7))),
    ("gap", np.log(OPEN / BARS["close"].shift()) * (LOCAL.hour == 9)),
    ("time_of_day", LOCAL.hour / 24),
    ("day_of_week", LOCAL.day_of_week),
]
FADING = [
    ({"name": "ema_distance"}, np.log(CLOSE / talib.EMA(CLOSE, 20))),
    ({"name": "rsi"}, talib.RSI(CLOSE, 14)),
    ({"name": "rsi", "bars": 5}, talib.RSI(CLOSE, 5)),
    ({"name": "macd_line"}, talib.MACD(CLOSE)[0] / CLOSE),
    ({"name": "macd", "fast": 5, "slow": 20, "signal": 7}, talib.MACD(CLOSE, 5, 20, 7)[2] / CLOSE),
    ({"name": "atr"}, talib.ATR(HIGH, LOW, CLOSE, 14) / CLOSE),
    ({"name": "adx"}, talib.ADX(HIGH, LOW, CLOSE, 14)),
]
EVERY = [*FOR_PRICES, *({"name": name, "interval": "4h"} for name in FOR_PRICES)]


def test_every_formula_has_a_reference():
    assert {read_feature(entry).name for entry, _ in EXACT + FADING} == set(FOR_PRICES)


@pytest.mark.parametrize(("entry", "expected"), EXACT, ids=[str(entry) for entry, _ in EXACT])
def test_a_window_equals_ta_libs_and_is_known_from_the_same_bar(entry, expected):
    found = column(BARS, entry, timezone=NEW_YORK)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("entry", "expected"), FADING, ids=[str(entry) for entry, _ in FADING])
def test_an_exponential_average_is_near_ta_libs_and_equal_with_a_long_lookback(entry, expected):
    late = slice(1000, None)  # where TA-Lib has forgotten its seed
    spread = expected[late].std()
    assert np.abs(column(BARS, entry) - expected)[late].max() < 2e-3 * spread
    assert np.abs(column(BARS, entry | {"lookback": 999}) - expected)[late].max() < 1e-9 * spread


@pytest.mark.parametrize("cut", [300, 701, 1056])
def test_changing_or_removing_later_bars_changes_nothing_earlier(cut):
    changed = pd.concat([BARS[:cut], walk(BARS["timestamp"], seed=9)[cut:]])
    whole = table(BARS, *EVERY, timezone=NEW_YORK)
    assert whole.iloc[-1].notna().all()
    for other in (changed, BARS[:cut]):
        found = table(other, *EVERY, timezone=NEW_YORK)
        pd.testing.assert_frame_equal(found[:cut], whole[:cut], check_exact=True)


@pytest.mark.parametrize("name", FOR_PRICES)
def test_its_history_alone_gives_the_same_bits(name):
    history, whole = read_feature(name).history, column(BARS, name)
    for t in (700, 1001):
        assert column(BARS[t - history : t + 1], name)[-1] == whole[t]


def test_blocks_leave_no_seams(monkeypatch):
    whole = table(BARS, *EVERY)
    monkeypatch.setattr(series, "BLOCK", 37)
    pd.testing.assert_frame_equal(table(BARS, *EVERY), whole, check_exact=True)


def test_the_scale_of_prices_and_of_volume_makes_no_difference():
    scaled = BARS.assign(**{name: BARS[name] * 1e-7 for name in PRICES}, volume=VOLUME * 1e9)
    found, expected = table(scaled, *FOR_PRICES), table(BARS, *FOR_PRICES)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-7, atol=1e-10)


def test_a_symbol_reads_nothing_of_the_one_before_it():
    both = pd.concat([walk(BARS["timestamp"], 5, "0")[:-3], BARS])
    found = table(both, *EVERY)[-len(BARS) :].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, table(BARS, *EVERY), check_exact=True)


def test_a_market_that_never_moves_is_neutral():
    flat = pd.DataFrame({"timestamp": BARS["timestamp"], "close": 3.3})
    last = table(flat, *(name for name in FOR_PRICES if "day" not in name)).iloc[-1]
    neutral = {"rsi": 50, "stochastic": 50, "bollinger": 0.5}
    assert last.to_dict() == pytest.approx(dict.fromkeys(last.index, 0) | neutral, abs=1e-12)


def test_dates_keep_their_weekday_in_any_zone():
    dated = walk(pd.bdate_range("2024-01-01", periods=10))
    assert list(column(dated, "day_of_week", exchange_timezone=NEW_YORK)) == [0, 1, 2, 3, 4] * 2


def test_labels_say_what_was_given_and_never_clash():
    features = ["volume", {"name": "rsi", "bars": 7, "interval": "1d"}, "rsi", {"name": "rsi"}]
    found = table(BARS, *features, {"name": "atr", "label": "risk"}, columns=["volume"])
    assert list(found) == ["volume.2", "rsi_7_1d", "rsi", "rsi.2", "risk", "volume"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rsii", "entry 2: 'rsii' is not one of the built-in features.*did you mean 'rsi'"),
        ({"name": "rsi", "bar": 3}, "entry 2: rsi has no parameter 'bar'.*did you mean 'bars'"),
        ({"name": "range", "bars": 3}, "range has no parameter 'bars'"),
        ({"name": "rsi", "bars": 1}, "rsi: bars must be a whole number from 2 to 100,000, not 1"),
        ({"name": "momentum", "bars": 2.5}, "whole number"),
        ({"name": "momentum", "bars": True}, "whole number"),
        ({"name": "momentum", "bars": float("nan")}, "whole number"),
        ({"name": "rsi", "lookback": 5}, "lookback must be a whole number from 14"),
        ({"name": "macd", "fast": 30}, r"fast \(30\) must be under slow \(26\)"),
        ({"name": "bollinger", "deviations": 0}, "deviations must be a positive number"),
        ({"name": "returns", "interval": "7h"}, "'7h' is not an interval"),
        ({"name": "returns", "interval": "1M"}, "'1M' is not an interval"),
        ({"name": "returns", "rank": "high"}, "rank is true or false"),
        ({"name": "returns", "of": "spx"}, "is `of` 'spx', but data.context has nothing"),
        ({"name": "returns", "of": "spx", "rank": True}, "nothing to rank"),
        ("level", "level is for a context series"),
        ({"function": "desk.score", "lookback": 3}, "write a function as 'module:name'"),
        ({"function": "desk:score"}, "desk:score needs a lookback"),
        ({"function": "desk:score", "lookback": 3, "options": [1]}, "options must map"),
        ({"bars": 3}, "write a feature as"),
        ({"name": ["rsi"]}, "is not one of the built-in features"),
    ],
)
def test_a_wrong_entry_is_named(entry, message):
    with pytest.raises(UserError, match=message):
        DataSettings.parse({"source": "any", "features": ["returns", entry]})


def test_a_lookback_has_a_limit():
    with pytest.raises(UserError, match="adx_9000 reads 180,000 earlier bars, and the limit is"):
        table(BARS, {"name": "adx", "bars": 9000})


def test_the_defaults_that_saved_policies_rely_on():
    histories = {name: read_feature({"name": name, "of": "x"}).history for name in FEATURES}
    assert list(histories.values()) == [
        *(1, 20, 20, 252, 252, 0, 19, 19, 100, 140, 130, 175, 19, 140, 13, 280),
        *(19, 19, 19, 19, 19, 1, 0, 0, 0, 1),
    ]
