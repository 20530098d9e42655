"""RLlib's DQN learner, made to work on any support of C51, and the settings that it lacks."""

import copy
from typing import Any

import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core.columns import Columns
from torch import Tensor

from rllib_masked_trading.errors import MaskError

# In `learner_config_dict`. The first release's checkpoints lack it, and load whatever they set.
CHECKED = "masking_checks_settings"


class MaskedDQNLearner(DQNTorchLearner):
    """The learner that `add_masking` installs. Subclass it for a learner of your own."""

    def compute_loss_for_module(
        self, *, config: DQNConfig, batch: dict[str, Any], **others: Any
    ) -> Tensor:
        if config.num_atoms > 1 and _overshoots(config, batch[Columns.REWARDS]):
            config, batch = _counted_in_atoms(config, batch)
        return super().compute_loss_for_module(config=config, batch=batch, **others)


def use_masked_learner(config: DQNConfig) -> None:
    config.learners(learner_config_dict={CHECKED: True})
    if config.learner_class is DQNTorchLearner:
        config.learners(learner_class=MaskedDQNLearner)


def require_working_dqn(config: DQNConfig) -> None:
    """Raise `MaskError` for a setting that RLlib would ignore, or fail on in mid-run."""
    if CHECKED not in config.learner_config_dict:
        return
    if config.noisy:
        raise MaskError(
            "RLlib's DQN has no noisy layers, so noisy=True would do nothing. Set noisy=False, or "
            "use MaskedDQNConfig().training(noisy=True)."
        )
    if config.num_atoms == 1:
        return
    if not config.v_min < config.v_max:
        raise MaskError(f"C51 needs v_min below v_max, not {config.v_min} and {config.v_max}.")
    own_loss = (
        config.learner_class.compute_loss_for_module is not DQNTorchLearner.compute_loss_for_module
    )
    if not own_loss and _overshoots(config, torch.zeros(1)):
        raise MaskError(
            f"RLlib's C51 indexes past its last atom on this support. Derive "
            f"{config.learner_class.__name__} from {__name__}.{MaskedDQNLearner.__name__}, or "
            "leave learner_class unset."
        )


def _overshoots(config: DQNConfig, like: Tensor) -> bool:
    """Whether RLlib's projection, by its rounding, puts `v_max` beyond the last atom."""
    top = like.new_full((1,), config.v_max, dtype=torch.float32)
    return bool((top - config.v_min) / _gap(config) > config.num_atoms - 1)


def _counted_in_atoms(config: DQNConfig, batch: dict[str, Any]) -> tuple[DQNConfig, dict[str, Any]]:
    """The same targets, reward + discount × atom, on a support of 0, 1, 2 …, which is exact."""
    gap, steps, counted = _gap(config), batch["n_step"], copy.copy(config)
    vars(counted).update(v_min=0, v_max=config.num_atoms - 1, gamma=config.gamma**steps / gap)
    rewards = (batch[Columns.REWARDS] - config.v_min) / gap
    return counted, {**batch, Columns.REWARDS: rewards, "n_step": torch.ones_like(steps)}


def _gap(config: DQNConfig) -> float:
    return (config.v_max - config.v_min) / (config.num_atoms - 1)
