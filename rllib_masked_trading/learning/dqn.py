"""The update of DQN, with each part of Rainbow a switch."""

import warnings
from typing import Any

import torch
from torch import Tensor

from rllib_masked_trading.learning import q_loss
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.replay import Replay
from rllib_masked_trading.learning.rollout import Rollout
from rllib_masked_trading.learning.trainer import Plan, Trainer
from rllib_masked_trading.learning.transitions import TransitionMaker, Transitions
from rllib_masked_trading.networks import perceptron
from rllib_masked_trading.networks.network import Network, NoisyWeights, q_head, q_head_backward
from rllib_masked_trading.networks.perceptron import Layers

# The target mass on the two end atoms that shows a support to be too narrow, and the gradient
# steps to wait before judging: an untrained network spreads its mass evenly.
MAX_EDGE_MASS, EDGE_PATIENCE = 0.1, 500


class DQNTrainer(Trainer):
    """Each learner keeps the replay rows of its own shard, and so their priorities too."""

    def __init__(self, network: Network, plan: Plan) -> None:
        super().__init__(network, plan)
        settings = self.settings
        self.replay = Replay(-(-settings.replay_capacity // plan.learners), settings, self.seed)
        self._transitions = TransitionMaker(settings.n_step, settings.gamma)
        self._online = network.policy_layers(self.adam.weights)
        self._target = network.policy_layers(network.target)
        self._d_online = network.policy_layers(self.adam.gradient)
        self._noise = (NoisyWeights(network), NoisyWeights(network)) if network.noisy else None
        self._loss = self.loss_function(self.loss)
        self._owed = 0.0  # gradient steps that the replay ratio has earned

    @property
    def beta(self) -> float:
        return self.settings.replay_beta + (1 - self.settings.replay_beta) * self.progress

    def update(self, rollouts: Any, steps: int) -> dict[str, float]:
        metrics = super().update(rollouts, steps)
        if metrics.get("edge_mass", 0) > MAX_EDGE_MASS and self.adam.steps > EDGE_PATIENCE:
            warnings.warn(
                f"C51's support is too narrow: over {MAX_EDGE_MASS:.0%} of the target mass is on "
                "its end atoms. Widen algorithm.v_min and v_max, or raise algorithm.support_scale",
                stacklevel=1,
            )
        metrics |= {"epsilon": epsilon(self.settings, steps), "replay_rows": len(self.replay)}
        return metrics | ({"replay_beta": self.beta} if self.replay.priorities else {})

    def learn(self, shards: list[Rollout], sampled: int, steps: int) -> None:
        settings, network = self.settings, self.network
        for shard in shards:
            for transitions in self._transitions(shard.numpy()):
                self.replay.add(transitions)
        if settings.moving_support and self.clamp:
            network.support.copy_(self.clamp.atoms(network.atoms, settings.support_scale))
        if steps < settings.warmup_steps or not self._all_have_rows():
            return
        self._owed += sampled * settings.replay_ratio / settings.batch_size
        while self._owed >= 1:
            self._owed -= 1
            count = -(-settings.batch_size // self.plan.learners)
            batch, weights, tickets = self.replay.sample(count, self.beta)
            *columns, weight = (torch.from_numpy(c).to(self.device) for c in (*batch, weights))
            td_errors = self.gradient_step(Transitions(*columns), weight)
            self.replay.update_priorities(tickets, td_errors.cpu().numpy())

    def gradient_step(self, batch: Transitions, weight: Tensor) -> Tensor:
        """Returns the TD errors."""
        network, adam = self.network, self.adam
        online, target = self._online, self._target
        if self._noise:
            online = self._noise[0].draw(adam.weights, self.generator)
            target = self._noise[1].draw(network.target, self.generator)

        next_inputs = network.inputs(batch.next_observation)
        next_target = next_chooser = self._output(target, next_inputs)
        if self.settings.double:
            next_chooser = self._output(online, next_inputs)
        output, inputs = perceptron.forward(online, network.inputs(batch.observation), network.tanh)
        d_output, td_errors, metrics = self._loss(output, next_target, next_chooser, batch, weight)
        perceptron.backward(online, inputs, d_output, network.tanh, self._d_online)
        if self._noise:
            d_mean, d_scale = adam.gradient.chunk(2)
            torch.mul(d_mean, self._noise[0].noise, out=d_scale)
        self.descend(adam, self.settings.lr, self._online)
        network.target.lerp_(adam.weights, self.settings.tau)

        self.log(metrics)
        if self.forecaster_is_due():
            self.train_forecaster(batch.observation, batch.label)
        return td_errors

    def loss(
        self,
        output: Tensor,
        next_target: Tensor,
        next_chooser: Tensor,
        batch: Transitions,
        weight: Tensor,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """From the networks' outputs: the gradient of the first, the TD errors, and metrics."""
        settings, support, dueling = self.settings, self.network.support, self.network.dueling
        mask, next_mask = batch.mask.T, batch.next_mask.T
        taken = q_loss.pick(q_head(output, mask, dueling), batch.action)
        heads = (q_head(values, next_mask, dueling) for values in (next_target, next_chooser))
        following = q_loss.next_return(*heads, next_mask, support)  # type: ignore[call-arg]
        metrics = {}
        if len(support) == 1:
            target = torch.addcmul(batch.reward, batch.discount, following[0])
            huber = settings.loss == "huber"
            loss = q_loss.scalar_loss(taken[0], target, weight, huber, settings.td_cap)
        else:
            target = q_loss.project(following.softmax(0), batch.reward, batch.discount, support)
            loss = q_loss.distributional_loss(taken, target, weight, support, settings.td_cap)
            metrics["edge_mass"] = (target[0] + target[-1]).mean()
            metrics |= {"support_min": support[0].clone(), "support_max": support[-1].clone()}
        metrics |= {"q_loss": loss.loss.mean(), "q_mean": loss.q.mean()}
        return q_head_backward(loss.d_taken, batch.action, mask, dueling), loss.td_error, metrics

    def _output(self, layers: Layers, inputs: Tensor) -> Tensor:
        return perceptron.forward(layers, inputs, self.network.tanh)[0]

    def _all_have_rows(self) -> bool:
        """Learners step together, so one with an empty buffer holds back the rest."""
        if self.adam.steps or not self.plan.average:
            return len(self.replay) > 0
        empty = torch.tensor([float(not len(self.replay))], device=self.device)
        self.plan.average(empty)
        return not empty.item()

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"replay": self.replay, "transitions": self._transitions}

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"owed": self._owed}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._owed = state["owed"]
