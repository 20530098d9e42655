"""The one scheduler of `run.workers` and `run.learners`: it starts them, links them, and mends
their group.

Ray Train would restart the whole group from a checkpoint when one is lost, and Ray does not notice
an actor that is frozen. Here the others lose at most one update, so we watch them ourselves.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.dqn.resharding import State
from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.plugin.distributed.rendezvous import Meeting
from rllib_masked_trading.plugin.failure import Failure, unwrapped
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import EnvCreator
from rllib_masked_trading.plugin.rllib.sampling import share
from rllib_masked_trading.plugin.rllib.worker import Progress, Report, Worker

LOOK_SECONDS = 0.5
SILENT_LOOKS = 60  # counted and not timed, so that a driver that was suspended blames nobody
MAX_DEATHS = 3  # in a row in one place, after which it stays empty
MAX_TRIES = 5  # at one update
STOP_SECONDS = 5

_Actor = ray.remote(concurrency_groups={"control": 1})(Worker)


class WorkerGroup:
    """Workers are known by an index from 1. Their ranks close up when one is missing."""

    def __init__(
        self, config: ArrayConfig, creator: EnvCreator, market: Market | None, shared: State
    ) -> None:
        self._config, self._creator = config, creator
        self._role = "worker" if config.workers else "learner"
        # In a list, as Ray would fetch a bare reference.
        self._market = [share(market) if market and config.workers else None]
        self.progress = Progress(0, shared)
        self.members: dict[int, ActorHandle] = {}
        self._starting: dict[ray.ObjectRef, tuple[int, ActorHandle]] = {}
        self._deaths: Counter[int] = Counter()
        self._meeting, self._grouped, self._trouble = 0, False, ""
        try:
            for index in range(1, config.remote_learners + 1):
                self._start(index)
            # All of them, so that a run can be repeated. But a lost node may never come back.
            while any(not self._deaths[index] for index, _ in self._starting.values()):
                self._admit(LOOK_SECONDS)
        except BaseException:
            self.stop()
            raise

    def advance(self, goal: float, rollouts: list[Rollout] | None = None) -> list[Report]:
        """Train until `goal` steps, whoever is lost on the way. Learners need `rollouts` that
        reach it."""
        given = ray.put(rollouts) if rollouts else None
        reports: list[Report] = []
        tries = 0
        while tries < MAX_TRIES:
            before = self.progress.steps
            self._gather()
            if self._grouped or self._regroup():
                self._grouped, count = False, len(self.members)  # until this has ended well
                answers = list(self._ask_all(Worker.advance, goal, given).values())
                reports += answers
                if len(answers) == count and not any(answer.broken for answer in answers):
                    self.progress = Progress(answers[0].steps, answers[0].shared)
                    self._grouped = True
                    for index in self.members:
                        self._deaths[index] = 0
                    return reports
                # Some may have finished the update that the others took back.
                for progress in self._ask_all(Worker.progress).values():
                    if progress.steps > self.progress.steps:
                        self.progress = progress
                if self.progress.steps >= goal:
                    return reports
            tries = 0 if self.progress.steps > before else tries + 1
        raise UserError(
            f"the {self._role}s failed {MAX_TRIES} times at step {self.progress.steps:,}: "
            f"{self._trouble}. They must be able to reach each other on any TCP port"
        )

    def foreach(
        self, function: Callable[[Worker], Any], indices: Collection[int] | None = None
    ) -> dict[int, Any]:
        """By index, the answers of those that live, once they hold the newest weights."""
        self._gather()
        if not self._grouped:
            self._regroup()
        return self._ask(function, {i: () for i in self.members if indices is None or i in indices})

    def go_on_from(self, progress: Progress) -> None:
        self.progress, self._grouped = progress, False

    def get_state(self) -> tuple[list[State], dict[str, State]]:
        """Each worker's trainer, with what they share in the first alone; by index, its sampler."""
        states: dict[int, Any] = {}
        while not states:
            self._gather()
            states = self._ask_all(Worker.get_state)
        first, *others = (trainer for trainer, _ in states.values())
        samplers = {str(index): sampler for index, (_, sampler) in states.items()}
        return [self.progress.shared | first, *others], samplers

    def set_state(
        self, progress: Progress, trainers: list[State], samplers: Mapping[str, State]
    ) -> None:
        self.go_on_from(progress)
        self._gather()
        own = {i: (progress.steps, trainers[i - 1], samplers.get(str(i))) for i in self.members}
        self._ask(Worker.set_state, own)

    def stop(self) -> None:
        closing = [actor.apply.remote(Worker.stop) for actor in self.members.values()]
        _ready(closing, STOP_SECONDS)  # for envs to close
        for actor in (*self.members.values(), *(actor for _, actor in self._starting.values())):
            ray.kill(actor)
        self.members, self._starting = {}, {}

    def _start(self, index: int) -> None:
        bundle = self._config.learner_bundle()
        cpus, gpus = bundle.pop("CPU"), bundle.pop("GPU", 0)
        actor = _Actor.options(num_cpus=cpus, num_gpus=gpus, resources=bundle).remote()
        ready = actor.apply.remote(Worker.start, self._config, self._creator, index, self._market)
        self._starting[ready] = index, actor

    def _admit(self, seconds: float) -> None:
        """Take in those that have started."""
        for ready in _ready(self._starting, seconds):
            index, actor = self._starting.pop(ready)
            self.members = dict(sorted((self.members | {index: actor}).items()))
            self._grouped = False
            try:
                unwrapped(ray.get(ready))
            except RayError as error:
                self._lose(index, _cause(error))

    def _gather(self) -> None:
        """Never waits for a newcomer, unless nobody else is left."""
        self._admit(0)
        for _ in range(int(self._config.sample_timeout_s / LOOK_SECONDS)):
            if self.members or not self._starting:
                break
            self._admit(LOOK_SECONDS)
        if not self.members:
            raise UserError(
                f"no {self._role} is left at step {self.progress.steps:,}, and no new one started: "
                f"{self._trouble}"
            )

    def _regroup(self) -> bool:
        self._meeting += 1
        count, hosts = len(self.members), self._ask_all(Worker.host)
        places = self._ask_all(Worker.listen, [*hosts.values()])
        if len(places) < count:
            return False
        meeting, progress = Meeting.at([*places.values()]), ray.put(self.progress)
        errors = self._ask_all(Worker.join, self._meeting, meeting, progress)
        self._trouble = next(filter(None, errors.values()), self._trouble)
        self._grouped = len(errors) == count and not any(errors.values())
        return self._grouped

    def _ask_all(self, method: Callable[..., Any], *args: Any) -> dict[int, Any]:
        return self._ask(method, dict.fromkeys(self.members, args))

    def _ask(self, method: Callable[..., Any], arguments: Mapping[int, tuple]) -> dict[int, Any]:
        """The answers of those that live, in order. After any fault the rest are told to give up,
        since a host that is cut off closes no connection."""
        waiting = {self.members[i].apply.remote(method, *own): i for i, own in arguments.items()}
        answers: dict[int, Any] = {}
        pings: dict[int, ray.ObjectRef] = {}
        silent: Counter[int] = Counter()
        told = lost = False
        patience = self._config.sample_timeout_s / LOOK_SECONDS  # for one that is told to give up
        while waiting:
            for answer in _ready(waiting, LOOK_SECONDS):
                index = waiting.pop(answer)
                try:
                    answers[index] = ray.get(answer)
                except RayError as error:
                    self._lose(index, _cause(error))
            back = set(_ready(pings.values(), 0))
            patience -= told
            for answer, index in [*waiting.items()]:
                if index not in pings or pings[index] in back:
                    pings[index], silent[index] = self.members[index].ping.remote(), 0
                silent[index] += 1
                if silent[index] > SILENT_LOOKS or patience < 0:
                    del waiting[answer]
                    silence = f"silent for {SILENT_LOOKS * LOOK_SECONDS:g} s"
                    self._lose(index, "stuck, perhaps in its env" if patience < 0 else silence)
            lost = len(answers) + len(waiting) < len(arguments)
            if not told and (lost or any(map(_stopped_short, answers.values()))):
                told, self._grouped = True, False
                for actor in self.members.values():
                    actor.give_up.remote(self._meeting)
        if not lost:
            broken = (answer.broken for answer in answers.values() if isinstance(answer, Report))
            self._trouble = next(filter(None, broken), self._trouble)
        return {index: unwrapped(answers[index]) for index in sorted(answers)}

    def _lose(self, index: int, cause: str) -> None:
        ray.kill(self.members.pop(index))
        self._deaths[index] += 1
        self._grouped, self._trouble = False, f"{self._role} {index} was lost ({cause})"
        replaced = self._deaths[index] <= MAX_DEATHS
        if replaced:
            self._start(index)
        warnings.warn(
            f"{self._trouble} after step {self.progress.steps:,}. The others continue"
            + (", and a new one joins when resources are free" if replaced else " without it"),
            stacklevel=1,
        )


def _ready(calls: Collection[ray.ObjectRef], seconds: float) -> list[ray.ObjectRef]:
    """Those that have ended when all have, or the time is up."""
    return ray.wait([*calls], num_returns=len(calls), timeout=seconds)[0] if calls else []


def _stopped_short(answer: object) -> bool:
    return isinstance(answer, Failure) or (isinstance(answer, Report) and bool(answer.broken))


def _cause(error: RayError) -> str:
    """Ray puts it last, after the actor's particulars."""
    return str(error).strip().rpartition("\n")[2].strip()[:300]
