from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.dqn import memory_limit
from rllib_masked_trading.learning.dqn.priorities import Priorities
from rllib_masked_trading.learning.dqn.replay_buffer import Replay
from rllib_masked_trading.learning.dqn.resharding import dealt
from rllib_masked_trading.learning.dqn.resharding import filled as with_random_states
from rllib_masked_trading.learning.dqn.transitions import Steps
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.networks import devices
from tests.learning.helpers import logged_collector, make_trainer, market_collector, run, seed


def own(values):
    """As the buffer takes it: on a GPU, a tensor."""
    return np.array(values) if devices.compiles(torch.ones(1)) else torch.tensor(np.array(values))


def empty(capacity, number=0, **settings):
    generator = None if devices.compiles(torch.ones(1)) else torch.Generator().manual_seed(number)
    return Replay(capacity, AlgorithmSettings(**settings), seed(number), generator)


def rows(*names):
    """One step of as many envs, and that none has ended."""
    action, number = np.array([names]), np.float32([names])
    seen, mask = number[..., None], np.ones((1, len(names), 2), bool)
    columns = (seen, mask, action, number, number, seen, mask, number, seen[..., :0], seen[..., :0])
    return Steps(*map(own, columns)), own(action < 0)


def refresh(replay, rows, td_errors):
    replay.priorities.update(own(rows), own(np.float32(td_errors)))


def filled(td_errors, capacity=None, **settings):
    count = len(td_errors)
    replay = empty(capacity or count, **settings)
    replay.add(*rows(*range(count)))
    if replay.priorities:
        refresh(replay, range(count), td_errors)
    return replay


def drawn(replay, count=200_000):
    """Each row's share of the draws, and its weight."""
    _, batch, weights, *_ = replay.sample(count, beta=0.4)
    _, first, counts = np.unique(batch.action.tolist(), return_index=True, return_counts=True)
    return counts / count, weights[first].tolist()


@pytest.mark.parametrize("stratified", [False, True])
def test_proportional_frequencies_and_weights(stratified, either_code):
    replay = filled([1, -2, 3, 4], capacity=7, stratified=stratified)
    shares, weights = drawn(replay)
    expected = [0.148230, 0.224674, 0.286555, 0.340542]
    assert shares == approx(expected, abs=2e-5 if stratified else 4e-3)
    assert weights == approx([1, 0.846745, 0.768229, 0.716978], abs=1e-6)


def test_rank_frequencies_ignore_the_size_of_errors(either_code):
    shares, _ = drawn(filled([1, 1e6, 2, 0.5], capacity=6, replay="rank"))
    masses = np.array([3, 1, 2, 4.0]) ** -0.6
    assert shares == approx(masses / masses.sum(), abs=2e-5)


def test_between_sorts_a_changed_row_takes_its_place_in_the_last_one():
    replay = filled([4, 3, 2, 1], replay="rank", replay_alpha=1)
    refresh(replay, [3], [3.5])
    assert replay.priorities.masses.tolist() == approx([1, 1 / 2, 1 / 3, 1 / 2])


def test_uniform_replay_ignores_priorities(either_code):
    shares, weights = drawn(filled([1, 100], capacity=5, replay="uniform"))
    assert shares == approx([0.5, 0.5], abs=1e-4)
    assert weights == [1, 1]


def test_a_stratified_batch_of_equal_rows_has_no_repeat(either_code):
    assert sorted(filled([1] * 50).sample(50, 1).transitions.action) == list(range(50))


def test_a_new_row_gets_the_present_maximum_and_a_zero_error_stays_drawable(either_code):
    replay = filled([9, 0, 3], capacity=4)
    refresh(replay, [0], [2])
    replay.add(*rows(3))
    expected = [2 + 1e-6, 1e-6, 3 + 1e-6, 3 + 1e-6]
    assert replay.priorities.values[:4].tolist() == approx(expected, 1e-7)


def test_priorities_not_refreshed_for_a_period_decay(either_code):
    replay = filled([8, 8], 3, priority_decay=0.5, priority_decay_after=2)
    for _ in range(5):
        refresh(replay, [0], [8])
    assert replay.priorities.values[:3].tolist() == approx([8, 2, 0], 1e-5)


def test_more_rows_than_fit_keep_the_newest(either_code):
    replay = empty(3)
    replay.add(*rows(*range(8)))
    assert set(replay.sample(30, 1).transitions.action.tolist()) == {5, 6, 7}


@pytest.mark.parametrize("mode", ["uniform", "proportional", "rank"])
def test_draws_are_seeded_and_go_on_after_a_restore_by_way_of_a_gpu(mode):
    first, second = (filled(range(20), 33, replay=mode) for _ in range(2))
    assert (first.sample(9, 1).rows == second.sample(9, 1).rows).all()
    between = Replay(33, AlgorithmSettings(replay=mode), seed(4), torch.Generator())
    between.set_state(snapshot(first.get_state()))
    restored = empty(33, 5, replay=mode)
    restored.set_state(snapshot(between.get_state()))
    assert (restored.sample(9, 1).rows == first.sample(9, 1).rows).all()


def long_windows(seed=0, **settings):
    data = {"source": f"synthetic:planted?bars=600&seed={seed}", "window": 64}
    market = build_market(data=data, episode_length=9)
    settings = {"name": "dqn", "warmup_steps": 0, "batch_size": 32, "n_step": 3} | settings
    trainer = make_trainer(market.observation_size, 5, **settings)
    return trainer, market_collector(market, trainer.network, 8, 4)


def contents(replay):
    xp = torch if replay.on_device else np
    return snapshot(replay.transitions(xp.arange(len(replay)))[0]._asdict())


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_windows_are_stored_once_and_training_is_as_if_they_were_whole(network, either_code):
    trainer, collector = long_windows(network=network, replay_capacity=150)
    whole, _ = long_windows(network=network, replay_capacity=150)
    for steps in range(32, 320, 32):
        rollout, _ = collector.collect(0.5)
        trainer.update([rollout], steps)
        whole.update([replace(rollout, windows=None, row=None)], steps)
    np.testing.assert_equal(contents(trainer.replay), contents(whole.replay))
    assert torch.equal(trainer.network.weights, whole.network.weights)
    assert [each.replay.columns.observation.shape[1] for each in (trainer, whole)] == [3, 323]


def test_stored_windows_outlast_a_restore_on_other_bars_and_a_change_of_learners():
    (first, collector), (second, _) = long_windows(n_step=1), long_windows(n_step=1)
    run(first, collector, 64)
    run(second, collector, 96)
    states = [first.get_state(), second.get_state()]
    assert not np.array_equal(*(state["replay"]["bars"] for state in states))
    heir, other_bars = long_windows(seed=1, n_step=1)
    heir.set_state(with_random_states(dealt(states, 1, 10**6)[0], heir.get_state()))
    run(heir, other_bars, 640)
    for name, column in contents(heir.replay).items():
        expected = np.concatenate([contents(each.replay)[name] for each in (first, second)])
        np.testing.assert_equal(column[:160], expected)


def test_a_buffer_that_would_not_fit_is_refused_with_a_capacity_that_does(monkeypatch):
    monkeypatch.setattr(memory_limit, "memory_of", lambda device: 1 << 20)

    def start(total_steps=10**6, **settings):
        trainer = make_trainer(plan={"total_steps": total_steps}, name="dqn", **settings)
        run(trainer, logged_collector(trainer.network)[0], 30)

    with pytest.raises(UserError, match=r"rows of 52 bytes.*replay_capacity to 10082 or less"):
        start()
    start(replay_capacity=10082)
    start(total_steps=10_000)


@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 64, 65, 513, 5000])
def test_a_draw_is_a_search_of_the_running_sum_at_any_capacity(capacity):
    random = np.random.default_rng(capacity)
    priorities = Priorities(capacity, AlgorithmSettings(name="dqn", replay_alpha=1))
    size = max(capacity - 2, 1)
    priorities.add(np.arange(size), size)
    masses = np.ones(size)
    for _ in range(3):
        rows = random.permutation(size)[: size // 2 + 1]
        masses[rows] = random.integers(1, 1000, len(rows))
        priorities.update(rows, masses[rows])
    points = np.append(random.random(500), [0, np.nextafter(1, 0)])
    expected = np.searchsorted(masses.cumsum(), points * masses.sum(), "right").clip(max=size - 1)
    assert priorities.draw(points, 1)[0].tolist() == expected.tolist()
    priorities.add(np.array([capacity - 1]), capacity)
    assert priorities.values[-1] == approx(masses.max())
