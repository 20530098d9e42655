"""A sweep's searcher and scheduler, each of which can be rebuilt from its finished trials."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler
from ray.tune.search.sample import Domain

from rllib_masked_trading.workflows.sweep.outcomes import Outcome
from rllib_masked_trading.workflows.sweep.settings import Dimension, Point, Sweep


def propose(sweep: Sweep, number: int, finished: Iterable[Outcome]) -> Point:
    """The point for a trial: random, or by Optuna's TPE once there are enough scores to go on."""
    settings = sweep.settings
    scored = [outcome for outcome in finished if outcome.score is not None]
    if settings.search == "random" or len(scored) < min(max(settings.trials // 4, 3), 10):
        return sweep.random_point(number)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {key: _distribution(dimension) for key, dimension in settings.space.items()}
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=0, seed=(settings.seed * 1000 + number) % 2**32
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(
        optuna.trial.create_trial(params=outcome.point, distributions=space, value=outcome.merit)
        for outcome in scored
    )
    return study.ask(space).params


def _distribution(dimension: Dimension) -> optuna.distributions.BaseDistribution:
    low, high = dimension.ends
    if dimension.choice:
        return optuna.distributions.CategoricalDistribution(range(len(dimension.choice)))
    if dimension.randint:
        return optuna.distributions.IntDistribution(int(low), int(high))
    return optuna.distributions.FloatDistribution(low, high, log=bool(dimension.loguniform))


class Searcher(tune.search.Searcher):
    """Proposes a trial only when the cluster has room, so that it can use the latest scores."""

    def __init__(
        self, sweep: Sweep, numbers: Sequence[int], finished: Mapping[int, Outcome], cpus: float
    ) -> None:
        """`finished` grows as the sweep runs, and `cpus` is what the smallest trial takes."""
        super().__init__()
        self._sweep, self.numbers, self._finished = sweep, list(numbers), finished
        self._cpus, self._live = cpus, 0

    def suggest(self, trial_id: str) -> Point | str | None:
        if not self.numbers:
            return self.FINISHED
        # One more waits: it takes over the next free actor, and tells an autoscaler to grow.
        room = ray.cluster_resources().get("CPU", 0) // self._cpus + 1
        if self._live >= min(room, self._sweep.settings.concurrency or room):
            return None
        self._live += 1
        number = self.numbers.pop(0)
        return {"trial": number, **propose(self._sweep, number, self._finished.values())}

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        self._live -= 1


class _Population(PopulationBasedTraining):
    """Runs the trial whose last result is of the earliest stage.

    Ray's goes by the stage that a trial has copied. With room for only one, a trial could then
    train, lose and copy the same checkpoint for ever, while the one that it copies never runs.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._reported: dict[Trial, int] = {}

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        self._reported[trial] = result.get("stage", 0)  # a failed trial has none
        return super().on_trial_result(tune_controller, trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials = tune_controller.get_trials()
        waiting = (trial for trial in trials if trial.status in (Trial.PENDING, Trial.PAUSED))
        return min(waiting, key=lambda trial: self._reported.get(trial, 0), default=None)


def make_scheduler(sweep: Sweep, finished: Iterable[Outcome]) -> TrialScheduler | None:
    stages = sweep.experiment.run.validations
    if sweep.settings.scheduler == "pbt":
        space = {key: sweep.settings.space[key] for key in sweep.settings.mutable}
        return _Population(
            time_attr="stage",
            metric="latest",  # it copies the present weights, not the best so far
            mode="max",
            perturbation_interval=max(stages // 5, 1),
            hyperparam_mutations={key: _domain(dimension) for key, dimension in space.items()},
            custom_explore_fn=_within(space),
            log_config=False,
        )
    if sweep.settings.scheduler != "asha":
        return None
    asha = ASHAScheduler(
        time_attr="stage",
        metric="score",
        mode="max",
        max_t=stages,
        grace_period=max(stages // 5, 1),
        reduction_factor=2,
    )
    for outcome in finished:
        trial = SimpleNamespace(trial_id=f"earlier-{outcome.trial}")
        asha.on_trial_add(None, trial)
        for stage, score in enumerate(outcome.merits or outcome.scores, 1):
            asha.on_trial_result(None, trial, {"stage": stage, "score": score})
    return asha


def _domain(dimension: Dimension) -> list[int] | Domain:
    if dimension.choice:
        return list(range(len(dimension.choice)))
    if dimension.randint:
        return tune.randint(*dimension.randint)
    return (tune.uniform if dimension.uniform else tune.loguniform)(*dimension.ends)


def _within(space: Mapping[str, Dimension]) -> Callable[[Point], Point]:
    """PBT multiplies a value by 0.8 or 1.2, which would take a gamma of 0.9 past 1."""
    return lambda point: point | {key: space[key].clip(point[key]) for key in space}
