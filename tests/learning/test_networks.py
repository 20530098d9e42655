"""Each kind of network, in each algorithm."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from pytest import approx

from examples.network import Plain
from rllib_masked_trading.envs.gym_source import GymSource, vectorise
from rllib_masked_trading.learning.on_policy.sequences import cut, pad
from rllib_masked_trading.learning.on_policy.trainer import minibatch
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.networks.tower import Inputs
from tests.learning.helpers import (
    logged_collector,
    make_trainer,
    market_collector,
    market_of,
    run,
    seed,
    vector_source,
)
from tests.networks.custom import Fancy

RAINBOW = {"name": "dqn", "dueling": True, "noisy": True, "atoms": 11, "n_step": 3}
ALGORITHMS = {"ppo": {}, "a2c": {"name": "a2c"}, "dqn": {"name": "dqn"}, "rainbow": RAINBOW}


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("network", "algorithm"),
    [
        *product(["gru", "lstm", "conv", "attention", Plain, Fancy], ["ppo", "rainbow"]),
        *product(["gru", Fancy], ["a2c", "dqn"]),  # the same two trainers, with other losses
    ],
)
def test_training_with_the_forecaster_goes_on_from_a_saved_state_as_if_never_stopped(
    network, algorithm
):
    market = market_of("planted")
    settings = {"network": network, "warmup_steps": 0, "batch_size": 64, "minibatch_size": 32}
    settings |= {"forecaster": {"enabled": True}, "input_decay": 0.3, "sequence_length": 3}

    def start():
        trainer = make_trainer(5, 5, **settings, **ALGORITHMS[algorithm])
        return trainer, market_collector(market, trainer.network, 8, 4)

    whole, resumed = start(), start()
    run(*whole, 64)
    for fresh, old in zip(resumed, whole, strict=True):
        fresh.set_state(old.get_state())
    before = whole[0].network.tensors()
    assert run(*whole, 64) == run(*resumed, 64)
    after = whole[0].network.tensors()
    np.testing.assert_equal(resumed[0].network.tensors(), after)
    still = {name for name in before if np.array_equal(before[name], after[name])}
    assert all(
        any(word in name for word in ("space", "support", "frozen", "unused")) for name in still
    )


def small_inputs(network):
    """The logged env's counters would saturate the gates, and the state would not matter."""
    network.weights.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    for tower in filter(None, (network.actor, network.critic)):
        tower.input_weights()[0].mul_(0.2)
    return network


def episode_so_far(observation):
    name, episode, step = observation.tolist()
    return torch.tensor([[[name, episode, float(t)]] for t in range(int(step) + 1)])


@torch.no_grad()
@pytest.mark.parametrize("network", ["gru", "lstm"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_sampling_and_learning_both_see_the_episode_so_far_and_nothing_before_it(mode, network):
    trainer = make_trainer(network=network, sequence_length=3, gae_lambda=0, gamma=0.5)
    net = small_inputs(trainer.network)
    source, envs = vector_source(mode, "info", wrapped=True, is_q=False)
    collector = Collector(source, net, 6, 8, seed())
    collector.collect(0)
    rollout, _ = collector.collect(0)  # whose episodes began in the one before
    sequences = pad(cut(rollout, 3))
    chosen = torch.randperm(len(sequences.state))
    taken, inputs = minibatch(rows := trainer.rows(rollout), sequences, chosen)
    rows = rows._make(column[taken] for column in rows)
    assert len(rows.action) == rollout.steps == len(rows.features.unique(dim=0))
    logits = net.actor.record(inputs._replace(state=net.actor_state(inputs.state))).T
    values = net.critic.record(inputs._replace(state=net.critic_state(inputs.state)))[0]
    logged = {tuple(row[0]): row for env in envs for row in env.log}

    for i, observation in enumerate(rows.features):
        history = episode_so_far(observation)
        expected = net(history).output[-1, 0]
        torch.testing.assert_close(logits[i], expected)
        log_p = expected.masked_fill(~rows.mask[i], -torch.inf).log_softmax(0)
        torch.testing.assert_close(rows.log_p[i], log_p)  # so the ratio starts at 1
        _, _, _, reward, terminated, _, after, _ = logged[tuple(observation.tolist())]
        now, then = net.values(episode_so_far(torch.tensor(after))).output[-2:, 0].tolist()
        assert values[i].item() == approx(now, abs=1e-5)
        assert rows.value_target[i].item() == approx(reward + 0.5 * then * (not terminated), 1e-5)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(("n", "capacity"), [(1, 1000), (3, 1000), (2, 70)])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_replayed_sequences_give_each_transition_its_own_history(mode, n, capacity):
    lengths = {"sequence_length": 3, "burn_in": 1, "n_step": n, "replay_capacity": capacity}
    trainer = make_trainer(name="dqn", network="lstm", **lengths)
    net = small_inputs(trainer.network)
    collector = Collector(vector_source(mode, "info", True, True)[0], net, 6, 4, seed())
    for _ in range(8):
        trainer.update([collector.collect(1)[0]], 0)
    draw = trainer.replay.sample_sequences(len(trainer.replay), 1)
    assert set(draw.rows) == set(range(len(trainer.replay)))
    observation, state, positions = map(torch.tensor, draw.unrolled)
    output = net.actor.forward(Inputs(observation, None, state, positions)).output.T
    seen = np.concatenate([draw.transitions.observation, draw.transitions.next_observation])
    expected = {key: net(episode_so_far(np.array(key))).output[-1, 0] for key in map(tuple, seen)}
    torch.testing.assert_close(output, torch.stack([expected[tuple(row)] for row in seen]))


@torch.no_grad()
@pytest.mark.parametrize(("burn_in", "fresh"), [(0, False), (7, True)])
def test_the_burn_in_refreshes_a_stored_state_that_older_weights_made(burn_in, fresh):
    trainer = make_trainer(name="dqn", network="gru", sequence_length=2, burn_in=burn_in)
    trainer.update([logged_collector(trainer.network, 20)[0].collect(1)[0]], 0)
    net, draw = small_inputs(trainer.network), trainer.replay.sample_sequences(30, 1)
    observation, state, positions = map(torch.tensor, draw.unrolled)
    output = net.actor.forward(Inputs(observation, None, state, positions)).output.T.chunk(2)[0]
    expected = [net(episode_so_far(row)).output[-1, 0] for row in draw.transitions.observation]
    assert torch.allclose(output, torch.stack(expected), atol=1e-5) == fresh
    assert len(output) <= 30 * 2  # the burn-in's steps carry no loss


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_a_rollout_of_resets_alone_is_passed_over(network):
    trainer = make_trainer(2, 3, network=network)
    envs = VectorWrapper(SyncVectorEnv([Recall] * 2))  # which spend their fifth step on a reset
    collector = Collector(GymSource(envs, seed(), False), trainer.network, 2, 1, seed())
    assert ["entropy" in line for line in run(trainer, collector, 10)] == [1, 1, 1, 1, 0, 1]


class Recall(gym.Env):
    """Shows a cue, then nothing, and on the fourth step pays for naming the cue."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(3)

    def show(self):
        asks = self.t == 3
        observation = np.float32([(2 * self.cue - 1) * (self.t == 0), asks])
        return observation, {"action_mask": np.int8([asks, asks, not asks])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.show()

    def step(self, action):
        self.t += 1
        observation, info = self.show()
        return observation, float(action == self.cue), self.t == 4, False, info


@pytest.mark.parametrize(
    ("network", "algorithm", "remembers"),
    [
        ("mlp", "ppo", False),
        ("lstm", "ppo", True),
        ("gru", "a2c", True),
        ("gru", "dqn", True),
        ("lstm", "rainbow", True),
    ],
)
@pytest.mark.slowest
def test_only_a_recurrent_network_recalls_a_cue(network, algorithm, remembers):
    settings = {"lr": 0.01, "warmup_steps": 200, "batch_size": 128, "v_min": 0, "v_max": 1}
    settings |= {"network": network, "sequence_length": 4, **ALGORITHMS[algorithm]}
    trainer = make_trainer(2, 3, {"total_steps": 5000}, **settings)
    source = GymSource(vectorise([Recall() for _ in range(16)]), seed(), trainer.network.is_q)
    collector = Collector(source, trainer.network, 16, 4, seed())
    run(trainer, collector, 5000)
    recalled = np.mean([collector.collect(None)[1].sum() / 16 for _ in range(10)])
    assert recalled == (1 if remembers else approx(0.5, abs=0.15))
