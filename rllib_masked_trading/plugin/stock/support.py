"""Which stock configs can honour a mask, and with which modules."""

import dataclasses

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.bc import MaskedBCModule
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.opponents import RandomLegalModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule

# The first that a config derives from counts. APPO derives from IMPALA, BC and IQL from MARWIL.
MODULES: dict[type, type | None] = {
    PPOConfig: MaskedPPOModule,
    DQNConfig: MaskedDQNModule,
    IMPALAConfig: MaskedPPOModule,
    BCConfig: MaskedBCModule,
    IQLConfig: None,
    MARWILConfig: MaskedPPOModule,
}


def masked_module_class(config: AlgorithmConfig) -> type:
    """The module that masks `config`'s algorithm. Raises `MaskError` if none can."""
    module_class = next((MODULES[kind] for kind in MODULES if isinstance(config, kind)), None)
    if module_class is None:
        raise MaskError(
            "add_masking takes a config of PPO, APPO, IMPALA, DQN, BC or MARWIL, not "
            f"{type(config).__name__}: no other stock algorithm is known to honour a mask in its "
            "loss, continuous actions have none, and this package's own configs are masked already."
        )
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise MaskError(
            "Masking needs RLlib's new API stack, and this config asks for the old API stack. "
            "Remove the call to api_stack()."
        )
    if config.is_offline and not isinstance(config, MARWILConfig):
        raise MaskError(
            f"Only BC and MARWIL learn from masked offline data, and this is a "
            f"{type(config).__name__}. Remove offline_data(input_=...)."
        )
    if config.is_multi_agent and (config.output or isinstance(config, MARWILConfig)):
        raise MaskError(
            "RLlib neither reads nor records multi-agent offline data. Use one agent's episodes."
        )
    return module_class


def use_masked_modules(config: AlgorithmConfig) -> None:
    """Put a masked module in the place of each of RLlib's own."""
    needed, default = masked_module_class(config), config.get_default_rl_module_spec().module_class
    replacements = {None: needed, default: needed, RandomRLModule: RandomLegalModule}

    def masked(spec: RLModuleSpec) -> RLModuleSpec:
        module_class = replacements.get(spec.module_class, spec.module_class)
        return dataclasses.replace(spec, module_class=module_class)

    given = ray_private.given(config).rl_module_spec or RLModuleSpec()
    if isinstance(given, MultiRLModuleSpec):
        specs = {name: masked(spec) for name, spec in _specs(config).items()}
        config.rl_module(
            rl_module_spec=dataclasses.replace(given, rl_module_specs=specs, module_specs=None)
        )
    else:
        config.rl_module(rl_module_spec=masked(given))


def require_masked_modules(config: AlgorithmConfig) -> None:
    """Raise `MaskError` unless `config` is supported and each module that it trains is masked.

    An opponent that is not trained may be any module, since its actions are checked one by one.
    """
    needed, default = masked_module_class(config), config.get_default_rl_module_spec().module_class
    for name, spec in _specs(config).items():
        given = spec.module_class or default
        opponent = config.is_multi_agent and not _is_trained(config, name)
        if issubclass(given, needed) or (opponent and given not in (default, RandomRLModule)):
            continue
        if issubclass(given, RandomLegalModule):
            raise MaskError(
                f"Policy {name!r} plays at random, so it cannot be trained. Name the others in "
                "multi_agent(policies_to_train=...)."
            )
        whose = (
            "The config's RLModule" if name == DEFAULT_MODULE_ID else f"The RLModule of {name!r}"
        )
        raise MaskError(
            f"{whose}, {given.__name__}, would ignore the action mask. Name "
            f"{needed.__name__} or a subclass in the RLModuleSpec, or name no class there and "
            "call add_masking after rl_module() and multi_agent()."
        )


def _specs(config: AlgorithmConfig) -> dict[str, RLModuleSpec]:
    """The spec of each module, as the user gave it."""
    given = ray_private.given(config).rl_module_spec or RLModuleSpec()
    if isinstance(given, MultiRLModuleSpec):
        return {name: RLModuleSpec() for name in config.policies} | given.rl_module_specs
    return dict.fromkeys(config.policies, given)


def _is_trained(config: AlgorithmConfig, name: str) -> bool:
    trained = config.policies_to_train
    return trained is None or (trained(name, None) if callable(trained) else name in trained)
