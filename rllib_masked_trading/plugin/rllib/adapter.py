"""From a config's RLModule to the network that samples and learns.

A user's `MaskedPPOModule` or `MaskedDQNModule` is wrapped in towers that call its own methods.
"""

from contextlib import nullcontext
from typing import Any

import torch
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_LOGITS, QF_PREDS
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import MultiRLModule
from torch import Tensor

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.masking.flatten import box_space, unflatten
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.networks.building import seeded
from rllib_masked_trading.networks.checks import try_out
from rllib_masked_trading.networks.network import Network, Towers
from rllib_masked_trading.networks.tower import Inputs, ModuleTower, blamed
from rllib_masked_trading.plugin.rllib.config import ArrayConfig, rainbow_keys
from rllib_masked_trading.plugin.rllib.modules import ArrayModule
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.module import MaskedModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule


class _Adapter(ModuleTower):
    module: Any

    def batch(self, inputs: Inputs) -> dict[str, Any]:
        observations = unflatten(self.module.inner_space, inputs.features.clone())
        mask = self.module.layout.nested_mask(inputs.mask)
        return {Columns.OBS: {OBSERVATIONS: observations, ACTION_MASK: mask}}


class PolicyTower(_Adapter):
    explores = True

    def call(self, inputs: Inputs) -> tuple[Tensor, None]:
        module = self.module
        acting = module.forward_exploration if self.explores else module.forward_inference
        forward = module.forward_train if torch.is_grad_enabled() else acting
        return forward(self.batch(inputs))[Columns.ACTION_DIST_INPUTS], None


class _Critic(_Adapter):
    """The policy's tower holds all the module's weights, and this one's gradient adds to that."""

    def call(self, inputs: Inputs) -> tuple[Tensor, None]:
        return self.module.compute_values(self.batch(inputs)).unsqueeze(1), None

    def trained(self) -> list[torch.nn.Parameter]:
        return []


class _QValues(_Adapter):
    def call(self, inputs: Inputs) -> tuple[Tensor, None]:
        observations = self.batch(inputs)[Columns.OBS][OBSERVATIONS]
        outputs = self.module.raw_q_values(observations, inputs.mask, target=False)
        if self.module.num_atoms > 1:
            return outputs[QF_LOGITS].flatten(1), None
        assert inputs.mask is not None
        return torch.where(inputs.mask, outputs[QF_PREDS], 0.0), None  # illegal ones may be -inf


def set_exploring(network: Network, explores: bool) -> None:
    """A user's policy module has one forward method for each case."""
    if isinstance(network.actor, PolicyTower):
        network.actor.explores = explores


def build_module(config: ArrayConfig) -> tuple[MultiRLModule, Network]:
    """The config's module and its network, with the same first weights in every process."""
    spaces = {DEFAULT_MODULE_ID: (config.observation_space, config.action_space)}
    spec = config.get_multi_rl_module_spec(
        spaces=spaces, single_agent_rl_module_spec=config.rl_module_spec
    )
    name = spec.rl_module_specs[DEFAULT_MODULE_ID].module_class.__name__
    with seeded(torch.Generator().manual_seed(config.seed or 0)):
        with blamed(name, "cannot be built") if config.has_own_module else nullcontext():
            modules = spec.build()
        network = _network_of(modules[DEFAULT_MODULE_ID], settings := config.algorithm_settings())
    gpus = config.num_gpus_per_learner or config.num_gpus_per_env_runner or config.gpus_per_worker
    if settings.bfloat16 and not gpus:  # the side that has a GPU would not round as the other does
        network.train_in_bfloat16()
    return modules, network


def _network_of(module: MaskedModule, settings: AlgorithmSettings) -> Network:
    """The network that computes with the module's own parameters."""
    if isinstance(module, ArrayModule):
        return module.network
    name, is_q = type(module).__name__, settings.name == "dqn"
    base = MaskedDQNModule if is_q else MaskedPPOModule
    if not isinstance(module, base):
        raise UserError(f"rl_module_spec: {name} must be a subclass of {base.__name__}")
    for problem, holds in {
        "has a state; for memory, set network to gru or lstm": module.is_stateful(),
        "cannot read the forecast; give a class as `network`": settings.forecaster.enabled,
        "has its own atoms, so moving_support cannot work": settings.moving_support,
        f"takes the place of network={settings.network}; drop one": settings.network != "mlp",
    }.items():
        if holds:
            raise UserError(f"rl_module_spec: {name} {problem}")
    for key, value in rainbow_keys(settings).items():
        if key != "dueling" and module.model_config[key] != value:  # the trainer reads these
            raise UserError(f"rl_module_spec: give {name}'s {key} to training(), not model_config")

    actor, critic = (_QValues(module), None) if is_q else (PolicyTower(module), _Critic(module))
    space, layout = box_space(module.inner_space), module.layout
    architecture = settings.architecture().model_copy(update={"network": name, "dueling": False})
    try_out(actor, space, layout.parameter_size * architecture.atoms, layout.mask_size)
    if critic:
        critic.name = f"{name}, as a critic,"
        try_out(critic, space, 1, layout.mask_size)
    return Network(space, layout, architecture, towers=Towers(actor, critic))
