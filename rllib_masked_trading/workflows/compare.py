"""`compare`: finished runs side by side. It needs no Ray."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.report import comparison, notebook, output
from rllib_masked_trading.evaluation.report.about import with_book_key
from rllib_masked_trading.evaluation.report.record import Record, read_record
from rllib_masked_trading.evaluation.report.result import Result, record_of
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.workflows.backtest import (
    backtest,
    inside,
    run_name,
    settings_of_run,
)
from rllib_masked_trading.workflows.storage.folders import display, local_copy
from rllib_masked_trading.workflows.storage.results import result_folder

MAX_RUNS = 20
Compared = str | os.PathLike[str] | Result


@dataclass(frozen=True)
class Comparison:
    summary: Summary = field(repr=False)
    """summary.json."""
    report: Path | str | None
    """Where report.html is: a path, a URI, or None without `out`."""
    _records: dict[str, Record] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each run: its own figures, then its paired test against the first."""
        rows = {name: dict(row) for name, row in self.summary["runs"].items()}
        for name, test in self.summary["tests"].items():
            rows[name]["shared_bars"] = test["shared_bars"]
            for key in ("sharpe", "mean_return"):
                found = test[key] or {}
                rows[name] |= {f"{key}_difference": found.get("value"), f"{key}_p": found.get("p")}
        return pd.DataFrame.from_dict(rows, "index")

    @property
    def settings(self) -> pd.DataFrame:
        """A row for each key that differs, and a column for each run."""
        differing = self.summary["settings"]
        return pd.DataFrame(differing.values(), list(differing), list(self._records), object)

    def _repr_html_(self) -> str:
        return notebook.render_notebook(self.summary, comparison.rebased(self._records)[0])


def compare(
    *runs: Compared,
    out: str | Path | None = None,
    allow_imports: bool = False,
    overwrite: bool = False,
) -> Comparison:
    """Test each run against the first, on the bars that the two share.

    A run is a result, or the folder or URI of a run, sweep, walk-forward or backtest. Its stored
    backtest is read. A policy that has none is backtested on its test period, which counts as an
    evaluation on held-out dates, and needs `allow_imports` if it names code. An earlier result in
    `out` is replaced only with `overwrite`.
    """
    if not 2 <= len(runs) <= MAX_RUNS:
        raise UserError(f"compare takes 2 to {MAX_RUNS} runs, one by one, and got {len(runs)}")
    with result_folder(out, comparison.FILES, overwrite) as folder:
        found = [_record(run, allow_imports) for run in runs]
        records = dict(zip(_names(runs, found), found, strict=True))
        summary = comparison.summarise(records)
        if folder:
            comparison.write_comparison(summary, records, folder)
    return Comparison(summary, None if out is None else inside(out, output.REPORT), records)


def _record(run: Compared, allow_imports: bool) -> Record:
    if isinstance(run, Result):
        return record_of(run)
    if not isinstance(run, str | os.PathLike):
        raise UserError(f"compare takes folders, URIs and results, not {type(run)}")
    folder = local_copy(os.fspath(run))
    if not folder.is_dir():
        raise UserError(f"{display(os.fspath(run))} is not a folder; give a run or a backtest")
    if (record := read_record(folder)) is None:
        try:
            return record_of(backtest(run, allow_imports=allow_imports))
        except UserError as error:
            raise UserError(f"cannot compare {display(os.fspath(run))}: {error}") from None
    if record.about:
        return record
    # The first release wrote no about.json, but a run's experiment says as much.
    own = folder / "best" if "sweep" in record.summary else folder
    settings = settings_of_run(own.parent if own.name == "test" else own)
    return record._replace(about={"settings": with_book_key(settings)} if settings else {})


def _names(runs: tuple[Compared, ...], records: list[Record]) -> list[str]:
    """Each folder's name; the whole path where two are alike; and a number if they still are."""
    short, whole = [], []
    for number, (run, record) in enumerate(zip(runs, records, strict=True), 1):
        given = vars(run)["report"] if isinstance(run, Result) else os.fspath(run)
        place = str(given or "").removesuffix(f"/{output.REPORT}")
        short.append((run_name(place) if place else record.about["name"]) or f"Run {number}")
        whole.append(display(place) if place else short[-1])
    names = [name if short.count(name) == 1 else whole[i] for i, name in enumerate(short)]
    return [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names, 1)]
