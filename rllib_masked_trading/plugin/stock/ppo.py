"""The RLModule of masked PPO, APPO, IMPALA and MARWIL: a policy and a critic."""

import copy
from typing import Any

from ray.rllib.algorithms.ppo.default_ppo_rl_module import DefaultPPORLModule
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.models.base import ACTOR, CRITIC, ENCODER_OUT
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS, TargetNetworkAPI
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.stochastic import StochasticModule

TARGET = "_old_"  # before the name of each part of APPO's target network, as in RLlib


class MaskedPPOModule(StochasticModule, DefaultPPORLModule, TargetNetworkAPI):
    """RLlib's default PPO networks, with illegal logits set to -inf in every forward pass.

    For networks of your own, override `setup`, `raw_logits` and `raw_values`. They never see the
    mask, which this class applies around them, and around APPO's copy of them.

    `set_state` also takes the weights of a `MaskedBCModule`, as those of the policy.
    """

    def setup(self) -> None:
        self._build_catalog(PPOCatalog)
        DefaultPPORLModule.setup(self)

    def raw_logits(self, observations: Any, state: Any) -> tuple[Tensor, dict[str, Any]]:
        encoded = self.encoder(self._encoder_input(observations, state))
        extras = {}
        if Columns.STATE_OUT in encoded:
            extras[Columns.STATE_OUT] = encoded[Columns.STATE_OUT]
        if CRITIC in encoded[ENCODER_OUT]:
            extras[Columns.EMBEDDINGS] = encoded[ENCODER_OUT][CRITIC]
        return self.pi(encoded[ENCODER_OUT][ACTOR]), extras

    def raw_values(self, observations: Any, state: Any, embeddings: Tensor | None) -> Tensor:
        """Values `[...]`. `embeddings` are those that `raw_logits` gave for the same batch."""
        if embeddings is None and hasattr(self.encoder, "critic_encoder"):
            inputs = self._encoder_input(observations, state[CRITIC] if state else None)
            embeddings = self.encoder.critic_encoder(inputs)[ENCODER_OUT]
        elif embeddings is None:
            embeddings = self.encoder(self._encoder_input(observations, state))[ENCODER_OUT][CRITIC]
        return self.vf(embeddings).squeeze(-1)

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        observations, _ = self._split(batch)
        return self.raw_values(observations, batch.get(Columns.STATE_IN), embeddings)

    def make_target_networks(self) -> None:
        if loose := [name for name, _ in self.named_parameters(recurse=False)]:
            raise UserError(
                f"APPO cannot keep an old copy of {type(self).__name__}.{loose[0]}. "
                "Put the parameter in a torch.nn.Module."
            )
        for name, part in self._policy_parts().items():
            self.add_module(TARGET + name, make_target_network(part))

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(part, getattr(self, TARGET + name)) for name, part in self._policy_parts().items()]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        # A twin, and no swap in place: another thread reads the weights while the learner's runs.
        twin = copy.copy(self)
        twin.__dict__.update({name: getattr(self, TARGET + name) for name in self._policy_parts()})
        logits = twin._masked_outputs(batch)[Columns.ACTION_DIST_INPUTS]
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: logits}

    def get_non_inference_attributes(self) -> list[str]:
        targets = [name for name, _ in self.named_children() if name.startswith(TARGET)]
        return [*super().get_non_inference_attributes(), *targets]

    def set_state(self, state: dict[str, Any]) -> None:
        # RLlib would skip a clone's weights without a word, since their names differ.
        cloned = {name.partition(".")[0] for name in state} == {*ray_private.BC_PARTS}
        super().set_state(self._from_clone(state) if cloned else state)
        if cloned and hasattr(self, TARGET + "pi"):
            for part, target in self.get_target_network_pairs():
                target.load_state_dict(part.state_dict())

    def _policy_parts(self) -> dict[str, nn.Module]:
        parts = self.named_children()
        return {name: part for name, part in parts if name != "vf" and not name.startswith(TARGET)}

    def _from_clone(self, state: dict[str, Any]) -> dict[str, Any]:
        shared = not hasattr(getattr(self, "encoder", None), "actor_encoder")
        homes = ("encoder.encoder." if shared else "encoder.actor_encoder.", "pi.")
        home_of = dict(zip(ray_private.BC_PARTS, homes, strict=True))
        named = ((name.partition("."), weights) for name, weights in state.items())
        renamed = {home_of[part] + rest: weights for (part, _, rest), weights in named}
        given = {name: tuple(weights.shape) for name, weights in renamed.items()}
        own = {n: tuple(w.shape) for n, w in self.state_dict().items() if n.startswith(homes)}
        if given != own:
            raise UserError(
                f"The clone's weights have the shapes {[*given.values()]}, and this policy's have "
                f"{[*own.values()]}. Give both algorithms the same spaces and model_config."
            )
        return renamed
