import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.data.dataset.planning import plan_features
from rllib_masked_trading.data.inspection.summary import inspect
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


def test_a_future_with_only_an_adjusted_close_is_told_what_to_add():
    adjusted = GRAIN[["date", "symbol", "adj_close"]]
    with pytest.raises(UserError, match="Add the unadjusted price as a column close, and a column"):
        read(adjusted, {"": True})
    with pytest.raises(UserError, match=r"close is -2 .* head it adj_close: a future needs"):
        read(adjusted.rename(columns={"adj_close": "close"}), {"": True})


def test_inspect_shows_the_returns_that_a_holder_had():
    settings = DataSettings(source=GRAIN, features=["returns"]).for_account(futures={"": True})
    # Not the roll from 13 to 26. The best bar gains 2 points on a price of 11.
    assert inspect(settings)["features"]["returns"]["most"] == pytest.approx(np.log(13 / 11))


def test_the_carry_of_slower_bars_is_that_of_their_own_closes():
    entry = {"name": "carry", "bars": 2}
    daily = GRAIN.assign(date=pd.date_range("2024-01-01", periods=6))
    hourly = daily.loc[daily.index.repeat(2)]
    hourly["date"] = pd.date_range("2024-01-01", periods=12, freq="12h")

    def carry(frame, feature):
        bars = read(frame, {"": True})
        return next(plan_features(DataSettings(source=frame, features=[feature]), bars).raw(bars))

    expected = carry(daily, entry)
    assert expected[3] < 0
    np.testing.assert_allclose(carry(hourly, entry | {"interval": "1d"})[1::2], expected)


def test_beside_an_exchange_rate_each_source_is_asked_for_its_own_zone():
    hours = pd.date_range("2024-01-02", periods=6, freq="h")
    naive, zoned = (
        pd.DataFrame({"date": t, "close": 1.5}) for t in (hours, hours.tz_localize("UTC"))
    )
    for bars, rate, key in ((naive, zoned, "data"), (zoned, naive, "account.fx.EUR")):
        account = {"fx": {"EUR": {"source": rate}}, "currencies": {"": "EUR"}}
        with pytest.raises(UserError, match=f"Set {key}.timezone"):
            read_bars(DataSettings(source=bars).for_account(**account))
