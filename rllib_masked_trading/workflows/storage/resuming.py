"""The settings of a resumed run or sweep: what it keeps, and what it may not change."""

from collections.abc import Mapping
from typing import Any

from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.settings import Flat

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
        *("decimal", "date_order", "time_format", "timezone", "where", "stamped"),
    )
]


def stored_settings(values: Mapping[str, Any], where: str) -> Flat:
    """Every setting of an experiment that some release wrote out in full."""
    return Experiment.parse(values, where).inheriting(Experiment.added_keys()).flat()


def kept_settings(experiment: Experiment, stored: Flat) -> Flat:
    """The stored values of the keys that `experiment` leaves unset.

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
    return {key: value for key, value in stored.items() if key not in skipped}


def refuse_changes(then: Flat, now: Flat, advice: str) -> None:
    """Each key of `now` must be as it was."""
    if changed := [key for key in now if now[key] != then.get(key)]:
        changes = ", ".join(f"{key} was {then.get(key)} and is now {now[key]}" for key in changed)
        raise UserError(f"cannot resume: {changes}. {advice}")
