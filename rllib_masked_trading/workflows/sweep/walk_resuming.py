"""walk_forward.json: what a walk-forward began with, so that a resumed one has the same folds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import write_file
from rllib_masked_trading.workflows.storage.resuming import (
    FIXED_DATA,
    is_empty,
    kept_settings,
    read_record,
    refuse_changes,
    stored_settings,
)
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, StoredPolicy, TrialStore

FORMAT_VERSION = 1
RECORD = "walk_forward.json"


def write_record(folder: Path, experiment: Experiment, fingerprint: str) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "data_fingerprint": fingerprint,
        "experiment": experiment.model_dump(mode="json"),
    }
    write_file(folder / RECORD, json.dumps(record, indent=1).encode())


def earlier_record(folder: Path, name: str) -> dict[str, Any] | None:
    if is_empty(folder):
        return None
    keys = ("data_fingerprint", "experiment")
    return read_record(folder / RECORD, "walk-forward", name, FORMAT_VERSION, *keys)


def resumed_experiment(record: dict[str, Any], experiment: Experiment) -> Experiment:
    """`experiment`, with the earlier value of each key that it leaves unset."""
    then = stored_settings(record["experiment"], RECORD)
    kept = kept_settings(experiment, then)
    now = experiment.flat() | kept
    fixed = [key for key in now if key.startswith(FIXED_DATA) or not key.startswith("data.")]
    fixed.remove("run.tuned_on")  # it changes no fold
    advice = "Resume with the experiment.yaml in that folder, or start anew with another --out"
    refuse_changes(then, {key: now[key] for key in fixed}, advice)
    return experiment.inheriting(kept)


def finished(trial_store: TrialStore, experiment: Experiment) -> Iterator[Outcome]:
    """The folds that need no training again. A stored file must not choose what code runs."""
    for outcome in trial_store.read():
        if outcome.status == "completed" and outcome.policy:
            manifest, tensors = outcome.policy
            if set(manifest.imports.values()) <= set(experiment.imports.values()):
                # The class itself, where one was given: it may have no import path.
                network = manifest.network.model_copy(update={"name": experiment.algorithm.network})
                outcome.policy = StoredPolicy(
                    manifest.model_copy(update={"network": network}), tensors
                )
                yield outcome
