"""The RLModule of masked PPO."""

from typing import Any

import gymnasium as gym
import torch
from ray.rllib.algorithms.ppo.default_ppo_rl_module import DefaultPPORLModule
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ACTOR, CRITIC, ENCODER_OUT
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from torch import Tensor

from rllib_masked_trading.masking.categorical import mask_logits
from rllib_masked_trading.plugin.stock.distributions import (
    MaskedCategorical,
    MaskedMultiCategorical,
)
from rllib_masked_trading.plugin.stock.module import MaskedModule


class MaskedPPOModule(MaskedModule, DefaultPPORLModule):
    """RLlib's default PPO networks, with illegal logits set to -inf in every forward pass.

    For networks of your own, override `setup`, `raw_logits` and `raw_values`. They never see the
    mask, which this class applies around them.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.action_dist_cls = (
            MaskedCategorical
            if isinstance(self.action_space, gym.spaces.Discrete)
            else MaskedMultiCategorical.get_partial_dist_cls(input_lens=self.branches)
        )

    def setup(self) -> None:
        self._build_catalog(PPOCatalog)
        DefaultPPORLModule.setup(self)

    def raw_logits(self, observations: Any, state: Any) -> tuple[Tensor, dict[str, Any]]:
        """Unmasked logits `[..., A]`, and any further outputs: the next state, embeddings."""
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

    def _complete(self, model_config: dict[str, Any]) -> dict[str, Any]:
        # The catalog has this default too, but RLlib's connectors look for it on the module.
        return {"max_seq_len": DefaultModelConfig.max_seq_len} | model_config

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._masked_outputs(batch)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._masked_outputs(batch)
        outputs.pop(Columns.EMBEDDINGS, None)  # the runner would store them with every step
        return outputs

    def _masked_outputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        observations, mask = self._split(batch)
        logits, extras = self.raw_logits(observations, batch.get(Columns.STATE_IN))
        branches = zip(logits.split(self.branches, -1), mask.split(self.branches, -1), strict=True)
        masked = torch.cat([mask_logits(*branch) for branch in branches], -1)
        return {**extras, Columns.ACTION_DIST_INPUTS: masked}
