"""Where a result may be written: over an earlier one only if asked, and over nothing else."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import reading

OVERWRITE = "pass overwrite=True (--overwrite on the command line)"
# Beside an experiment.yaml, one of these makes the folder a run, a sweep or a walk-forward.
_SIGNS_OF_A_RUN = ("result.json", "sweep.json", "walk_forward.json")
_PARTS_OF_A_RUN = re.compile(
    r"\.|test|policy|parent|best|refit|(checkpoints|looks|trials|folds|policies)(/.+)?"
)


def is_run(folder: Path, is_file: Callable[[Path], bool] = os.path.isfile) -> bool:
    """Or a sweep, or a walk-forward."""
    signs = (folder / name for name in _SIGNS_OF_A_RUN)
    return is_file(folder / "experiment.yaml") and any(map(is_file, signs))


def refuse_part_of_a_run(
    folder: Path, shown: object, is_file: Callable[[Path], bool] = os.path.isfile
) -> None:
    """Whatever lies in a run's own places is taken for that run's work. `folder` is resolved."""
    for run in (folder, *folder.parents):
        if _PARTS_OF_A_RUN.fullmatch(folder.relative_to(run).as_posix()) and is_run(run, is_file):
            raise UserError(
                f"{shown} belongs to the run {run.name}, and only its training writes there. "
                "Choose another folder, such as a new one inside that run"
            )


def local_output(location: str | os.PathLike[str]) -> Path:
    """A URI would otherwise become a folder called `s3:`."""
    if re.match(r"\w\w+:/", os.fspath(location)):
        raise UserError(f"give a path on this machine here, not {os.fspath(location)}")
    return Path(location)


def output_file(
    location: str | os.PathLike[str], overwrite: bool, what: str, is_ours: Callable[[Path], bool]
) -> Path:
    """The path at which to write `what`. `is_ours` says whether a file is an earlier one."""
    path = local_output(location)
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file")
    if not path.exists():
        return path
    with reading(path):
        replaceable = is_ours(path) and not is_run(path.resolve().parent)
    if not replaceable:
        raise UserError(
            f"{path} already exists, and is not {what} that can be replaced. Choose another name"
        )
    if not overwrite:
        raise UserError(f"{path} already exists. Choose another name, or to replace it {OVERWRITE}")
    return path


def has_columns(path: Path, names: tuple[str, ...]) -> bool:
    """Whether it is a Parquet file with those columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return set(names) <= set(pq.read_schema(path).names)
    except pa.ArrowInvalid:
        return False
