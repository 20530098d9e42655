"""RLlib's own env runner, with masks checked on their way in and refusals sent to the driver."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.failure import Failure
from rllib_masked_trading.plugin.stock.connectors import keep_mask_from_connectors
from rllib_masked_trading.plugin.stock.envs import CheckedEnv, CheckedVectorEnv, MaskFault
from rllib_masked_trading.plugin.stock.support import require_masked_module


class MaskedEnvRunner(ray_private.EnvCalls, SingleAgentEnvRunner):
    """The runner that `add_masking` installs. Subclass it for a runner of your own."""

    def __init__(self, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        self._refusal: Failure | None = None
        self._acts_at_random = False
        try:
            super().__init__(config=_final_config(config), **kwargs)
        except UserError as error:
            if not kwargs.get("worker_index"):
                raise
            self._refusal = Failure(error)
        else:
            self._rng = np.random.default_rng(self._runner_seed)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Serve a call from the driver."""

        def answer(runner: MaskedEnvRunner) -> Any:
            try:
                return func(runner, *args, **kwargs)
            except UserError as error:  # other errors stay with RLlib, which restarts the runner
                return Failure(error)

        return self._refusal or super().apply(answer)

    def make_env(self) -> None:
        env, env_config = self.config.env, self.config.env_config
        self.config.env, self.config.env_config = _with_checked_sub_envs(self.config)
        try:
            super().make_env()
        finally:
            self.config.env, self.config.env_config = env, env_config
        self.env: CheckedVectorEnv = CheckedVectorEnv(self.env)

    def sample(self, *, random_actions: bool = False, **kwargs: Any) -> list[SingleAgentEpisode]:
        self._acts_at_random = random_actions
        try:
            return super().sample(random_actions=random_actions, **kwargs)
        except MaskFault as fault:
            self._reset_before_next_sample()
            raise MaskError(str(fault)) from fault.__cause__

    def _first_env_seed(self, seed: int) -> int:
        # Env i of runner w gets seed + w + i in RLlib, so that runners repeat each other's envs.
        seed += (self.worker_index or 0) * (self.num_envs - 1)
        return seed

    def _amend_actions(self, actions: np.ndarray) -> None:
        if self._acts_at_random:  # RLlib drew these without the mask
            actions[...] = self.env.random_legal_actions(self._rng)


def _final_config(config: AlgorithmConfig) -> AlgorithmConfig:
    """Check and complete the config again, since it may have changed after `add_masking`."""
    require_masked_module(config)
    if not config.in_evaluation:
        require_masked_module(config.get_evaluation_config_object())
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


def _with_checked_sub_envs(
    config: AlgorithmConfig,
) -> tuple[str | Callable[..., gym.Env], dict[str, Any]]:
    """An `env` and `env_config` that make the same envs, each inside `CheckedEnv`."""
    env, env_config = config.env, config.env_config
    if gym.VectorizeMode(config.gym_env_vectorize_mode) is gym.VectorizeMode.VECTOR_ENTRY_POINT:
        return env, env_config
    if isinstance(env, str):
        env = ray_private.registered_env(env) or env
    if callable(env):
        return lambda context: CheckedEnv(env(context)), env_config
    # A Gymnasium id. Its passive checker would fail first on a missing mask, with an assertion.
    wrappers = [*env_config.get("wrappers", ()), CheckedEnv]
    return env, {**env_config, "wrappers": wrappers, "disable_env_checker": True}
