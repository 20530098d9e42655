"""An RLlib Learner that keeps the batch in tensors and leaves the update to a trainer."""

import gc
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.distributed.exchange import Exchange
from rllib_masked_trading.plugin.rllib.adapter import build_module
from rllib_masked_trading.plugin.rllib.failure import guarded
from rllib_masked_trading.plugin.rllib.seeding import quick_seeding
from rllib_masked_trading.plugin.rllib.sources import pick_device
from rllib_masked_trading.policy.saved.store import Tensors

TRAINERS: dict[str, type[Trainer]] = {
    "ppo": OnPolicyTrainer,
    "a2c": OnPolicyTrainer,
    "dqn": DQNTrainer,
}
LEARNER_TIMEOUT_S = 1800  # as torch's own

# A trainer may be in a cycle, and Python's collector does not know what a replay buffer weighs.
_RETIRED: weakref.WeakSet[Trainer] = weakref.WeakSet()


def note_rank(world_rank: int, **_: object) -> None:
    """In the place of RLlib's process group, whose sockets anyone could use."""
    os.environ["RANK"] = str(world_rank)


class Update(NamedTuple):
    metrics: dict[str, float]
    weights: dict[str, Any]  # to sample with next


class ArrayLearner(TorchLearner):
    """Gradients are one flat vector, so several learners need one all-reduce and no DDP."""

    rank = 0  # a worker sets these two before `build`
    peers: Peers = ALONE

    def __init__(self, **kwargs: Any) -> None:
        with quick_seeding():
            super().__init__(**kwargs)

    def build(self) -> None:
        config = self.config
        if _RETIRED:
            gc.collect()
        if config.torch_threads:
            torch.set_num_threads(config.torch_threads)
        device = pick_device(config.num_gpus_per_learner, "run.gpus_per_learner")
        module, network = build_module(config)
        ray_private.build_module_only(self, module, device)
        if config.num_learners > 1:
            self.rank = int(os.environ["RANK"])
            self.peers = Exchange(config.num_gpus_per_learner, device, LEARNER_TIMEOUT_S)
        plan = Plan(
            config.algorithm_settings(),
            config.reward_settings(),
            config.total_steps,
            config.seed or 0,
            rank=self.rank,
            learners=config.learning_processes,
            peers=self.peers,
        )
        self.trainer = TRAINERS[plan.algorithm.name](network.to(device), plan)

    def learn(self, rollouts: Sequence[Rollout], steps: int, sampled: int | None = None) -> Update:
        """From this learner's share of the envs, or from all of a worker's own, who counts the
        steps that were `sampled` by all."""
        if sampled is None and self.peers.count > 1:
            sampled, device = sum(rollout.steps for rollout in rollouts), self.trainer.device
            rollouts = [each.to(device).shard(self.rank, self.peers.count) for each in rollouts]
        return Update(self.trainer.update(rollouts, steps, sampled), self.acting_weights())

    def resume(self, state: State) -> dict[str, Any]:
        """Go on from a trainer's state, and return the weights to act on."""
        dealt = "random" not in state
        self.trainer.set_state(filled(state, self.trainer.get_state()) if dealt else state)
        return self.acting_weights()

    def start_from(self, tensors: Tensors) -> dict[str, Any]:
        """Before any update: take a saved policy's weights, and return those to act on."""
        trainer, network = self.trainer, self.trainer.network
        network.load_tensors(tensors)
        if network.is_q:
            network.target.copy_(network.weights.data)
        if trainer.clamp and trainer.settings.moving_support:  # or its atoms would move back
            ends = network.support[[-1, 0]].abs()
            trainer.clamp.support.copy_(ends / trainer.settings.support_scale)
        return self.acting_weights()

    def count_buffers(self, buffers: int) -> None:
        assert isinstance(self.trainer, DQNTrainer)
        self.trainer.replay.buffers = buffers

    def acting_weights(self) -> dict[str, Any]:
        weights = self.trainer.network.acting_weights()
        return (
            snapshot(weights)
            if self.config.num_learners or self.config.num_env_runners
            else weights
        )

    def shutdown(self) -> None:
        _RETIRED.add(self.trainer)
        super().shutdown()

    def compute_loss_for_module(self, **kwargs: Any) -> Tensor:
        raise TypeError("this learner takes rollouts through `learn`, not batches through `update`")

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return guarded(func, self, *args, **kwargs)
