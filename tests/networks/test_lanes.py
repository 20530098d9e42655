"""Vectors in compiled code, against NumPy."""

import numba
import numpy as np
import pytest

from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import LANES


@numba.njit
def functions(x, count, out):
    for first in range(0, count, LANES):
        left = count - first
        value = lanes.load(x, first, left)
        lanes.store(out[0], first, left, lanes.exp(value))
        lanes.store(out[1], first, left, lanes.sigmoid(value))
        lanes.store(out[2], first, left, lanes.tanh(value))


def test_exp_and_its_kin_are_right_keep_a_nan_and_write_no_further_than_told():
    x = np.float32([*np.linspace(-60, 60, 4001), -1e37, -np.inf, 1e30, np.nan, 0])
    out = np.full((3, len(x)), 7, np.float32)
    functions(x, len(x) - 1, out)
    exact = np.float64(x[:4001])
    np.testing.assert_allclose(out[0, :4001], np.exp(exact), rtol=4e-7)
    np.testing.assert_allclose(out[1, :4001], 1 / (1 + np.exp(-exact)), rtol=5e-7)
    np.testing.assert_allclose(out[2, :4001], np.tanh(exact), atol=3e-7)
    assert out[0, 4001:4003].tolist() == [0, 0] and out[2, 4001:4004].tolist() == [-1, -1, 1]
    assert np.isnan(out[:, -2]).all() and (out[:, -1] == 7).all()


@numba.njit
def doubled(table, rows, out):
    total = 0.0
    for first in range(0, len(rows), LANES):
        own = lanes.pick(rows, lanes.span(first, len(rows)))
        value = lanes.take(table, own, 1)
        lanes.put(out, own, 0, 2 * value)
        total += lanes.total(value, len(rows) - first)
    return total


@pytest.mark.parametrize("count", [1, LANES, 2 * LANES + 3])
def test_rows_are_taken_put_and_counted_once_each(count):
    random = np.random.default_rng(0)
    table, rows = random.integers(1, 99, (60, 3)), random.permutation(60)[:count]
    out, expected = np.zeros((2, 60), np.int64)
    expected[rows] = 2 * table[rows, 1]
    assert doubled(table, rows, out) == table[rows, 1].sum()
    assert out.tolist() == expected.tolist()
