import numpy as np
import pytest
from pytest import approx

from rllib_masked_trading.market.guide.forecast import fit_forecast


def fitted(mean, rows=20_000, width=4, names=1, seed=0):
    """Of returns with this `mean`, and a noise of 1 that names share."""
    rng = np.random.default_rng(seed)
    features, times = rng.normal(size=(rows, width)).astype("f4"), np.arange(rows) // names
    truth = mean(features)
    returns = truth + rng.normal(size=rows)[times]
    forecast = fit_forecast(features, 3, np.arange(rows), returns, times)
    return forecast, features, truth


def test_it_finds_the_one_input_that_matters_at_its_lag_and_no_drift():
    forecast, features, truth = fitted(lambda x: 0.1 * np.roll(x[:, 2], 1))
    assert np.argwhere(forecast.weights).tolist() == [[1, 2]]
    assert (forecast.intercept, forecast.trees) == (0, None)
    assert forecast(features)[1:] == approx(truth[1:], rel=0.2)


def test_many_weak_inputs_are_kept_and_so_is_a_drift_that_stands_out():
    forecast, features, truth = fitted(lambda x: 0.2 + 0.015 * x.sum(1), width=40, rows=30_000)
    assert np.corrcoef(forecast(features), truth)[0, 1] > 0.75
    assert forecast.intercept == approx(0.2, abs=0.02)


def test_trees_find_what_no_line_can():
    forecast, features, truth = fitted(lambda x: 0.3 * (np.abs(x[:, 0]) - 0.8))
    assert np.corrcoef(forecast(features), truth)[0, 1] > 0.85


@pytest.mark.parametrize("names", [1, 20])
def test_noise_gets_no_forecast_even_where_it_drifts(names):
    found = [fitted(lambda x: np.full(len(x), 0.1), 4000, names=names, seed=s) for s in range(20)]
    assert [forecast for forecast, *_ in found] == [None] * 20
