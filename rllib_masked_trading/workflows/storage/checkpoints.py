"""A run's checkpoints: checkpoint.json and state.safetensors, with no pickle.

The state is nested dicts. Its arrays go to the second file under their paths, and the rest to the
first, beside the experiment and the fingerprint of its bars.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import new_folder, remove_folder, write_file

FORMAT_VERSION = 2
READABLE = (1, 2)  # each part's `set_state` takes its older forms
HEADER, ARRAYS = "checkpoint.json", "state.safetensors"

# What may differ on a resume. The bars' fingerprint stands in for the settings that read them.
FIXED_DATA = ("data.features", "data.columns", "data.window", "data.split.")
FIXED_RUN = ("run.seed", "run.envs", "run.metric")
FREE = ("data.", "run.", "walk_forward.", "algorithm.compile")


def _leaves(tree: dict[str, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value


def _without_arrays(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {k: _without_arrays(v) for k, v in tree.items() if not isinstance(v, np.ndarray)}


def _digest(folder: Path, state: dict[str, Any]) -> str:
    with (folder / ARRAYS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(state).encode())
    return digest.hexdigest()


def write_checkpoint(
    folder: Path, state: dict[str, Any], experiment: Experiment, fingerprint: str
) -> None:
    """Fill `folder`. The header comes last, so a folder with one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {name: leaf for name, leaf in _leaves(state, "/") if isinstance(leaf, np.ndarray)}
    save_file({name: np.asarray(a, order="C") for name, a in arrays.items()}, folder / ARRAYS)
    rest = _without_arrays(state)
    header = {
        "format_version": FORMAT_VERSION,
        "sha256": _digest(folder, rest),
        "data_fingerprint": fingerprint,
        "experiment": experiment.model_dump(mode="json") | {"data": experiment.data.shareable()},
        "state": rest,
    }
    write_file(folder / HEADER, json.dumps(header, indent=1).encode())


def read_header(folder: Path) -> dict[str, Any]:
    """The header, once the whole checkpoint is known to be sound."""
    try:
        header = json.loads((folder / HEADER).read_bytes())
        version = header["format_version"]
        sound = version not in READABLE or (
            header["sha256"] == _digest(folder, header["state"])
            and header.keys() >= {"data_fingerprint", "experiment"}
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise UserError(
            f"the checkpoint {folder} is damaged; delete that folder to resume from the one before"
        )
    if version not in READABLE:
        raise UserError(
            f"the checkpoint {folder} has format version {version!r}, and this release reads "
            f"up to {FORMAT_VERSION}; if it is from a newer release, upgrade rllib-masked-trading"
        )
    return header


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
    folders = (path for path in (run / "checkpoints").glob("[0-9]*") if path.name.isdigit())
    return sorted(folders, key=lambda path: int(path.name))


def add_checkpoint(run: Path, training: Any, keep: int) -> None:
    folder = run / "checkpoints" / f"{training.steps:012d}"
    if not folder.exists():
        with new_folder(folder) as temporary:
            training.save(temporary)
    for old in list_checkpoints(run)[:-keep]:
        remove_folder(old)
    for leftover in folder.parent.glob(".*.partial"):  # of a killed run
        remove_folder(leftover)


def check_resumable(header: dict[str, Any], experiment: Experiment, fingerprint: str) -> None:
    stored = Experiment.parse(header["experiment"], "the checkpoint's experiment")
    then, now = (dict(_leaves(e.model_dump(mode="json"), ".")) for e in (stored, experiment))
    changed = [
        key
        for key in now
        if now[key] != then.get(key)
        and (key.startswith(FIXED_DATA + FIXED_RUN) or not key.startswith(FREE))
    ]
    if max(stored.run.learners, 1) != max(experiment.run.learners, 1):
        changed.append("run.learners")
    if changed:
        differences = ", ".join(f"{key} was {then[key]} and is now {now[key]}" for key in changed)
        raise UserError(
            f"cannot resume: {differences}. Resume with the run's own experiment.yaml, or start a "
            "new run with another --out"
        )
    if header["data_fingerprint"] != fingerprint:
        raise UserError(
            f"cannot resume: the data in {experiment.data.source_name} has changed since this run "
            "began. Restore it, or start a new run with another --out"
        )
