"""What learning from rollouts involves in every algorithm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.errors import NonFiniteError
from rllib_masked_trading.learning.graphs import can_record, graphs_for
from rllib_masked_trading.learning.guidance import DECAY_SHARE
from rllib_masked_trading.learning.optimizer import Adam, lr_share, scheduled, shrink_inputs
from rllib_masked_trading.learning.peers import ALONE, Peers, PeersLost, Work, nothing
from rllib_masked_trading.learning.reward_clamp import RewardClamp
from rllib_masked_trading.learning.rollout.batch import Column, Rollout, join
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.state import new_generator, restore_generator, snapshot
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.building import seeded
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import Perceptron, fused_of
from rllib_masked_trading.networks.tower import Inputs, Tower

LEARNER_STREAM = 1  # runners' seeds use 0


class ClampSettings(Protocol):
    """What a trainer reads of an experiment's `reward` section."""

    @property
    def clamp(self) -> bool: ...
    @property
    def clamp_alpha(self) -> float: ...
    @property
    def clamp_moving_win_bound(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    """What a trainer is to do, and its place among the learners."""

    algorithm: AlgorithmSettings
    reward: ClampSettings | None = None
    total_steps: int = 1_000_000  # where the schedules end
    seed: int = 0
    rank: int = 0
    learners: int = 1
    peers: Peers = ALONE  # those of the learners that are there now


def not_finite(steps: int, what: str) -> NonFiniteError:
    return NonFiniteError(
        f"training stopped at step {steps:,} because {what} is not finite; "
        "check the rewards and observations, or lower the learning rate"
    )


def _copy(column: Column) -> Column:
    return column.clone() if isinstance(column, Tensor) else column.copy()


class Trainer(ABC):
    """Each learner has rows of its own. All hold the same weights, optimizer and clamp."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.plan, self.settings = network, plan, plan.algorithm
        self.device, self.peers = network.weights.device, plan.peers
        self.seed = np.random.SeedSequence([plan.seed, LEARNER_STREAM, plan.rank])
        self.generator = new_generator(self.seed, self.device)
        self.adam = Adam(network.weights.data, self.settings.grad_clip)
        if self.settings.muon:
            self.adam.use_muon(network.matrices)
        self._forecaster_adam = Adam(network.forecaster.data, None)
        network.attach(self.adam.gradient, self._forecaster_adam.gradient)
        view: Any = Tensor.numpy if devices.compiles(self.adam.weights) else Tensor.detach
        towers = filter(None, (network.actor, network.critic, network.predictor))
        self._input_weights = {tower: list(map(view, tower.input_weights())) for tower in towers}
        self.clamp = None
        if plan.reward and plan.reward.clamp:
            self.clamp = RewardClamp(
                plan.reward.clamp_alpha, plan.reward.clamp_moving_win_bound, self.device
            )
        self.steps, self.progress, self.guided = 0, 0.0, False
        self._unused_inputs: tuple[int, ...] = ()
        self._kept: list[Column] = []  # `_live`, where it never changes
        self._schedule_lr()
        self._logged: dict[str, list[Any]] = {}
        records = self.settings.cuda_graphs and plan.learners == 1 and not self.settings.compile
        self.graphs = graphs_for(network, self.generator) if records else None

    @abstractmethod
    def learn(self, shards: list[Rollout], sampled: int) -> None:
        """Learn from this learner's part of `sampled` new steps, as arrays or as tensors."""

    @torch.no_grad()
    def update(
        self, rollouts: Sequence[Rollout], steps: int, sampled: int | None = None
    ) -> dict[str, float]:
        """Learn from rollouts that bring the run to `steps`, and return what was logged.

        With peers, both are this learner's own, and `sampled` counts the new steps of all.
        """
        sampled = sum(rollout.steps for rollout in rollouts) if sampled is None else sampled
        self.schedule(steps, sampled)
        undo = self._undo()
        try:
            self.train_on(rollouts, sampled)
            self._share_buffers()
            metrics = self._drain()
            self.peers.confirm()
        except PeersLost:
            undo()
            raise
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            undo()
            raise not_finite(steps, ", ".join(broken))
        return metrics | {"lr": self.lr}

    def schedule(self, steps: int, sampled: int) -> None:
        """Set all that changes in the course of a run. A GPU reads it from `Dial`s."""
        self.steps, self.progress = steps, min((steps - sampled) / self.plan.total_steps, 1)
        self._schedule_lr()
        if not devices.compiles(self.adam.weights):
            self.adam.lr.set(self.lr)
            self._forecaster_adam.lr.set(self.settings.forecaster.lr * self._lr_share)

    def train_on(self, rollouts: Sequence[Rollout], sampled: int) -> None:
        """On a GPU, with a network that `can_record`, the host never waits in here."""
        # Others may draw, as dropout does, and their seed is read from the device.
        draws = not (isinstance(self.network.actor, Perceptron) or can_record(self.network))
        shards = self._clamped(rollouts)
        self.guided = any(shard.guide.shape[-1] for shard in shards)
        self._unused_inputs = shards[0].unused_inputs if shards else ()
        with seeded(self.generator) if draws else nullcontext():
            self.learn(shards, sampled)

    def in_a_graph(
        self, key: Hashable, work: Callable[[], Sequence[Tensor] | None]
    ) -> list[Tensor]:
        """`work()` as a CUDA graph. What Python does in it is done here, since a replay skips
        that: counting Adam's steps, and logging."""
        assert self.graphs
        adams = self.adam, self._forecaster_adam
        before = [adam.steps for adam in adams]

        def recorded() -> tuple:
            earlier, self._logged = self._logged, {}
            results = work() or ()
            logged, self._logged = self._logged, earlier
            names = [name for name, values in logged.items() for _ in values]
            values = torch.stack([value for values in logged.values() for value in values])
            taken = [adam.steps - steps for adam, steps in zip(adams, before, strict=True)]
            return results, names, values, taken

        turn = before[0] % self.settings.forecaster.every if self.network.forecasts else 0
        results, names, values, taken = self.graphs.run((key, turn), recorded)
        for name, value in zip(names, values.clone(), strict=True):
            self.log({name: value})
        for adam, steps, more in zip(adams, before, taken, strict=True):
            adam.counted(steps + more)
        return [result.clone() for result in results]

    def _schedule_lr(self) -> None:
        lr = self.settings.lr
        if isinstance(lr, tuple):
            self.lr = scheduled(lr, self.steps)
            self._lr_share = self.lr / max(value for _, value in lr)
        else:
            self._lr_share = lr_share(self.settings, self.progress)
            self.lr = lr * self._lr_share

    def _undo(self) -> Callable[[], None]:
        """A call that takes back all that gradient steps change. Nothing leaves the device."""
        adams = (self.adam, self._forecaster_adam)
        saved, counts = [_copy(column) for column in self._live()], [adam.steps for adam in adams]

        def undo() -> None:
            for column, value in zip(self._live(), saved, strict=True):
                column[...] = value
            for adam, count in zip(adams, counts, strict=True):
                adam.steps = count
            self._logged = {}

        return undo

    def _live(self) -> list[Column]:
        """All that gradient steps change. A module may replace a buffer, so it is asked again."""
        if self._kept:
            return self._kept
        moments = (moment for adam in (self.adam, self._forecaster_adam) for moment in adam.moments)
        clamp = self.clamp.get_state().values() if self.clamp else ()
        live = [*self.network.parameters(False), *self.network.buffers(), *moments, *clamp]
        if fused_of(self.network.actor):
            self._kept = [tensor.detach().numpy() for tensor in live if tensor.numel()]
        return self._kept or live

    def descend(
        self,
        adam: Adam,
        lr: float,
        *towers: Tower,
        rows: int | Tensor,
        scale: float = 1,
        meanwhile: Work = nothing,
    ) -> None:
        """One step, from the gradient of a mean over `rows`. `Peers.average` explains the rest."""
        self.peers.average(adam.gradient_column, rows, scale, meanwhile)
        rate = adam.step(lr)
        decay = self.settings.input_decay * (DECAY_SHARE if self.guided else 1)
        for tower in towers:
            unused = self._unused_inputs if isinstance(tower, Perceptron) else ()
            for weight in self._input_weights[tower] if decay or unused else ():
                shrink_inputs(weight, rate * decay, unused)

    def mean(self, values: Tensor) -> Tensor:
        """Over the values of all learners, however many each has."""
        if self.peers.count == 1:
            return values.mean()
        total = self.peers.sum(torch.stack([values.sum(), values.new_tensor(len(values))]))
        return total[0] / total[1]

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        for name, value in metrics.items():
            self._logged.setdefault(name, []).append(value)

    def loss_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function) if self.settings.compile else function

    def forecaster_is_due(self) -> bool:
        """Ask after the main network's step."""
        return self.network.forecasts and self.adam.steps % self.settings.forecaster.every == 0

    def train_forecaster(self, observations: Tensor, labels: Tensor) -> None:
        """One step on the plain mean squared error, over the rows that have a label."""
        predictor = self.network.predictor
        forecast, known = predictor.record(Inputs(observations)), ~labels.isnan()
        error, count = torch.where(known, forecast - labels, 0.0), known.sum().clamp(min=1)
        predictor.backward(2 * error / count)
        lr = self.settings.forecaster.lr * self._lr_share
        self.descend(self._forecaster_adam, lr, predictor, rows=known.sum())
        self.log({"forecast_loss": error.square().sum() / count})

    def _clamped(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        if not self.clamp:
            return list(rollouts)
        rollouts = [rollout.to(self.device) for rollout in rollouts]
        rewards = self.clamp(join([rollout.reward for rollout in rollouts], 1), self.peers)
        self.log(self.clamp.metrics())
        parts = rewards.split([rollout.reward.shape[1] for rollout in rollouts], 1)
        return [replace(r, reward=part) for r, part in zip(rollouts, parts, strict=True)]

    def _share_buffers(self) -> None:
        """Such as batch statistics, which follow each learner's own rows. As in torch's DDP."""
        for tower in (self.network.actor, self.network.critic):
            for buffer in tower.buffers() if tower and self.peers.count > 1 else ():
                buffer.copy_(self.peers.first(buffer))

    def _drain(self) -> dict[str, float]:
        """The mean of each logged value, in one read from the device."""
        self.log({"weight_norm": self.adam.norm()})
        if self.network.forecasts:
            self.log({"forecaster_norm": self._forecaster_adam.norm()})
        logged, self._logged = self._logged, {}
        tensors = [v for values in logged.values() for v in values if isinstance(v, Tensor)]
        read = iter(torch.stack(tensors).tolist() if tensors else ())
        return {
            name: sum(next(read) if isinstance(v, Tensor) else v for v in values) / len(values)
            for name, values in logged.items()
        }

    def _parts(self) -> dict[str, Any]:
        """The members that have state of their own."""
        parts = {"adam": self.adam, "forecaster_adam": self._forecaster_adam}
        return parts | ({"clamp": self.clamp} if self.clamp else {})

    def shared_state(self) -> dict[str, Any]:
        """The part of the state that is the same in every learner."""
        parts = {name: part.get_state() for name, part in self._parts().items()}
        return snapshot({"network": dict(self.network.state_dict())} | parts)

    def set_shared_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict({k: torch.tensor(v) for k, v in state["network"].items()})
        for name, part in self._parts().items():
            part.set_state(state[name])

    def get_state(self, copy: bool = True) -> dict[str, Any]:
        """Without a `copy`, its large arrays are good only until the next update."""
        return self.shared_state() | {"random": snapshot(self.generator.get_state())}

    def set_state(self, state: dict[str, Any]) -> None:
        self.set_shared_state(state)
        restore_generator(self.generator, state["random"])
