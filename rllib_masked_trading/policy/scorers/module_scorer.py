"""The `Scorer` of a masked RLModule that is no plain perceptron. Building one imports RLlib."""

from typing import Any

import torch
import tree
from gymnasium import spaces
from torch import Tensor

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import box_space, unflatten
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.networks.settings import import_class, network_name
from rllib_masked_trading.networks.tower import blamed
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.store import Tensors
from rllib_masked_trading.policy.scorers.torch_scorer import TorchScorer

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


class ModuleScorer(TorchScorer):
    """Its state is the module's, flat and less the initial one, so that it starts at zeros."""

    def __init__(self, module: Any, spec: NetworkSpec, temperature: float) -> None:
        weights = sum(weight.numel() for weight in module.parameters())
        super().__init__(box_space(module.inner_space), spec.actions, weights, temperature)
        self._module, self._is_q = module, spec.algorithm == "dqn"
        self._initial = tree.map_structure(torch.as_tensor, module.get_initial_state())
        self._sizes = [part.numel() for part in tree.flatten(self._initial)]
        self.state_size = sum(self._sizes)

    def _forward(self, observations: Tensor, masks: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        module, seen = self._module, unflatten(self._module.inner_space, observations)
        if self._is_q:
            output = module.raw_q_values(seen, masks, target=False)[Q_VALUES]
            return torch.where(masks | output.isfinite(), output, 0.0), state  # illegal: maybe -inf
        if not self.state_size:
            return module.raw_logits(seen, None)[0], state
        initial = tree.flatten(self._initial)
        pairs = zip(initial, state.split(self._sizes, 1), strict=True)
        before = [first + change.reshape(len(state), *first.shape) for first, change in pairs]
        sequences = tree.map_structure(lambda part: part[:, None], seen)  # of one step each
        output, extras = module.raw_logits(sequences, tree.unflatten_as(self._initial, before))
        after = zip(tree.flatten(extras[STATE_OUT]), initial, strict=True)
        changes = [(now - first).reshape(len(state), -1) for now, first in after]
        return output[:, 0], torch.cat(changes, 1)
