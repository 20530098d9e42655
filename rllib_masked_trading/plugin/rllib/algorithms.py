"""Masked PPO, A2C and DQN as RLlib Algorithms over the array runner and learner."""

import math
import os
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from ray.tune import PlacementGroupFactory, Trainable
from ray.tune.result import TRAINING_ITERATION

from rllib_masked_trading.envs.info_numbers import Totals, logged_means, summed
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.dqn.resharding import dealt
from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
from rllib_masked_trading.learning.rollout.episode_returns import FINISHED, episode_metrics
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.distributed.driver_gpu import Reservation, driver_share
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import market_of, with_its_own_defaults
from rllib_masked_trading.plugin.rllib.learner import ArrayLearner
from rllib_masked_trading.plugin.rllib.learner_group import ArrayLearnerGroup
from rllib_masked_trading.plugin.rllib.overrides import refuse_bypassed_overrides
from rllib_masked_trading.plugin.rllib.preflight import complete
from rllib_masked_trading.plugin.rllib.runner import (
    ArrayEnvRunner,
    Components,
    Sample,
    SampleRequest,
)
from rllib_masked_trading.plugin.rllib.sampling import Sampler
from rllib_masked_trading.plugin.rllib.seeding import quick_seeding
from rllib_masked_trading.plugin.rllib.unused_settings import idle_hooks
from rllib_masked_trading.plugin.rllib.worker import Progress, Report
from rllib_masked_trading.plugin.rllib.worker_group import WorkerGroup
from rllib_masked_trading.plugin.saving.command import save_policy
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.policy.saved.store import Tensors

TRAINING_STATE = "array_training"


class ArrayAlgorithm(ray_private.NoLogFolder, Algorithm):
    config: ArrayConfig
    learner_group: ArrayLearnerGroup
    _gpu = Reservation(0)

    def __init__(
        self, config: ArrayConfig | dict[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        self._editable = True
        if isinstance(config, dict) and "class" in config:  # a checkpoint's, which nobody can edit
            self._editable, config = False, {"bfloat16": False} | with_its_own_defaults(config)
        super().__init__(config, *args, **kwargs)

    def setup(self, config: ArrayConfig) -> None:
        self._market, self._network_as_given = market_of(self.config), self.config.network
        self.config = self.config.copy(copy_frozen=False)
        defaults = CONFIGS[self.config.algorithm_name]()
        complete(self.config, defaults, self._market, self.env_creator, self._warn_of)
        if self._editable:
            refuse_bypassed_overrides(self.config)
        self.config.freeze()
        self._as_dict = self.config.to_dict()
        self._gpu = Reservation(driver_share(self.config))
        if self._gpu.index is not None and torch.cuda.is_available():
            torch.cuda.set_device(self._gpu.index)
        with ray_private.config_by_value(), quick_seeding():
            super().setup(self.config)
        self._warn_of(idle_hooks(self.callbacks))
        self._sampler = Sampler(self.env_runner_group, self._market, self.config)
        self._learner, self.steps = self.learner_group.local, 0
        self.step_limit = math.inf  # an iteration ends early on reaching it
        self._remote_node_steps = 0
        self._recent = np.empty(0, FINISHED)  # the episodes that metrics are smoothed over
        self._start_window()
        if self.config.remote_learners:
            shared = self._learner.trainer.shared_state()
            group = WorkerGroup(self.config, self.env_creator, self._market, shared)
            self.learner_group.remote = group

    def cleanup(self) -> None:
        super().cleanup()
        self._gpu.release()

    def _warn_of(self, names: list[str]) -> None:
        for name in names if self._editable else ():
            warnings.warn(f"{name} has no effect on this {type(self).__name__}", stacklevel=1)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        """For Tune. RLlib asks for no GPU on behalf of a driver that samples."""
        request = super().default_resource_request(config)
        config = cls.get_default_config().update_from_dict(config)
        driver, *others = request.bundles
        if not config.num_env_runners and config.num_gpus_per_env_runner:
            driver["GPU"] = max(driver.get("GPU", 0), config.num_gpus_per_env_runner)
        workers = [config.learner_bundle()] * config.workers
        return PlacementGroupFactory([driver, *others, *workers], request.strategy)

    def training_step(self) -> None:
        before = self.steps
        goal = min(before + self.config.iteration_steps, self.step_limit)
        if self.config.workers:
            self._leave_to_workers(goal)
        else:
            self._round(goal)
        while self.steps < goal:
            self._round(goal)
        self.network.load_acting_weights(self._learner.acting_weights())
        key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        self.metrics.log_value(key, self.steps - before, reduce="lifetime_sum")

    def _round(self, goal: float) -> None:
        weights = self._learner.acting_weights()
        samples = self._sampler.take(weights, self.steps)
        rollouts = [sample.rollout for sample in samples]
        steps = self.steps + sum(rollout.steps for rollout in rollouts)
        if steps >= goal and self.env_runner.hooks:  # once, or a mean would be one of means
            self.metrics.aggregate(self._sampler.logged(), key=ENV_RUNNER_RESULTS)
        if self.config.algorithm_name == "dqn":  # off-policy, so runners need not wait
            self._sampler.ask(weights, steps)
        if self.learner_group.remote:
            self._take_in(self.learner_group.advance(steps, rollouts))
        else:
            self._log(self._learner.learn(rollouts, steps))
        self.steps = steps
        for sample in samples:
            self._count(sample, sample.rollout.steps)

    def _leave_to_workers(self, goal: float) -> None:
        assert self.learner_group.remote
        reports = self.learner_group.advance(goal)
        self.steps = self.learner_group.remote.progress.steps
        self._take_in(reports)
        for report in reports:
            self._count(report, report.steps_of_its_own)
        if logged := [each for report in reports for each in report.logged]:
            self.metrics.aggregate(logged, key=ENV_RUNNER_RESULTS)

    def _take_in(self, reports: list[Report]) -> None:
        for report in reports:
            self._log(report.metrics)
            for message in report.warnings:
                warnings.warn(message, stacklevel=1)

    def _log(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._logged[name].append(value)

    def _count(self, sampled: Sample | Report, steps: int) -> None:
        self._episodes.append(sampled.episodes)
        self._numbers.append(sampled.numbers)
        self._nodes.add(sampled.node)
        self._remote_node_steps += steps * (sampled.node != self.env_runner.node)

    def step(self) -> dict[str, Any]:
        """RLlib's result, in which each metric is finite or absent."""
        result = super().step()
        sampling = result[ENV_RUNNER_RESULTS] | self._episode_metrics()
        sampling |= logged_means(summed(self._numbers))
        sampling |= {"runner_nodes": len(self._nodes), "remote_node_steps": self._remote_node_steps}
        if self.config.workers and (group := self.learner_group.remote):
            sampling["workers"] = len(group.members)
        result[NUM_ENV_STEPS_SAMPLED_LIFETIME] = self.steps
        result[ENV_RUNNER_RESULTS] = sampling | {NUM_ENV_STEPS_SAMPLED_LIFETIME: self.steps}
        learning = {name: float(np.mean(values)) for name, values in self._logged.items()}
        result[LEARNER_RESULTS] = {DEFAULT_MODULE_ID: learning}
        self._start_window()
        return _finite(result)

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """RLlib would copy the frozen config for each result, which takes a millisecond."""
        return Trainable.get_auto_filled_metrics(self, *args, **kwargs) | {"config": self._as_dict}

    def _episode_metrics(self) -> dict[str, float]:
        ended = np.concatenate(self._episodes)
        if window := self.config.metrics_num_episodes_for_smoothing:
            self._recent = np.concatenate([self._recent, ended])[-window:]
        return episode_metrics(self._recent if window else ended) | {"num_episodes": len(ended)}

    def _start_window(self) -> None:
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._episodes: list[np.ndarray] = []
        self._numbers: list[Totals] = []
        self._nodes: set[str] = set()

    @property
    def network(self) -> Network:
        """The driver's copy, with the weights to act on as of the last iteration."""
        return self.env_runner.network

    def network_spec(self) -> NetworkSpec:
        name, network = self.config.algorithm_name, self.network
        outputs = network.layout.output_size if network.layout else network.actions
        architecture = network.architecture.model_copy(update={"network": self._network_as_given})
        return NetworkSpec.of(name, network.observation_size, outputs, architecture)

    def manifest(self) -> Manifest:
        """That of a policy which acts on the env's observations and masks."""
        module = self.env_runner.module
        env = EnvSpec.of(module.inner_space, module.layout)
        return Manifest(network=self.network_spec(), env=env)

    def save_policy(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """`rllib_masked_trading.save_policy`, as a method."""
        save_policy(self, folder, overwrite=overwrite)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> RLModule:
        """The module with all the learner's weights, the critic's too."""
        self.env_runner.set_state(self.learner_group.get_state("learner/rl_module")["learner"])
        return super().get_module(module_id)

    def training_state(self, copy: bool = True) -> dict[str, Any]:
        """All that training needs to go on, as arrays and JSON values. See `Trainer.get_state`."""
        if group := self.learner_group.remote:
            states, samplers = group.get_state()
        else:
            states, samplers = [self._learner.trainer.get_state(copy)], {}
        return {
            "steps": self.steps,
            "iteration": self.iteration,
            "remote_node_steps": self._remote_node_steps,
            "learners": {str(rank): state for rank, state in enumerate(states)},
            "runner": {} if self._sampler.remote else self.env_runner.sampling_state(),
            **({"workers": samplers} if self.config.workers else {}),
        } | ({"recent_episodes": self._recent.view(np.uint8)} if len(self._recent) else {})

    def resume_training(self, state: dict[str, Any]) -> None:
        """The state may be that of any number of workers or learners."""
        parts = state["learners"]
        saved = [parts["0"] | parts[str(rank)] for rank in range(len(parts))]
        capacity = self.config.algorithm_settings().replay_capacity
        states = dealt(saved, self.config.learning_processes, capacity)
        self._sampler.drain()  # sampled with the weights that are being replaced
        if group := self.learner_group.remote:
            self._learner.trainer.set_shared_state(saved[0])
            progress = Progress(state["steps"], self._learner.trainer.shared_state())
            group.set_state(progress, states, state.get("workers", {}))
        else:
            self._learner.resume(states[0])
        self.network.load_acting_weights(self._learner.acting_weights())
        self.steps = state["steps"]
        super().set_state({TRAINING_ITERATION: state["iteration"]})
        self._remote_node_steps = state["remote_node_steps"]
        self._recent = np.array(state.get("recent_episodes", []), np.uint8).view(FINISHED)
        if state["runner"] and not (self._sampler.remote or self.config.workers):
            request = SampleRequest(self._learner.acting_weights(), self.steps, self._market)
            self.env_runner.resume_sampling(request, state["runner"])

    def share_memory(self, members: int) -> None:
        """Before training: say that this process holds so many algorithms like this one."""
        if isinstance(trainer := self._learner.trainer, DQNTrainer):
            trainer.replay.buffers = members

    def start_from(self, tensors: Tensors) -> None:
        """Before training: take a saved policy's weights. It has no critic, so that stays new."""
        self._learner.start_from(tensors)
        self.learner_group.publish()
        self.network.load_acting_weights(self._learner.acting_weights())

    def get_state(self, components: Components = None, **kwargs: Any) -> dict[str, Any]:
        state = super().get_state(components, **kwargs)
        return state if components else state | {TRAINING_STATE: self.training_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if TRAINING_STATE in state:
            self.resume_training(state[TRAINING_STATE])

    def restore_env_runners(self, env_runner_group: EnvRunnerGroup) -> list[int]:
        """A restarted runner needs no state: the weights come with each call."""
        restarted = set(env_runner_group.probe_unhealthy_env_runners())
        if env_runner_group is self.env_runner_group:
            restarted |= self._sampler.restarted
            self._sampler.restarted.clear()
        return sorted(restarted)


def _finite(result: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _finite(value) if isinstance(value, dict) else value
        for key, value in result.items()
        if not isinstance(value, float | np.floating) or math.isfinite(value)
    }


class _WithComponents(ArrayConfig):
    """The runner and the learners, which themselves read an `ArrayConfig`."""

    def __init__(self, algo_class: type) -> None:
        super().__init__(algo_class)
        self.env_runner_cls = ArrayEnvRunner

    def get_default_learner_class(self) -> type:
        return ArrayLearner

    def build_learner_group(self, *, rl_module_spec: Any = None, **_: Any) -> ArrayLearnerGroup:
        return ArrayLearnerGroup(config=self.copy(), module_spec=rl_module_spec)

    def validate(self) -> None:
        for name, base in (("env_runner_cls", ArrayEnvRunner), ("learner_class", ArrayLearner)):
            if not (isinstance(given := getattr(self, name), type) and issubclass(given, base)):
                raise UserError(f"{name} must derive from {base.__module__}.{base.__name__}")
        super().validate()


class MaskedPPO(ArrayAlgorithm):
    @classmethod
    def get_default_config(cls) -> "MaskedPPOConfig":
        return MaskedPPOConfig()


class MaskedA2C(ArrayAlgorithm):
    @classmethod
    def get_default_config(cls) -> "MaskedA2CConfig":
        return MaskedA2CConfig()


class MaskedDQN(ArrayAlgorithm):
    @classmethod
    def get_default_config(cls) -> "MaskedDQNConfig":
        return MaskedDQNConfig()


class MaskedPPOConfig(_WithComponents):
    """PPO on arrays, for the trading env or any Gymnasium env or vector env with masks."""

    algorithm_name = "ppo"

    def __init__(self, algo_class: type = MaskedPPO) -> None:
        super().__init__(algo_class)


class MaskedA2CConfig(_WithComponents):
    """A2C: one plain policy-gradient step on each sample."""

    algorithm_name = "a2c"

    def __init__(self, algo_class: type = MaskedA2C) -> None:
        super().__init__(algo_class)


class MaskedDQNConfig(_WithComponents):
    """DQN, with each component of Rainbow as an option."""

    algorithm_name = "dqn"

    def __init__(self, algo_class: type = MaskedDQN) -> None:
        super().__init__(algo_class)


CONFIGS = {c.algorithm_name: c for c in (MaskedPPOConfig, MaskedA2CConfig, MaskedDQNConfig)}
