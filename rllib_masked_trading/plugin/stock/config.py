"""`add_masking`: the one call that masks a stock config."""

import dataclasses
from typing import TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.connectors import keep_mask_from_connectors
from rllib_masked_trading.plugin.stock.runner import MaskedEnvRunner
from rllib_masked_trading.plugin.stock.support import masked_module_class, require_masked_module

Config = TypeVar("Config", bound=AlgorithmConfig)


def add_masking(config: Config) -> Config:
    """Make a stock `PPOConfig` or `DQNConfig` honour its env's action mask, and return it.

    The env's observation must be `{"observations": ..., "action_mask": ...}`; `MaskedEnv` adapts
    other envs. Like RLlib's own setters this changes `config` in place, and can come anywhere in
    a chain. It sets only plain settings, so it survives `to_dict()`, Tune and checkpoints.

    Raises `MaskError` for a config that cannot honour a mask. A fault in the env's spaces is
    raised when the algorithm is built, and one in a mask by the call that meets it.
    """
    module_class = masked_module_class(config)
    runner_class = config.env_runner_cls
    if runner_class in (None, SingleAgentEnvRunner):
        runner_class = MaskedEnvRunner
    if not issubclass(runner_class, MaskedEnvRunner):
        raise MaskError(
            f"The config's env runner, {runner_class.__name__}, would not check masks. Derive it "
            f"from {MaskedEnvRunner.__module__}.MaskedEnvRunner, or leave env_runner_cls unset."
        )
    spec = ray_private.given(config).rl_module_spec or RLModuleSpec()
    if spec.module_class in (None, config.get_default_rl_module_spec().module_class):
        config.rl_module(rl_module_spec=dataclasses.replace(spec, module_class=module_class))
    require_masked_module(config)
    config.env_runners(env_runner_cls=runner_class)
    keep_mask_from_connectors(config)
    return config
