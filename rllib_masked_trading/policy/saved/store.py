"""A policy's folder: policy.json and weights.safetensors.

The tensors are `policy.N.weight` (`[outputs, inputs]`) and `policy.N.bias` for each layer, the
same under `forecaster.` if there is one, and `support` for C51. Any other network than a
perceptron has its `state_dict` under `policy.`, and a user's class also `space.low` and
`space.high`. An RLModule has its own under `module.`, and a connector its arrays under `input.`.
An ensemble has each member's under `members.N.`. They carry their own checksum, so a run can
replace them alone, in one step, each time it finds better ones.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rllib_masked_trading.errors import UnreadableError, UserError
from rllib_masked_trading.files import (
    explaining_a_full_disk,
    new_files,
    read_file,
    read_stored,
    reading,
    write_file,
)
from rllib_masked_trading.outputs import OVERWRITE, local_output, refuse_part_of_a_run
from rllib_masked_trading.policy.saved.manifest import FORMAT_VERSION, Manifest

MANIFEST, WEIGHTS = "policy.json", "weights.safetensors"
Tensors = dict[str, np.ndarray]


def checksum(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].shape}".encode() + tensors[name].tobytes())
    return digest.digest()


def fingerprint(manifest: Manifest, tensors: Tensors) -> str:
    return hashlib.sha256(manifest.identity() + checksum(tensors)).hexdigest()[:16]


def joined(members: Sequence[Tensors]) -> Tensors:
    """An ensemble's tensors. One member is no ensemble, and keeps its own."""
    if len(members) == 1:
        return members[0]
    return {f"members.{i}.{k}": v for i, own in enumerate(members) for k, v in own.items()}


def member_tensors(manifest: Manifest, tensors: Tensors) -> list[Tensors]:
    """The reverse of `joined`."""
    prefixes = [f"members.{i}." for i in range(len(manifest.network.seeds))] or [""]
    members = [
        {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}
        for prefix in prefixes
    ]
    shapes = [{name: array.shape for name, array in own.items()} for own in members]
    if sum(map(len, members)) != len(tensors) or shapes.count(shapes[0]) != len(shapes):
        raise misfit()
    return members


def write_policy(folder: Path, manifest: Manifest, tensors: Tensors) -> None:
    """Into a run's own folder, which from its first policy on is never without one."""
    if (folder / MANIFEST).is_file():
        for name, content in _files(manifest, tensors).items():
            write_file(folder / name, content)
    else:
        _write_together(folder, manifest, tensors)


def save_copy(
    location: str | os.PathLike[str], manifest: Manifest, tensors: Tensors, overwrite: bool
) -> None:
    """Into a folder that a user names. Saving the policy that is already there loses nothing."""
    folder = local_output(location)
    if folder.is_file():
        raise UserError(f"{folder} is a file; name a folder for the policy")
    refuse_part_of_a_run(folder.resolve(), folder)
    if taken := [name for name in (MANIFEST, WEIGHTS) if os.path.lexists(folder / name)]:
        try:
            earlier = fingerprint(*read_policy(folder))
        except UnreadableError:
            raise
        except UserError:
            raise UserError(
                f"{folder} holds a {taken[0]} that is not part of a policy that can be read. "
                "Choose another folder, or remove the file"
            ) from None
        if earlier != fingerprint(manifest, tensors) and not overwrite:
            raise UserError(
                f"{folder} already holds another policy. Choose another folder, or to replace "
                f"it {OVERWRITE}"
            )
    with explaining_a_full_disk(folder, "Free some disk space, and save it again"):
        _write_together(folder, manifest, tensors)


def _write_together(folder: Path, manifest: Manifest, tensors: Tensors) -> None:
    with new_files(folder, MANIFEST) as staged:
        for name, content in _files(manifest, tensors).items():
            (staged / name).write_bytes(content)


def _files(manifest: Manifest, tensors: Tensors) -> dict[str, bytes]:
    return {
        WEIGHTS: save({**tensors, "checksum": np.frombuffer(checksum(tensors), np.uint8)}),
        MANIFEST: manifest.model_dump_json(indent=2).encode(),
    }


def find_policy(path: Path) -> Path:
    """The policy folder at `path`, which may also be a run or a sweep."""
    for folder in (path, path / "policy", path / "best" / "policy"):
        with reading(folder):
            if (folder / MANIFEST).is_file():
                return folder
    raise UserError(f"{path} holds no {MANIFEST}; give a run folder or its policy folder")


def read_policy(folder: Path) -> tuple[Manifest, Tensors]:
    path = folder / MANIFEST
    values = read_stored(path, str(path), FORMAT_VERSION, lambda error: _damaged(path, repr(error)))
    values["format_version"] = FORMAT_VERSION
    manifest = Manifest.parse(Manifest.completed(values), f"{path} is damaged")
    try:
        tensors = load(read_file(folder / WEIGHTS))
        recorded = tensors.pop("checksum").tobytes()
    except (OSError, KeyError, SafetensorError) as error:
        raise _damaged(folder / WEIGHTS, repr(error)) from None
    if recorded != checksum(tensors):
        raise _damaged(folder / WEIGHTS, "its checksum does not match")
    return manifest, tensors


def layers(tensors: Tensors, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """The (weight, bias) of each layer of the network `name`."""
    count = sum(key.startswith(f"{name}.") for key in tensors) // 2
    return [(tensors[f"{name}.{i}.weight"], tensors[f"{name}.{i}.bias"]) for i in range(count)]


def misfit() -> UserError:
    return UserError(f"the weights do not fit {MANIFEST}; take both files from the same run")


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}); copy it again from the run that made it")
