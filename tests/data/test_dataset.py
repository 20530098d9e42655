from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment
from rllib_masked_trading.data.bars import DAY, PRICES, Bars
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.features import registry
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.reading.load import load_bars, read_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.saved.manifest import NetworkSpec, trading_manifest
from rllib_masked_trading.workflows.storage.resuming import check_fingerprint

SOURCE = "synthetic:planted?bars=101&symbols=2&interval=1d"
SETTINGS = DataSettings(source=SOURCE, split={"validation": 0.2, "test": 0.1})
ARRAYS = ("time", *PRICES, "volume")


def only(bars, rows):
    arrays = {name: getattr(bars, name)[rows].copy() for name in ARRAYS}
    columns = {name: values[rows].copy() for name, values in bars.columns.items()}
    return Bars(("X",), np.array([0, len(arrays["time"])]), **arrays, columns=columns)


def test_features_equal_their_definitions():
    dataset = prepare(SETTINGS)
    frame = load_bars(SOURCE)
    expected = []
    for _, bars in frame.groupby("symbol"):
        returns = np.log(bars["close"]).diff()
        raw = {
            "returns": returns,
            "volatility": (returns**2).rolling(20).mean() ** 0.5,
            "range": np.log(bars["high"] / bars["low"]),
            "volume": np.log1p(bars["volume"] / bars["volume"].rolling(20).mean()),
            "signal": bars["signal"],
        }
        expected.append(pd.DataFrame(raw).to_numpy())
    expected = np.stack(expected)
    train = expected[:, 27:71].reshape(-1, 5)
    expected = ((expected - train.mean(0)) / train.std(0)).clip(-5, 5)
    expected[:, :20] = 0
    np.testing.assert_allclose(dataset.features, expected.reshape(-1, 5), atol=1e-6)
    closes = frame["close"].to_numpy().reshape(2, -1)[:, 27:71]
    assert dataset.volatility == pytest.approx(np.diff(np.log(closes)).std())
    assert dataset.interval == DAY


@pytest.mark.parametrize("features", [[], ["returns"], ["volume"], ["range", "volatility"]])
def test_the_last_lookback_bars_give_the_same_observation_bit_for_bit(features):
    dataset = prepare(SETTINGS.model_copy(update={"features": features}))
    spec = FeatureSpec.model_validate_json(dataset.spec.model_dump_json())
    for end in range(101 + spec.lookback, 203):
        recent = spec.compute(only(dataset.bars, slice(end - spec.lookback, end)))
        assert recent[-8:].tobytes() == dataset.features[end - 8 : end].tobytes()


def test_later_bars_change_no_earlier_feature_and_no_scaling():
    bars = only(read_bars(SETTINGS), slice(0, 101))
    changed = only(bars, slice(None))
    for name in ("high", "close", "volume"):
        getattr(changed, name)[71:] *= 1e6
    changed.columns["signal"][71:] = 1e6
    before, after = prepare(SETTINGS, bars), prepare(SETTINGS, changed)
    assert (after.spec, after.volatility) == (before.spec, before.volatility)
    np.testing.assert_array_equal(after.features[:71], before.features[:71])
    assert after.features[71].tolist() == [5] * 5
    assert after.fingerprint != before.fingerprint == prepare(SETTINGS, bars).fingerprint


def test_constant_data_gives_zero_features():
    frame = pd.DataFrame({"close": 3.3, "x": 0.1}, pd.date_range("2024", periods=100))
    dataset = prepare(DataSettings(source=frame, columns=["x"]))
    np.testing.assert_allclose(dataset.features, 0, atol=1e-12)
    assert dataset.volatility > 0


def test_no_features_at_all():
    dataset = prepare(DataSettings(source=SOURCE, features=[], columns=[], window=1))
    assert dataset.features.shape == (202, 0)
    assert dataset.periods["all"].tolist() == [[0, 100], [101, 201]]


@pytest.mark.parametrize(
    "split",
    [
        {"validation": 0.2, "test": 0.1},
        {"validation": "2000-03-12", "test": "2000-04-01"},
        {"validation": "2000-03-12", "test": 0.1},
    ],
)
def test_symbols_are_cut_at_the_same_times(split):
    frame = load_bars(SOURCE).drop(range(101, 151))  # the second symbol lists 50 days later
    periods = prepare(DataSettings(source=frame, split=split)).periods
    assert {name: rows.tolist() for name, rows in periods.items()} == {
        "train": [[27, 70], [-1, -1]],
        "validation": [[71, 90], [128, 141]],
        "test": [[91, 100], [142, 151]],
        "all": [[27, 100], [128, 151]],
    }


def test_given_periods_replace_the_split():
    bars = read_bars(SETTINGS)
    spans = {"train": bars.time[[30, 50]], "test": bars.time[[60, 70]]}
    dataset = prepare(SETTINGS, bars, periods=spans)
    firsts = [dataset.periods[name][0].tolist() for name in ("train", "validation", "test")]
    assert firsts == [[30, 49], [-1, -1], [60, 69]]
    assert prepare(SETTINGS, bars, periods=dataset.spans).spec == dataset.spec


def test_a_given_spec_is_kept_and_needs_no_period():
    spec = prepare(SETTINGS).spec
    dataset = prepare(DataSettings(source="synthetic:random-walk?bars=30"), spec=spec)
    assert dataset.spec == spec and dataset.periods["all"].tolist() == [[27, 29]]
    with pytest.raises(UserError, match="no column 'signal'"):
        spec.compute(replace(dataset.bars, columns={}))


def test_a_period_without_a_share_needs_no_bars():
    dataset = prepare(DataSettings(source=SOURCE, split={"validation": 0, "test": 0}))
    assert dataset.periods["train"][0].tolist() == [27, 100] and dataset.periods["test"].max() == -1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 60}, r"too few bars.*train period holds 142 of the 202 rows.*data\.window"),
        ({"split": {"test": "2030-01-01", "validation": 0}}, r"test period holds 0 .*data\.split"),
        ({"split": {"validation": "2000-04-02", "test": "2000-04-01"}}, "an earlier date"),
        ({"split": {"validation": 0.5, "test": 0.5}}, "nothing to train on"),
        ({"split": {"test": 15}}, "neither a fraction under 1"),
        ({"split": {"test": "01/02/2024"}}, "not a date written like"),
        ({"features": ["returns", "returns"]}, "listed twice"),
        ({"timezone": "New York"}, "unknown zone"),
        ({"encoding": "hex"}, "unknown encoding"),
        ({"source": 5}, "give a path"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(UserError, match=message):
        prepare(DataSettings.parse({"source": SOURCE, **settings}))


def test_a_registered_formula_is_a_feature_with_no_other_change(monkeypatch):
    monkeypatch.setitem(registry.FEATURES, "jump", None)  # so that it is removed afterwards
    with pytest.raises(UserError, match="'jumps' is not one of the built-in features, returns"):
        DataSettings.parse({"source": SOURCE, "features": ["jumps"]})

    @registry.feature("jump", history=3)
    def jump(open, close):
        return open - np.roll(close, 3)

    dataset = prepare(DataSettings(source=SOURCE, features=["jump"], columns=[], window=2))
    raw = (dataset.bars.open[3:] - dataset.bars.close[:-3])[:98]
    expected = (raw - dataset.spec.mean[0]) / dataset.spec.scale[0]
    np.testing.assert_allclose(dataset.features[3:101, 0], expected, atol=1e-6)
    assert dataset.spec.lookback == 5
    assert "jump" not in DataSettings(source=SOURCE).features


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"spread": 0.0}, "values of 'spread'"),
        ({"close": lambda bars: bars["close"] * 2}, "prices as traded"),
    ],
)
def test_other_costs_on_the_same_prices_refuse_a_resume_and_warn_a_backtest(change, what):
    frame = load_bars(SOURCE)[["timestamp", "symbol", "close"]]
    frame = frame.assign(adj_close=frame["close"], spread=0.01)
    first, changed = (
        Experiment(data={"source": bars}, account={"spread_column": "spread"})
        for bars in (frame, frame.assign(**change))
    )
    then, now = prepare(first.data), prepare(changed.data)
    header = {"data_fingerprint": then.fingerprint, "experiment": first.model_dump(mode="json")}
    check_fingerprint(header, first, prepare(first.data).fingerprint, "the data")
    with pytest.raises(UserError, match="cannot resume"):
        check_fingerprint(header, changed, now.fingerprint, "the data")

    network = NetworkSpec(algorithm="ppo", observation_size=1, actions=1, activation="relu")
    trained = trading_manifest(network, first, then).data
    assert trained.fingerprint == now.bars_fingerprint  # so its periods still apply
    (warning,) = trained.other_costs(now.bars, "bars")
    assert what in warning and not trained.other_costs(then.bars, "bars")
