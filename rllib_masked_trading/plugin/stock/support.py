"""Which stock configs can honour a mask."""

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule


def masked_module_class(config: AlgorithmConfig) -> type:
    """The module that masks `config`'s algorithm. Raises `MaskError` if none can."""
    if not isinstance(config, PPOConfig | DQNConfig):
        raise MaskError(
            f"add_masking takes a PPOConfig or a DQNConfig, not {type(config).__name__}: "
            "no other stock algorithm is known to honour a mask in its loss, and this package's "
            "own configs are masked already."
        )
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise MaskError(
            "Masking needs RLlib's new API stack, and this config asks for the old API stack. "
            "Remove the call to api_stack()."
        )
    if config.is_multi_agent or not isinstance(
        ray_private.given(config).rl_module_spec, RLModuleSpec | None
    ):
        raise MaskError(
            "add_masking is for one agent, and this config is multi-agent. "
            "Remove multi_agent() and any MultiRLModuleSpec."
        )
    if config.is_offline or config.output:
        raise MaskError(
            "add_masking neither reads nor records offline data. Remove the call to offline_data()."
        )
    return MaskedPPOModule if isinstance(config, PPOConfig) else MaskedDQNModule


def require_masked_module(config: AlgorithmConfig) -> None:
    """Raise `MaskError` unless `config` is supported and builds a masked module."""
    needed, given = masked_module_class(config), config.rl_module_spec.module_class
    if not issubclass(given, needed):
        raise MaskError(
            f"The config's RLModule, {given.__name__}, would ignore the action mask. Name "
            f"{needed.__name__} or a subclass in the RLModuleSpec, or name no class there and "
            "call add_masking after rl_module()."
        )
