"""A masked RLModule, as the network of a saved policy."""

import json
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.models.torch.primitives import TorchMLP
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.settings import import_class, network_name
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.bc import MaskedBCModule
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.module import MaskedModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule
from rllib_masked_trading.policy.saved.manifest import NetworkSpec
from rllib_masked_trading.policy.saved.spaces import ModuleSpec, SpaceSpec
from rllib_masked_trading.policy.saved.store import Tensors
from rllib_masked_trading.policy.scorers.module_scorer import PREFIX

ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}
Layer = tuple[Tensor, Tensor]  # weight and bias


def saved_network(
    module: MaskedModule, algorithm: str, catalog: type | None
) -> tuple[NetworkSpec, Tensors]:
    """As a perceptron if it is one, since that acts without torch or Ray."""
    size, outputs = spaces.flatdim(module.inner_space), module.layout.output_size
    values = {"algorithm": algorithm, "observation_size": size, "actions": outputs}
    own_catalog = catalog and not catalog.__module__.startswith("ray.")
    if not own_catalog and (perceptron := _as_perceptron(module)):
        return NetworkSpec.parse(values | perceptron[0]), perceptron[1]
    spec = ModuleSpec(
        observation=SpaceSpec.of(module.inner_space),
        catalog=_import_path(catalog) if catalog and own_catalog else None,
    )
    values |= {"name": _import_path(type(module)), "options": _options(module)}
    tensors = {PREFIX + name: _array(tensor) for name, tensor in module.state_dict().items()}
    return NetworkSpec.parse(values | {"activation": "relu", "rl_module": spec}), tensors


def _as_perceptron(module: Any) -> tuple[dict[str, Any], Tensors] | None:
    is_q, atoms = type(module) is MaskedDQNModule, getattr(module, "num_atoms", 1)
    if is_q:  # with atoms, RLlib's value stream cancels in the softmax
        encoder, heads = module.encoder, [module.af]
        heads += [module.vf] if module.uses_dueling and atoms == 1 else []
    elif type(module) is MaskedPPOModule:
        encoder, heads = getattr(module.encoder, "actor_encoder", module.encoder), [module.pi]
    elif type(module) is MaskedBCModule:
        encoder, *heads = (getattr(module, name) for name in ray_private.BC_PARTS)
    else:
        return None
    paths = [_leaves(encoder) + _leaves(head) for head in heads]
    activations = {ACTIVATIONS.get(type(layer)) for path in paths for layer in path[1::2]}
    linear = (layer for path in paths for layer in path[::2])
    if (
        not all(isinstance(layer, nn.Linear) and layer.bias is not None for layer in linear)
        or not all(isinstance(getattr(head, "net", None), TorchMLP) for head in heads)
        or {len(path) for path in paths} != {len(paths[0]) | 1}
        or len(activations) > 1
        or None in activations
    ):
        return None
    tensors = {"support": np.linspace(module.v_min, module.v_max, atoms)} if atoms > 1 else {}
    for i, (weight, bias) in enumerate(_side_by_side([path[::2] for path in paths])):
        tensors |= {f"policy.{i}.weight": _array(weight), f"policy.{i}.bias": _array(bias)}
    activation = activations.pop() if activations else "relu"
    return {"activation": activation, "dueling": len(heads) > 1}, tensors


def _leaves(part: nn.Module) -> list[Any]:
    return [layer for layer in part.modules() if not any(True for _ in layer.children())]


def _side_by_side(paths: list[list[nn.Linear]]) -> list[Layer]:
    """One perceptron whose output is those of all paths, which share their first layers."""
    layers, shared_input = [], True
    for each in zip(*paths, strict=True):
        distinct = list(dict.fromkeys(each))
        weights = [layer.weight for layer in distinct]
        weight = torch.cat(weights) if shared_input else torch.block_diag(*weights)
        layers.append((weight, torch.cat([layer.bias for layer in distinct])))
        shared_input = len(distinct) == 1
    return layers


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def _import_path(kind: type) -> str:
    try:
        import_class(network_name(kind))
    except UserError:
        raise UserError(
            f"the class {kind.__qualname__} cannot be saved in a policy, which would import it by "
            "name; define it at the top level of a module"
        ) from None
    return network_name(kind)


def _options(module: MaskedModule) -> dict[str, Any]:
    options = {}
    for key, value in module.model_config.items():
        try:
            options[key] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            if "initializer" not in key:  # the saved weights replace what that makes
                raise UserError(
                    f"model_config's {key} cannot be saved in a policy, since JSON cannot hold "
                    f"{value!r:.80}; give it as a number, a name or a list of those"
                ) from None
    return options
