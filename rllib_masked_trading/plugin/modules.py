"""The masked RLModules, with the flat networks of the array-based algorithms inside."""

from typing import Any

from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_PREDS
from torch import Tensor

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.masking.flatten import flat_space, flatten
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.module import MaskedModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule


class _ArrayModule(MaskedModule):
    def setup(self) -> None:
        settings = AlgorithmSettings.parse(self.model_config["algorithm"])
        size = flat_space(self.inner_space).shape[0]
        self.network = Network(size, self.mask_length, settings, self.model_config["seed"])

    def get_non_inference_attributes(self) -> list[str]:
        return []


class ArrayPolicyModule(_ArrayModule, MaskedPPOModule):
    def raw_logits(self, observations: Any, state: Any) -> tuple[Tensor, dict[str, Any]]:
        return self.network.logits(flatten(self.inner_space, observations)), {}

    def raw_values(self, observations: Any, state: Any, embeddings: Tensor | None) -> Tensor:
        return self.network.values(flatten(self.inner_space, observations))


class ArrayQModule(_ArrayModule, MaskedDQNModule):
    def raw_q_values(self, observations: Any, mask: Tensor, *, target: bool) -> dict[str, Tensor]:
        return {QF_PREDS: self.network(flatten(self.inner_space, observations), mask, target)}

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return self.raw_q_values(*self._split(batch), target=True)
