"""The update of PPO and of A2C, which is one unclipped step on the whole sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from rllib_masked_trading.learning.policy_loss import (
    PolicyBatch,
    advantages,
    policy_loss,
    policy_metrics,
)
from rllib_masked_trading.learning.rollout import NO_STEP, Rollout, join
from rllib_masked_trading.learning.trainer import Plan, Trainer
from rllib_masked_trading.networks import perceptron
from rllib_masked_trading.networks.network import Network


class Rows(NamedTuple):
    """A flat batch, with a row for each step."""

    inputs: Tensor  # the observation, then any forecast as it was when the action was drawn
    mask: Tensor
    action: Tensor
    log_p: Tensor
    advantage: Tensor
    value_target: Tensor
    label: Tensor


class OnPolicyTrainer(Trainer):
    def __init__(self, network: Network, plan: Plan) -> None:
        super().__init__(network, plan)
        weights, gradient = self.adam.weights, self.adam.gradient
        self._actor, self._d_actor = network.policy_layers(weights), network.policy_layers(gradient)
        self._critic = network.critic_layers(weights)
        self._d_critic = network.critic_layers(gradient)
        self._is_ppo = self.settings.name == "ppo"
        self._loss = self.loss_function(policy_loss)

    def learn(self, shards: list[Rollout], sampled: int, steps: int) -> None:
        rows = Rows(*map(join, zip(*map(self.rows, shards), strict=True)))
        if not self._is_ppo:
            self.gradient_step(rows, log=True)
            return
        advantage = rows.advantage - rows.advantage.mean()
        rows = rows._replace(advantage=advantage / (advantage.square().mean().sqrt() + 1e-8))
        # From the count over all learners, which must take their steps together.
        minibatches = max(round(sampled / self.settings.minibatch_size), 1)
        for remaining in reversed(range(self.settings.epochs)):
            order = torch.randperm(len(advantage), generator=self.generator, device=self.device)
            for chosen in order.tensor_split(minibatches):
                minibatch = Rows(*(column.index_select(0, chosen) for column in rows))
                self.gradient_step(minibatch, log=remaining == 0)

    def rows(self, rollout: Rollout) -> Rows:
        inputs = self.network.inputs(rollout.observation.flatten(0, 1))
        value = self._values(inputs).view(rollout.label.shape)
        next_value, ended = value[1:].clone(), rollout.ended
        next_value[ended] = self._values(self.network.inputs(rollout.final_observation))
        next_value.masked_fill_(rollout.terminated, 0)
        gamma, lam = self.settings.gamma, self.settings.gae_lambda
        advantage = advantages(rollout.reward, value[:-1], next_value, ended, gamma, lam)
        columns = (
            *(rollout.mask[:-1], rollout.action, rollout.log_p),
            *(advantage, advantage + value[:-1], rollout.label[:-1]),
        )
        rows = Rows(inputs[: ended.numel()], *(column.flatten(0, 1) for column in columns))
        if rollout.steps == ended.numel():
            return rows
        return Rows(*(column[rows.action != NO_STEP] for column in rows))

    def gradient_step(self, rows: Rows, log: bool) -> None:
        settings, tanh, count = self.settings, self.network.tanh, len(rows.action)
        clip, kl_coeff = (settings.clip_param, settings.kl_coeff) if self._is_ppo else (None, 0)
        batch = PolicyBatch(rows.mask.T.contiguous(), rows.action, rows.log_p.T, rows.advantage)

        # One network after the other, so that each one's activations stay in the cache.
        logits, inputs = perceptron.forward(self._actor, rows.inputs, tanh)
        loss = self._loss(logits, batch, clip, settings.entropy_coeff, kl_coeff)
        perceptron.backward(self._actor, inputs, loss.d_logits, tanh, self._d_actor)
        value, inputs = perceptron.forward(self._critic, rows.inputs, tanh)
        error = value - rows.value_target
        d_value = error * (2 * settings.vf_loss_coeff / max(count, 1))
        perceptron.backward(self._critic, inputs, d_value, tanh, self._d_critic)
        self.descend(self.adam, settings.lr, self._actor, self._critic)

        if log:
            self.log(policy_metrics(loss, batch, clip) | {"value_loss": error.square().mean()})
        if self.forecaster_is_due():
            self.train_forecaster(rows.inputs[:, :-1], rows.label)

    def _values(self, inputs: Tensor) -> Tensor:
        # On a CPU, pieces that fit the cache are faster than the whole.
        pieces = inputs.split(2048) if inputs.is_cpu else [inputs]
        return join([perceptron.forward(self._critic, x, self.network.tanh)[0][0] for x in pieces])
