"""The masked RLModules of the array algorithms, each around a `Network`.

The runner samples with that network and the learner trains it. The methods here give the same
network RLlib's own interface. A recurrent one takes `[B, T, ...]` or single steps `[B, ...]`, and
starts from zeros when a batch has no state.
"""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_PREDS
from ray.rllib.core.columns import Columns
from torch import Tensor

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.masking.categorical import greedy
from rllib_masked_trading.masking.flatten import box_space, flatten
from rllib_masked_trading.masking.spaces import layout_of
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.settings import WindowShape
from rllib_masked_trading.networks.tower import Outputs
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.module import MaskedModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule

State = dict[str, Tensor] | None


class ArrayModule(MaskedModule):
    def setup(self) -> None:
        settings = AlgorithmSettings.parse(self.model_config["algorithm"])
        window = self.model_config.get("window")
        architecture = settings.architecture(WindowShape(**window) if window else None)
        space, seed = box_space(self.inner_space), self.model_config["seed"]
        layout = layout_of(self.observation_space, self.action_space)
        self.network = Network(space, layout, architecture, seed)

    def get_initial_state(self) -> dict[str, Any]:
        towers = {"actor": self.network.actor, "critic": self.network.critic}
        return {
            name: np.zeros(tower.state_size, np.float32)
            for name, tower in towers.items()
            if tower and tower.state_size
        }

    def get_non_inference_attributes(self) -> list[str]:
        return []

    def _scores(
        self, observations: Any, state: State, mask: Tensor | None = None, target: bool = False
    ) -> Outputs:
        x = _swap_time(flatten(self.inner_space, observations))
        legal = None if mask is None else _swap_time(mask)
        scores, after = self.network(x, legal, state["actor"] if state else None, target)
        return Outputs(_swap_time(scores), after)

    def _values(self, observations: Any, state: State, mask: Tensor | None = None) -> Outputs:
        x = _swap_time(flatten(self.inner_space, observations))
        legal = None if mask is None else _swap_time(mask)
        values, after = self.network.values(x, state["critic"] if state else None, legal)
        return Outputs(_swap_time(values.unsqueeze(-1)).squeeze(-1), after)


def _swap_time(tensor: Tensor) -> Tensor:
    """Between RLlib's `[B, T, X]` and a network's `[T, B, X]`."""
    return tensor.transpose(0, 1) if tensor.ndim == 3 else tensor


class ArrayPolicyModule(ArrayModule, MaskedPPOModule):
    def raw_logits(self, observations: Any, state: State) -> tuple[Tensor, dict[str, Any]]:
        return self._logits(observations, None, state)

    def _logits(
        self, observations: Any, mask: Tensor | None, state: State
    ) -> tuple[Tensor, dict[str, Any]]:
        logits, after = self._scores(observations, state, mask)
        if after is None:
            return logits, {}
        critic = self._values(observations, state).state
        return logits, {Columns.STATE_OUT: {"actor": after, "critic": critic}}

    def raw_values(self, observations: Any, state: State, embeddings: Tensor | None) -> Tensor:
        return self._values(observations, state).output

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        observations, mask = self._split(batch)
        return self._values(observations, batch.get(Columns.STATE_IN), mask).output


class ArrayQModule(ArrayModule, MaskedDQNModule):
    def raw_q_values(
        self, observations: Any, mask: Tensor, *, target: bool, state: State = None
    ) -> dict[str, Any]:
        q_values, after = self._scores(observations, state, mask, target)
        return {QF_PREDS: q_values} | (
            {} if after is None else {Columns.STATE_OUT: {"actor": after}}
        )

    def compute_q_values(self, batch: dict[str, Any]) -> dict[str, Any]:
        observations, mask = self._split(batch)
        state = batch.get(Columns.STATE_IN)
        outputs = self.raw_q_values(observations, mask, target=False, state=state)
        return outputs | {QF_PREDS: torch.where(mask, outputs[QF_PREDS], -torch.inf)}

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self.raw_q_values(
            *self._split(batch), target=True, state=batch.get(Columns.STATE_IN)
        )

    @torch.no_grad()
    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self.compute_q_values(batch)
        return {Columns.ACTIONS: greedy(outputs.pop(QF_PREDS), self._split(batch)[1]), **outputs}
