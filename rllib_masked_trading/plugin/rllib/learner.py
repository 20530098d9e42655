"""An RLlib Learner that keeps the batch in tensors and leaves the update to a trainer."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from rllib_masked_trading.learning.dqn.resharding import State, filled
from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
from rllib_masked_trading.learning.peers import ALONE, Peers
from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.learning.trainer import Plan, Trainer
from rllib_masked_trading.plugin.rllib.adapter import build_module
from rllib_masked_trading.plugin.rllib.seeding import quick_seeding
from rllib_masked_trading.plugin.rllib.sources import pick_device
from rllib_masked_trading.policy.saved.store import Tensors

TRAINERS: dict[str, type[Trainer]] = {
    "ppo": OnPolicyTrainer,
    "a2c": OnPolicyTrainer,
    "dqn": DQNTrainer,
}

# A trainer may be in a cycle, and Python's collector does not know what a replay buffer weighs.
_RETIRED: weakref.WeakSet[Trainer] = weakref.WeakSet()


class ArrayLearner(TorchLearner):
    """Gradients are one flat vector, so several learners need one all-reduce and no DDP."""

    rank = 0  # a worker sets these two before `build`
    peers: Peers = ALONE
    module: Any = None  # RLlib's own `build` would add connectors, optimizers and DDP to these
    device: Any = None

    def __init__(self, **kwargs: Any) -> None:
        with quick_seeding():
            super().__init__(**kwargs)

    def build(self) -> None:
        config = self.config
        if _RETIRED:
            gc.collect()
        if config.torch_threads:
            torch.set_num_threads(config.torch_threads)
        mirrors = config.remote_learners and self.peers is ALONE
        gpus = 0 if mirrors else config.num_gpus_per_learner
        self.device = pick_device(gpus, "run.gpus_per_learner")
        self.module, network = build_module(config)
        plan = Plan(
            config.algorithm_settings(),
            config.reward_settings(),
            config.total_steps,
            config.seed or 0,
            rank=self.rank,
            learners=config.learning_processes,
            peers=self.peers,
        )
        self.trainer = TRAINERS[plan.algorithm.name](network.to(self.device), plan)

    def learn(
        self, rollouts: Sequence[Rollout], steps: int, sampled: int | None = None
    ) -> dict[str, float]:
        """One update from this learner's own rollouts, and its metrics. With peers, `sampled`
        counts the new steps of all."""
        return self.trainer.update(rollouts, steps, sampled)

    def resume(self, state: State) -> None:
        dealt = "random" not in state
        self.trainer.set_state(filled(state, self.trainer.get_state()) if dealt else state)

    def start_from(self, tensors: Tensors) -> None:
        """Before any update: take a saved policy's weights."""
        trainer, network = self.trainer, self.trainer.network
        network.load_tensors(tensors)
        if network.is_q:
            network.target.copy_(network.weights.data)
        if trainer.clamp and trainer.settings.moving_support:  # or its atoms would move back
            ends = network.support[[-1, 0]].abs()
            trainer.clamp.support.copy_(ends / trainer.settings.support_scale)

    def acting_weights(self) -> dict[str, Any]:
        weights = self.trainer.network.acting_weights()
        return snapshot(weights) if self.config.num_env_runners else weights

    def shutdown(self) -> None:
        _RETIRED.add(self.trainer)
        super().shutdown()

    def compute_loss_for_module(self, **kwargs: Any) -> Tensor:
        raise TypeError("this learner takes rollouts through `learn`, not batches through `update`")
