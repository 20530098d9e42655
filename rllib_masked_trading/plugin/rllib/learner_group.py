"""RLlib's LearnerGroup over a `WorkerGroup`, which schedules workers and remote learners alike."""

from collections.abc import Callable, Collection
from typing import Any

from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.utils.actor_manager import RemoteCallResults, ResultOrError

from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.plugin.rllib.learner import ArrayLearner
from rllib_masked_trading.plugin.rllib.worker import Progress, Report
from rllib_masked_trading.plugin.rllib.worker_group import WorkerGroup


class ArrayLearnerGroup(LearnerGroup):
    """The driver always has a `local` learner. If there are `remote` ones it only mirrors them,
    so that RLlib reads and writes their weights there."""

    is_remote = False  # or RLlib would start learners of its own, linked by open sockets
    remote: WorkerGroup | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.local: ArrayLearner = next(iter(super().foreach_learner(lambda own: own))).get()

    def advance(self, goal: float, rollouts: list[Rollout] | None = None) -> list[Report]:
        assert self.remote
        reports = self.remote.advance(goal, rollouts)
        self.local.trainer.set_shared_state(self.remote.progress.shared)
        return reports

    def publish(self) -> None:
        """Have the remote learners go on from the local one's weights."""
        if self.remote:
            shared = self.local.trainer.shared_state()
            self.remote.go_on_from(Progress(self.remote.progress.steps, shared))

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.publish()

    def restore_from_path(self, *args: Any, **kwargs: Any) -> None:
        super().restore_from_path(*args, **kwargs)
        self.publish()  # one component alone is restored without `set_state`

    def foreach_learner(
        self,
        func: Callable[..., Any],
        *,
        remote_actor_ids: Collection[int] | None = None,
        healthy_only: bool = True,  # the group has no others
        timeout_seconds: float | None = None,  # it gives up on a silent one by itself
        **kwargs: Any,
    ) -> RemoteCallResults:
        if not self.remote:
            return super().foreach_learner(func, **kwargs)
        indices = None if remote_actor_ids is None else [each + 1 for each in remote_actor_ids]
        results = RemoteCallResults()
        answers = self.remote.foreach(lambda worker: func(worker.learner, **kwargs), indices)
        for index, answer in answers.items():
            results.add_result(index - 1, ResultOrError(result=answer), None)
        return results

    def shutdown(self) -> None:
        if self.remote:
            self.remote.stop()
        super().shutdown()
