"""sweep.json: what a sweep began with, so that a resumed one runs the same trials."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.settings import Flat, apply_overrides, read_yaml
from rllib_masked_trading.workflows.storage.resuming import (
    fixed_settings,
    kept_settings,
    read_record,
    refuse_changes,
    stored_settings,
    write_record,
)
from rllib_masked_trading.workflows.sweep.settings import Sweep, SweepSettings

FORMAT_VERSION = 2
RECORD = "sweep.json"
FINGERPRINT = "the fingerprint of the bars"
_OWN = ("space", "trials", "search", "scheduler", "seeds", "seed")
_ADVICE = "Resume with the sweep.yaml in that folder, or start a new sweep with another --out"

# Version 1 holds only the defaults of the experiment's own algorithm. These were each one's.
_V1_KEYS = ("rollout_length", "lr", "lr_final_share", "entropy_coeff", "input_decay")
_V1_DEFAULTS = {
    "ppo": (64, 1e-3, 0.05, 0.01, 0.3),
    "a2c": (4, 3e-3, 0.05, 0.02, 0.3),
    "dqn": (4, 5e-4, 0.02, 0.01, 0.15),
}


def record_sweep(folder: Path, sweep: Sweep, fingerprint: str) -> None:
    record = {
        FINGERPRINT: fingerprint,
        **_own(sweep.settings),
        **fixed_settings(sweep.experiment.flat(), free=("walk_forward.",)),
        "defaults": _defaults(sweep),
    }
    write_record(folder / RECORD, FORMAT_VERSION, record)


def resumed_sweep(folder: Path, sweep: Sweep, name: str) -> tuple[Sweep, dict[str, Any]]:
    """`sweep` with the earlier value of each key that it leaves unset, and its bars as a run's
    record has them."""
    record = read_record(folder / RECORD, "sweep", name, FORMAT_VERSION, FINGERPRINT)
    given = Experiment.parse(read_yaml(folder / "experiment.yaml"), name)
    data = given.model_dump(mode="json", include={"data", "walk_forward"}, exclude_unset=True)
    if "data" in data:
        data["data"]["source"] = given.data.shareable()["source"]
    dotted = {key: value for key, value in record.items() if "." in key}
    stored = stored_settings(apply_overrides(data, dotted), name)
    free = ("walk_forward.", "run.tuned_on")  # they change no trial
    kept = kept_settings(sweep.experiment, stored, _ADVICE, free)

    own = {key: record.get(key) for key in _OWN}
    settings = sweep.settings.inheriting(own)
    refuse_changes(_own(SweepSettings.parse(own | {"experiment": name})), _own(settings), _ADVICE)

    # Each trial's algorithm has defaults of its own, so the experiment must not take these on.
    were_given = {*given.flat(given_only=True), "algorithm.name"}
    unset = {k: v for k, v in stored.items() if k.startswith("algorithm.") and k not in were_given}
    experiment = sweep.experiment.inheriting({k: v for k, v in kept.items() if k not in unset})
    by_name = record["defaults"] if record["format_version"] > 1 else _v1_defaults(unset)
    defaults = {
        algorithm: Experiment.added_keys() | values for algorithm, values in by_name.items()
    }
    sweep = replace(sweep, settings=settings, experiment=experiment, defaults=defaults)

    newly_set = {k: v for k, v in experiment.flat(given_only=True).items() if k in unset}
    for algorithm in {trial.algorithm.name for trial in sweep.examples()}:
        refuse_changes(unset | defaults.get(algorithm, {}), newly_set, _ADVICE)
    read = {k.removeprefix("data."): v for k, v in stored.items() if k.startswith("data.")}
    return sweep, {"data_fingerprint": record[FINGERPRINT], "experiment": {"data": read}}


def _own(settings: SweepSettings) -> Flat:
    values = settings.model_dump(mode="json", include=set(_OWN), exclude_none=True)
    return {"search": None, "scheduler": "none"} | values


def _defaults(sweep: Sweep) -> dict[str, Flat]:
    """By algorithm, its unset keys. One that follows a searched key has no single value to keep."""
    defaults: dict[str, Flat] = {}
    for experiment in sweep.examples():
        given = experiment.algorithm.flat(given_only=True)
        unset = {
            f"algorithm.{k}": v for k, v in experiment.algorithm.flat().items() if k not in given
        }
        seen = defaults.get(experiment.algorithm.name, unset)
        defaults[experiment.algorithm.name] = {
            k: v for k, v in seen.items() if unset.get(k, v) == v
        }
    return defaults


def _v1_defaults(shared: Flat) -> dict[str, Flat]:
    keys = [f"algorithm.{key}" for key in _V1_KEYS]
    return {
        name: shared | dict(zip(keys, values, strict=True)) for name, values in _V1_DEFAULTS.items()
    }
