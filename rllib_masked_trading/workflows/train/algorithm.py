"""An experiment as live RLlib Algorithms. Needs a running Ray, and never sees the test period."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rllib_masked_trading.evaluation.tuning_dates import having_seen
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.workflows.storage.checkpoints import read_checkpoint, write_checkpoint
from rllib_masked_trading.workflows.tasks.protocol import Task
from rllib_masked_trading.workflows.train.callbacks import Metrics
from rllib_masked_trading.workflows.train.warm_start import Parent

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.algorithms import ArrayAlgorithm
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig


def manifest_of(network: NetworkSpec, task: Task, parent: Parent | None = None) -> Manifest:
    manifest = task.describe(network)
    manifest = parent.handed_down(manifest) if parent else manifest
    return having_seen(manifest, task.experiment.run.tuned_on)


def _config(task: Task, seed: int) -> "ArrayConfig":
    # RLlib takes seconds to import.
    from rllib_masked_trading.plugin.rllib.algorithms import CONFIGS
    from rllib_masked_trading.plugin.rllib.config import ITERATION_STEPS

    experiment = task.experiment
    run, algorithm = experiment.run, experiment.algorithm
    clamp = experiment.reward.model_dump(include={"clamp", "clamp_alpha", "clamp_moving_win_bound"})
    # The user has been told of idle keys, and each trial's config would tell them again.
    idle = [key for key in type(algorithm).model_fields if not experiment.uses(f"algorithm.{key}")]
    idle += [] if algorithm.forecaster.enabled else ["forecaster"]
    config = CONFIGS[algorithm.name]()
    task.configure(config)
    # A market's steps are so quick that even two workers would wait a tenth of their time.
    stride = run.stride if experiment.env else max(run.stride, 16 * run.workers)

    def gpus(share: float, remote: int) -> float:
        """The members take turns in the driver, so they reserve its share of a GPU together."""
        return share if remote or run.seeds == 1 else math.floor(share / run.seeds * 1e4) / 1e4

    return (
        config.env_runners(
            num_env_runners=run.runners,
            num_envs_per_env_runner=run.envs,
            num_gpus_per_env_runner=gpus(run.gpus_per_runner, run.runners),
        )
        .learners(
            num_learners=run.learners,
            num_cpus_per_learner=1,
            num_gpus_per_learner=gpus(run.gpus_per_learner, run.learners),
        )
        .training(
            **algorithm.model_dump(exclude={"name", *idle}),
            total_steps=run.steps,
            reward_clamp=clamp,
            torch_threads=run.threads,
            workers=run.workers,
            gpus_per_worker=run.gpus_per_worker,
            iteration_steps=-(-ITERATION_STEPS * stride // task.names),
        )
        .debugging(seed=seed)
    )


class Training:
    """An Algorithm for each of `run.seeds`. They take turns, and act as one policy."""

    def __init__(self, task: Task, parent: Parent | None = None, seed: int | None = None) -> None:
        """With a `parent`, the task must be one that it has `scaled`. `seed` is for `run.seed`."""
        self.task, self.experiment = task, task.experiment
        if seed is not None:
            self.experiment = self.experiment.with_overrides({"run.seed": seed})
        seeds = self.experiment.run.member_seeds
        configs = [_config(task, each) for each in seeds]
        ray_private.silence_deprecations()
        logging.getLogger("ray.rllib").setLevel(logging.ERROR)
        self.members: list[ArrayAlgorithm] = []
        with ExitStack() as stack:
            for config in configs:
                self.members.append(config.build_algo())
                stack.callback(self.members[-1].stop)
                self.members[-1].share_memory(len(seeds))
            if parent:
                parent.start(self.members)
            self._stack = stack.pop_all()
        network = self.algorithm.network_spec()
        if len(seeds) > 1:
            network = network.model_copy(update={"seeds": tuple(seeds)})
        self.manifest = manifest_of(network, task, parent)

    @property
    def algorithm(self) -> "ArrayAlgorithm":
        """The first member."""
        return self.members[0]

    @property
    def steps(self) -> int:
        """That every member has reached. One that lost a worker may have stopped at others."""
        return min(member.steps for member in self.members)

    def iterate(self, limit: int) -> Metrics:
        """One iteration, cut short on reaching `limit` steps. Returns its metrics, flat: the mean
        over the members, and the time of them all."""
        before, lines = self.steps, []
        for member in self.members:
            member.step_limit = limit
            if member.steps == before:
                lines.append(_flat(member.train()))
        seconds = sum(line["time_this_iter_s"] for line in lines)
        return _mean(lines) | {
            "steps": self.steps,
            "steps_per_second": (self.steps - before) / seconds,
            "time_this_iter_s": seconds,
            "timestamp": lines[-1]["timestamp"],
        }

    def advance(self, steps: int) -> None:
        """Train until `steps` have been sampled, with no validation. Benchmarks time this."""
        while self.steps < steps:
            self.iterate(steps)

    def policy(self) -> Policy:
        """A copy of the present weights."""
        return Policy(self.manifest, store.joined([m.network.tensors() for m in self.members]))

    def save(self, folder: Path) -> None:
        state, *others = (member.training_state(copy=False) for member in self.members)
        if others:
            members = {str(i): own for i, own in enumerate([state, *others])}
            state = {"steps": self.steps, "members": members}
        if self.manifest.ancestors:
            state["parent"] = self.manifest.ancestors[-1]
        write_checkpoint(folder, state, self.experiment, self.task.fingerprint)

    def restore(self, folder: Path) -> None:
        """Go on from a checkpoint, with this experiment's own hyperparameters."""
        state = read_checkpoint(folder)
        states = state.get("members", {"0": state})
        for i, member in enumerate(self.members):
            member.resume_training(states[str(i)])

    def close(self) -> None:
        self._stack.close()


def _flat(result: dict[str, Any]) -> Metrics:
    return {
        **{key: result[key] for key in ("training_iteration", "time_this_iter_s", "timestamp")},
        **result["env_runners"],
        **result["learners"]["default_policy"],
    }


def _mean(lines: Sequence[Metrics]) -> Metrics:
    """A value on which all agree stays as it is, so that a count remains a whole number."""
    keys = dict.fromkeys(key for line in lines for key in line)
    columns = {key: [line[key] for line in lines if key in line] for key in keys}
    return {key: own[0] if len(set(own)) == 1 else fmean(own) for key, own in columns.items()}
