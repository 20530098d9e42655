import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from pytest import approx

from rllib_masked_trading import TradingVectorEnv
from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.envs.gym_source import GymSource, vectorise
from rllib_masked_trading.envs.source import CompiledStep, Source
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.learning.rollout.actor import Actor
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.rollout.episode_returns import EpisodeTally
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.networks.fused import passes
from tests.learning.helpers import (
    logged_collector,
    make_trainer,
    market_collector,
    seed,
    use_torch_with_the_same_draws,
    vector_source,
)
from tests.learning.logged_env import LoggedEnv, stored_rows


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_every_stored_row_equals_the_envs_own_log_and_none_has_action_0(name):
    collector, envs = logged_collector(make_trainer(name=name).network)
    rollouts = [collector.collect(0.5)[0] for _ in range(8)]
    for index, env in enumerate(envs):
        assert stored_rows(rollouts, index) == env.log
        assert len(env.log) == 40
    assert all((rollout.action > 0).all() for rollout in rollouts)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mask_in", ["observation", "info", "method"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_so_too_for_a_vector_env_in_each_autoreset_mode(mode, mask_in, wrapped):
    trainer = make_trainer()
    source, envs = vector_source(mode, mask_in, wrapped, is_q=False)
    collector, tally = Collector(source, trainer.network, 6, 5, seed()), EpisodeTally(6)
    collected = [collector.collect(0) for _ in range(8)]
    rollouts = [rollout for rollout, _ in collected]
    compared = -1 if (mode, mask_in) == (AutoresetMode.SAME_STEP, "method") else None
    for index, env in enumerate(envs):
        assert [r[:compared] for r in stored_rows(rollouts, index)] == [
            r[:compared] for r in env.log
        ]
    logged = [row for env in envs for row in env.log]
    actions = torch.cat([trainer.rows(rollout).action for rollout in rollouts])
    assert sorted(actions.tolist()) == sorted(row[2] for row in logged)
    assert sum(rollout.steps for rollout in rollouts) == len(logged)
    episodes = np.concatenate([tally(*pair) for pair in collected])
    assert sorted(episodes["length"]) == sorted(row[6][2] for row in logged if row[4] or row[5])


def all_transitions(trainer):
    xp = torch if trainer.replay.on_device else np
    return trainer.replay.transitions(xp.arange(len(trainer.replay)))[0]


def assert_n_step_transitions(trainer, envs, n, gamma):
    logs = {env.name: env.log for env in envs}
    rows = list(zip(*(column.tolist() for column in all_transitions(trainer)), strict=True))
    for state, mask, action, reward, discount, after, after_mask, *_ in rows:
        window = [r for r in logs[state[0]] if r[0][1] == state[1] and r[0][2] >= state[2]][:n]
        assert (state, mask, action) == window[0][:3]
        assert reward == approx(sum(gamma**k * row[3] for k, row in enumerate(window)))
        assert discount == (0 if window[-1][4] else gamma ** len(window))
        assert (after, after_mask) == window[-1][6:]
    stored = min(sum(map(len, logs.values())), trainer.replay.capacity)
    assert len({tuple(row[0]) for row in rows}) == len(rows) == stored


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1000, 50])
@pytest.mark.parametrize("n", [1, 3, 7])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_replay_buffer_holds_the_logs_n_step_transitions(mode, n, capacity, either_code):
    trainer = make_trainer(name="dqn", n_step=n, gamma=0.5, replay_capacity=capacity)
    source, envs = vector_source(mode, "info", wrapped=True, is_q=True)
    collector = Collector(source, trainer.network, 6, 4, seed())
    for _ in range(10):
        trainer.update([collector.collect(1)[0]], 0)
    assert_n_step_transitions(trainer, envs, n, 0.5)


@pytest.mark.parametrize(("n", "gamma"), [(1, 0.0), (4, 0.5)])
def test_old_rows_take_a_new_gamma_and_n_step(n, gamma):
    donor = make_trainer(name="dqn", n_step=n, gamma=gamma)
    collector, envs = logged_collector(donor.network)
    for _ in range(4):
        donor.update([collector.collect(1)[0]], 0)
    heir = make_trainer(name="dqn", n_step=2, gamma=0.25)  # as PBT makes one
    heir.set_state(donor.get_state())
    heir.update([collector.collect(1)[0]], 0)
    assert_n_step_transitions(heir, envs, 2, 0.25)


def test_a_lost_rollout_is_never_bridged(either_code):
    trainer = make_trainer(name="dqn", n_step=3, gamma=0.5)
    collector, _ = logged_collector(trainer.network, length=2)
    for index in range(9):
        rollout, _ = collector.collect(1)
        if index % 3 != 1:
            trainer.update([rollout], 0)
    held = all_transitions(trainer)
    jump = held.next_observation - held.observation
    assert not jump[:, :2].any()
    assert ((held.discount == 0) | (held.discount == 0.5 ** jump[:, 2])).all()


def test_rollouts_of_the_kernel_equal_the_vector_envs_steps():
    values = {"data": {"source": "synthetic:planted?bars=200"}, "rules": {"min_hold_bars": 3}}
    market = build_market(values, episode_length=9)
    network = make_trainer(market.observation_size, 5).network
    rollout = market_collector(market, network, 4, 40).collect(0)[0].numpy()
    env = TradingVectorEnv(market, 4, autoreset_mode=AutoresetMode.SAME_STEP, scale_rewards=True)
    observation, finals = env.reset(seed=0)[0], []
    for t, actions in enumerate(rollout.action):
        assert (observation["observations"] == rollout.observation[t]).all()
        assert (observation["action_mask"] == rollout.mask[t]).all()
        observation, reward, _, truncated, info = env.step(actions)
        assert reward == approx(rollout.reward[t], 1e-6)
        finals += [info["final_obs"][i]["observations"] for i in np.flatnonzero(truncated)]
    assert (np.array(finals) == rollout.final_observation).all()


@pytest.mark.parametrize(
    ("settings", "epsilon"),
    [
        *(({}, 0), ({}, None), ({"name": "dqn", "activation": "tanh"}, 0.3)),
        *(({"name": "dqn"}, None), ({"name": "dqn", "dueling": True, "noisy": True}, 0)),
    ],
)
def test_a_rollout_in_one_compiled_call_equals_one_made_step_by_step(
    settings, epsilon, monkeypatch
):
    rules = {"min_hold_bars": 3, "long_only": True}
    values = {"data": {"source": "synthetic:planted?bars=200"}, "rules": rules}
    market = build_market(values, episode_length=9)

    def rollouts():
        trainer = make_trainer(market.observation_size, 5, scrambled=True, **settings)
        collector = market_collector(market, trainer.network, 101, 7)
        return [vars(collector.collect(epsilon)[0].numpy()) for _ in range(2)]

    with monkeypatch.context() as patch:
        patch.setattr(Collector, "_play", None)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(passes, "MIN_WORK", 1)
        got = rollouts()
    use_torch_with_the_same_draws(monkeypatch)
    for mine, expected in zip(got, rollouts(), strict=True):
        np.testing.assert_allclose(mine.pop("log_p"), expected.pop("log_p"), atol=1e-5)
        np.testing.assert_equal(mine, expected)
        assert set(mine["mask"].sum(2).flat) == {1, 3}  # forced moves, and choices under a mask


@inlined
def count_up(arguments, env, actions, out):
    arguments[0][env] += actions[env]
    out.reward[env] = arguments[0][env]
    out.mask[env, 3] = True


class Counter(Source):
    """No market, and no Python step at all."""

    def reset(self, out):
        self.arguments, out.mask[:, 2] = (np.zeros(len(out.mask)),), True

    def compiled_step(self):
        return CompiledStep(count_up)


def test_any_source_with_a_compiled_step_is_played_in_one_call():
    rollout, _ = Collector(Counter(), make_trainer().network, 3, 2, seed()).collect(0)
    assert rollout.reward.tolist() == [[2] * 3, [5] * 3]


def test_a_network_that_has_diverged_still_takes_legal_actions():
    market = build_market(data={"source": "synthetic:planted?bars=200"}, rules={"long_only": True})
    network = make_trainer(market.observation_size, 5).network
    network.weights.data.fill_(torch.nan)
    assert market_collector(market, network, 4, 5).collect(0)[0].action.min() == 2


def frequencies(name, scores, mask, epsilon):
    network = make_trainer(name=name).network
    network.weights.data.zero_()
    network.actor.layers(network.weights.data)[-1].bias.copy_(torch.tensor(scores))
    actor = Actor(network, torch.Generator().manual_seed(0))
    actor.prepare(1, 40_000, epsilon)
    with torch.no_grad():
        masks = torch.tensor([mask] * 40_000).bool()
        actions = actor(0, torch.zeros(40_000, 3), masks, torch.zeros(40_000, 0)).action
    return (torch.bincount(actions, minlength=4) / 40_000).tolist()


def test_a_policy_samples_the_softmax_of_legal_logits_however_large_the_others():
    logits = [3e38, 0, np.log(3).item(), 1e9]
    drawn = frequencies("ppo", logits, [0, 1, 1, 0], 0)
    assert drawn[0] == drawn[3] == 0
    assert drawn[2] == approx(0.75, abs=0.01)
    assert frequencies("ppo", logits, [0, 1, 1, 0], None) == [0, 0, 1, 0]


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_dqn_explores_uniformly_over_legal_actions_and_is_greedy_among_them(epsilon):
    drawn = frequencies("dqn", [1e9, -5, 0, -1], [0, 1, 1, 1], epsilon)
    assert drawn[0] == 0
    assert drawn[1:] == approx([epsilon / 3, 1 - 2 * epsilon / 3, epsilon / 3], abs=0.01)


class Faulty(LoggedEnv):
    def show(self, terminated=False):
        observation, info = super().show(terminated)
        if self.t == 1 and self.name == 1:
            observation = self.fault(observation)
        return observation, info


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda o: o | {"action_mask": np.zeros(4)}, "empty"),
        (lambda o: o | {"action_mask": np.ones(1)}, "length must be 4"),
        (lambda o: o | {"action_mask": np.array([0, 1, 0.5, 1])}, "0.5"),
        (lambda o: {"observations": o["observations"]}, "missing"),
    ],
)
def test_a_bad_mask_is_refused_by_name(fault, message):
    envs = [Faulty(name=name) for name in range(2)]
    envs[1].fault = fault
    source = GymSource(vectorise(envs), seed(), False)
    with pytest.raises(MaskError, match=message):
        Collector(source, make_trainer().network, 2, 5, seed()).collect(0)


def test_dqn_refuses_a_final_mask_that_a_same_step_env_has_lost():
    source, _ = vector_source(AutoresetMode.SAME_STEP, "method", False, is_q=True)
    with pytest.raises(MaskError, match="truncated"):
        Collector(source, make_trainer(name="dqn").network, 6, 9, seed()).collect(1)


class DeviceSource(Source):
    on_device, advanced = True, 0

    def view(self, tensor):
        return tensor

    def reset(self, out):
        pass

    def advance(self, actions, mask, out):
        self.advanced += all(tensor.is_meta for tensor in (actions, mask, *out))


ACTING = [
    {"name": "ppo", "forecaster": {"enabled": True}},
    {"name": "dqn", "dueling": True, "atoms": 11},
    {"name": "ppo", "network": "lstm"},
    {"name": "dqn", "network": "attention"},
]


@pytest.mark.parametrize("settings", ACTING)
def test_a_rollout_never_reads_from_the_device(settings):
    # Meta tensors have no values, so anything that would make a host wait for one raises.
    network, source = make_trainer(**settings).network.to("meta"), DeviceSource()
    Collector(source, network, 8, 6, seed()).roll(0.1)
    assert source.advanced == 6
