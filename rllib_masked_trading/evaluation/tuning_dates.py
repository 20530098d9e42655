"""`run.tuned_on`: the dates on which a sweep chose an experiment's settings."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.periods import Span
from rllib_masked_trading.files import read_object
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import MANIFEST

Dates = Iterable[tuple[datetime, datetime]]


def spans(dates: Dates) -> list[Span]:
    return [(_microseconds(start), _microseconds(end)) for start, end in dates]


def _microseconds(moment: datetime) -> int:
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def after_a_sweep(earlier: Dates, periods: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """The setting's value for the winner of a sweep on those periods."""
    chosen = {*spans(earlier), (periods["train"][0], periods["validation"][1])}
    return [[iso_time(start), iso_time(end)] for start, end in sorted(chosen)]


def having_seen(manifest: Manifest, dates: Dates) -> Manifest:
    """One that has seen them all already stays as it is, and so keeps its fingerprint."""
    if not (data := manifest.data):
        return manifest
    wider = data.model_copy(update={"inherited": (*data.inherited, *spans(dates))})
    return manifest if wider.seen == data.seen else manifest.model_copy(update={"data": wider})


def completed(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An experiment from `folder`. If that is a sweep's winner or refit, and the file does not
    have the sweep's dates, they are taken from the winner's policy."""
    run, sweep = values.get("run") or {}, folder.parent
    is_winner = folder.name in ("best", "refit") and (sweep / "sweep.json").is_file()
    if not (is_winner and isinstance(run, dict)) or run.get("tuned_on"):
        return values
    if not (data := read_object(sweep / "best" / "policy" / MANIFEST).get("data")):
        return values
    return values | {"run": run | {"tuned_on": after_a_sweep((), data["periods"])}}
