import itertools

import numpy as np
import pytest

from rllib_masked_trading import Experiment, backtest, load_bars
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.synthetic import (
    Optimum,
    expected_gain,
    optimal_levels,
    synthetic_bars,
)
from rllib_masked_trading.errors import UserError


@pytest.mark.parametrize(
    ("source", "slope", "drift"),
    [
        ("planted?", 0.25 * 0.003, 0),
        ("planted?edge=0.5&volatility=0.02&drift=0.0004&interval=1d", 0.01, 0.0004),
        ("random-walk?volatility=0.02", 0, 0),
    ],
)
def test_the_signal_predicts_the_next_return_as_stated(source, slope, drift):
    bars = synthetic_bars(f"synthetic:{source}")
    signal, returns = bars.columns["signal"][:-1], bars.close[1:] / bars.close[:-1] - 1
    error = 3.5 * returns.std() / len(returns) ** 0.5
    np.testing.assert_allclose(np.polyfit(signal, returns, 1), [slope, drift], atol=error)
    assert np.mean(np.diff(signal) == 0) == pytest.approx(0.9, abs=0.005)
    np.testing.assert_array_equal(bars.open[1:], bars.close[:-1])
    assert (bars.high >= np.maximum(bars.open, bars.close)).all()
    assert (bars.low <= np.minimum(bars.open, bars.close)).all()
    assert 1e-30 < bars.low.min() < bars.high.max() < 1e33


def test_an_early_signal_acts_after_its_lead_and_at_no_other_bar():
    bars = synthetic_bars("synthetic:planted?lead=4&persistence=0.5")
    signal, returns = bars.columns["signal"], bars.close[1:] / bars.close[:-1] - 1
    lags = np.stack([signal[6 - lag : -1 - lag] for lag in range(7)], 1)
    slopes = np.linalg.lstsq(lags, returns[6:])[0] / (0.25 * 0.003)
    np.testing.assert_allclose(slopes, [0, 0, 0, 0, 1, 0, 0], atol=0.05)
    assert np.mean(np.diff(signal) == 0) == pytest.approx(0.5, abs=0.005)


def test_the_optimum_of_an_early_signal_waits_for_it_and_plans_its_costs():
    source, signal = "synthetic:planted?lead=2&persistence=0.5", np.array([1, 0, 1, 1, -1, -1, -1])
    for levels in ([0, 0, 1, 0, 1, 1, -1], optimal_levels(signal, [-1, 0, 1], 0, source)):
        assert expected_gain(signal, levels, 0, source) == pytest.approx(4 * 0.00075)
    # It skips a signal that it knows will last one bar, if the round trip costs more than that.
    brief = np.array([1, -1, -1, -1])
    assert [optimal_levels(brief, [-1, 0, 1], c, source).max() for c in (1e-4, 7e-4)] == [1, 0]


def test_seeds_and_symbols():
    first, again, other = (
        synthetic_bars(f"synthetic:planted?bars=9&symbols=2&seed={s}") for s in "112"
    )
    np.testing.assert_array_equal(first.close, again.close)
    assert len({first.close[8], first.close[17], other.close[8]}) == 3


def test_expected_gain_by_hand():
    # Right twice and wrong at half size, at 0.25 × 0.003 a bar; 1 + 2 + 0.5 units are traded.
    gain = expected_gain(np.array([1, -1, 1]), np.array([1, -1, -0.5]), cost=1e-4)
    assert gain == pytest.approx(1.5 * 0.00075 - 3.5e-4)


@pytest.mark.parametrize("cost", [0, 2e-4, 2e-3, 1e-2])
def test_no_policy_of_signal_and_level_beats_the_optimum(cost):
    signal = synthetic_bars("synthetic:planted?bars=20000").columns["signal"]
    best = expected_gain(signal, optimal_levels(signal, [-1, 0, 1], cost), cost)
    for choices in itertools.product([-1, 0, 1, np.nan], repeat=3):  # a level, or NaN to hold
        levels = np.append(0, np.array(choices)[signal.astype(int) + 1])
        held = np.maximum.accumulate(np.where(np.isnan(levels), 0, np.arange(len(levels))))
        assert expected_gain(signal, levels[held][1:], cost) <= best + 0.01 * abs(best)
    assert (best > 0) == (cost < 1e-2)


@pytest.mark.parametrize(
    ("persistence", "fee", "band", "gain"), [(0.9, 12, 0.91, 1.25), (0.99, 36, 0.66, 1.8)]
)
def test_the_costly_optimum_is_a_band(persistence, fee, band, gain):
    source, cost = f"synthetic:costly?persistence={persistence}", fee / 1e4
    best = Optimum(source, [-1, -0.5, 0, 0.5, 1], cost)
    choices = best.choices(np.array([-band - 0.01, 0.01 - band, band - 0.01, band + 0.01]))
    assert choices.tolist() == [[0] * 5, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [4] * 5]
    signal = synthetic_bars(source).columns["signal"]
    found = expected_gain(signal, best.levels(signal), cost, source) / len(signal)
    assert found == pytest.approx(gain / 1e4, rel=0.05)


@pytest.mark.parametrize(("count", "gain"), [(9, 0.2387), (5, 0.2204)])
def test_the_optimum_with_risk_is_that_of_chaouki_et_al(count, gain):
    # Their p′ = 0.9 p + √0.2 ε earns p π − 0.3 π² − 4 |Δπ|. `unit` is one of p, as a return.
    source, unit = "synthetic:costly", 3e-4 / np.sqrt(0.2 / 0.19)
    signal, aversion = synthetic_bars(source).columns["signal"], 0.6 * unit / 0.003**2
    positions = np.linspace(-2, 2, count)
    levels = optimal_levels(signal, positions, 4 * unit, source, aversion)
    found = expected_gain(signal, levels, 4 * unit, source, aversion) / len(signal) / unit
    assert found == pytest.approx(gain, rel=0.03)


RICH = "synthetic:costly?bars=50000&persistence=0.5&edge=0.3&edge2=0.1&spread_bps=30"


def test_a_second_signal_and_a_spread_are_as_stated():
    experiment = Experiment(data={"source": RICH}, account={"spread_column": "spread"})
    bars = read_bars(experiment.data)
    assert experiment.data.feature_columns == ["signal", "signal2", "spread_bps"]
    columns = np.stack(list(bars.columns.values()), 1)
    slopes = np.linalg.lstsq(columns[:-1, :2], bars.close[1:] / bars.close[:-1] - 1)[0]
    np.testing.assert_allclose(slopes, [9e-4, 3e-4], atol=4e-5)
    persistences = [np.corrcoef(column[1:], column[:-1])[0, 1] for column in columns.T]
    np.testing.assert_allclose(persistences, [0.5, 0.99, 0.8], atol=0.01)
    np.testing.assert_allclose(bars.costs["spread"] / bars.close * 1e4, columns[:, 2])
    with pytest.raises(UserError, match="also has signal2, spread_bps"):
        expected_gain(columns[:, 0], columns[:, 0], 0, RICH)


@pytest.mark.slow
@pytest.mark.parametrize("hold", [0, 5])
def test_the_optimum_beats_those_that_are_wrong_about_its_market(hold):
    table = load_bars(RICH)

    def gain(source, cost=2e-4, planned_hold=hold):
        optimum = Optimum(source, [-1, 0, 1], cost, min_hold_bars=planned_hold)
        optimum.hold = hold  # obeyed, whether or not it was planned for
        levels = optimum.levels(table)
        trades = np.flatnonzero(np.diff(levels, prepend=0))
        assert np.diff(trades)[levels[trades[:-1]] != 0].min() == max(hold, 1)
        return expected_gain(table, levels, 2e-4, RICH)

    wrong = [
        gain(RICH.replace("&spread_bps=30", ""), cost=9.5e-4),
        gain(f"{RICH}&persistence2=0.5"),
        gain(RICH, planned_hold=5 - hold),
    ]
    assert gain(RICH) > max(wrong) > 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("plated", "use synthetic:planted"),
        ("planted?bar=5", "did you mean 'bars'"),
        ("planted?bars=many", "bars: "),
        ("planted?seed=1&seed=2", "given twice"),
        ("planted?interval=hourly", "like 30s"),
        ("planted?bars=1000000&symbols=100", "over the limit"),
        ("planted?drift=0.01", "powers of ten"),
        ("random-walk?edge=1", "no edge"),
    ],
)
def test_options_are_checked(source, message):
    with pytest.raises(UserError, match=message):
        synthetic_bars(f"synthetic:{source}")


def test_a_run_stored_with_loose_wicks_gets_its_own_bars():
    source = "synthetic:random-walk?bars=50&seed=3"
    bars = read_bars(DataSettings.parse(DataSettings.completed({"source": source})))
    assert bars.loose_wicks and (bars.close == synthetic_bars(source).close).all()
    last = [bars.high[-1], bars.low[-1], bars.volume[-1]]
    assert last == pytest.approx([97.77787239507562, 97.62226532305918, 8636.0], rel=1e-12)


@pytest.mark.parametrize("market", ["random-walk?", "planted?"])
@pytest.mark.parametrize(("wicks", "gains"), [("&wicks=loose", True), ("", False)])
@pytest.mark.slow
def test_coin_flips_with_a_take_profit_are_no_edge(market, wicks, gains, tmp_path):
    source = f"synthetic:{market}bars=20000{wicks}"
    flips = load_bars(source)[["timestamp"]]
    source = load_bars(source) if "planted" in market else source
    flips["target"] = np.random.default_rng(0).choice([-1, 1], len(flips))
    flips.to_parquet(tmp_path / "flips.parquet")
    free = {"fee_bps": 0, "slippage_bps": 0}
    experiment = Experiment(data={"source": source}, account=free, rules={"take_profit": 0.001})
    summary = backtest(experiment, targets=tmp_path / "flips.parquet").summary
    assert not summary["edge"]
    assert (summary["sharpe"] > 2, "wicks" in summary["reason"]) == (gains, gains)


def test_a_long_market_ends_in_the_past_and_starts_on_the_same_weekday():
    short, long = (load_bars(f"synthetic:planted?interval=1d&bars={n}") for n in (50, 20_000))
    assert short["timestamp"][0].year == 2000 and long["timestamp"].iloc[-1].year == 2024
    assert short["timestamp"][0].weekday() == long["timestamp"][0].weekday()


def test_regret_is_the_gap_in_expected_gain_without_the_luck():
    source = "synthetic:costly?bars=100000"
    signal, optimum = load_bars(source)["signal"].to_numpy(), Optimum(source, [-1, 0, 1], 12e-4)
    best, eager = optimum.levels(signal), np.sign(signal)
    gap = expected_gain(signal, best, 12e-4, source) - expected_gain(signal, eager, 12e-4, source)
    assert optimum.regret(signal, best) == 0
    assert optimum.regret(signal, eager) == pytest.approx(gap, rel=0.03)
