"""An RLlib EnvRunner that returns arrays instead of episodes."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from gymnasium import Space
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_masked_trading.envs.compiled_env.env import definition_of
from rllib_masked_trading.envs.gym_source import GymSource
from rllib_masked_trading.envs.info_numbers import Totals
from rllib_masked_trading.envs.source import Source
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.rollout.episode_returns import (
    FINISHED,
    EpisodeTally,
    episode_metrics,
    episode_quota,
)
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.plugin.failure import guarded
from rllib_masked_trading.plugin.rllib.adapter import build_module, set_exploring
from rllib_masked_trading.plugin.rllib.callbacks import EpisodeRecorder, runner_hooks
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import EnvCreator, env_context, market_of, vector_env
from rllib_masked_trading.plugin.rllib.seeding import quick_seeding
from rllib_masked_trading.plugin.rllib.sources import (
    WatchedBooks,
    compiled_source,
    market_source,
    pick_device,
)

TRAINING_STREAM, EVALUATION_STREAM = 0, 2  # learners' seeds use 1
Components = str | Collection[str] | None


class SampleRequest(NamedTuple):
    """Everything that a sample depends on travels with the call, so it is never stale."""

    weights: dict[str, Any]
    steps: int
    market: "Market | ray.ObjectRef | None"


class Sample(NamedTuple):
    rollout: Rollout
    episodes: np.ndarray  # FINISHED records
    node: str
    numbers: Totals


class ArrayEnvRunner(EnvRunner, Checkpointable):
    """Makes its envs on first use, so that a runner that never samples needs no GPU or data."""

    num_env_steps_sampled_lifetime: int

    def __init__(self, *, config: ArrayConfig, env_creator: EnvCreator, **kwargs: Any) -> None:
        with quick_seeding():
            super().__init__(config=config, **kwargs)
        self._creator, self._settings = env_creator, config.algorithm_settings()
        if config.torch_threads:
            torch.set_num_threads(config.torch_threads)
        modules, self.network = build_module(config)
        self.module = modules[DEFAULT_MODULE_ID]
        self.collector: Collector | None = None
        self.market: Market | None = None
        self._tally = EpisodeTally(0)
        self.hooks = runner_hooks(config)
        self._recorder = EpisodeRecorder(self, self.hooks) if self.hooks else None
        self._evaluations = 0
        self.node = ray.get_runtime_context().get_node_id()

    def fill(self, request: SampleRequest) -> Sample:
        """Sample one rollout for training."""
        collector = self.start(request)
        collector.network.load_acting_weights(request.weights)
        set_exploring(collector.network, self.config.explore)
        beside_learner = self.config.workers or not (self.worker_index or self.config.num_learners)
        stays = beside_learner and self.config.num_gpus_per_learner
        chance = epsilon(self._settings, request.steps) if self.config.explore else None
        rollout, raw_reward = collector.collect(chance, as_arrays=not stays)
        if self.config.clip_rewards is True:
            torch.as_tensor(rollout.reward).sign_()
        elif bounds := self.config.reward_bounds():
            torch.as_tensor(rollout.reward).clamp_(*bounds)
        episodes = self._tally(rollout, raw_reward)
        if self._recorder:
            self._recorder.end_sample()
        numbers = collector.source.episode_numbers()
        return Sample(rollout, episodes, self.node, numbers)

    def start(self, request: SampleRequest) -> Collector:
        if not self.collector:
            shared = isinstance(request.market, ray.ObjectRef)
            self.market = ray.get(request.market) if shared else request.market
            # With the step count in its seed, a restarted runner does not repeat its past.
            count = self._env_count()
            self.collector = self._new_collector(
                count, TRAINING_STREAM, request.steps, self._recorder
            )
            self._tally = EpisodeTally(self.collector.envs)
        return self.collector

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        **kwargs: Any,
    ) -> list[Rollout]:
        """Rollouts from fresh envs, for evaluation: greedy unless told to `explore`."""
        with self.network.in_float32():
            return self._evaluate(num_timesteps, num_episodes, explore)

    def _evaluate(
        self, num_timesteps: int | None, num_episodes: int | None, explore: bool | None
    ) -> list[Rollout]:
        self.market = self.market or market_of(self.config)
        self._evaluations += 1
        envs = self._env_count()
        envs = min(envs, num_episodes or envs)
        recorder = EpisodeRecorder(self, self.hooks, num_episodes) if self.hooks else None
        collector = self._new_collector(envs, EVALUATION_STREAM, self._evaluations, recorder)
        chance = epsilon(self._settings, self.num_env_steps_sampled_lifetime)
        explores = self.config.explore if explore is None else explore
        set_exploring(collector.network, explores)
        quota = episode_quota(num_episodes or 0, collector.envs)
        tally, rollouts, episodes = EpisodeTally(collector.envs), [], []
        steps = 1 if num_timesteps is None and num_episodes is None else num_timesteps or 0
        while steps > 0 or quota.max() > 0:
            rollout, raw_reward = collector.collect(chance if explores else None, as_arrays=True)
            for episode in tally(rollout, raw_reward):
                if num_episodes is None or quota[episode["env"]] > 0:
                    episodes.append(episode)
                    quota[episode["env"]] -= 1
            rollouts.append(rollout)
            steps -= rollout.steps
        if recorder:
            recorder.end_sample()
        collector.source.close()
        for name, value in episode_metrics(np.array(episodes, FINISHED)).items():
            how = {"reduce": "sum"} if name == "num_episodes" else {"reduce": "mean", "window": 1}
            self.metrics.log_value(name, value, **how)
        return rollouts

    def _env_count(self) -> int:
        """Each name of a book counts as one of those asked for."""
        return -(-self.config.num_envs_per_env_runner // (self.market.names if self.market else 1))

    def _new_collector(
        self, count: int, stream: int, epoch: int, recorder: EpisodeRecorder | None
    ) -> Collector:
        config, index = self.config, self.worker_index or 0
        device = pick_device(config.num_gpus_per_env_runner, "run.gpus_per_runner")
        entropy = None if config.seed is None else [config.seed, stream, index, epoch]
        env_seed, action_seed = np.random.SeedSequence(entropy).spawn(2)
        source: Source
        if not self.market:
            first = self._creator(env_context(config, index))
            if not recorder and (definition := definition_of(first)):
                source = compiled_source(definition, count, env_seed, device)
            else:
                env = vector_env(first, config, self._creator, index, count)
                source = GymSource(env, env_seed, self._settings.name == "dqn", recorder)
                count = env.num_envs
        elif recorder:
            if device.type != "cpu":
                warnings.warn(
                    "callbacks are Python, so accounts step on the CPU and only the network runs "
                    "on the GPU",
                    stacklevel=1,
                )
            source = WatchedBooks(self.market, count, env_seed, recorder)
            env = source.env
        else:
            source = market_source(self.market, count, env_seed, device)
        if recorder:
            recorder.attach(env, env_context(config, index))
        scale = config.reward_scale or (self.market.reward_scale if self.market else 1)
        network, length = self.network.to(device), config.rollout_length(count)
        graphs = self._settings.cuda_graphs
        return Collector(source, network, count, length, action_seed, scale, index, graphs)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return guarded(func, self, *args, **kwargs)

    def sampling_state(self) -> dict[str, Any]:
        """Kept out of `get_state`, which RLlib copies from one runner to others."""
        if not self.collector:
            return {}
        return {"collector": self.collector.get_state(), "running": self._tally.running.copy()}

    def resume_sampling(self, request: SampleRequest, state: dict[str, Any]) -> None:
        collector = self.start(request)
        if len(state["running"]) == collector.envs:
            collector.set_state(state["collector"])
            if state["collector"]["source"]:
                self._tally.running[:] = state["running"]

    def get_spaces(self) -> dict[str, tuple[Space, Space]]:
        spaces = (self.config.observation_space, self.config.action_space)
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def get_metrics(self) -> dict[str, Any]:
        return self.metrics.reduce()

    def get_state(
        self, components: Components = None, *, not_components: Components = None, **_: Any
    ) -> dict[str, Any]:
        asked = {name.partition("/")[0] for name in force_list(components or COMPONENT_RL_MODULE)}
        if COMPONENT_RL_MODULE not in asked - {*force_list(not_components)}:
            return {}
        return {COMPONENT_RL_MODULE: self.module.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        steps = state.get(NUM_ENV_STEPS_SAMPLED_LIFETIME)
        self.num_env_steps_sampled_lifetime = steps or self.num_env_steps_sampled_lifetime
        if weights := state.get(COMPONENT_RL_MODULE):
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            weights = weights.get(DEFAULT_MODULE_ID, weights)
            # RLlib sends a runner only what acting needs, so a critic may be missing.
            tensors = {name: torch.tensor(array) for name, array in weights.items()}
            self.module.load_state_dict(tensors, strict=False)

    def set_weights(self, weights: dict[str, Any]) -> None:
        """`Algorithm.set_weights` calls this."""
        self.set_state({COMPONENT_RL_MODULE: weights})

    def get_ctor_args_and_kwargs(self) -> tuple[tuple, dict[str, Any]]:
        return (), {"config": self.config, "env_creator": self._creator}

    def get_checkpointable_components(self) -> list:
        return []

    def assert_healthy(self) -> None:
        assert self.module is not None

    def stop(self) -> None:
        if self.collector:
            self.collector.source.close()
