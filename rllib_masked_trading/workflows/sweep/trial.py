"""One trial: an experiment trained with one or more seeds, and scored on validation as it goes."""

import io
import itertools
import json
import statistics
import tempfile
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from rllib_masked_trading.data.periods import Span
from rllib_masked_trading.evaluation.episode_metric import merit
from rllib_masked_trading.evaluation.statistics.overfitting import BlockSums, block_sums
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, StoredPolicy
from rllib_masked_trading.workflows.tasks.protocol import Task
from rllib_masked_trading.workflows.train.algorithm import Training
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics, Validation
from rllib_masked_trading.workflows.train.loop import Loop, validation_step
from rllib_masked_trading.workflows.train.warm_start import Parent

CHECKPOINT = "training"  # in each seed's folder of a trial's state


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    seeds: int = 1
    periods: dict[str, Span] | None = None  # in place of the experiment's split
    parent: Parent | None = None  # to start from

    def bundles(self) -> list[dict[str, float]]:
        """The seeds share one driver, and each has its own runners, learners or workers."""
        driver, *others = self.experiment.run.bundles()
        return [driver, *others * self.seeds]

    @property
    def cpus(self) -> float:
        return sum(bundle["CPU"] for bundle in self.bundles())


@dataclass
class _Stages(Callback):
    """One seed's record, with an entry for each of `run.validations` that it has passed."""

    history: list[Metrics] = field(default_factory=list)  # the latest value of each metric
    blocks: list[BlockSums] = field(default_factory=list)  # of each checkpoint that was scored
    _line: Metrics = field(default_factory=dict)

    def on_iteration(self, metrics: Metrics) -> None:
        self._line |= metrics

    def on_validation(self, validation: Validation) -> None:
        self.history.append(self._line)
        self.blocks.append(block_sums(validation.returns.to_numpy()))
        self._line = {}

    def best_so_far(self) -> list[Metrics]:
        return [*itertools.accumulate(self.history, lambda *lines: max(lines, key=_merit))]


def _merit(line: Metrics) -> float:
    return merit(line["validation_score"], line.get("validation_unfinished", 0))


class Trial:
    """A training loop for each seed, run a stage at a time. It never trades the test period."""

    def __init__(self, job: Job, shared: Task) -> None:
        self._job, self._shared = job, shared
        self._loops: dict[int, Loop] = {}  # by seed
        self._stages: dict[int, _Stages] = {}

    def advance(self, outcome: Outcome, state: bytes | None = None) -> float:
        """Train to the next validation, from `state` if given. Returns the latest median merit."""
        began, run = time.perf_counter(), self._job.experiment.run
        if not self._loops:
            self._start()
        if state:
            self._restore(state)
        stage = len(self._stages[run.seed].history) + 1
        steps, outcome.tries = validation_step(run, stage), 0
        for seed, loop in self._loops.items():
            stages = self._stages[seed]
            if loop.training.steps < steps:
                loop.run(steps, [stages])
                outcome.tries += 1
            else:  # the last sample went past this stage too, so there is nothing new to score
                stages.history.append(stages.history[-1])
        self._describe(outcome)
        outcome.seconds = time.perf_counter() - began
        outcome.status = "completed" if stage >= run.validations else "running"
        return statistics.median(_merit(stages.history[-1]) for stages in self._stages.values())

    def _start(self) -> None:
        job = self._job
        task = self._shared.for_trial(job.experiment, job.periods)
        task = job.parent.scaled(task) if job.parent else task
        with ray_private.in_bundles_by_turn():  # which is the order of `Job.bundles`
            for seed in job.experiment.run.repeated_seeds(job.seeds):
                training = Training(task, job.parent, seed)
                self._loops[seed], self._stages[seed] = Loop(training), _Stages()

    def _describe(self, outcome: Outcome) -> None:
        best = {seed: loop.best for seed, loop in self._loops.items() if loop.best}
        median = sorted(best, key=lambda seed: best[seed].merit)[(len(best) - 1) // 2]
        by_stage = [*zip(*(stages.best_so_far() for stages in self._stages.values()), strict=True)]
        outcome.scores = [statistics.median(s["validation_score"] for s in own) for own in by_stage]
        outcome.merits = [statistics.median(map(_merit, own)) for own in by_stage]
        outcome.seed_scores = [validation.score for validation in best.values()]
        outcome.blocks = [stages.blocks for stages in self._stages.values()]
        outcome.seed, outcome.steps = median, self._loops[median].training.steps
        outcome.history, outcome.returns = self._stages[median].history, best[median].returns
        outcome.policy = StoredPolicy(best[median].policy.manifest, best[median].policy.tensors)

    def state(self) -> bytes:
        """A zip archive with a folder for each seed."""
        buffer = io.BytesIO()
        with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(buffer, "w") as archive:
            for seed, loop in self._loops.items():
                folder, stages = Path(name, str(seed)), self._stages[seed]
                loop.save(folder / CHECKPOINT, folder / "policy")
                (folder / "history.json").write_text(json.dumps(stages.history))
                (folder / "blocks.json").write_text(json.dumps(stages.blocks))
            for path in Path(name).rglob("*"):
                archive.write(path, path.relative_to(name))
        return buffer.getvalue()

    def _restore(self, state: bytes) -> None:
        with tempfile.TemporaryDirectory() as name:
            zipfile.ZipFile(io.BytesIO(state)).extractall(name)
            for seed, loop in self._loops.items():
                folder = Path(name, str(seed))
                stages = _Stages(json.loads((folder / "history.json").read_bytes()))
                if (folder / "blocks.json").exists():  # version 1 has none
                    stages.blocks = json.loads((folder / "blocks.json").read_bytes())
                loop.restore(folder / CHECKPOINT, folder / "policy", stages.history)
                self._stages[seed] = stages

    def close(self) -> None:
        while self._loops:
            self._loops.popitem()[1].training.close()
