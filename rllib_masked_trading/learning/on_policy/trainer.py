"""The update of PPO and of A2C, which is one unclipped step on the whole sample."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rllib_masked_trading.envs.source import is_step
from rllib_masked_trading.learning.fused_random import permutation
from rllib_masked_trading.learning.guidance import ADVANTAGE_FLOOR, guide_policy
from rllib_masked_trading.learning.on_policy.fused import PolicyGradient, value_gradient
from rllib_masked_trading.learning.on_policy.loss import (
    PolicyBatch,
    advantages,
    layout_loss,
    policy_loss,
    policy_metrics,
)
from rllib_masked_trading.learning.on_policy.sequences import Padded, Sequences, cut, pad
from rllib_masked_trading.learning.optimizer import scheduled
from rllib_masked_trading.learning.rollout.batch import Rollout, join
from rllib_masked_trading.learning.trainer import Plan, Trainer
from rllib_masked_trading.masking.distribution import MaskedDistribution
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.devices import Dial
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import floats, fused_of
from rllib_masked_trading.networks.tower import Inputs


class Rows(NamedTuple):
    """A flat batch, with a row for each step."""

    features: Tensor  # [B, D]: the observation, then any forecast as it was when acting
    mask: Tensor  # [B, A]
    action: Tensor  # [B]
    log_p: Tensor  # [B, A]
    advantage: Tensor  # [B]
    guide: Tensor  # [B, A]: its probabilities; or [B, 0]
    value_target: Tensor  # [B]
    label: Tensor  # [B]


class OnPolicyTrainer(Trainer):
    def __init__(self, network: Network, plan: Plan) -> None:
        super().__init__(network, plan)
        assert network.critic
        self._actor, self._critic = network.actor, network.critic
        self._is_ppo = self.settings.name == "ppo"
        loss = partial(layout_loss, network) if network.layout else policy_loss
        self._loss = self.loss_function(loss)
        self._places: dict[tuple, list[Rollout]] = {}  # where a graph reads its rollouts
        self._entropy, self._floor = Dial(self.device), Dial(self.device)
        self._entropy.set(scheduled(self.settings.entropy_coeff, 0))
        self._entropy_coeff = self._entropy.tensor  # with what the floor adds for this sample

    def schedule(self, steps: int, sampled: int) -> None:
        super().schedule(steps, sampled)
        self._entropy.set(scheduled(self.settings.entropy_coeff, steps))
        self._floor.set(scheduled(self.settings.entropy_floor, steps))

    def learn(self, shards: list[Rollout], sampled: int) -> None:
        if not sampled:  # every env spent a short rollout on its reset
            return
        shards = [shard.to(self.device) for shard in shards]
        if not (self.graphs and all(shard.has_fixed_shapes for shard in shards)):
            self._learn(shards, sampled)
            return
        key = sampled, *(shard.reward.shape for shard in shards)
        if key not in self._places:  # as when a runner is lost
            self.graphs.forget()
            self._places = {key: [shard.map(torch.empty_like) for shard in shards]}
        for place, shard in zip(self._places[key], shards, strict=True):
            for mine, column in zip(place.columns(), shard.columns(), strict=True):
                mine.copy_(column)
        self.in_a_graph(None, lambda: self._learn(self._places[key], sampled))

    def _learn(self, shards: list[Rollout], sampled: int) -> None:
        rows = Rows._make(map(join, zip(*map(self.rows, shards), strict=True)))
        sequences = None
        if self.network.state_size:
            each = (cut(shard, self.settings.sequence_length) for shard in shards)
            sequences = pad(Sequences._make(map(join, zip(*each, strict=True))))
        if self._is_ppo or self.guided:
            rows = rows._replace(advantage=self.standardised(rows.advantage))
        if self.settings.entropy_floor:
            shortfall = (self._floor.tensor - self._entropy_of(rows)).clamp(min=0)
            self._entropy_coeff = self._entropy.tensor + shortfall
        if not self._is_ppo:
            self.step_on(rows, sequences, None)
            return
        # From the count over all learners, which must take their steps together.
        parts = max(round(sampled * shards[0].names / self.settings.minibatch_size), 1)
        count = len(sequences.state if sequences else rows.action)
        epochs = (self._shuffled(count, parts) for _ in range(self.settings.epochs))
        self.step_on(rows, sequences, *chain.from_iterable(epochs), logged=parts)

    def rows(self, rollout: Rollout) -> Rows:
        """Step by step, or for a recurrent network env by env, as `cut` counts them."""
        features = self.network.features(rollout.observation)
        value = self._values(features, rollout.mask, rollout.state)
        final_value = self._values(
            self.network.features(rollout.final_observation),
            rollout.final_mask,
            rollout.final_state,
        )
        gamma, lam = self.settings.gamma, self.settings.gae_lambda
        advantage = advantages(rollout, value, final_value, gamma, lam)
        steps = Rows(
            features=features[:-1],
            mask=rollout.mask[:-1],
            action=rollout.action,
            log_p=rollout.log_p,
            advantage=advantage,
            guide=guide_policy(rollout.guide[:-1], rollout.mask[:-1]),
            value_target=advantage + value[:-1],
            label=rollout.label[:-1],
        )
        if self.network.state_size:
            steps = Rows._make(column.transpose(0, 1) for column in steps)
        rows = Rows._make(column.flatten(0, 1) for column in steps)
        if rollout.steps == advantage.numel() // rollout.names:
            return rows
        return Rows._make(column[is_step(rows.action, 1)] for column in rows)

    def standardised(self, advantage: Tensor) -> Tensor:
        """To mean 0 and deviation 1 over the rows of all learners. Less, beside a guide."""
        centred, floor = advantage - self.mean(advantage), ADVANTAGE_FLOOR if self.guided else 1e-8
        return centred / (self.mean(centred.square()).sqrt() + floor)

    def step_on(
        self, rows: Rows, sequences: Padded | None, *parts: Tensor | None, logged: int = 1
    ) -> None:
        """A gradient step on each of the `parts`, which are rows or else `sequences`, and all of
        them if None. The last few steps are `logged`."""
        gradient = self._gradient_over(rows, sequences)
        for remaining, chosen in zip(range(len(parts), 0, -1), parts, strict=True):
            taken, metrics = gradient(chosen, remaining <= logged)
            self.descend(self.adam, self.lr, self._actor, self._critic, rows=len(taken))
            if remaining <= logged:
                self.log(metrics)
            if self.forecaster_is_due():
                self.train_forecaster(rows.features[taken, :-1], rows.label[taken])

    def _gradient_over(self, rows: Rows, sequences: Padded | None) -> Callable[..., tuple]:
        """A function like `_gradient`, of its last two arguments.

        Compiled code reads its rows where they lie. A step sweeps all other code out of the cache,
        so what can be is done before the first.
        """
        if self.network.layout or self.settings.compile or not devices.compiles(rows.features):
            return partial(self._gradient, rows, sequences, None)
        features, *drawn, target, _ = (column.contiguous().numpy() for column in rows)
        clip, entropy, kl = self._coefficients()
        policy = PolicyGradient(drawn, clip, float(entropy), kl)
        inputs = Inputs(rows.features, rows.mask)
        actor, critic = self._actor.fused_over(inputs), self._critic.fused_over(inputs)
        if not (actor and critic):
            return partial(self._gradient, rows, sequences, policy)
        every, coefficient = actor.rows_of(features), self.settings.vf_loss_coeff

        def fused(chosen: Tensor | None, measure: bool) -> tuple:
            taken = every if chosen is None else chosen.numpy()
            metrics = policy.of_weights(actor, features, taken, measure)
            metrics["value_loss"] = value_gradient(critic, features, target, taken, coefficient)
            return taken, metrics

        return fused

    def _gradient(
        self,
        rows: Rows,
        sequences: Padded | None,
        compiled: PolicyGradient | None,
        chosen: Tensor | None,
        measure: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Write that of one minibatch. Returns its rows, and metrics if told to `measure` them."""
        network, (taken, inputs) = self.network, minibatch(rows, sequences, chosen)
        # One tower after the other, so that each one's activations stay in the cache.
        logits = self._actor.record(inputs._replace(state=network.actor_state(inputs.state)))
        metrics: dict[str, Any]
        if compiled:
            d_logits = logits.T.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            metrics = compiled.of_logits(d_logits.numpy(), taken.numpy(), measure)
            self._actor.backward(d_logits.T)
        else:
            drawn, coefficients = _policy_batch(rows, taken), self._coefficients()
            loss = self._loss(logits, drawn, *coefficients)
            metrics = policy_metrics(loss, drawn, coefficients[0]) if measure else {}
            self._actor.backward(loss.d_logits)
        value = self._critic.record(inputs._replace(state=network.critic_state(inputs.state)))
        error = value - rows.value_target[taken]
        self._critic.backward(error * (2 * self.settings.vf_loss_coeff / max(len(taken), 1)))
        return taken, metrics | ({"value_loss": error.square().mean()} if measure else {})

    def _coefficients(self) -> tuple[float | None, Tensor, float]:
        """The clip, and the weights of the entropy and of the KL."""
        if self._is_ppo:
            return self.settings.clip_param, self._entropy_coeff, self.settings.kl_coeff
        return None, self._entropy_coeff, 0

    def _entropy_of(self, rows: Rows) -> Tensor:
        """The mean −log p of the actions that were drawn, and not forced, over all learners."""
        if layout := self.network.layout:
            return -self.mean(MaskedDistribution(layout, rows.log_p).log_prob(rows.action))
        taken = rows.log_p.gather(1, rows.action.unsqueeze(1))[:, 0]
        return -self.mean(taken) / self.mean((rows.mask.sum(1) > 1).float()).clamp(min=1e-9)

    def _shuffled(self, count: int, parts: int) -> Sequence[Tensor]:
        if devices.compiles(self.adam.weights):
            order = torch.from_numpy(permutation(count, self.generator))
        else:
            order = torch.randperm(count, generator=self.generator, device=self.device)
        if 0 < count < parts:  # or some would be empty
            order = order.repeat(parts)[:parts]
        return order.tensor_split(parts)

    def _values(self, features: Tensor, mask: Tensor, state: Tensor) -> Tensor:
        """`[...]` from `features [..., D]`. A recurrent critic takes one step from each state."""
        shape = features.shape[:-1]
        if not shape.numel():
            return features.new_zeros(shape)
        if fused := fused_of(self._critic):
            rows = floats(features).reshape(-1, features.shape[-1])
            return torch.from_numpy(fused.forward(rows).reshape(shape))
        # On a CPU, pieces that fit the cache are faster than the whole.
        size = 2048 if features.is_cpu else shape.numel()
        pieces = (column.flatten(0, -2).split(size) for column in (features, mask, state))
        values = [
            self._critic.forward(Inputs(x, legal, self.network.critic_state(before))).output[0]
            for x, legal, before in zip(*pieces, strict=True)
        ]
        return join(values).view(shape)


def _policy_batch(rows: Rows, taken: Tensor) -> PolicyBatch:
    columns = rows.mask, rows.action, rows.log_p, rows.advantage, rows.guide
    mask, action, log_p, advantage, guide = (column.index_select(0, taken) for column in columns)
    return PolicyBatch(
        mask.T.contiguous(), action, log_p.T, advantage, guide.T if guide.shape[1] else None
    )


def minibatch(rows: Rows, sequences: Padded | None, chosen: Tensor | None) -> tuple[Tensor, Inputs]:
    """The rows of the `chosen` sequences if there are any, or else the `chosen` rows; and inputs
    whose outputs are theirs, with the state of actor and critic both."""
    if chosen is None:
        chosen = torch.arange(
            len(sequences.state if sequences else rows.action), device=rows.action.device
        )
    if sequences is None:
        return chosen, Inputs(
            rows.features.index_select(0, chosen), rows.mask.index_select(0, chosen)
        )
    every = sequences.rows.index_select(1, chosen).flatten()
    real = sequences.real.index_select(1, chosen).flatten().nonzero()[:, 0]
    features = rows.features.index_select(0, every).unflatten(0, (len(sequences.rows), -1))
    state = sequences.state.index_select(0, chosen)
    return every.index_select(0, real), Inputs(features, None, state, real)
