"""The update of DQN, with each part of Rainbow (Hessel et al. 2018) a switch."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.dqn import loss as q_loss
from rllib_masked_trading.learning.dqn.fused import Switches, q_gradient
from rllib_masked_trading.learning.dqn.replay_buffer import Draw, Replay, Unrolled, single_steps
from rllib_masked_trading.learning.dqn.transitions import Transitions
from rllib_masked_trading.learning.guidance import guide_policy, q_guidance
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.peers import Work, nothing
from rllib_masked_trading.learning.rollout.batch import Column, Rollout
from rllib_masked_trading.learning.state import snapshot
from rllib_masked_trading.learning.trainer import Plan, Trainer, not_finite
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.heads import q_head, q_head_backward
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.noise import NoisyTower
from rllib_masked_trading.networks.perceptron import fused_of
from rllib_masked_trading.networks.tower import Inputs, Tower

# The target mass on the two end atoms that shows a support to be too narrow, and the gradient
# steps to wait before judging: an untrained network spreads its mass evenly.
MAX_EDGE_MASS, EDGE_PATIENCE = 0.1, 500


def _is_finite(column: Column) -> bool:
    if isinstance(column, Tensor) and not column.is_cpu:
        return math.isfinite(column.sum())
    return bool(np.isfinite(column.numpy() if isinstance(column, Tensor) else column).all())


class DQNTrainer(Trainer):
    """Each learner keeps the replay rows of its own shard, and so their priorities too."""

    def __init__(self, network: Network, plan: Plan) -> None:
        super().__init__(network, plan)
        settings, actor = self.settings, network.actor
        # Sequences differ in length, so a recurrent network's are drawn on the CPU.
        on_device = not (devices.compiles(network.weights) or network.state_size)
        rows, steps = (-(-n // plan.learners) for n in (settings.replay_capacity, plan.total_steps))
        self.replay = Replay(
            rows, settings, self.seed, self.generator if on_device else None, steps
        )
        self._switches = None  # of the compiled loss, where it can serve
        if fused_of(actor) and network.atoms == 1 and not (network.forecasts or settings.compile):
            huber, cap = settings.loss == "huber", float(settings.td_cap or math.inf)
            self._switches = Switches(settings.double, network.dueling, huber, cap)
        self._target = actor.twin(network.target[: actor.count])
        self._noisy: tuple[NoisyTower, ...] = ()  # the online network, and the target
        if network.noisy:
            online = NoisyTower(actor, self.adam.weights, self.adam.gradient)
            self._noisy = (online, NoisyTower(actor, network.target))
        self._loss = self.loss_function(self.loss)
        self._steps_due = 0.0  # gradient steps that the replay ratio has earned
        self._ready = False  # whether every learner is known to have rows

    @property
    def beta(self) -> float:
        return self.settings.replay_beta + (1 - self.settings.replay_beta) * self.progress

    def schedule(self, steps: int, sampled: int) -> None:
        super().schedule(steps, sampled)
        if self.replay.on_device:
            self.replay.beta.set(self.beta)
        self._replaced: list[Sequence[Column]] = []  # rows, and their priorities

    def update(
        self, rollouts: Sequence[Rollout], steps: int, sampled: int | None = None
    ) -> dict[str, float]:
        for rollout in rollouts:  # before they reach replay
            values = (rollout.reward, rollout.observation, rollout.final_observation)
            if not all(map(_is_finite, values)):
                raise not_finite(steps, "a reward or an observation, and so the loss,")
        metrics = super().update(rollouts, steps, sampled)
        if metrics.get("edge_mass", 0) > MAX_EDGE_MASS and self.adam.steps > EDGE_PATIENCE:
            warnings.warn(
                f"C51's support is too narrow: over {MAX_EDGE_MASS:.0%} of the target mass is on "
                "its end atoms. Widen algorithm.v_min and v_max, or raise algorithm.support_scale",
                stacklevel=1,
            )
        metrics |= {"epsilon": epsilon(self.settings, steps), "replay_rows": len(self.replay)}
        return metrics | ({"replay_beta": self.beta} if self.replay.priorities else {})

    def learn(self, shards: list[Rollout], sampled: int) -> None:
        settings, network, replay = self.settings, self.network, self.replay
        for shard in shards:
            shard = shard.to(self.device) if replay.on_device else shard.numpy()
            steps = single_steps(shard)
            steps = steps._replace(guide=guide_policy(steps.guide, steps.mask))
            replay.add(steps, shard.ended, shard.stream, shard.index, shard.windows)
        if settings.moving_support and self.clamp:
            network.support.copy_(self.clamp.atoms(network.atoms, settings.support_scale))
        if self.steps < settings.warmup_steps or not self._all_have_rows():
            return
        sample, count = replay.sample, self.peers.share(settings.batch_size)
        if network.state_size:
            sample, count = replay.sample_sequences, -(-count // settings.sequence_length)
        self._steps_due += sampled * settings.replay_ratio / settings.batch_size

        drawn: list[Draw] = []  # for the next step

        def step() -> None:
            rows, batch, weight, unrolled, scale = (
                drawn.pop() if drawn else sample(count, self.beta)
            )

            def meanwhile(td_errors: Column) -> None:
                if replay.priorities:
                    self._replaced.append((rows, replay.priorities.values[rows]))
                    replay.priorities.update(rows, td_errors)
                if self._steps_due >= 1 and self.peers.count > 1:
                    drawn.append(sample(count, self.beta))

            self.gradient_step(batch, weight, unrolled, scale, meanwhile)

        def recorded() -> Sequence[Column]:
            step()
            return self._replaced.pop() if replay.priorities else ()

        while self._steps_due >= 1:
            self._steps_due -= 1
            if self.graphs:
                self._replaced.append(self.in_a_graph(replay.table is None, recorded))
            else:
                step()

    def gradient_step(
        self,
        batch: Transitions,
        weight: Column,
        unrolled: Unrolled | None = None,
        scale: Any = 1,
        meanwhile: Work = nothing,
    ) -> Column:
        """Takes arrays or tensors, as replay holds them, and returns the TD errors in kind. It
        gives them to `meanwhile` too, for work that needs no new weights."""
        network, adam = self.network, self.adam
        online, target = network.actor, self._target
        if self._noisy:
            online, target = (tower.draw(self.generator) for tower in self._noisy)
        first, second = fused_of(online), fused_of(target)
        if self._switches and first and second:
            td_errors, metrics = q_gradient(first, second, batch, weight, self._switches)
        else:
            td_errors, metrics = self._gradient(online, target, batch, weight, unrolled)
        if self._noisy:
            self._noisy[0].backward()
        work = partial(meanwhile, td_errors)
        self.descend(adam, self.lr, network.actor, rows=len(weight), scale=scale, meanwhile=work)
        adam.pull(network.target, self.settings.tau)

        self.log(metrics)
        if self.forecaster_is_due():
            self.train_forecaster(self._tensor(batch.observation), self._tensor(batch.label))
        return td_errors

    def _gradient(
        self,
        online: Tower,
        target: Tower,
        batch: Transitions,
        weight: Column,
        unrolled: Unrolled | None,
    ) -> tuple[Column, dict[str, Any]]:
        network, batch = self.network, Transitions._make(map(self._tensor, batch))
        if unrolled:  # one pass gives the outputs at each observation and at each next one
            unrolled = Unrolled._make(map(self._tensor, unrolled))
            features = network.features(unrolled.observation)
            inputs = Inputs(features, None, unrolled.state, unrolled.positions)
            next_target = target.forward(inputs).output.chunk(2, 1)[1]
            output, next_online = online.record(inputs).chunk(2, 1)
            next_chooser = next_online if self.settings.double else next_target
        else:
            inputs = Inputs(network.features(batch.next_observation), batch.next_mask)
            next_target = target.forward(inputs).output
            next_chooser = online.forward(inputs).output if self.settings.double else next_target
            output = online.record(Inputs(network.features(batch.observation), batch.mask))
        outputs = (output, next_target, next_chooser)
        d_output, td_errors, metrics = self._loss(*outputs, batch, self._tensor(weight))
        online.backward(torch.cat([d_output, 0 * d_output], 1) if unrolled else d_output)
        return td_errors if isinstance(weight, Tensor) else td_errors.cpu().numpy(), metrics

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
        d_output = q_head_backward(loss.d_taken, batch.action, mask, dueling)
        if batch.guide.shape[1] and len(support) == 1:  # a dueling head adds the same to each
            pull = q_guidance(output[: len(mask)], mask, batch.guide.T)
            d_output[: len(mask)] += pull * (weight / len(weight))
        return d_output, loss.td_error, metrics

    def _tensor(self, column: Column) -> Tensor:
        return column if isinstance(column, Tensor) else torch.from_numpy(column).to(self.device)

    def _all_have_rows(self) -> bool:
        """Learners step together, so one with an empty buffer holds back the rest."""
        self._ready = self._ready or not self.peers.total(int(not len(self.replay)))
        return self._ready

    def _undo(self) -> Callable[[], None]:
        """The new rows stay in replay, since nothing is wrong with them."""
        undo_the_rest, steps_due = super()._undo(), self._steps_due

        def undo() -> None:
            undo_the_rest()
            self._steps_due = steps_due
            if self.replay.priorities:
                self.replay.priorities.restore(self._replaced)

        return undo

    def shared_state(self) -> dict[str, Any]:
        return super().shared_state() | {"owed": self._steps_due}

    def set_shared_state(self, state: dict[str, Any]) -> None:
        super().set_shared_state(state)
        self._steps_due, self._ready = state["owed"], False

    def get_state(self, copy: bool = True) -> dict[str, Any]:
        return super().get_state() | {"replay": snapshot(self.replay.get_state(), copy)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self.graphs:  # replay gets new arrays
            self.graphs.forget()
        if "transitions" in state:
            self.replay.set_state_of_format_1(state["replay"], state["transitions"])
        else:
            self.replay.set_state(state["replay"])
