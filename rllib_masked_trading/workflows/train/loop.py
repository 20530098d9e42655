"""The training loop of train, tune and walk-forward: train, validate, keep the best, save."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rllib_masked_trading.evaluation.episode_metric import merit
from rllib_masked_trading.plugin.settings import RunSettings
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import read_policy, write_policy
from rllib_masked_trading.workflows.train.algorithm import Training
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics, Validation


def validation_step(run: RunSettings, number: int) -> int:
    """When a validation is due, counting from 1. Fixed, so that a resumed run meets the same."""
    return -(-run.steps * number // run.validations)


class Loop:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.best: Validation | None = None
        self._seconds = 0.0  # RLlib's own total starts again with each process

    def run(self, until: int, callbacks: Sequence[Callback]) -> bool:
        """Train until `until` steps have been sampled. False if a callback asked to stop."""
        training, run = self.training, self.training.experiment.run
        while training.steps < until:
            due = validation_step(run, training.steps * run.validations // run.steps + 1)
            metrics = training.iterate(min(due, until))
            self._seconds += metrics["time_this_iter_s"]
            metrics["time_total_s"] = self._seconds
            validation = self.validate() if training.steps >= due else None
            if validation:
                metrics["validation_score"] = validation.score
                if validation.unfinished:
                    metrics["validation_unfinished"] = validation.unfinished
            answers = [callback.on_iteration(dict(metrics)) for callback in callbacks]
            if validation:
                answers += [callback.on_validation(validation) for callback in callbacks]
            # Not any true value: `return tracker.log(...)` must not end a run.
            if any(answer is True or answer is np.True_ for answer in answers):
                return False
        return True

    def validate(self) -> Validation | None:
        """Score the present weights. None if there is no validation period."""
        return self._offer(self.training.policy())

    def _offer(self, policy: Policy) -> Validation | None:
        if not (scored := self.training.task.validate(policy)):
            return None
        score, returns, unfinished = scored
        validation = Validation(
            steps=self.training.steps,
            score=score,
            is_best=self.best is None or merit(score, unfinished) > self.best.merit,
            policy=policy,
            returns=returns,
            unfinished=unfinished,
        )
        if validation.is_best:
            self.best = validation
        return validation

    def policy(self) -> Policy:
        """The best on validation, or the present one while none has been validated."""
        return self.best.policy if self.best else self.training.policy()

    def save_policy(self, folder: Path) -> None:
        policy = self.policy()
        write_policy(folder, policy.manifest, policy.tensors)

    def save(self, checkpoint: Path, policy: Path) -> None:
        """The policy first: whoever finds the checkpoint counts on it."""
        self.save_policy(policy)
        self.training.save(checkpoint)

    def restore(self, checkpoint: Path, policy: Path, history: Sequence[Metrics]) -> None:
        """Go on from what `save` wrote, and the metrics up to then."""
        self.training.restore(checkpoint)
        self._seconds = history[-1].get("time_total_s", 0) if history else 0
        self.best = None
        # One saved before any validation is no rival: an unbroken run never had it.
        if policy.exists() and any("validation_score" in line for line in history):
            # With the experiment's own manifest: a stored one could name other code to import.
            self._offer(Policy(self.training.manifest, read_policy(policy)[1]))
