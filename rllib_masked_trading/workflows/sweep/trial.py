"""One trial: an experiment trained with one or more seeds, and scored on validation as it goes."""

import io
import json
import statistics
import tempfile
import time
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from rllib_masked_trading.data.dataset import Dataset, prepare
from rllib_masked_trading.data.splits import Span
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import write_file
from rllib_masked_trading.policy import store
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.sweep.outcomes import Outcome
from rllib_masked_trading.workflows.train.algorithm import Training, training_market


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    seeds: int = 1
    periods: dict[str, Span] | None = None  # in place of the experiment's split

    def bundles(self) -> list[dict[str, float]]:
        """The seeds share one driver, and each has its own runners and learners."""
        driver, *others = self.experiment.run.bundles()
        return [driver, *others * self.seeds]

    @property
    def cpus(self) -> float:
        return sum(bundle["CPU"] for bundle in self.bundles())

    def check(self, shared: Dataset) -> None:
        """Refuse now what would fail in an actor: too few bars, or a rule that cannot apply."""
        training_market(self.experiment, self.dataset(shared))

    def dataset(self, shared: Dataset) -> Dataset:
        """`shared` if it suits, or else its bars with other features and scaling."""
        data, spec, bars = self.experiment.data, shared.spec, shared.bars
        same = (data.features, data.feature_columns, data.window)
        if self.periods is None and same == (spec.features, spec.columns, spec.window):
            return shared
        if not data.source_name.startswith("synthetic:"):  # as if only its own had been read
            unused = set(spec.columns) - set(data.feature_columns)
            bars = replace(bars, columns={k: v for k, v in bars.columns.items() if k not in unused})
        return prepare(data, bars, periods=self.periods)


class _Seed:
    """A training, and the best policy that it has shown on validation."""

    def __init__(self, experiment: Experiment, dataset: Dataset) -> None:
        self.run, self.dataset = experiment.run, dataset
        self.training = Training(experiment, dataset)
        self.history: list[dict[str, Any]] = []
        self.best = -float("inf")

    def advance(self, steps: int) -> bool:
        """False if the last sample already went past `steps`, so that nothing new was scored."""
        if self.training.steps >= steps:
            self.history.append(self.history[-1])
            return False
        line = self.training.advance(steps)
        self.history.append(line | {"validation_score": self._validate(self.training.policy())})
        return True

    def _validate(self, policy: Policy) -> float:
        result = run_policy(policy, self.dataset, "validation")
        score = result.score(self.run.metric)
        if score > self.best:
            times = pd.DatetimeIndex(result.curve.time[1:].astype("M8[us]"), tz="UTC")
            self.returns = pd.Series(result.returns, times.rename("timestamp"), name="return")
            self.best, self.policy = score, policy
        return score

    def save(self, folder: Path) -> None:
        self.training.save(folder / "training")
        self.policy.save(folder / "policy")
        write_file(folder / "history.json", json.dumps(self.history).encode())

    def restore(self, folder: Path) -> None:
        self.training.restore(folder / "training")
        self._validate(Policy(*store.read_policy(folder / "policy")))
        self.history = json.loads((folder / "history.json").read_bytes())


class Trial:
    """It never trades the test period."""

    def __init__(self, job: Job, shared: Dataset) -> None:
        self._job, self._shared = job, shared
        self._seeds: list[_Seed] = []

    def advance(self, outcome: Outcome, state: bytes | None = None) -> float:
        """Train to the next validation, from `state` if given. Returns the latest median score."""
        began, run = time.perf_counter(), self._job.experiment.run
        if not self._seeds:
            dataset = self._job.dataset(self._shared)
            for seed in range(run.seed, run.seed + self._job.seeds):
                experiment = self._job.experiment.with_overrides({"run.seed": seed})
                self._seeds.append(_Seed(experiment, dataset))
        if state:
            with tempfile.TemporaryDirectory() as folder:
                zipfile.ZipFile(io.BytesIO(state)).extractall(folder)
                for each in self._seeds:
                    each.restore(Path(folder, str(each.run.seed)))
        stage = len(self._seeds[0].history) + 1
        steps = -(-run.steps * stage // run.validations)
        outcome.tries = sum(each.advance(steps) for each in self._seeds)

        median = sorted(self._seeds, key=lambda each: each.best)[(len(self._seeds) - 1) // 2]
        curves = [[line["validation_score"] for line in each.history] for each in self._seeds]
        outcome.scores = [statistics.median(max(c[: i + 1]) for c in curves) for i in range(stage)]
        outcome.seed_scores = [each.best for each in self._seeds]
        outcome.seed, outcome.steps = median.run.seed, median.training.steps
        outcome.history, outcome.returns = median.history, median.returns
        outcome.policy = (median.policy.manifest, median.policy.tensors)
        outcome.seconds = time.perf_counter() - began
        outcome.status = "completed" if stage >= run.validations else "running"
        return statistics.median(curve[-1] for curve in curves)

    def state(self) -> bytes:
        """A zip archive with a folder for each seed."""
        buffer = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(buffer, "w") as archive:
            for each in self._seeds:
                each.save(Path(folder, str(each.run.seed)))
            for path in Path(folder).rglob("*"):
                archive.write(path, path.relative_to(folder))
        return buffer.getvalue()

    def close(self) -> None:
        while self._seeds:
            self._seeds.pop().training.close()
