import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings

DAYS = pd.bdate_range("2024-01-01", periods=6)
CLOSE = np.array([10.0, 11, 13, 26, 27, 25])  # a roll doubles it, as a reverse split would
GRAIN = pd.DataFrame(
    {
        "date": DAYS,
        "symbol": "GRAIN",
        "close": CLOSE,
        "adj_close": [-2.0, -1, 1, 2, 3, 1],
        "contract": [202403] * 3 + [202406] * 3,
    }
)


def read(frame, futures):
    return read_bars(DataSettings(source=frame).for_account(futures=futures))


def test_a_future_keeps_its_prices_beside_a_share_that_is_scaled():
    share = GRAIN.assign(symbol="ACME", close=[10, 11, 13, 12, 13, 14], adj_close=7.0)
    mixed = pd.concat([share.drop(columns="contract"), GRAIN])
    bars = load_bars(mixed)
    for frame in (bars, load_bars(bars)):
        assert list(frame["close"]) == pytest.approx([7] * 6 + list(CLOSE))
        assert list(frame["traded_close"][:2]) == [10, 11]
        assert list(frame["adj_close"][6:]) == list(GRAIN["adj_close"])
        assert list(frame["contract"][8:10]) == ["202403", "202406"]


@pytest.mark.parametrize(
    ("frame", "future", "problem"),
    [
        (GRAIN, False, "by differences"),
        (GRAIN.assign(adj_close=CLOSE * np.repeat([2, 1.1], 3)), True, "by ratios"),
        (GRAIN.drop(columns="adj_close"), True, "no adjusted close"),
        (GRAIN.drop(columns="close"), True, "only an adjusted close"),
        (GRAIN.drop(columns="contract"), True, "no contract"),
    ],
)
def test_bars_that_would_misstate_a_future_are_refused(frame, future, problem):
    with pytest.raises(UserError, match=rf"GRAIN .*{problem}.*account\.future"):
        read(frame, {"": future})
