"""What a resumed run, sweep or walk-forward keeps, and what it may not change.

Each has a *record* of how it began, with its `experiment` and its `data_fingerprint`. A run's is
the header of its checkpoint.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import read_stored, write_file
from rllib_masked_trading.imports import import_paths_in
from rllib_masked_trading.settings import Flat

Prefixes = tuple[str, ...]  # of dotted keys

# The other keys of `data` say how to read the bars, and their fingerprint stands in for those.
FIXED_DATA = (
    "data.features",
    "data.columns",
    "data.window",
    "data.split.",
    "data.exchange_timezone",
    "data.reader_version",
)
# A run may change the keys under FREE_RUN, but for FIXED_RUN.
FREE_RUN = (
    *("run.", "walk_forward.", "env.episodes", "env.max_steps"),
    *("algorithm.compile", "algorithm.cuda_graphs"),
)
FIXED_RUN = ("run.seed", "run.seeds", "run.envs", "run.metric")

_CODE = ("env.name", "rules.mask_function", "reward.function", "algorithm.network")
_FILE_LAYOUT = """separator encoding skip_rows header roles symbol symbols decimal date_order
    time_format timezone where stamped wide returns"""


def write_record(path: Path, version: int, values: Mapping[str, Any]) -> None:
    write_file(path, json.dumps({"format_version": version, **values}, indent=1).encode())


def read_record(path: Path, kind: str, name: str, latest: int, *keys: str) -> dict[str, Any]:
    """That of the sweep or walk-forward in the folder `name`. It must have `keys`."""
    missing = UserError(f"{name} holds no {kind} to resume; give another --out")
    return read_stored(path, f"the {kind} in {name}", latest, lambda _: missing, *keys)


def resumed_experiment(
    record: Mapping[str, Any], experiment: Experiment, free: Prefixes = FREE_RUN
) -> Experiment:
    """`experiment`, with the record's value for each key that it leaves unset."""
    then = stored_settings(record["experiment"], "the stored experiment")
    advice = "Resume with the run's own experiment.yaml, or start a new run with another --out"
    return experiment.inheriting(kept_settings(experiment, then, advice, free, FIXED_RUN))


def check_fingerprint(
    record: Mapping[str, Any], experiment: Experiment, fingerprint: str, what: str
) -> None:
    """The same synthetic market passes, though its last bits vary with the CPU."""
    made_alike = experiment.data.makes_the_bars_of(record["experiment"].get("data", {}))
    if record["data_fingerprint"] != fingerprint and not made_alike:
        raise UserError(
            f"cannot resume: {what} has changed since this run began. Restore it, or start a new "
            "run with another --out"
        )


def stored_settings(values: Mapping[str, Any], where: str) -> Flat:
    """Every setting of an experiment that some release wrote out in full."""
    return Experiment.parse(values, where).inheriting(Experiment.added_keys()).flat()


def fixed_settings(settings: Flat, free: Prefixes, fixed: Prefixes = ()) -> Flat:
    """A resume may change the keys under `data.` and `free`, but for FIXED_DATA and `fixed`."""
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(FIXED_DATA + fixed) or not key.startswith(("data.", *free))
    }


def kept_settings(
    experiment: Experiment, stored: Flat, advice: str, free: Prefixes, fixed: Prefixes = ()
) -> Flat:
    """The stored values of the keys that `experiment` leaves unset. It may change no fixed one.

    Not the names of functions and classes, since a stored file must not choose what code runs.
    Nor, if the bars now come from another source, how the old one was laid out.
    """
    if any(key.startswith("book.") for key in stored) != bool(experiment.book):
        was = "was not set" if experiment.book else "was set, and is not now"
        raise UserError(f"cannot resume: book {was}. Start a new run with another --out")
    skipped = set(experiment.flat(given_only=True))
    skipped |= {key for key in _CODE if ":" in str(stored.get(key))}
    if experiment.data.shareable()["source"] != stored.get("data.source"):
        skipped |= {f"data.{key}" for key in _FILE_LAYOUT.split()}
    if function_paths(stored.get("data.features", ())):
        skipped.add("data.features")
    if import_paths_in(stored.get("env.config")):
        skipped.add("env.config")
    kept = {key: value for key, value in stored.items() if key not in skipped}
    refuse_changes(stored, fixed_settings(experiment.flat() | kept, free, fixed), advice)
    return kept


def refuse_changes(then: Flat, now: Flat, advice: str) -> None:
    """Each key of `now` must be as it was."""
    if changed := [key for key in now if now[key] != then.get(key)]:
        changes = ", ".join(f"{key} was {then.get(key)} and is now {now[key]}" for key in changed)
        raise UserError(f"cannot resume: {changes}. {advice}")
