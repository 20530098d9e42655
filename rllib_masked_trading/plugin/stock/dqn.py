"""The RLModule of masked DQN."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.default_dqn_rl_module import ATOMS, QF_PREDS, QF_PROBS
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.categorical import greedy, mask_logits
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.module import MaskedModule


class MaskedDQNModule(MaskedModule, DefaultDQNTorchRLModule):
    """RLlib's default DQN networks, with the Q-value of each illegal action set to -inf.

    RLlib's learner takes each target's action by argmax, so the next state's mask applies to the
    plain, double, n-step and distributional targets alike. A next state with an empty mask is worth
    0.

    For networks of your own, override `setup`, `raw_q_values` and RLlib's `make_target_networks`
    and `get_target_network_pairs`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.uses_double_q = self.model_config["double_q"]
        self.num_atoms = self.model_config["num_atoms"]
        self.epsilon_schedule = Scheduler(self.model_config["epsilon"], framework=self.framework)

    def setup(self) -> None:
        if not self.layout.is_flat:
            raise MaskError(
                f"DQN needs a Discrete action space, not {self.action_space}. "
                "Use PPO for MultiDiscrete actions and all others."
            )
        if self.model_config.get("use_lstm"):
            raise MaskError("Masked DQN has no LSTM. Set use_lstm=False, or use PPO.")
        self._build_catalog(DQNCatalog)
        DefaultDQNTorchRLModule.setup(self)

    def raw_q_values(self, observations: Any, mask: Tensor, *, target: bool) -> dict[str, Tensor]:
        """The online or the target network's outputs, under RLlib's keys.

        They are `QF_PREDS [B, A]` and, with several atoms, `ATOMS`, `QF_LOGITS` and `QF_PROBS`.
        The values of illegal actions are ignored. The mask is here for the dueling mean alone.
        """

        def part(name: str) -> torch.nn.Module:
            return getattr(self, ray_private.DQN_TARGETS[name] if target else name)

        head: object = part("af")
        if self.uses_dueling:

            def advantages(embeddings: Tensor) -> Tensor:
                # RLlib leaves -inf out of the mean. With atoms it takes no mean over actions.
                raw = part("af")(embeddings)
                return mask_logits(raw, mask) if self.num_atoms == 1 else raw

            head = {"af": advantages, "vf": part("vf")}
        return ray_private.q_outputs(self, self._encoder_input(observations), part("encoder"), head)

    def compute_q_values(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        observations, mask = self._split(batch)
        outputs = self.raw_q_values(observations, mask, target=False)
        return {**outputs, QF_PREDS: torch.where(mask, outputs[QF_PREDS], -torch.inf)}

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        observations, mask = self._split(batch)
        outputs = dict(self.raw_q_values(observations, mask, target=True))
        # Where the mask is empty the learner picks an illegal action, and reads its -inf as 0.
        outputs[QF_PREDS] = torch.where(mask, outputs[QF_PREDS], -torch.inf)
        if self.num_atoms > 1:
            worthless = _distribution_at_zero(outputs[ATOMS])
            outputs[QF_PROBS] = torch.where(mask.unsqueeze(-1), outputs[QF_PROBS], worthless)
        return outputs

    def get_non_inference_attributes(self) -> list[str]:
        return list(ray_private.DQN_TARGETS.values())

    def _complete(self, model_config: dict[str, Any]) -> dict[str, Any]:
        return DQNConfig().model_config | model_config

    @torch.no_grad()
    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        observations, mask = self._split(batch)
        q_values = self.raw_q_values(observations, mask, target=False)[QF_PREDS]
        return {Columns.ACTIONS: greedy(q_values, mask)}

    def _forward_exploration(
        self, batch: dict[str, Any], t: int | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        if t is not None:
            self.epsilon_schedule.update(t)
        _, mask = self._split(batch)
        # The runner also asks for an action in a terminal state, whose mask may be empty.
        weights = mask | ~mask.any(-1, keepdim=True)
        random = torch.multinomial(weights.flatten(0, -2).float(), 1).view(mask.shape[:-1])
        epsilon = self.epsilon_schedule.get_current_value()
        explores = torch.rand(random.shape, device=random.device) < epsilon
        best = self._forward_inference(batch)
        return best | {Columns.ACTIONS: torch.where(explores, random, best[Columns.ACTIONS])}


def _distribution_at_zero(atoms: Tensor) -> Tensor:
    """The return 0, shared between the two nearest atoms."""
    zero = torch.zeros_like(atoms).clamp(atoms[0], atoms[-1])
    return (1 - (atoms - zero).abs() / (atoms[1] - atoms[0])).clamp(min=0)
