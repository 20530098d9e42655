"""Refusing the methods that a user overrides and that the array algorithms would never call."""

import re

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.tower import Inputs, blamed
from rllib_masked_trading.plugin.rllib.adapter import PolicyTower, build_module
from rllib_masked_trading.plugin.rllib.config import ArrayConfig

_LIBRARIES = (__name__.partition(".")[0], "ray", "torch")
# For each kind of class: the methods that are passed by, and what takes effect in their place.
_LEARNER = "loss|gradient|optimizer|update", "override learn"
_RUNNER = "^(sample|make_env|make_module)$", "override fill"
_BUILT_IN_MODULE = (
    "^(_forward|forward_|raw_|compute_)|action_dist",
    "derive it from MaskedPPOModule or MaskedDQNModule",
)
_Q_MODULE = "^(_forward|forward_|compute_)", "override raw_q_values"
_POLICY_MODULE = "action_dist", "change the logits in a forward method"


def refuse_bypassed_overrides(config: ArrayConfig) -> None:
    own_module = _Q_MODULE if config.algorithm_name == "dqn" else _POLICY_MODULE
    module_class = config.rl_module_spec.module_class
    for kind, (pattern, instead) in (
        (config.learner_class, _LEARNER),
        (config.env_runner_cls, _RUNNER),
        (module_class, own_module if config.has_own_module else _BUILT_IN_MODULE),
    ):
        if names := sorted(name for name in _overridden(kind) if re.search(pattern, name)):
            raise UserError(
                f"{kind.__name__} overrides {', '.join(names)}, which {type(config).__name__} "
                f"does not call in training; {instead}, or use add_masking on a stock config"
            )
    if config.has_own_module and any("forward" in name for name in _overridden(module_class)):
        _refuse_own_actions(config)


def _overridden(kind: type) -> set[str]:
    """The members that a user's classes define in the place of ours or of a library's."""
    users: set[str] = set()
    inherited: set[str] = set()
    for base in kind.__mro__:
        (inherited if base.__module__.partition(".")[0] in _LIBRARIES else users).update(vars(base))
    return users & inherited


@torch.no_grad()
def _refuse_own_actions(config: ArrayConfig) -> None:
    """The runner draws from the logits, whatever else a forward method returns."""
    modules, network = build_module(config)
    if not isinstance(network.actor, PolicyTower):
        return
    module = modules[DEFAULT_MODULE_ID].eval()
    mask = torch.ones(1, module.layout.mask_size, dtype=torch.bool)
    inputs = Inputs(torch.zeros(1, network.observation_size), mask)
    for method in ("forward_exploration", "forward_inference"):
        with blamed(type(module).__name__, f"fails in {method}"):
            outputs = getattr(module, method)(network.actor.batch(inputs))
        if unread := outputs.keys() & {Columns.ACTIONS, Columns.ACTION_LOGP}:
            raise UserError(
                f"{type(module).__name__}.{method} returns {min(unread)}, but "
                f"{type(config).__name__} picks actions from {Columns.ACTION_DIST_INPUTS}; return "
                "those alone, or use add_masking on a stock config"
            )
