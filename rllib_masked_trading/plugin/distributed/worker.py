"""A process that samples and learns from its own samples, as in DD-PPO (Wijmans et al. 2020)."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray

from rllib_masked_trading.learning.dqn.resharding import State
from rllib_masked_trading.learning.peers import PeersLost
from rllib_masked_trading.learning.rollout.episode_returns import FINISHED
from rllib_masked_trading.plugin.distributed.exchange import Exchange
from rllib_masked_trading.plugin.distributed.rendezvous import Host, Meeting, Place, this_host
from rllib_masked_trading.plugin.rllib.envs import EnvCreator
from rllib_masked_trading.plugin.rllib.failure import Failure, guarded
from rllib_masked_trading.plugin.rllib.runner import Order
from rllib_masked_trading.plugin.rllib.sources import pick_device

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig


class Progress(NamedTuple):
    """What all workers hold alike."""

    steps: int
    shared: State


class Report(NamedTuple):
    """Of the updates that one worker finished in one call."""

    steps: int  # of the run, after them
    steps_of_its_own: int
    node: str
    metrics: dict[str, float]
    episodes: np.ndarray  # FINISHED records
    logged: list[dict[str, Any]]  # by callbacks
    warnings: list[str]
    shared: State  # empty, but for the first worker's
    broken: str | None  # why it stopped short of its goal


class Worker:
    """A runner and a learner in one actor. `ping` and `give_up` have a thread of their own."""

    def __init__(self) -> None:
        self._exchange: Exchange | None = None
        self._meeting = -1

    def apply(self, method: Callable[..., Any], *args: Any) -> Any:
        answer = guarded(method, self, *args)
        if isinstance(answer, Failure):
            self.give_up(self._meeting)  # or the others would wait for this one
        return answer

    @ray.method(concurrency_group="control")
    def ping(self) -> None:
        pass

    @ray.method(concurrency_group="control")
    def give_up(self, meeting: int) -> None:
        """Leave the group of that meeting. A call that comes late leaves a newer one alone."""
        if self._exchange and meeting == self._meeting:
            self._exchange.give_up()

    def start(self, config: "ArrayConfig", creator: EnvCreator, index: int, market: Any) -> None:
        """`index` counts from 1 and names its random streams. A replacement has the same."""
        config = config.copy(copy_frozen=False)
        self._gpus = config.gpus_per_worker
        config.num_gpus_per_env_runner = config.num_gpus_per_learner = self._gpus
        device = pick_device(self._gpus, "run.gpus_per_worker")
        self._exchange = Exchange(self._gpus, device, config.sample_timeout_s)
        self.runner = config.env_runner_cls(config=config, env_creator=creator, worker_index=index)
        self.learner = config.learner_class(config=config, module=self.runner.module)
        self.learner.rank, self.learner.peers = index - 1, self._exchange
        self.learner.build()
        self._market, self._steps = market, 0

    def host(self) -> Host:
        return this_host()

    def listen(self, hosts: list[Host]) -> Place:
        assert self._exchange
        return self._exchange.listen(self.host(), hosts)

    def join(self, number: int, meeting: Meeting, progress: Progress) -> str | None:
        """Go on from `progress` in a new group, or say why it could not be made."""
        assert self._exchange
        self._meeting, self._steps = number, progress.steps
        self.learner.trainer.set_shared_state(progress.shared)
        try:
            self._exchange.join(meeting)
        except PeersLost as error:
            return str(error)
        return None

    def advance(self, goal: float) -> Report:
        """Sample and learn until the steps of all workers reach `goal`, and at least once."""
        runner, learner, peers = self.runner, self.learner, self.learner.peers
        metrics: dict[str, list[float]] = defaultdict(list)
        episodes: list[np.ndarray] = []
        own_steps, broken = 0, None
        with warnings.catch_warnings(record=True) as caught:
            try:
                while not episodes or self._steps < goal:
                    sample = runner.fill(self._order(self._steps))
                    sampled = peers.total(sample.rollout.steps)
                    update = learner.learn([sample.rollout], self._steps + sampled, sampled)
                    self._steps += sampled
                    own_steps += sample.rollout.steps
                    episodes.append(sample.episodes)
                    for name, value in update.metrics.items():
                        metrics[name].append(value)
            except PeersLost as error:
                peers.give_up()
                broken = str(error)
        return Report(
            steps=self._steps,
            steps_of_its_own=own_steps,
            node=runner.node,
            metrics={name: sum(values) / len(values) for name, values in metrics.items()},
            episodes=np.concatenate([np.empty(0, FINISHED), *episodes]),
            logged=[runner.get_metrics()] if runner.hooks else [],
            warnings=[str(each.message) for each in caught if each.category is UserWarning],
            shared={} if peers.rank else learner.trainer.shared_state(),
            broken=broken,
        )

    def progress(self) -> Progress:
        return Progress(self._steps, self.learner.trainer.shared_state())

    def get_state(self) -> tuple[State, State]:
        """What it alone has of its trainer's state, and its sampler's."""
        trainer = self.learner.trainer
        state, shared = trainer.get_state(), trainer.shared_state()
        return {k: v for k, v in state.items() if k not in shared}, self.runner.sampling_state()

    def set_state(self, steps: int, learning: State, sampling: State | None) -> None:
        self._steps = steps
        self.learner.resume(learning)
        if sampling:
            self.runner.resume_sampling(self._order(steps), sampling)

    def stop(self) -> None:
        self.runner.stop()

    def _order(self, steps: int) -> Order:
        return Order(self.learner.acting_weights(), steps, self._market[0])
