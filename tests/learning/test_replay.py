import numpy as np
import pytest
from pytest import approx

from rllib_masked_trading.learning.replay import Replay
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.learning.transitions import Steps
from tests.learning.helpers import seed


def rows(*names):
    """One step of as many envs, and that none has ended."""
    return Steps(*[np.array([names])] * len(Steps._fields)), np.zeros((1, len(names)), bool)


def filled(td_errors, capacity=None, **settings):
    count = len(td_errors)
    replay = Replay(capacity or count, AlgorithmSettings(**settings), seed())
    replay.add(*rows(*range(count)))
    if replay.priorities:
        replay.priorities.update(np.arange(count), np.array(td_errors, np.float32))
    return replay


def drawn(replay, count=200_000):
    """Each row's share of the draws, and its weight."""
    _, batch, weights, *_ = replay.sample(count, beta=0.4)
    _, first, counts = np.unique(batch.action, return_index=True, return_counts=True)
    return counts / count, weights[first]


@pytest.mark.parametrize("stratified", [False, True])
def test_proportional_frequencies_and_weights(stratified):
    shares, weights = drawn(filled([1, -2, 3, 4], capacity=7, stratified=stratified))
    expected = [0.148230, 0.224674, 0.286555, 0.340542]
    assert shares == approx(expected, abs=2e-5 if stratified else 4e-3)
    assert weights == approx([1, 0.846745, 0.768229, 0.716978], abs=1e-6)


def test_rank_frequencies_ignore_the_size_of_errors():
    shares, _ = drawn(filled([1, 1e6, 2, 0.5], replay="rank"))
    masses = np.array([3, 1, 2, 4.0]) ** -0.6
    assert shares == approx(masses / masses.sum(), abs=2e-5)


def test_between_sorts_a_changed_row_takes_its_place_in_the_last_one():
    replay = filled([4, 3, 2, 1], replay="rank", replay_alpha=1)
    replay.priorities.update(np.array([3]), np.array([3.5]))
    assert replay.priorities.masses.tolist() == approx([1, 1 / 2, 1 / 3, 1 / 2])


def test_uniform_replay_ignores_priorities():
    shares, weights = drawn(filled([1, 100], capacity=5, replay="uniform"))
    assert shares == approx([0.5, 0.5], abs=1e-4)
    assert weights.tolist() == [1, 1]


def test_a_stratified_batch_of_equal_rows_has_no_repeat():
    assert sorted(filled([1] * 50).sample(50, 1).transitions.action) == list(range(50))


def test_a_new_row_gets_the_present_maximum_and_a_zero_error_stays_drawable():
    replay = filled([9, 0, 3], capacity=4)
    replay.priorities.update(np.array([0]), np.array([2.0]))
    replay.add(*rows(3))
    assert replay.priorities.values == approx([2 + 1e-6, 1e-6, 3 + 1e-6, 3 + 1e-6], 1e-7)


def test_priorities_not_refreshed_for_a_period_decay():
    replay = filled([8, 8], priority_decay=0.5, priority_decay_after=2)
    for _ in range(5):
        replay.priorities.update(np.array([0]), np.array([8.0]))
    assert replay.priorities.values == approx([8, 2], 1e-5)


def test_more_rows_than_fit_keep_the_newest():
    replay = Replay(3, AlgorithmSettings(), seed())
    replay.add(*rows(*range(8)))
    assert set(replay.sample(30, 1).transitions.action) == {5, 6, 7}


@pytest.mark.parametrize("mode", ["uniform", "proportional", "rank"])
def test_draws_are_seeded_and_go_on_after_a_restore(mode):
    first, second = (filled(range(20), 33, replay=mode) for _ in range(2))
    assert (first.sample(9, 1).rows == second.sample(9, 1).rows).all()
    restored = Replay(33, AlgorithmSettings(replay=mode), seed(5))
    restored.set_state(snapshot(first.get_state()))
    assert (restored.sample(9, 1).rows == first.sample(9, 1).rows).all()
