"""RLlib's own env runners, with masks checked on their way in and refusals sent to the driver."""

import weakref
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.failure import Failure
from rllib_masked_trading.plugin.stock.connectors import (
    InnerPipeline,
    drivers_pipeline,
    keep_mask_from_connectors,
)
from rllib_masked_trading.plugin.stock.dqn_learner import require_working_dqn
from rllib_masked_trading.plugin.stock.envs import (
    CheckedEnv,
    CheckedMultiAgentEnv,
    CheckedVectorEnv,
    MaskFault,
)
from rllib_masked_trading.plugin.stock.support import require_masked_modules

CONNECTORS = [COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR]
# By their Algorithm's log folder, which is all that ties two runners of one Algorithm together.
_local_runners: weakref.WeakValueDictionary[str, "_Masking"] = weakref.WeakValueDictionary()


class _Masking(ray_private.EnvCalls):
    """What the runners share.

    A config may get its agents or its output after `add_masking`, and so need another runner than
    the one that it names. That one is then made in its place, or behind it in a remote actor.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("config")  # Ray makes an actor without arguments
        if config and config.env_runner_cls is cls and runner_class(config) is not cls:
            return runner_class(config)(**kwargs)
        return super().__new__(cls)

    def __init__(self, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        self._refusal: Failure | None = None
        self._stand_in: _Masking | None = None
        self._acts_at_random = False
        self._drivers_pipeline: list[InnerPipeline] = []
        try:
            if not isinstance(self, needed := runner_class(config)):
                self._stand_in = needed(config=config, **kwargs)
                return
            super().__init__(config=_final_config(config), **kwargs)
        except UserError as error:
            if not kwargs.get("worker_index"):
                raise
            self._refusal = Failure(error)
        else:
            self._rng = np.random.default_rng(self._runner_seed)
            self._training_runner = self._pair_up(kwargs.get("log_dir"))

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Serve a call from the driver."""
        if self._stand_in:
            return self._stand_in.apply(func, *args, **kwargs)

        def answer(runner: _Masking) -> Any:
            try:
                return func(runner, *args, **kwargs)
            except UserError as error:  # other errors stay with RLlib, which restarts the runner
                return Failure(error)

        return self._refusal or super().apply(answer)

    def make_env(self) -> None:
        checked = self._env_settings()
        given = {name: getattr(self.config, name) for name in checked}
        self.config.__dict__.update(checked)
        try:
            super().make_env()
        finally:
            self.config.__dict__.update(given)

    def sample(self, *, random_actions: bool = False, **kwargs: Any) -> list[Any]:
        self._acts_at_random = random_actions  # RLlib draws those without the mask
        if self._training_runner:
            self.set_state(self._training_runner.get_state(components=CONNECTORS))
        for pipeline in self._drivers_pipeline:
            state = {InnerPipeline.__name__: pipeline.get_state()}
            self.set_state({COMPONENT_ENV_TO_MODULE_CONNECTOR: state})
        try:
            return super().sample(random_actions=random_actions, **kwargs)
        except MaskFault as fault:
            self._reset_before_next_sample()
            raise MaskError(str(fault)) from fault.__cause__

    def _pair_up(self, folder: str | None) -> "_Masking | None":
        """Whose connectors' state a local evaluation runner takes. RLlib gives it none."""
        config = self.config
        if self.worker_index or not folder:
            return None
        if not config.in_evaluation:
            _local_runners[folder] = self
            return None
        if config.num_env_runners or not config.broadcast_env_runner_states:
            return None
        has_connectors = ray_private.given(config).env_to_module_connector
        if folder not in _local_runners and config.is_online and has_connectors:
            self._drivers_pipeline = drivers_pipeline()
        return _local_runners.get(folder)

    def _env_settings(self) -> dict[str, Any]:
        """The settings with which RLlib makes the config's envs, each inside a check."""
        raise NotImplementedError

    def _first_env_seed(self, seed: int) -> int:
        # Env i of runner w gets seed + w + i in RLlib, so that runners repeat each other's envs.
        return seed + (self.worker_index or 0) * (self.num_envs - 1)


class _OneAgent(_Masking):
    def make_env(self) -> None:
        super().make_env()
        self.env: CheckedVectorEnv = CheckedVectorEnv(self.env)

    def _env_settings(self) -> dict[str, Any]:
        env, env_config = _env_maker(self.config), self.config.env_config
        mode = gym.VectorizeMode(self.config.gym_env_vectorize_mode)
        if mode is gym.VectorizeMode.VECTOR_ENTRY_POINT:
            return {}
        if callable(env):
            return {"env": lambda context: CheckedEnv(env(context))}
        # A Gymnasium id. Its passive checker would fail first on a missing mask, with an assertion.
        wrappers = [*env_config.get("wrappers", ()), CheckedEnv]
        return {"env_config": {**env_config, "wrappers": wrappers, "disable_env_checker": True}}

    def _amend_actions(self, actions: Any) -> None:
        if self._acts_at_random:
            legal = self.env.random_legal_actions(self._rng)
            tree.map_structure(np.copyto, actions, legal, check_types=False)


class MaskedEnvRunner(_OneAgent, SingleAgentEnvRunner):
    """The runner that `add_masking` installs. Subclass it for a runner of your own."""


class MaskedRecordingEnvRunner(_OneAgent, OfflineSingleAgentEnvRunner):
    """The same, for a config with `offline_data(output=...)`."""


class MaskedMultiAgentEnvRunner(_Masking, MultiAgentEnvRunner):
    """The same, for a config with `multi_agent()`."""

    def _env_settings(self) -> dict[str, Any]:
        env = _env_maker(self.config)

        def make(context: dict[str, Any]) -> CheckedMultiAgentEnv:
            if callable(env):
                return CheckedMultiAgentEnv(env(context))
            return CheckedMultiAgentEnv(gym.make(env, **{**context, "disable_env_checker": True}))

        # RLlib's check of a multi-agent env would play an action that it drew without the mask.
        return {"env": make, "disable_env_checking": True} if env else {}

    def _amend_actions(self, actions: list[dict[Any, Any]]) -> None:
        if self._acts_at_random:
            for env, by_agent in zip(self.env.envs, actions, strict=True):
                legal = env.unwrapped.masked.random_actions(self._rng)
                by_agent.update({agent: legal[agent] for agent in by_agent})


RUNNERS = {
    SingleAgentEnvRunner: MaskedEnvRunner,
    OfflineSingleAgentEnvRunner: MaskedRecordingEnvRunner,
    MultiAgentEnvRunner: MaskedMultiAgentEnvRunner,
}


def runner_class(config: AlgorithmConfig) -> type:
    """The masked runner for `config`: the user's own, if that is one."""
    one_agent = MaskedRecordingEnvRunner if config.output else MaskedEnvRunner
    needed = MaskedMultiAgentEnvRunner if config.is_multi_agent else one_agent
    given = config.env_runner_cls
    if given in (None, *RUNNERS, *RUNNERS.values()):
        return needed
    if not issubclass(given, needed):
        raise MaskError(
            f"The config's env runner, {given.__name__}, would not check masks. Derive it "
            f"from {__name__}.{needed.__name__}, or leave env_runner_cls unset."
        )
    return given


def _final_config(config: AlgorithmConfig) -> AlgorithmConfig:
    """Check and complete the config again, since it may have changed after `add_masking`."""
    require_masked_modules(config)
    if isinstance(config, DQNConfig):
        require_working_dqn(config)
    if not config.in_evaluation:
        require_masked_modules(config.get_evaluation_config_object())
    final = config.copy(copy_frozen=False)
    keep_mask_from_connectors(final)
    before, after = (ray_private.given(each).env_to_module_connector for each in (config, final))
    wrapped_only_now = type(after) is not type(before)
    if wrapped_only_now and not config.create_local_env_runner:
        raise MaskError(
            "With create_local_env_runner=False the driver builds connectors of its own, which "
            "would see the action mask. Call add_masking after env_runners()."
        )
    return final


def _env_maker(config: AlgorithmConfig) -> Any:
    """A function of the env's config, or else a Gymnasium id."""
    env = config.env
    return (ray_private.registered_env(env) or env) if isinstance(env, str) else env
