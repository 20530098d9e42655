"""The settings of a resumed run or sweep: what it keeps, and what it may not change."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.errors import UnreadableError, UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import read_file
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

_CODE = ("env.name", "rules.mask_function", "reward.function", "algorithm.network")
_FILE_LAYOUT = [
    f"data.{key}"
    for key in (
        *("separator", "encoding", "skip_rows", "header", "roles", "symbol", "symbols"),
        *(
            "decimal",
            "date_order",
            "time_format",
            "timezone",
            "where",
            "stamped",
            "wide",
            "returns",
        ),
    )
]


def read_record(path: Path, kind: str, name: str, latest: int, *keys: str) -> dict[str, Any]:
    """What the sweep or walk-forward in the folder `name` began with. It must have `keys`."""
    try:
        record = dict(json.loads(read_file(path)))
        if (version := record["format_version"]) in range(1, latest + 1):
            return record | {key: record[key] for key in keys}
    except UnreadableError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise UserError(f"{name} holds no {kind} to resume; give another --out") from None
    raise unknown_format(f"the {kind} in {name}", version, latest)


def unknown_format(what: str, version: object, latest: int) -> UserError:
    return UserError(
        f"{what} has format version {version!r}, and this release reads up to {latest}; if it is "
        "from a newer release, upgrade rllib-masked-trading"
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
    moved = experiment.data.shareable()["source"] != stored.get("data.source")
    skipped = {*experiment.flat(given_only=True), *(_FILE_LAYOUT if moved else ())}
    skipped |= {key for key in _CODE if ":" in str(stored.get(key))}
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
