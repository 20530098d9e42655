import math

import numpy as np
import pytest
from scipy import stats

from rllib_masked_trading.evaluation.statistics.overfitting import (
    block_sums,
    deflated_sharpe,
    expected_best_sharpe,
    overfitting_probability,
    probabilistic_sharpe,
)


def noise(seed, trials=20):
    return np.random.default_rng(seed).normal(0, 0.01, (1000, trials))


def trials_of(returns, blocks=16):
    """From `[bars, trials]`: each has one seed and one checkpoint."""
    return [[[block_sums(column, blocks)]] for column in returns.T]


def test_bailey_and_lopez_de_prados_example():
    threshold = expected_best_sharpe(variance=0.5 / 250, tries=100)
    assert threshold == pytest.approx(0.1132, abs=5e-5)
    ratio = probabilistic_sharpe(2.5 / math.sqrt(250), threshold, 1250, skew=-3, kurtosis=10)
    assert ratio == pytest.approx(0.9004, abs=1e-4)  # excess kurtosis would give 0.9018


def test_the_deflated_ratio_takes_its_moments_from_the_winner():
    returns = noise(0)
    returns[:, 3] = np.random.default_rng(1).exponential(0.01, 1000) - 0.009
    sharpes = returns.mean(axis=0) / returns.std(axis=0, ddof=1)
    threshold = expected_best_sharpe(sharpes.var(ddof=1), 60)
    moments = stats.skew(returns[:, 3]), stats.kurtosis(returns[:, 3], fisher=False)
    expected = probabilistic_sharpe(sharpes[3], threshold, 1000, *moments)
    assert deflated_sharpe(returns, 3, tries=60) == pytest.approx((expected, threshold))


def test_overfitting_on_a_literal_table():
    returns = np.array([[6, 2, 5, 4], [2, 5, 6, 6], [0, 6, 4, 8], [8, 7, 0, 9]], float)
    found = overfitting_probability(
        trials_of(returns, 4), score=lambda count, total, _: total / count
    )
    assert found == pytest.approx(1 / 3)


def test_the_best_of_noise_is_luck_and_a_real_winner_is_not():
    tables = [noise(seed) for seed in range(10)]
    assert max(deflated_sharpe(t, t.mean(axis=0).argmax(), 20)[0] for t in tables) < 0.95
    assert np.mean([overfitting_probability(trials_of(t)) for t in tables]) == pytest.approx(
        0.5, abs=0.15
    )
    tables[0][:, 7] += 0.003
    assert deflated_sharpe(tables[0], 7, 20)[0] > 0.95
    assert overfitting_probability(trials_of(tables[0])) < 0.01


@pytest.mark.slowest
@pytest.mark.parametrize(("trials", "seeds", "checkpoints"), [(12, 1, 10), (8, 3, 4), (3, 1, 1)])
def test_noise_gives_a_half_however_many_checkpoints_a_trial_chose_from(trials, seeds, checkpoints):
    sweeps = np.random.default_rng(0).normal(0, 0.01, (100, trials, seeds, checkpoints, 80))
    found = [
        overfitting_probability([[[block_sums(c, 8) for c in s] for s in t] for t in sweep])
        for sweep in sweeps
    ]
    assert np.mean(found) == pytest.approx(0.5, abs=0.06)


def test_each_half_chooses_its_own_checkpoint_and_median_seed():
    def mean(count, total, _):
        return total / count

    def trial(*seeds):
        return [[block_sums(returns, 2) for returns in seed] for seed in seeds]

    steady, fickle = trial([[2, 2]]), trial([[9, 0], [0, 9], [5, 5]])
    assert overfitting_probability([steady, fickle], mean) == 1
    one_wild_seed = trial([[99, -99]], [[3, 3]], [[-99, 99]])
    assert overfitting_probability([steady, one_wild_seed], mean) == 0


def test_one_trial_or_idle_trials_give_no_nonsense():
    assert overfitting_probability(trials_of(noise(0, trials=1))) is None
    assert deflated_sharpe(noise(0, trials=1), 0, tries=1)[1] == 0
    assert deflated_sharpe(np.zeros((50, 3)), 0, tries=3)[0] == 0
    assert overfitting_probability(trials_of(np.zeros((50, 3)))) is None


@pytest.mark.parametrize("copies", [1, 8])
def test_copies_of_a_lucky_trial_are_still_luck(copies):
    tried = noise(0, trials=200)
    lucky = tried[:, [tried.mean(axis=0).argmax()] * copies]
    assert deflated_sharpe(lucky, 0, tries=1)[0] > 0.99
    assert deflated_sharpe(lucky, 0, tries=200)[0] < 0.95
