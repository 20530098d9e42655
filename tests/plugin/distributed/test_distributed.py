"""Remote runners and learners, and what happens when they fail."""

import os
import signal
import time

import numpy as np
import pytest
import ray
import torch

from rllib_masked_trading import MaskedA2CConfig, MaskedDQNConfig, MaskedPPOConfig
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.networks.tower import Inputs
from tests.learning.logged_env import LoggedEnv, mask_of, stored_rows
from tests.plugin.arrays import built, recorded, small

pytestmark = pytest.mark.usefixtures("ray_cluster")


def on_runners(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def on_learners(algorithm, function):
    return [result.get() for result in algorithm.learner_group.foreach_learner(function)]


def test_two_runners_store_their_envs_logs_never_sample_stale_and_survive_a_kill():
    config = small(MaskedPPOConfig, LoggedEnv).env_runners(num_env_runners=2)
    told = []
    config.callbacks(
        on_env_runners_recreated=lambda env_runner_indices, **_: told.extend(env_runner_indices)
    )
    with built(config.training(iteration_steps=1024, reward_scale=1)) as algorithm:
        rounds = recorded(algorithm)
        algorithm.train()
        logs = on_runners(
            algorithm, lambda r: [e.unwrapped.log for e in r.collector.source.env.envs]
        )
        for runner, env in np.ndindex(2, 8):
            assert (
                stored_rows([rollouts[runner] for rollouts, _ in rounds], env) == logs[runner][env]
            )
        for rollouts, weights in rounds:  # so PPO's ratio starts at 1
            algorithm.network.load_acting_weights(weights)
            for rollout in (r.to("cpu") for r in rollouts):
                logits = algorithm.network.actor.forward(Inputs(rollout.observation[0])).output.T
                log_p = logits.masked_fill(~rollout.mask[0], -torch.inf).log_softmax(1)
                torch.testing.assert_close(log_p, rollout.log_p[0], atol=1e-4, rtol=1e-4)

        os.kill(on_runners(algorithm, lambda runner: os.getpid())[0], signal.SIGKILL)
        algorithm.train()
        assert min(len(rollouts) for rollouts, _ in rounds) == 1
        for _ in range(600):  # until Ray has brought it back
            if len(rounds[-1][0]) == 2:
                break
            time.sleep(0.2)
            algorithm.train()
        algorithm.train()
    assert len(rounds[-1][0]) == 2 and told == [1]
    for rollout in (rollout for rollouts, _ in rounds[:20] + rounds[-5:] for rollout in rollouts):
        for state, mask, action, *_ in stored_rows([rollout], 0):
            assert mask == mask_of(state) and mask[action]


def long_only(account, bar, positions):
    return np.broadcast_to(positions >= 0, (len(account["level"]), len(positions)))


def test_runners_share_one_market_obey_its_hook_and_have_streams_of_their_own():
    rules = {"mask_function": f"{__name__}:long_only"}
    market = build_market(data={"source": "synthetic:planted?bars=50000"}, rules=rules)
    config = small(MaskedA2CConfig).environment("MaskedTrading-v0", env_config={"market": market})

    def mapped_file(runner):
        address = runner.market.tape.ctypes.data
        with open("/proc/self/maps") as maps:
            for line in maps:
                low, high = (int(part, 16) for part in line.split()[0].split("-"))
                if low <= address < high:
                    return line.split()[4:6]  # inode and name

    with built(config.env_runners(num_env_runners=2)) as algorithm:
        rounds = recorded(algorithm)
        algorithm.train()
        first, second = on_runners(algorithm, mapped_file)
        assert first == second and "plasma" in first[1]
        rollouts, weights = rounds[0]
        assert not np.array_equal(rollouts[0].observation[0], rollouts[1].observation[0])
        assert all(rollout.action.min() >= 2 for rollout in rollouts)

        on_runners(algorithm, lambda runner: setattr(runner, "collector", None))
        for again, rollout in zip(algorithm._sampler.take(weights, 0), rollouts, strict=True):
            assert np.array_equal(again.rollout.observation, rollout.observation)


class BuggyEnv(LoggedEnv):
    def step(self, action):
        return super().step(action) if len(self.log) < 20 else {}["no such key"]


def test_a_bug_in_a_remote_env_stops_the_run_with_its_traceback():
    with built(small(MaskedDQNConfig, BuggyEnv).env_runners(num_env_runners=1)) as algorithm:
        with pytest.raises(RuntimeError, match=r"(?s)test_distributed.py.*KeyError: 'no such key'"):
            algorithm.train()
        assert algorithm.env_runner_group.num_remote_worker_restarts() == 0


def test_two_learners_take_the_step_that_one_would():
    config = small(MaskedA2CConfig).training(iteration_steps=512)
    with built(config) as one, built(config.copy().learners(num_learners=2)) as two:
        start = one.network.weights.detach().clone()
        one.train(), two.train()
        first, second = on_learners(two, lambda learner: learner.trainer.adam.weights.numpy())
        assert np.array_equal(first, second)
        assert (one.network.weights - start).abs().max() > 5e-3
        torch.testing.assert_close(two.network.weights, one.network.weights, atol=1e-4, rtol=0)

        zeros = {name: 0 * array for name, array in two.get_weights()["default_policy"].items()}
        two.learner_group.set_weights({"default_policy": zeros})
        assert on_learners(two, lambda own: bool(own.trainer.adam.weights.any())) == [False] * 2


def test_two_dqn_learners_each_keep_the_priorities_of_their_own_rows():
    # With no discount and weights that hardly move, a row's TD error is its reward.
    config = small(MaskedDQNConfig, LoggedEnv).training(gamma=0, lr=1e-12, replay_ratio=16)
    config.env_runners(num_env_runners=1).learners(num_learners=2)

    def stored(learner):
        replay = learner.trainer.replay
        rows = replay.transitions(np.arange(len(replay)))[0]
        rows = rows._make(map(torch.tensor, rows))
        q = learner.trainer.network(rows.observation, rows.mask).output.gather(
            1, rows.action[:, None]
        )
        errors = (q[:, 0] - rows.reward).abs().detach().numpy()
        return rows.observation[:, 0].numpy(), errors, replay.priorities.values[: len(replay)]

    with built(config) as algorithm:
        algorithm.train()
        assert algorithm._sampler._asked  # the runner is at its next rollout already
        shards = on_learners(algorithm, stored)
        state = algorithm.training_state()
        algorithm.resume_training(state)
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 512
    assert sorted(sorted(set(names)) for names, _, _ in shards) == [
        [100, 102, 104, 106],
        [101, 103, 105, 107],
    ]
    for _, errors, priorities in shards:
        assert np.isclose(priorities, errors, rtol=1e-3).mean() > 0.95


def test_nothing_is_left_running():
    for _ in range(300):
        if ray.available_resources().get("CPU") == 6:
            return
        time.sleep(0.1)
    pytest.fail("a stopped algorithm still holds its actors")
