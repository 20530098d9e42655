"""The `Scorer` of a masked RLModule that is no plain perceptron. Building one imports RLlib."""

from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import unflatten
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.networks.settings import import_class, network_name
from rllib_masked_trading.networks.tower import blamed
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import Tensors

PREFIX = "module."  # before each key of its `state_dict`, among a policy's tensors
STATE_OUT, Q_VALUES = "state_out", "qf_preds"  # RLlib's names for these outputs


def load_module(manifest: Manifest, tensors: Tensors) -> Any:
    spec, env = manifest.network, manifest.env
    if not (spec.rl_module and env):
        raise UserError("policy.json is damaged: an RLModule needs its env's spaces")
    masked = {OBSERVATIONS: spec.rl_module.observation.build(), ACTION_MASK: env.mask.build()}
    kind, catalog = import_class(spec.name), spec.rl_module.catalog
    with blamed(network_name(spec.name), "cannot be built again"), torch.random.fork_rng([]):
        module = kind(
            observation_space=spaces.Dict(masked),
            action_space=env.action.build(),
            model_config=spec.options,
            catalog_class=import_class(catalog) if catalog else None,
        )
        own = {k.removeprefix(PREFIX): v for k, v in tensors.items() if k.startswith(PREFIX)}
        module.load_state_dict({name: torch.tensor(array) for name, array in own.items()})
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise UserError("the policy's weights are not finite")
    return module.eval()


class ModuleScorer:
    """Its state is the module's, flat and less the initial one, so that it starts at zeros."""

    def __init__(self, module: Any, is_q: bool, temperature: float) -> None:
        self._module, self._is_q, self.temperature = module, is_q, temperature
        self._initial = tree.map_structure(torch.as_tensor, module.get_initial_state())
        self._sizes = [part.numel() for part in tree.flatten(self._initial)]
        self.state_size = sum(self._sizes)

    @torch.inference_mode()
    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        values, module = np.empty(masks.shape), self._module
        for i in range(len(masks)):  # so that no row's last bit depends on its batch
            seen = unflatten(module.inner_space, torch.tensor(observations[i : i + 1]))
            if self._is_q:
                mask = torch.tensor(masks[i : i + 1])
                output = module.raw_q_values(seen, mask, target=False)[Q_VALUES]
                output = torch.where(mask | output.isfinite(), output, 0.0)  # illegal: maybe -inf
            elif self.state_size:
                output = self._step(tree.map_structure(lambda part: part[:, None], seen), state[i])
            else:
                output = module.raw_logits(seen, None)[0]
            values[i] = output.flatten().numpy()
        return values

    def _step(self, seen: Any, state: np.ndarray) -> torch.Tensor:
        """For a sequence of one step. Moves `state` on."""
        initial = tree.flatten(self._initial)
        pairs = zip(initial, torch.tensor(state).split(self._sizes), strict=True)
        before = [first[None] + change.view(1, *first.shape) for first, change in pairs]
        output, extras = self._module.raw_logits(seen, tree.unflatten_as(self._initial, before))
        after = zip(tree.flatten(extras[STATE_OUT]), initial, strict=True)
        state[:] = torch.cat([(now[0] - first).flatten() for now, first in after]).numpy()
        return output
