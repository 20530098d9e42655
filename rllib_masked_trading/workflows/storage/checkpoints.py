"""A run's checkpoints: checkpoint.json and state.safetensors, with no pickle.

The state is nested dicts. Its arrays go to the second file under their paths, and the rest to the
first, beside the experiment and the fingerprint of its bars.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import entries, new_folder, read_stored, reading, remove_folder

FORMAT_VERSION = 2  # each part's `set_state` takes its older forms
HEADER, ARRAYS = "checkpoint.json", "state.safetensors"


def _arrays(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _arrays(value, f"{prefix}{key}/")
        elif isinstance(value, np.ndarray):
            yield f"{prefix}{key}", np.asarray(value, order="C")


def _without_arrays(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_arrays(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if not isinstance(value, np.ndarray)
    }


def _digest(folder: Path, state: dict[str, Any]) -> str:
    with (folder / ARRAYS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(state).encode())
    return digest.hexdigest()


def _save_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """safetensors has its own kind of error for a full disk."""
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise


def write_checkpoint(
    folder: Path, state: dict[str, Any], experiment: Experiment, fingerprint: str
) -> None:
    """`folder` appears in one step."""
    with new_folder(folder) as temporary:
        _save_arrays(dict(_arrays(state)), temporary / ARRAYS)
        rest = _without_arrays(state)
        settings = experiment.model_dump(mode="json")
        if "data" in settings:
            settings["data"] = experiment.data.shareable()
        header = {
            "format_version": FORMAT_VERSION,
            "sha256": _digest(temporary, rest),
            "data_fingerprint": fingerprint,
            "experiment": settings,
            "state": rest,
        }
        (temporary / HEADER).write_text(json.dumps(header, indent=1))
        shutil.copymode(temporary / HEADER, temporary / ARRAYS)  # safetensors ignores the umask


def read_header(folder: Path) -> dict[str, Any]:
    """The header, once the whole checkpoint is known to be sound."""
    what, keys = f"the checkpoint {folder}", ("sha256", "data_fingerprint", "experiment", "state")
    damaged = UserError(f"{what} is damaged; delete that folder to resume from the one before")
    header = read_stored(folder / HEADER, what, FORMAT_VERSION, lambda _: damaged, *keys)
    with suppress(OSError), reading(folder):
        if header["sha256"] == _digest(folder, header["state"]):
            return header
    raise damaged


def read_checkpoint(folder: Path) -> dict[str, Any]:
    state = read_header(folder)["state"]
    for name, array in load_file(folder / ARRAYS).items():
        *parents, last = name.split("/")
        branch = state
        for parent in parents:
            branch = branch[parent]
        branch[last] = array
    return state


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    folders = (path for path in entries(run / "checkpoints") if path.name.isdecimal())
    return sorted(folders, key=lambda path: int(path.name))


def checkpoint_folder(run: Path, steps: int) -> Path:
    return run / "checkpoints" / f"{steps:012d}"


def prune(run: Path, keep: int) -> None:
    for old in list_checkpoints(run)[:-keep]:
        remove_folder(old)
    for leftover in (run / "checkpoints").glob(".*.partial"):  # of a killed run
        remove_folder(leftover)
