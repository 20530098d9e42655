"""An RLlib Learner that keeps the batch in tensors and leaves the update to a trainer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor, distributed

from rllib_masked_trading.learning.dqn import DQNTrainer
from rllib_masked_trading.learning.on_policy import OnPolicyTrainer
from rllib_masked_trading.learning.peers import ALONE, Peers, Reduction
from rllib_masked_trading.learning.rollout import Rollout
from rllib_masked_trading.learning.sources import pick_device
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.learning.trainer import Plan, Trainer
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.adapter import build_module
from rllib_masked_trading.plugin.failure import guarded

TRAINERS: dict[str, type[Trainer]] = {
    "ppo": OnPolicyTrainer,
    "a2c": OnPolicyTrainer,
    "dqn": DQNTrainer,
}


class Update(NamedTuple):
    metrics: dict[str, float]
    weights: dict[str, Any]  # to sample with next


class _Learners(Peers):
    def __init__(self, device: torch.device) -> None:
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self.device = device

    def reduce(self, values: Tensor, how: Reduction, urgent: bool = True) -> None:
        distributed.all_reduce(values, getattr(distributed.ReduceOp, how.upper()))


class ArrayLearner(TorchLearner):
    """Gradients are one flat vector, so several learners need one all-reduce and no DDP."""

    def build(self) -> None:
        config = self.config
        if config.torch_threads:
            torch.set_num_threads(config.torch_threads)
        device = pick_device(config.num_gpus_per_learner, "run.gpus_per_learner")
        module, network = build_module(config)
        ray_private.build_module_only(self, module, device)
        several = config.num_learners > 1
        plan = Plan(
            config.algorithm_settings(),
            config.reward_settings(),
            config.total_steps,
            config.seed or 0,
            rank=distributed.get_rank() if several else 0,
            learners=max(config.num_learners, 1),
            peers=_Learners(device) if several else ALONE,
        )
        self.trainer = TRAINERS[plan.algorithm.name](network.to(device), plan)

    def learn(self, rollouts: Sequence[Rollout], steps: int) -> Update:
        """From this learner's share of the envs."""
        trainer, sampled = self.trainer, sum(rollout.steps for rollout in rollouts)
        place = trainer.peers.rank, trainer.peers.count
        own = [rollout.to(trainer.device).shard(*place) for rollout in rollouts]
        return Update(trainer.update(own, steps, sampled), self.acting_weights())

    def acting_weights(self) -> dict[str, Any]:
        weights = self.trainer.network.acting_weights()
        return (
            snapshot(weights)
            if self.config.num_learners or self.config.num_env_runners
            else weights
        )

    def compute_loss_for_module(self, **kwargs: Any) -> Tensor:
        raise TypeError("this learner takes rollouts through `learn`, not batches through `update`")

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return guarded(func, self, *args, **kwargs)
