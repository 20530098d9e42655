"""RLlib's callbacks on the array algorithms, held to what the envs themselves logged."""

import math
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_masked_trading import MaskedA2CConfig, MaskedDQNConfig, MaskedPPOConfig, TradingEnv
from rllib_masked_trading.market.sim.cpu import Books
from tests.learning.helpers import Fresh
from tests.learning.logged_env import LoggedEnv
from tests.plugin.arrays import built, small

pytestmark = [
    pytest.mark.usefixtures("ray_cluster"),
    pytest.mark.filterwarnings("error:.*no effect"),
]
MARKET = {
    "data": {"source": "synthetic:planted?bars=5000"},
    "rules": {"min_hold_bars": 3},
    "episode_length": 21,
}


class Telling(gym.Wrapper):
    """Its info has a key on every step, one on the first alone and a nested one on the last."""

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {"first": 1}

    def step(self, action):
        *rest, terminated, truncated, _ = self.env.step(action)
        last = {"last": {"name": self.env.name}} if terminated or truncated else {}
        return *rest, terminated, truncated, {"t": self.env.t, **last}


def keeping(episodes):
    return lambda episode, **_: episodes.append(episode)


def as_log(episode):
    states = [
        (seen["observations"].tolist(), seen["action_mask"].astype(bool).tolist())
        for seen in episode.get_observations()
    ]
    ends = [(False, False)] * (len(episode) - 1) + [(episode.is_terminated, episode.is_truncated)]
    steps = zip(episode.get_actions(), episode.get_rewards(), ends, strict=True)
    return [(*states[t], a, r, *end, *states[t + 1]) for t, (a, r, end) in enumerate(steps)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_is_whole_and_equals_its_envs_log(mode):
    envs = [LoggedEnv(name=name) for name in range(4)]
    makers = [lambda env=env: Fresh(Telling(env)) for env in envs]
    # The wrapper keeps a next-step env in that mode. Ray pickles a registered creator.
    vector = VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))
    tune.register_env("telling", lambda _: vector)
    ended = {index: [] for index in range(4)}
    config = small(MaskedPPOConfig, "telling").training(rollout_length=3, iteration_steps=100)
    config.callbacks(
        on_episode_end=lambda episode, env_index, **_: ended[env_index].append(episode)
    )
    with built(config) as algorithm:
        result = algorithm.train()["env_runners"]
        logs = [env.unwrapped.log for env in algorithm.env_runner.collector.source.env.env.envs]
    for name, episodes in ended.items():
        rows = [row for episode in episodes for row in as_log(episode)]
        assert rows == logs[name][: len(rows)]
        assert not any(row[4] or row[5] for row in logs[name][len(rows) :])
        for episode in episodes:
            infos = [{"first": 1}, *({"t": t + 1} for t in range(len(episode)))]
            infos[-1]["last"] = {"name": name}
            assert episode.get_infos() == infos
    returns = [episode.get_return() for episodes in ended.values() for episode in episodes]
    assert result["num_episodes"] == len(returns) > 15
    assert result["episode_return_mean"] == pytest.approx(np.mean(returns))


def test_a_trading_episode_shows_the_account_and_training_is_as_without_a_callback():
    plain = small(MaskedDQNConfig).environment("MaskedTrading-v0", env_config=MARKET)
    plain.training(forecaster={"enabled": True}, iteration_steps=512)
    episodes = []
    with built(plain) as one, built(plain.callbacks(on_episode_end=keeping(episodes))) as two:
        results = [algorithm.train()["env_runners"] for algorithm in (one, two)]
        assert torch.equal(one.network.weights, two.network.weights)
        assert type(one.env_runner.collector.source) is Books  # the compiled loop alone
    assert results[0]["episode_return_mean"] == results[1]["episode_return_mean"]
    assert [len(episode) for episode in episodes] == [21] * 24
    _, first = TradingEnv(MARKET).reset(seed=0)
    for episode in episodes:
        infos = episode.get_infos()
        np.testing.assert_equal(infos[0], first)
        growth = math.log(infos[-1]["equity"] / infos[0]["equity"])
        assert episode.get_return() == pytest.approx(growth, abs=1e-6)
        assert all(infos[t]["action_mask"][a] for t, a in enumerate(episode.get_actions()))
    assert np.std([episode.get_return() for episode in episodes]) > 1e-3


class Counting(RLlibCallback):
    def on_environment_created(self, *, env, env_context, metrics_logger, **_):
        metrics_logger.log_value("envs", env.num_envs, reduce="sum")

    def on_episode_start(self, *, episode, **_):
        episode.custom_data["steps"] = 0

    def on_episode_step(self, *, episode, env, env_index, **_):
        assert env.envs[env_index].unwrapped.t == len(episode)  # the env is as the step left it
        episode.custom_data["steps"] += 1

    def on_episode_end(self, *, episode, metrics_logger, **_):
        metrics_logger.log_value("ended", 1, reduce="sum")
        metrics_logger.log_value(("own", "length"), episode.custom_data["steps"], reduce="mean")

    def on_sample_end(self, *, samples, metrics_logger, **_):
        metrics_logger.log_value("sampled", sum(map(len, samples)), reduce="sum")


def log_best(*, episode, metrics_logger, **_):
    metrics_logger.log_value("best", episode.get_return(), reduce="max")


@pytest.mark.parametrize(("kind", "runners"), [(MaskedA2CConfig, 0), (MaskedDQNConfig, 1)])
def test_what_callbacks_log_is_in_the_results_of_training_and_of_evaluation(kind, runners):
    config = small(kind, LoggedEnv).callbacks(Counting, on_episode_end=log_best)
    config.env_runners(num_env_runners=runners).evaluation(
        evaluation_interval=1, evaluation_duration=11, evaluation_num_env_runners=runners
    )
    with built(config) as algorithm:
        results = [algorithm.train(), algorithm.train()]
    assert [result["env_runners"].get("envs", 0) for result in results] == [8, 0]
    for result in results:
        assert result["env_runners"]["sampled"] == 256
        assert result["evaluation"]["env_runners"]["ended"] == 11
        for metrics in (result["env_runners"], result["evaluation"]["env_runners"]):
            assert metrics["ended"] == metrics["num_episodes"]
            assert metrics["own"]["length"] == pytest.approx(metrics["episode_len_mean"])
            assert metrics["best"] == metrics["episode_return_max"]


def test_the_algorithms_hooks_are_called_and_a_restore_gives_no_part_of_an_episode(tmp_path):
    calls, episodes = Counter(), []
    names = (
        "algorithm_init",
        "train_result",
        "evaluate_start",
        "evaluate_end",
        "checkpoint_loaded",
    )
    hooks = {
        f"on_{name}": lambda name=name, **_: calls.update([name])
        for name in (*names, "episode_created")
    }
    config = small(MaskedPPOConfig).environment("MaskedTrading-v0", env_config=MARKET)
    with built(config.callbacks(**hooks, on_episode_end=keeping(episodes))) as algorithm:
        algorithm.train()  # 32 steps of each env
        algorithm.evaluate()
        assert calls.pop("episode_created") == 16 + 10
        algorithm.restore(algorithm.save(str(tmp_path)))
        assert calls == Counter(names)
        episodes.clear()
        assert algorithm.train()["env_runners"]["num_episodes"] == 16
    assert [len(episode) for episode in episodes] == [21] * 8
