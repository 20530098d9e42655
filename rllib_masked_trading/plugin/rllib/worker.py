"""A remote learner. One of `run.learners` is handed its rollouts, and one of `run.workers` samples
them for itself, as in DD-PPO (Wijmans et al. 2020)."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import ray

from rllib_masked_trading.envs.info_numbers import Totals, summed
from rllib_masked_trading.learning.dqn.resharding import State
from rllib_masked_trading.learning.peers import PeersLost
from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.learning.rollout.episode_returns import FINISHED
from rllib_masked_trading.plugin.distributed.exchange import Exchange
from rllib_masked_trading.plugin.distributed.rendezvous import Host, Meeting, Place, this_host
from rllib_masked_trading.plugin.failure import Failure, guarded
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import EnvCreator
from rllib_masked_trading.plugin.rllib.runner import SampleRequest
from rllib_masked_trading.plugin.rllib.sources import pick_device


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
    numbers: Totals
    logged: list[dict[str, Any]]  # by callbacks
    warnings: list[str]
    shared: State  # empty, but for the first worker's
    broken: str | None  # why it stopped short of its goal


class Worker:
    """A learner and perhaps a runner. `ping` and `give_up` have a thread of their own."""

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

    def start(self, config: ArrayConfig, creator: EnvCreator, index: int, market: Any) -> None:
        """`index` counts from 1 and names its random streams. A replacement has the same."""
        config = config.copy(copy_frozen=False)
        self.runner: Any = None
        if config.workers:
            config.num_gpus_per_env_runner = config.num_gpus_per_learner = config.gpus_per_worker
        gpus = config.num_gpus_per_learner
        device = pick_device(gpus, f"run.gpus_per_{'worker' if config.workers else 'learner'}")
        self._exchange = Exchange(gpus, device, config.sample_timeout_s)
        if config.workers:
            own = {"env_creator": creator, "worker_index": index}
            self.runner = config.env_runner_cls(config=config, **own)
        self.learner = config.learner_class(config=config)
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

    def advance(self, goal: float, given: list[Rollout] | None = None) -> Report:
        """Learn until the steps of all reach `goal`, and at least once: from a share of the
        rollouts that all are `given`, or else from its own."""
        runner, learner, peers = self.runner, self.learner, self.learner.peers
        metrics: dict[str, list[float]] = defaultdict(list)
        samples: list[tuple[int, np.ndarray]] = []  # the steps and the episodes of each
        numbers: Totals = {}
        broken = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                while not metrics or self._steps < goal:
                    if given:
                        own, sampled = self._share_of(given), sum(each.steps for each in given)
                    else:
                        sample = runner.fill(self._request(self._steps))
                        own, steps = [sample.rollout], sample.rollout.steps
                        # A market spends no step on a reset, so every worker has as many.
                        sampled = steps * peers.count if runner.market else peers.total(steps)
                        numbers = summed([numbers, sample.numbers])
                    for name, value in learner.learn(own, self._steps + sampled, sampled).items():
                        metrics[name].append(value)
                    self._steps += sampled
                    samples += [] if given else [(sample.rollout.steps, sample.episodes)]
            except PeersLost as error:
                peers.give_up()
                broken = str(error)
        return Report(
            steps=self._steps,
            steps_of_its_own=sum(steps for steps, _ in samples),
            node=ray.get_runtime_context().get_node_id(),
            metrics={name: sum(values) / len(values) for name, values in metrics.items()},
            episodes=np.concatenate([np.empty(0, FINISHED), *(ended for _, ended in samples)]),
            numbers=numbers,
            logged=[runner.get_metrics()] if runner and runner.hooks else [],
            warnings=[str(each.message) for each in caught if each.category is UserWarning],
            shared={} if peers.rank else learner.trainer.shared_state(),
            broken=broken,
        )

    def _share_of(self, rollouts: list[Rollout]) -> list[Rollout]:
        learner = self.learner
        place = learner.peers.rank, learner.peers.count
        shards = [each.to(learner.device).shard(*place) for each in rollouts]
        if place == (learner.rank, learner.config.num_learners):
            return shards
        # With a learner missing these are other envs, which replay must not join to those before.
        return [replace(each, stream=hash((each.stream, *place))) for each in shards]

    def progress(self) -> Progress:
        return Progress(self._steps, self.learner.trainer.shared_state())

    def get_state(self) -> tuple[State, State]:
        """What it alone has of its trainer's state, and its sampler's."""
        trainer = self.learner.trainer
        state, shared = trainer.get_state(copy=False), trainer.shared_state()
        own = {k: v for k, v in state.items() if k not in shared}
        return own, self.runner.sampling_state() if self.runner else {}

    def set_state(self, steps: int, learning: State, sampling: State | None) -> None:
        self._steps = steps
        self.learner.resume(learning)
        if sampling and self.runner:
            self.runner.resume_sampling(self._request(steps), sampling)

    def stop(self) -> None:
        if self.runner:
            self.runner.stop()
        self.learner.shutdown()

    def _request(self, steps: int) -> SampleRequest:
        return SampleRequest(self.learner.acting_weights(), steps, self._market[0])
