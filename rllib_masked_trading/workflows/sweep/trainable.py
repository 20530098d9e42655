"""Running trials on Ray Tune, for sweeps and walk-forward alike.

Results and checkpoints travel through Ray to the driver, which alone writes files. So the nodes
need no shared storage, and nothing that is kept depends on Tune's pickles.
"""

import copy
import gc
import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import BasicVariantGenerator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import allow_imports_from
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.workflows.cluster import environment, restoring_handlers
from rllib_masked_trading.workflows.sweep.outcomes import Outcome
from rllib_masked_trading.workflows.sweep.searcher import Searcher
from rllib_masked_trading.workflows.sweep.trial import Job, Trial
from rllib_masked_trading.workflows.tasks.protocol import Task

# A trial's config is a point of the space, and its number under "trial".
Config = dict[str, Any]

_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints even when silenced
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial has no score
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
}


class _Carried(tune.Checkpoint):
    """A checkpoint that holds its content, and has no files."""

    def __init__(self, path: str, state: bytes) -> None:
        super().__init__(path)
        self.state = state


class _Trainable(tune.Trainable):
    def setup(
        self,
        config: Config,
        job_of: Callable[[Config], Job],
        shared: Task,
        states: Mapping[int, ray.ObjectRef],
        keep_state: bool,
        import_paths: list[str],
    ) -> None:
        allow_imports_from(*map(Path, import_paths))
        self._job_of, self._shared, self._states = job_of, shared, states
        self._keep_state = keep_state
        self._trial: Trial | None = None
        self._state: bytes | None = None

    def step(self) -> dict[str, Any]:
        outcome = _blank(self.config)
        try:
            if self._trial is None:
                self._trial = Trial(self._job_of(self.config), self._shared)
                if self._state is None and outcome.trial in self._states:
                    self._state = ray.get(self._states[outcome.trial])
            state, self._state = self._state, None
            latest = self._trial.advance(outcome, state)
            if self._keep_state and outcome.status == "completed":
                outcome.state = self._trial.state()
        except Exception as error:  # raising would end this actor, and the next imports torch anew
            outcome.status, outcome.error = "failed", _described(error)
            return {"outcome": outcome, "done": True}
        scores = {"score": outcome.merit, "latest": latest, "stage": len(outcome.scores)}
        return {"outcome": outcome, "done": outcome.status == "completed", **scores}

    def save(self, checkpoint_dir: str | None = None) -> "ray_private.TrainingResult":
        assert self._trial
        checkpoint = _Carried(f"{ray_private.trial_folder(self)}/carried", self._trial.state())
        return ray_private.training_result(checkpoint, {"training_iteration": self.iteration})

    def restore(self, checkpoint_path: "ray_private.TrainingResult") -> None:
        self._state = checkpoint_path.checkpoint.state

    def reset_config(self, new_config: Config) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        if self._trial:
            self._trial.close()
        self._trial = self._state = None
        if not gc.get_freeze_count():  # so that freeing each later trial need not walk all of torch
            gc.collect()
            gc.freeze()


class _Collector(tune.Callback):
    """Hands on each trial when it ends, and when PBT checkpoints it."""

    def __init__(self, receive: Callable[[Outcome], None], earlier: Sequence[Outcome]) -> None:
        self._receive, self._earlier = receive, {outcome.trial: outcome for outcome in earlier}
        self._latest: dict[str, Outcome] = {}
        self.ended = 0

    def on_trial_start(self, trial: TuneTrial, **_: object) -> None:
        blank = _blank(trial.config)
        self._latest.setdefault(trial.trial_id, self._earlier.get(blank.trial, blank))

    def on_trial_result(self, trial: TuneTrial, result: dict[str, Any], **_: object) -> None:
        # Its arrays are views of Ray's copy, and would keep all of that alive, the state too.
        before, now = self._latest[trial.trial_id], copy.deepcopy(result.pop("outcome"))
        if now.status == "failed":
            now = replace(before, status="failed", error=now.error)
        else:  # PBT copies another trial's number with its config
            totals = {"tries": before.tries + now.tries, "seconds": before.seconds + now.seconds}
            now = replace(now, trial=before.trial, **totals)
        self._latest[trial.trial_id] = now

    def on_checkpoint(self, trial: TuneTrial, checkpoint: _Carried, **_: object) -> None:
        if trial.trial_id in self._latest:
            self._receive(replace(self._latest[trial.trial_id], state=checkpoint.state))

    def on_trial_complete(self, trial: TuneTrial, **_: object) -> None:
        self.ended += 1
        outcome = self._latest.pop(trial.trial_id)
        self._receive(
            replace(outcome, status="stopped") if outcome.status == "running" else outcome
        )

    def on_trial_error(self, trial: TuneTrial, **_: object) -> None:
        self.ended += 1
        outcome = self._latest.pop(trial.trial_id, None) or _blank(trial.config)
        error = "its process died twice, perhaps for lack of memory"
        self._receive(replace(outcome, status="failed", error=error))


def run_trials(
    job_of: Callable[[Config], Job],
    shared: Task,
    search: Sequence[Config] | Searcher,
    receive: Callable[[Outcome], None],
    *,
    scheduler: TrialScheduler | None = None,
    paused: Sequence[Outcome] = (),
    keep_state: bool = False,
) -> None:
    """Run each config, or each that a searcher proposes, on as much of the cluster as they fit.

    `job_of` is sent to every actor. `paused` trials go on from their states.
    """

    def resources(config: Config) -> tune.PlacementGroupFactory:
        try:
            return tune.PlacementGroupFactory(job_of(config).bundles())
        except UserError:  # the trial will fail with this error, and be recorded
            return tune.PlacementGroupFactory([{"CPU": 1}])

    shared.share()
    trainable = tune.with_parameters(
        _Trainable,
        job_of=job_of,
        shared=shared,
        states={outcome.trial: ray.put(outcome.state) for outcome in paused},
        keep_state=keep_state,
        import_paths=[path for path in sys.path if os.path.isabs(path)],
    )
    if isinstance(search, Searcher):
        space, count, proposer = {}, len(search.numbers), search
    else:  # Tune takes given points only for keys that it believes it is searching
        space, count = {key: tune.choice([0]) for key in search[0]}, len(search)
        proposer = BasicVariantGenerator(points_to_evaluate=list(search))
    collector = _Collector(receive, paused)
    with (
        _quiet(),
        restoring_handlers(signal.SIGINT, signal.SIGUSR1),  # Tune's would take the next Ctrl-C
        tempfile.TemporaryDirectory(prefix="masked-trading-tune-") as storage,
    ):
        # A `Tuner` would pickle itself to disk, with any credentials in its callbacks' URIs.
        tune.run(
            tune.with_resources(trainable, resources),
            config=space,
            search_alg=proposer,
            scheduler=scheduler,
            num_samples=count,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
            name=Path(storage).name,
            storage_path=storage,
            verbose=0,
            callbacks=[collector],
            max_failures=1,  # a node may be taken away
            raise_on_failed_trial=False,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_at_end=False),
        )
    if collector.ended < count:  # Tune answers Ctrl-C by ending its actors and returning
        raise KeyboardInterrupt


def _blank(config: Config) -> Outcome:
    return Outcome(config["trial"], {k: v for k, v in config.items() if k != "trial"})


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


@contextmanager
def _quiet() -> Iterator[None]:
    with environment(_ENVIRONMENT), warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"ray\.")
        for logger in map(logging.getLogger, ("ray.tune", "ray.train", "ray.air")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
