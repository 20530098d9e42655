"""`interval`, `of` and `rank`, against pandas and against cases worked by hand."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import load_features
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from tests.data.features.markets import NEW_YORK, column, days, panel, session_hours, table, walk

HOURS = walk(pd.date_range("2023-03-01", "2023-11-20", freq="h", tz="UTC"))
SESSIONS = walk(session_hours(60))
DAYS = walk(days(100))
INDEX = walk(days(140, "2022-12-01"), seed=3)
OF_INDEX = {"name": "returns", "of": "index"}
LEVEL = {"name": "level", "of": "index"}
HOUR = pd.Timedelta("1h")


def as_of(closes, values, known):
    """For each close, the last value that was known by then."""
    left = pd.DataFrame({"time": pd.DatetimeIndex(closes).tz_convert("UTC").as_unit("us")})
    right = pd.DataFrame({"time": pd.DatetimeIndex(known).tz_convert("UTC").as_unit("us")})
    return pd.merge_asof(left, right.assign(value=np.array(values)), on="time")["value"]


@pytest.mark.parametrize("bars", [HOURS, SESSIONS], ids=["all hours", "sessions"])
@pytest.mark.parametrize(("interval", "period"), [("1d", "D"), ("1w", "W"), ("1mo", "M")])
def test_a_slower_bar_is_seen_once_it_has_closed_on_the_exchanges_clock(bars, interval, period):
    local = bars["timestamp"].dt.tz_convert(NEW_YORK).dt.tz_localize(None)
    slow = bars.groupby(local.dt.to_period(period)).agg(
        {"high": "max", "low": "min", "close": "last", "volume": "sum"}
    )
    ends = (slow.index + 1).start_time.tz_localize(NEW_YORK)
    expected = {
        "returns": np.log(slow["close"]).diff(),
        "range": np.log(slow["high"] / slow["low"]),
        "volume": np.log1p(slow["volume"] / slow["volume"].rolling(2).mean()),
    }
    for name, values in expected.items():
        entry = {"name": name, "interval": interval} | ({"bars": 2} if name == "volume" else {})
        experiment = {
            "data": {"source": bars, "features": [entry]},
            "rules": {"timezone": NEW_YORK},
        }
        found = load_features(experiment).iloc[:, 2]
        np.testing.assert_allclose(found, as_of(bars["timestamp"] + HOUR, values, ends), atol=1e-12)


def test_the_hour_that_comes_twice_does_not_leak():
    bars = walk(pd.date_range("2023-11-05 02:00", periods=40, freq="15min", tz="UTC"))
    entries = [{"name": "range", "interval": interval} for interval in ("30m", "1h", "2h")]
    whole = table(bars, *entries, timezone=NEW_YORK)
    for cut in range(12, 24):
        found = table(bars[:cut], *entries, timezone=NEW_YORK)
        pd.testing.assert_frame_equal(found, whole[:cut], check_exact=True)


def test_slower_bars_must_be_slower_and_as_full_as_in_training():
    with pytest.raises(UserError, match="asks for bars of 4h, but the source has bars of 1d"):
        table(DAYS, {"name": "returns", "interval": "4h"})
    data = {"features": [{"name": "returns", "interval": "1d"}], "timezone": NEW_YORK}
    spec = prepare(DataSettings(source=SESSIONS, **data)).spec
    assert spec.lookback == 3 * 7 + 8
    with pytest.raises(UserError, match="here 1d holds more bars than it did in training"):
        prepare(DataSettings(source=HOURS, **data), spec=spec)


@pytest.mark.parametrize(
    ("bars", "lasts"), [(DAYS, "24h"), (SESSIONS, "1h")], ids=["daily", "hourly"]
)
@pytest.mark.parametrize(
    ("timing", "wait"), [({}, "24h"), ({"delay": "1d 15h"}, "63h"), ({"stamped": "end"}, "0h")]
)
def test_a_context_is_joined_as_of_when_it_was_known(bars, lasts, timing, wait):
    found = column(bars, OF_INDEX, context={"index": {"source": INDEX, **timing}})
    returns, known = np.log(INDEX["close"]).diff(), INDEX["timestamp"] + pd.Timedelta(wait)
    expected = as_of(bars["timestamp"] + pd.Timedelta(lasts), returns, known)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_finer_context_can_be_made_slower():
    entry = {"name": "level", "of": "index", "interval": "1d"}
    found = column(DAYS[50:], entry, context={"index": HOURS})
    last = HOURS.set_index("timestamp")["close"][DAYS["timestamp"][50:] + 23 * HOUR]
    assert list(found) == list(last)


def test_a_month_is_not_known_before_it_ends():
    months = pd.DataFrame({"date": pd.date_range("2022-09", periods=4, freq="MS"), "cpi": range(4)})
    index = {"source": months, "delay": 0}
    found = column(walk(days(3, "2022-10-28")), LEVEL, context={"index": index})
    assert list(found) == [0, 1, 1]  # Friday, then Monday the 31st


def test_a_rate_of_any_sign_is_read_from_its_file_beside_the_experiment(tmp_path):
    (tmp_path / "rate.csv").write_text(
        "observation_date,DGS1\n2022-12-30,0.25\n2023-01-02,.\n2023-01-03,0\n2023-01-04,-0.5\n"
    )
    DAYS[:4].to_csv(tmp_path / "bars.csv", index=False)
    file = tmp_path / "experiment.yaml"
    file.write_text(
        "data:\n  source: bars.csv\n  context: {rate: rate.csv}\n"
        "  features: [{name: level, of: rate}, {name: change, of: rate}]\n"
    )
    found = load_features(file)
    assert list(found["rate_level"]) == [0.25, 0, -0.5, -0.5]
    assert list(found["rate_change"][1:]) == [-0.25, -0.5, -0.5]
    delayed = load_features(file, {"data.context.rate.delay": "1d"})
    assert list(delayed["rate_level"]) == [0.25, 0.25, 0, -0.5]
    with pytest.raises(UserError, match=r"rate.csv, row 4 .*is 0, and returns needs positive"):
        load_features(file, {"data.features.change.name": "returns"})


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (INDEX[:80], r"index does not cover the bar of A at 2023-03-29.*row 80 \(2023-03-22.* 7d"),
        (INDEX.drop(range(50, 60)), r"does not cover the bar of A at 2023-02-15.*max_age is 6d"),
        (INDEX[40:], r"does not cover the bar of A at 2023-01-02.*row 1 \(2023-01-26.*data.start"),
        ({"source": INDEX.drop(50), "max_age": 0}, "2023-02-09.* is 1d old"),
        (panel(days(200)), "has 'A', 'B', 'C', and a context is one.*data.context.index.symbols"),
        (INDEX.assign(low=0), "the context index: .*row 1.*data.context.index.bad_prices"),
        (INDEX[:1], "has one row"),
        ("absent.csv", "the context index: .*absent.csv"),
        ({"source": INDEX, "delay": "-1d"}, "'-1d' is not a length of time"),
        ({"source": INDEX, "delay": 2}, "2 is not a length of time"),
        ({"source": INDEX, "lag": "1d"}, "unknown key 'lag'; a context takes delay"),
    ],
)
def test_a_context_that_cannot_serve_is_named_with_its_row(context, message):
    with pytest.raises(UserError, match=message):
        table(DAYS, OF_INDEX, context={"index": context})


def test_a_bar_that_is_cut_short_does_not_see_what_follows_it():
    times = HOURS["timestamp"][:48].copy()
    times[10] += HOUR / 2
    minutes = walk(pd.date_range("2023-02-28", periods=900, freq="5min", tz="UTC"))
    with pytest.raises(UserError, match=r"10:30:00.* lasts only 30m.*index.delay to 30m"):
        table(walk(times), LEVEL, context={"index": minutes})
    found = column(walk(times), LEVEL, context={"index": {"source": minutes, "delay": "30m"}})
    assert found[10] == minutes.set_index("timestamp")["close"]["2023-03-01 10:55Z"]


def test_decisions_wait_for_a_contexts_history_and_a_changed_context_is_other_data():
    def dataset(index):
        features = [{"name": "momentum", "bars": 5, "of": "index"}]
        return prepare(
            DataSettings(source=SESSIONS, features=features, context={"index": index}, window=2)
        )

    index = walk(days(70, "2023-02-01"))
    first = dataset(index)
    assert first.periods["train"][0, 0] == 6 * 7 + 1  # the seventh day's second bar
    others = (walk(index["timestamp"], 1), {"source": index, "delay": "1h"})
    assert len({first.fingerprint, *(dataset(other).fingerprint for other in others)}) == 3


def test_a_context_that_no_feature_reads_is_pointed_out():
    notes = table(DAYS, "returns", context={"index": INDEX}).attrs["notes"]
    assert any("no feature is `of` index" in note for note in notes)


def test_a_rank_is_among_the_symbols_that_have_a_value_then():
    bars = panel(days(60), "ABCDE").drop([*range(70, 75), *range(120, 150), *range(230, 240)])
    bars.loc[bars["symbol"] == "E", "close"] = bars["close"][:60].to_numpy()  # ties with A
    bars = bars[["timestamp", "symbol", "close"]].reset_index(drop=True)
    entry = {"name": "momentum", "bars": 5}
    found = table(bars, entry, entry | {"rank": True})
    at_a_time = found["momentum_5"].groupby(bars["timestamp"])
    expected = (at_a_time.rank() - 0.5) / at_a_time.transform("count") - 0.5
    np.testing.assert_allclose(found["momentum_5_rank"], expected, atol=1e-15)


def test_a_symbol_outside_the_universe_moves_no_rank():
    bars, entry = panel(days(30), "ABCD"), {"name": "returns", "rank": True}
    bars["in_universe"] = (bars["symbol"] != "D").astype(int)
    found = column(bars, entry, columns=["in_universe"])
    np.testing.assert_array_equal(found[:90], column(bars[:90], entry))
    assert np.nanmax(found[90:]) == 0.5  # above every member


def test_a_rank_needs_several_symbols_of_one_interval():
    entry = {"name": "returns", "rank": True}
    with pytest.raises(UserError, match="returns_rank ranks across symbols, and these bars have"):
        table(DAYS, entry)
    with pytest.raises(UserError, match="those of A last 1d and others 1h, so it would look"):
        table(pd.concat([DAYS, HOURS.assign(symbol="B")]), entry)
