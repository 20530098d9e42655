"""How often a run has been backtested on its test period: a numbered file for each time."""

import json
from datetime import UTC, datetime
from pathlib import Path

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report.output import SUMMARY

FORMAT_VERSION = 1
FOLDER = "looks"


def count(run: Path) -> int:
    """A run with no record has had one look if it holds the report of its test period."""
    numbers = (path.stem for path in (run / FOLDER).glob("*.json"))
    reported = int((run / "test" / SUMMARY).is_file())
    return max([reported, *(int(number) for number in numbers if number.isdecimal())])


def record(run: Path, backtest: Backtest) -> int:
    """Add a look, and return its number. Backtests that run at once each get their own."""
    return write(run / FOLDER, count(run) + 1, backtest)


def write(folder: Path, number: int, backtest: Backtest) -> int:
    """Under `number`, or the next that is free."""
    curve = backtest.curve
    look = {
        "format_version": FORMAT_VERSION,
        "at": datetime.now(UTC).isoformat(timespec="seconds"),
        "first": iso_time(curve.time[0]),
        "last": iso_time(curve.time[-1]),
        "total_return": curve.total_return,
        "notes": backtest.notes,
    }
    folder.mkdir(exist_ok=True)
    while True:
        try:
            with (folder / f"{number:04}.json").open("x") as file:
                json.dump(look, file, indent=1)
        except FileExistsError:
            number += 1
        else:
            return number
