"""A run's backtests on dates that its policy had not seen: a numbered file for each.

Each is another chance for luck to pass as an edge, so its number sets the p-value that it needs.
"""

import hashlib
import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report.output import SUMMARY
from rllib_masked_trading.files import entries, read_object

FORMAT_VERSION = 2  # version 1 lacks `prices`
FOLDER = "looks"
SOURCES = (f"{FOLDER}/*.json", f"test/{SUMMARY}", SUMMARY)  # all that is read of a run


def home(policy: Path, is_file: Callable[[Path], bool]) -> Path:
    """Where a policy's looks are counted: with all the others that it could be picked from."""
    above = policy.parent.parent
    if policy.parent.name == "policies" and is_file(above / "walk_forward.json"):
        return above
    if above.name == "trials" and is_file(above.parent / "sweep.json"):
        best = above.parent / "best"
        return best if is_file(best / "experiment.yaml") else above.parent
    return policy.parent if policy.name == "policy" else policy


def number_of(run: Path, backtest: Backtest) -> tuple[int, bool]:
    """And whether it is on record. The same result on the same prices is the same look."""
    taken, look = _taken(run), _identity(backtest)
    for number, earlier in sorted(taken.items()):
        if {key: ({"prices": look["prices"]} | earlier).get(key) for key in look} == look:
            return number, True
    return max(taken, default=0) + 1, False


def record(run: Path, backtest: Backtest) -> int:
    """Add a look if it is new, and return its number. Those made at once each get their own."""
    number, on_record = number_of(run, backtest)
    if on_record:
        return number
    look = {
        "format_version": FORMAT_VERSION,
        "at": datetime.now(UTC).isoformat(timespec="seconds"),
        **_identity(backtest),
        "notes": backtest.notes,
    }
    (run / FOLDER).mkdir(exist_ok=True)
    while True:
        try:
            with (run / FOLDER / f"{number:04}.json").open("x") as file:
                json.dump(look, file, indent=1)
        except FileExistsError:
            number += 1
        else:
            return number


def _identity(backtest: Backtest) -> dict[str, Any]:
    curve, closes = backtest.curve, backtest.scenario.bars.close[backtest.log.row]
    return {
        "first": iso_time(curve.time[0]),
        "last": iso_time(curve.time[-1]),
        "total_return": curve.total_return,
        "prices": hashlib.sha256(closes.tobytes()).hexdigest()[:16],
    }


def _taken(run: Path) -> dict[int, dict[str, Any]]:
    """By number. The report of a run's test, or of a walk-forward, may be a look's only record."""
    taken = {}
    if "walk_forward" in (report := read_object(run / SUMMARY)):
        taken[1] = report
    if report := read_object(run / "test" / SUMMARY):
        taken[report.get("test_looks") or 1] = report
    files = (path for path in entries(run / FOLDER) if path.stem.isdecimal())
    return taken | {int(path.stem): read_object(path) for path in files}
