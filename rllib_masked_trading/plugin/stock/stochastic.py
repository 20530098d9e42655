"""What the modules of all algorithms but DQN share: a masked distribution over actions."""

from typing import Any

import gymnasium as gym
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from torch import Tensor

from rllib_masked_trading.masking.categorical import mask_logits
from rllib_masked_trading.masking.distribution import masked_parameters
from rllib_masked_trading.plugin.stock.distributions import distribution_class
from rllib_masked_trading.plugin.stock.module import MaskedModule


class StochasticModule(MaskedModule):
    """Sets the logits of illegal actions to -inf in every forward pass."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.action_dist_cls = distribution_class(self.layout)

    def raw_logits(self, observations: Any, state: Any) -> tuple[Tensor, dict[str, Any]]:
        """Unmasked `[..., layout.output_size]`, and further outputs: the next state, embeddings."""
        raise NotImplementedError

    def _logits(self, observations: Any, mask: Tensor, state: Any) -> tuple[Tensor, dict[str, Any]]:
        """For a built-in network that reads the mask."""
        return self.raw_logits(observations, state)

    def _complete(self, model_config: dict[str, Any]) -> dict[str, Any]:
        # The catalog has this default too, but RLlib's connectors look for it on the module.
        return {"max_seq_len": DefaultModelConfig.max_seq_len} | model_config

    def _catalog_actions(self) -> gym.Space:
        # A catalog sizes the head by the space, and knows neither dependent choices nor bits.
        space, outputs = self.action_space, self.layout.output_size
        by_branch = isinstance(space, gym.spaces.MultiDiscrete) and space.nvec.sum() == outputs
        return space if by_branch else gym.spaces.Discrete(outputs)

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._masked_outputs(batch)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self._masked_outputs(batch)
        outputs.pop(Columns.EMBEDDINGS, None)  # the runner would store them with every step
        return outputs

    def _masked_outputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        observations, mask = self._split(batch)
        if Columns.LOSS_MASK in batch:
            # After each episode RLlib adds a row that repeats the last action under the next mask.
            # V-trace drops it by multiplying with 0, so its log-probability must be finite.
            mask = mask | ~batch[Columns.LOSS_MASK].bool().unsqueeze(-1)
        outputs, extras = self._logits(observations, mask, batch.get(Columns.STATE_IN))
        if self.layout.is_flat:
            masked = mask_logits(outputs, mask)
        else:
            masked = masked_parameters(self.layout, outputs, mask)
        return {**extras, Columns.ACTION_DIST_INPUTS: masked}
