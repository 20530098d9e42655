"""`save_policy`: any masked algorithm, as a folder that `Policy.load` opens."""

import copy
import os
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner import Learner
from torch import Tensor

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.distribution import masked_parameters
from rllib_masked_trading.masking.flatten import unflatten
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.saving.modules import saved_network
from rllib_masked_trading.plugin.stock.module import MaskedModule
from rllib_masked_trading.plugin.stock.preparation import Preparation, preparation_of
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.policy.saved.store import save_copy

# The first that a config derives from counts. Any other is PPO.
NAMES = {
    APPOConfig: "appo",
    IMPALAConfig: "impala",
    BCConfig: "bc",
    MARWILConfig: "marwil",
    DQNConfig: "dqn",
}
TRIALS = 4  # observations on which the policy is held to the module


def save_policy(
    algorithm: Algorithm,
    folder: str | os.PathLike[str],
    module_id: str | None = None,
    *,
    agent_id: Hashable | None = None,
    overwrite: bool = False,
) -> None:
    """Write the greedy policy of a masked algorithm, with the state of its connectors.

    With several modules, `module_id` says which. If connectors treat that module's agents
    differently, as a filter with statistics for each does, `agent_id` says whose treatment.
    Raises `UserError` for what a policy cannot hold, and then writes nothing. Another policy in
    `folder` is replaced only with `overwrite`.
    """
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"save_policy takes a built Algorithm, not a {type(algorithm).__name__}")
    if getattr(algorithm, "learner_group", None) is None:
        raise UserError("this algorithm is not masked; build it from add_masking(config)")
    config, is_array = algorithm.config, isinstance(algorithm.config, ArrayConfig)
    module_id = _module_id(algorithm, module_id)
    if is_array and not config.has_own_module:
        policy = Policy(algorithm.manifest(), algorithm.network.tensors())
        save_copy(folder, policy.manifest, policy.tensors, overwrite)
        return
    module, catalog = _module(algorithm, module_id)
    if is_array:
        name, fit = config.algorithm_name, "rescaled"
        preparation = Preparation(module.inner_space, (), {})
    else:
        name = next((name for kind, name in NAMES.items() if isinstance(config, kind)), "ppo")
        fit = (
            "rescaled" if config.normalize_actions else "clipped" if config.clip_actions else "raw"
        )
        preparation = preparation_of(algorithm, module_id, agent_id, module.inner_space)
    network, tensors = saved_network(module, name, catalog)
    if spaces.flatdim(preparation.space) != network.observation_size:
        raise UserError(f"the module {module_id!r} does not read {preparation.space}")
    env = EnvSpec.of(preparation.space, module.layout, steps=preparation.steps, continuous=fit)
    policy = Policy(Manifest(network=network, env=env), tensors | preparation.tensors)
    _hold_to(module, policy)
    save_copy(folder, policy.manifest, policy.tensors, overwrite)


def _on_learner(algorithm: Algorithm, function: Any) -> Any:
    """The learner has the newest weights, and in offline training the only ones."""
    return next(iter(algorithm.learner_group.foreach_learner(function))).get()


def _module_id(algorithm: Algorithm, given: str | None) -> str:
    known = _on_learner(algorithm, lambda learner: sorted(learner.module.keys()))
    if given in known or (given is None and len(known) == 1):
        return known[0] if given is None else given
    problem = "has several modules" if given is None else f"has no module {given!r}"
    raise UserError(f"this algorithm {problem}; give one of {known} as module_id")


def _module(algorithm: Algorithm, module_id: str) -> tuple[MaskedModule, type | None]:
    """A copy of the learner's module on this CPU, and its catalog's class."""

    def blueprint(learner: Learner) -> tuple[type, dict[str, Any], dict[str, np.ndarray]]:
        module = learner.module[module_id].unwrapped()
        arguments = {
            "observation_space": module.observation_space,
            "action_space": module.action_space,
            "model_config": module.model_config,
            "catalog_class": type(module.catalog) if getattr(module, "catalog", None) else None,
        }
        return type(module), arguments, module.get_state()

    kind, arguments, state = _on_learner(algorithm, blueprint)
    if not issubclass(kind, MaskedModule):
        raise UserError(
            f"the module {module_id!r} is a {kind.__name__}, which is no masked network and cannot "
            "be saved in a policy; save one that add_masking trains"
        )
    with torch.random.fork_rng([]):  # saving must not change what a seeded run does next
        module = kind(**arguments)
    module.load_state_dict({name: torch.tensor(state[name]) for name in module.state_dict()})
    return module.eval(), arguments["catalog_class"]


@torch.no_grad()
def _hold_to(module: MaskedModule, policy: Policy) -> None:
    """Refuse a module that does more in its forward pass than a policy would."""
    layout, space, scorer = module.layout, copy.deepcopy(module.inner_space), policy.scorer
    space.seed(0)
    mask = torch.ones(1, layout.mask_size, dtype=torch.bool)
    for _ in range(TRIALS):
        row = np.array(spaces.flatten(space, space.sample()), np.float32).clip(-5, 5)[None]
        state = np.zeros((1, scorer.state_size), np.float32)
        values = torch.tensor(scorer.values(row, np.ones((1, layout.output_size), bool), state))
        seen = unflatten(space, torch.tensor(row))
        batch = {Columns.OBS: {OBSERVATIONS: seen, ACTION_MASK: layout.nested_mask(mask)}}
        if scorer.state_size:
            batch = tree.map_structure(lambda part: part[:, None], batch)
            first = module.get_initial_state()
            batch[Columns.STATE_IN] = tree.map_structure(lambda s: torch.as_tensor(s)[None], first)
        outputs = module.forward_inference(batch)
        if not _agree(module, outputs, values, mask):
            raise UserError(
                f"{type(module).__name__} cannot be saved in a policy: its forward_inference does "
                "more than mask raw_logits or raw_q_values, or depends on something that is "
                "neither in its state_dict nor in its model_config"
            )


def _agree(module: MaskedModule, outputs: dict[str, Any], values: Tensor, mask: Tensor) -> bool:
    slack = 1e-3 * (1 + values.abs().max().item())
    if Columns.ACTIONS in outputs:
        chosen = outputs[Columns.ACTIONS]
        return module.layout.is_flat and bool(values[0, chosen.item()] >= values.max() - slack)
    parameters = masked_parameters(module.layout, values, mask)
    return torch.allclose(outputs[Columns.ACTION_DIST_INPUTS].double(), parameters, 0, slack)
