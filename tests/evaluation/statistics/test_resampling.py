import numpy as np
import pytest
from arch.bootstrap import StationaryBootstrap, optimal_block_length
from scipy.signal import lfilter

from rllib_masked_trading.evaluation.statistics.resampling import block_length, resample


@pytest.mark.parametrize("count", [30, 101, 2000])
def test_lengths_and_draws_equal_archs(count):
    random = np.random.default_rng(0)
    for memory in (-0.7, 0, 0.3, 0.9, 0.999):
        series = lfilter([1], [1, -memory], random.standard_t(3, count))
        expected = optimal_block_length(series)["stationary"].item()
        assert block_length(series) == pytest.approx(expected)
    assert block_length(np.zeros(count)) == 0
    theirs, mine = StationaryBootstrap(7, np.zeros(count), seed=3), np.random.default_rng(3)
    for _ in range(5):
        assert resample(count, 7, mine).tolist() == theirs.update_indices().tolist()
