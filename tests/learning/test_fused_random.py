from collections import Counter

import numpy as np
import torch
from scipy import stats

from rllib_masked_trading.learning.fused_random import permutation, uniform


def test_draws_are_uniform_unrelated_and_never_at_an_end():
    generator = torch.Generator().manual_seed(0)
    first, second = (uniform(200_000, generator) for _ in range(2))
    assert first.min() > 0 and first.max() < 1
    assert stats.kstest(first, "uniform").pvalue > 0.01
    for other in (second, *(np.roll(first, lag) for lag in (1, 2, 5))):
        cells = np.histogram2d(first, other, 16, [(0, 1)] * 2)[0]
        assert stats.chisquare(cells.ravel()).pvalue > 0.001
    assert np.array_equal(first, uniform(200_000, generator.manual_seed(0)))


def test_every_order_is_as_likely():
    generator = torch.Generator().manual_seed(0)
    orders = Counter(tuple(permutation(4, generator)) for _ in range(6000))
    assert len(orders) == 24 and all(sorted(order) == [0, 1, 2, 3] for order in orders)
    assert stats.chisquare(list(orders.values())).pvalue > 0.01
