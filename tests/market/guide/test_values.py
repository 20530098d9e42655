import numpy as np
from pytest import approx

from rllib_masked_trading.market.guide.values import Chain, later_values

SIGNAL = np.linspace(-4.5, 4.5, 181)


def best_levels(levels, rho, gain, fee, lock=0):
    """`[signal, level held]`, for an AR(1) signal of variance 1."""
    chance = np.exp(-((SIGNAL - rho * SIGNAL[:, None]) ** 2) / (2 * (1 - rho**2)))
    chain = Chain(np.ones((1, 1)), chance / chance.sum(1, keepdims=True))
    cost = fee * np.abs(levels - levels[:, None])
    held, traded = later_values(chain, gain[None], cost[None], levels != 0, lock)[0].swapaxes(0, 1)
    later = np.where(np.eye(len(levels), dtype=bool), held[:, None], traded[:, None])
    return levels[(gain[:, None] + later - cost).argmax(2)]


def test_the_bands_of_the_costly_market():
    levels = np.array([-1.0, 0, 1])
    for rho, fee, band in ((0.9, 12, 0.92), (0.99, 36, 0.66)):
        chosen = best_levels(levels, rho, 3 * SIGNAL[:, None] * levels, fee)
        assert SIGNAL[(chosen[:, 0] == 1).argmax()] == approx(band, abs=0.05)


def test_a_minimum_hold_makes_waiting_flat_worth_something():
    levels = np.array([-1.0, 0, 1])
    free, locked = (best_levels(levels, 0.9, SIGNAL[:, None] * levels, 0, n) for n in (0, 10))
    assert (free[np.abs(SIGNAL) > 0.01] != 0).all()
    assert (locked[np.abs(SIGNAL) < 0.3, 1] == 0).all() and (locked[SIGNAL > 1.5] == 1).all()
