"""Several learners, each with rows of its own, against one that has them all."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from rllib_masked_trading.learning.dqn.resharding import dealt, filled
from rllib_masked_trading.learning.peers import Peers, PeersLost, nothing
from rllib_masked_trading.market.settings import RewardSettings
from tests.learning.helpers import logged_collector, make_trainer, run

ENVS = (1, 3, 8)  # unequal, so that a plain mean of the gradients is wrong


class Threads(Peers):
    """`failing` counts the exchanges that work."""

    def __init__(self, rank, table, barrier, failing=None):
        self.rank, self.count, self._table, self._barrier = rank, barrier.parties, table, barrier
        self.failing, self.sizes = failing, []

    def reduce(self, values, how, urgent=True, meanwhile=nothing):
        meanwhile()
        if len(self.sizes) == self.failing:
            raise PeersLost
        values = torch.as_tensor(values)
        self.sizes.append(values.numel())
        self._table[self.rank] = values.clone()
        self._barrier.wait(60)
        stacked = torch.stack([self._table[rank] for rank in range(self.count)])
        values.copy_(stacked.sum(0) if how == "sum" else stacked.amax(0))
        self._barrier.wait(60)


def team(count, plan=None, **settings):
    table, barrier = {}, threading.Barrier(count)
    places = [
        {"rank": rank, "learners": count, "peers": Threads(rank, table, barrier)}
        for rank in range(count)
    ]
    return [make_trainer(plan=(plan or {}) | place, **settings) for place in places]


def together(trainers, rollouts, steps):
    sampled = sum(rollout.steps for rollout in rollouts)
    with ThreadPoolExecutor(len(trainers)) as pool:
        return list(pool.map(lambda t, r: t.update([r], steps, sampled), trainers, rollouts))


def rollouts_of(network, envs=ENVS, length=12):
    """Each learner's rewards have a mean and a spread of their own, and some labels are missing."""
    generator = torch.Generator().manual_seed(0)
    for stream, count in enumerate(envs):
        rollout = logged_collector(network, length, count)[0].collect(0.5)[0]
        reward = torch.randn(rollout.reward.shape, generator=generator) * (3 - stream) + stream
        label = torch.randn(rollout.label.shape, generator=generator)
        label[label > stream] = torch.nan
        yield replace(rollout, reward=reward, label=label, stream=stream)


def assert_same_state(trainers, one):
    """Adam's first moment is linear in the gradients, where the weights would hide their scale."""
    first, expected = trainers[0].shared_state(), one.shared_state()
    assert first["adam"]["steps"] == expected["adam"]["steps"] > 0
    for trainer in trainers[1:]:
        np.testing.assert_equal(trainer.shared_state(), first)
    for part in expected.keys() & {"network", "adam", "forecaster_adam", "clamp"}:
        for name, value in expected[part].items():
            np.testing.assert_allclose(first[part][name], value, 1e-3, 2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("settings", "reward"),
    [
        ({"name": "a2c", "forecaster": {"enabled": True, "every": 1}}, {"clamp": True}),
        ({"name": "ppo"}, {"clamp": True, "clamp_moving_win_bound": True}),
        ({"name": "ppo", "network": "gru", "sequence_length": 4}, {}),
    ],
)
def test_on_policy_learners_make_the_update_of_one(settings, reward, either_code):
    plan = {"reward": RewardSettings(**reward)}
    settings = settings | {"minibatch_size": 1000, "epochs": 3, "grad_clip": None}
    one, trainers = make_trainer(plan=plan, **settings), team(3, plan, **settings)
    rollouts = list(rollouts_of(one.network))
    one.update(rollouts, 144)
    together(trainers, rollouts, 144)
    assert_same_state(trainers, one)
    # What a learner sends does not depend on how many rows it has.
    assert trainers[0].peers.sizes == trainers[2].peers.sizes


def test_the_minibatch_size_counts_over_all_learners():
    trainers = team(3, minibatch_size=36, epochs=2)
    together(trainers, list(rollouts_of(trainers[0].network)), 144)
    assert [trainer.adam.steps for trainer in trainers] == [8] * 3


@pytest.mark.parametrize("replay", ["uniform", "proportional"])
def test_dqn_learners_make_the_update_of_one(replay, either_code):
    """Stratified, a batch as large as a buffer draws each row once for each unit of its mass."""
    settings = {"name": "dqn", "replay": replay, "stratified": True, "replay_alpha": 1}
    settings |= {"warmup_steps": 200, "batch_size": 96, "replay_ratio": 1, "grad_clip": None}
    settings |= {"scrambled": True, "replay_capacity": 96}
    one, trainers = make_trainer(**settings), team(2, **settings)
    rollouts = list(rollouts_of(one.network, (4, 4)))
    one.update(rollouts, 96)
    together(trainers, rollouts, 96)
    if replay == "proportional":
        # Of the second learner's rows, all have mass 1. Of the first's, one in three has them all.
        errors = [np.resize([3, 0, 0], 48), np.ones(48)]
        column = torch.as_tensor if one.replay.on_device else np.asarray
        for trainer, own in zip([one, *trainers], [np.concatenate(errors), *errors], strict=True):
            trainer.replay.priorities.update(column(np.arange(len(own))), column(np.float32(own)))
    one.update([], 200, 96)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda trainer: trainer.update([], 200, 96), trainers))
    assert_same_state(trainers, one)


def test_drawing_while_the_others_finish_draws_the_same_rows():
    """Beside a peer that has no rows, a learner takes the steps that it would take alone."""
    settings = {"name": "dqn", "replay": "proportional", "warmup_steps": 0, "scrambled": True}
    idle = Peers()
    idle.count = 2
    one = make_trainer(batch_size=16, replay_ratio=1, **settings)
    paired = make_trainer(plan={"peers": idle}, batch_size=32, replay_ratio=2, **settings)
    for steps, rollout in enumerate(rollouts_of(one.network, (8, 8)), 1):
        for trainer in (one, paired):
            trainer.update([rollout], 96 * steps)
    assert one.adam.steps == 12
    assert_same_state([paired], one)
    assert paired.replay.get_state()["random"] == one.replay.get_state()["random"]


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_update_that_loses_its_peers_is_taken_back(name):
    plan = {"reward": RewardSettings(clamp=True)}
    settings = {"name": name, "warmup_steps": 0, "batch_size": 32, "minibatch_size": 32}
    trainers = team(2, plan, **settings)
    rollouts = list(rollouts_of(trainers[0].network, (4, 4)))
    together(trainers, rollouts, 96)
    before = trainers[0].shared_state()
    for trainer in trainers:
        trainer.peers.failing = len(trainer.peers.sizes) + 7
    with pytest.raises(PeersLost):
        together(trainers, rollouts, 192)
    np.testing.assert_equal(trainers[0].shared_state(), before)


def stored(trainers):
    """Each row with its priority, and the two-step transition that begins there."""
    rows = []
    for replay in (trainer.replay for trainer in trainers):
        transitions, spans = replay.transitions(np.arange(len(replay)))
        priorities = replay.priorities.values[: len(replay)]
        for i, span in enumerate(spans):
            key = (*transitions.observation[i], transitions.action[i], priorities[i])
            rows.append((key, span, (transitions.reward[i], *transitions.next_observation[i])))
    return rows


def test_replay_is_dealt_out_to_any_number_of_learners_with_its_priorities_and_links():
    settings = {"name": "dqn", "warmup_steps": 0, "batch_size": 16, "n_step": 2}
    settings |= {"replay": "proportional", "replay_capacity": 120}
    trainers = [make_trainer(**settings)]
    run(trainers[0], logged_collector(trainers[0].network, count=2)[0], 170)  # so it has wrapped
    first = stored(trainers)
    for count in (3, 2, 1):
        states = dealt([trainer.get_state() for trainer in trainers], count, 120)
        trainers = team(count, **settings)
        for trainer, state in zip(trainers, states, strict=True):
            trainer.set_state(filled(state, trainer.get_state()))
        now = stored(trainers)
        assert sorted(key for key, *_ in now) == sorted(key for key, *_ in first)
        whole = [row for row in now if row[1] == 2]
        assert set(whole) <= set(first)
        assert len(whole) > 0.8 * sum(row[1] == 2 for row in first)
        for a, b in itertools.combinations(trainers, 2):
            assert a.get_state()["replay"]["random"] != b.get_state()["replay"]["random"]
    run(trainers[0], logged_collector(trainers[0].network)[0], 150)
