"""The `run` section of an experiment: how long, and on what."""

from datetime import datetime
from typing import ClassVar, Self

from pydantic import Field, model_validator

from rllib_masked_trading.evaluation.settings import Metric
from rllib_masked_trading.evaluation.tuning_dates import spans
from rllib_masked_trading.policy.saved.manifest import MAX_MEMBERS
from rllib_masked_trading.settings import Flat, Section


def bundle(gpus: float) -> dict[str, float]:
    """The resources of one process."""
    return {"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}


class RunSettings(Section):
    ADDED: ClassVar[Flat] = {
        "seeds": 1,
        "workers": 0,
        "gpus_per_worker": 0,
        "tuned_on": (),
        "validation_bars": None,
    }

    steps: int = Field(1_000_000, ge=1, le=10**15)
    """Env steps to sample, over all processes. The run ends with the sample that reaches them.
    A book's step is one bar of all its names, so its default is 2,000,000 / names, and at least
    10,000."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the weights, the episodes and every random draw."""
    seeds: int = Field(1, ge=1, le=MAX_MEMBERS)
    """The number of networks in an [ensemble](retraining.md#ensembles), each trained for
    `steps`."""
    envs: int = Field(256, ge=1, le=1 << 24)
    """Parallel envs in each worker or runner. Each name of a book counts as one, so this is rounded
    up to whole books."""
    workers: int = Field(0, ge=0, le=4096)
    """Processes that each sample and learn, and exchange only gradients and statistics. Use them
    in place of `runners` and `learners`."""
    gpus_per_worker: float = Field(0, ge=0, le=1)
    """A GPU, or a fraction of one, for each worker."""
    runners: int = Field(0, ge=0, le=10_000)
    """Remote env runners. 0 samples in the driver."""
    gpus_per_runner: float = Field(0, ge=0, le=1)
    """A GPU, or a fraction of one, for each runner; for the driver when `runners` is 0."""
    learners: int = Field(0, ge=0, le=1000)
    """Remote learners. 0 learns in the driver."""
    gpus_per_learner: float = Field(0, ge=0, le=1)
    """A GPU, or a fraction of one, for each learner; for the driver when `learners` is 0."""
    threads: int = Field(1, ge=1, le=1024)
    """Threads for the network in each process."""
    metric: Metric = "objective"
    """The metric that selects the best checkpoint on the validation period, after costs:
    `objective` ([the training objective](learning.md#choosing-a-checkpoint), annualized), `sharpe`,
    `sortino` or `total_return`. For an env it is `total_return`, or [a number from its
    info](envs.md#choose-by-your-own-number) as `min:NAME` or `max:NAME`."""
    validations: int = Field(10, ge=1, le=10_000)
    """How many times the policy is scored on the validation period, evenly spaced over the run."""
    validation_bars: int | None = Field(300_000, ge=1000)
    """If a symbol has more validation bars than this, only the dates of its latest so many are
    scored. `null` scores all of them, which on millions of bars takes longer than training."""
    checkpoint_every: int = Field(250_000, ge=1)
    """Steps between checkpoints. One is also written at the end, and on Ctrl-C or SIGTERM. The
    default grows with `workers`, `runners` and `envs`, and is at most a quarter of the run."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the latest checkpoints are kept."""
    tuned_on: tuple[tuple[datetime, datetime], ...] = ()
    """The date ranges on which these settings were tuned, each as `[start, end]` in UTC with the
    end excluded. They never count as held out. A sweep [fills this
    in](tuning.md#the-dates-of-a-sweep)."""

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        if any(start >= end for start, end in spans(self.tuned_on)):
            raise ValueError("write each pair of tuned_on as [start, end], with the start first")
        return self

    @model_validator(mode="after")
    def _check_shards(self) -> Self:
        if self.envs < self.learners:
            raise ValueError("each learner takes a share of the envs; give at least as many envs")
        if self.gpus_per_worker and not self.workers:
            raise ValueError("gpus_per_worker needs workers; set run.workers to 1 or more")
        for name in ("runners", "learners", "gpus_per_runner", "gpus_per_learner"):
            if self.workers and getattr(self, name):
                raise ValueError(
                    f"workers sample and learn by themselves; set run.{name} or run.workers to 0"
                )
        return self

    @property
    def member_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def repeated_seeds(self, times: int) -> range:
        """A `seed` for each repeat of this run, so that no two share a member."""
        return range(self.seed, self.seed + times * self.seeds, self.seeds)

    @property
    def stride(self) -> int:
        """How many times as many steps an iteration has as in one process. Workers wait while
        the driver calls on each, so the more there are, the more updates they make for a call."""
        return max(self.workers * min(self.workers, 32), 1)

    def bundles(self) -> list[dict[str, float]]:
        """The resources of each process: the driver, then each member's runners, learners or
        workers."""
        own_gpu = max(
            0 if self.runners else self.gpus_per_runner,
            0 if self.learners else self.gpus_per_learner,
        )
        gpus = [self.gpus_per_runner] * self.runners + [self.gpus_per_learner] * self.learners
        gpus += [self.gpus_per_worker] * self.workers
        return [bundle(share) for share in (own_gpu, *gpus * self.seeds)]
