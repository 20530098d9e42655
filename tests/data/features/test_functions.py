"""Users' functions: what they are given, and which are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from tests.data.features import desk
from tests.data.features.markets import column, days, panel, session_hours, table, walk

BARS = walk(session_hours(400))


def entry(name, lookback=20, **more):
    return {"function": f"{desk.__name__}:{name}", "lookback": lookback, **more}


def test_it_gets_each_symbols_bars_and_its_options():
    bars = panel(days(100))
    found = table(bars, entry("score", 10, options={"span": 11}))
    expected = pd.concat(desk.score(own, 11) for _, own in bars.groupby("symbol"))
    np.testing.assert_array_equal(found["score_11"], expected)


def test_writing_to_its_bars_harms_no_other_feature():
    found = table(BARS, entry("scribbles", 0), {"name": "gap"})
    np.testing.assert_array_equal(found["gap"], column(BARS, "gap"))
    np.testing.assert_array_equal(found["scribbles"], 2 * BARS["close"] / BARS["open"])


def test_it_can_be_of_slower_bars_or_of_a_context():
    daily = BARS.groupby(BARS["timestamp"].dt.floor("D"))[["close"]].last()
    expected = desk.score(daily).shift().repeat(7)
    np.testing.assert_allclose(column(BARS, entry("score", 19, interval="1d")), expected)
    found = column(BARS, entry("score", 19, of="index"), context={"index": daily})
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (entry("centred"), "desk:centred looks ahead: for A at 20"),
        (entry("tomorrow"), "desk:tomorrow looks ahead"),
        (entry("whole_sample"), "desk:whole_sample looks ahead"),
        (entry("rare_warning"), "desk:rare_warning looks ahead"),
        (entry("days_high"), "desk:days_high looks ahead"),
        (entry("tomorrow", interval="1d"), "desk:tomorrow looks ahead"),
        (entry("score", 18), "desk:score reads further back than its lookback of 18"),
        (entry("never_forgets", 50), "desk:never_forgets reads further back"),
        (entry("never_forgets", 150), "desk:never_forgets reads further back"),  # by 1e-7
        (entry("long_ago"), "desk:long_ago reads further back"),
        (entry("running"), "desk:running reads further back"),
        (entry("one_number"), r"desk:one_number returned shape \(\) for 2,800 bars"),
        (entry("misspelt"), "desk:misspelt failed .*KeyError.*timestamp, open, high"),
        (entry("absent"), "has no function absent"),
    ],
)
def test_one_that_cannot_be_served_as_it_was_trained_is_refused_by_name(given, message):
    with pytest.raises(UserError, match=message):
        prepare(DataSettings(source=BARS, features=["returns", given]))


def test_a_value_that_is_not_a_number_is_named_with_its_bar():
    bars = BARS.assign(volume=BARS["volume"].mask(BARS.index == 7, 0))
    with pytest.raises(UserError, match="desk:fragile gives -inf for A at 2023-02-02T14:00"):
        table(bars, entry("fragile", 0))


def test_an_average_that_has_as_good_as_forgotten_passes():
    assert np.isfinite(column(BARS, entry("never_forgets", 300))[300:]).all()


def test_pandas_rounding_over_a_long_history_is_neither_refused_nor_kept():
    source = "synthetic:random-walk?bars=60000&interval=1m&volatility=0.0002"
    windows = sliding_window_view(load_bars(source)["close"].to_numpy(), 20)
    exact = (windows[:, -1] - windows.mean(1)) / windows.std(1, ddof=1)
    assert np.quantile(np.abs(column(source, entry("score", 19))[19:] - exact), 0.99) < 1e-9
