"""What a job takes to the cluster, checked here first.

Ray's own upload obeys `.gitignore`, which would leave most users' data behind without a word.
"""

import argparse
import io
import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import rllib_masked_trading
from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.data.locations import is_local
from rllib_masked_trading.data.reading.formats.sources import find_files
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.plugin.distributed.shipping import users_modules
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.submit.entrypoint import (
    ARGUMENTS,
    DATA,
    EARLIER_RUN,
    STARTING_POLICY,
)
from rllib_masked_trading.workflows.sweep.settings import Sweep
from rllib_masked_trading.workflows.sweep.walk_forward import checked_folds
from rllib_masked_trading.workflows.tasks.kinds import load_task
from rllib_masked_trading.workflows.train.warm_start import Parent, experiment_of

MAX_BYTES = 95 << 20  # compressed; Ray's dashboard takes 100 MiB in one request
COMMANDS = ("train", "tune", "walk-forward")

Files = dict[str, Path | bytes]  # by name in an archive


@dataclass(frozen=True)
class Command:
    name: str
    file: str | None  # the experiment or the sweep; with `start_from`, it may be that run's
    overrides: list[str]
    out: str | None
    resume: bool
    start_from: str | None = None
    refit: bool = False

    @cached_property
    def parent(self) -> Parent | None:
        """Unless it is at a URI, which the cluster reads."""
        source = self.start_from
        return None if source is None or "://" in source else Parent.load(source)

    @cached_property
    def settings(self) -> tuple[Experiment, Sweep | None]:
        overrides = parse_overrides(self.overrides)
        if self.file is not None and self.name == "tune":
            sweep = Sweep.load(self.file, overrides)
            return sweep.experiment, sweep
        return experiment_of(self.file, overrides, self.parent), None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(
            f"{message}. After `--`, write train, tune or walk-forward, the experiment or sweep, "
            "and any of --set, --out and --resume; train also takes --from, and tune --refit"
        )


def parse_command(arguments: Sequence[str]) -> Command:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("name", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("file", metavar="EXPERIMENT", nargs="?")
    parser.add_argument("--set", action="append", dest="overrides", default=[])
    parser.add_argument("--out")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--from", dest="start_from")
    parser.add_argument("--refit", action="store_true")
    command = Command(**vars(parser.parse_intermixed_args(arguments)))
    if command.start_from is not None and command.name != "train":
        parser.error(f"{command.name} has no --from")
    if command.refit and command.name != "tune":
        parser.error(f"{command.name} has no --refit")
    # Only the cluster is sure of its access to a URI, so no experiment is read from one.
    if command.file is None and (command.start_from is None or "://" in command.start_from):
        parser.error("the following arguments are required: EXPERIMENT")
    if command.resume and not command.out:
        raise UserError("--resume needs the --out of the run to continue")
    return command


def package_archive() -> bytes:
    """This package alone. Its name on the cluster is its hash, so compiled code is kept too."""
    return _archive(
        dict(_tree(Path(rllib_masked_trading.__file__).parent, rllib_masked_trading.__name__))
    )


def job_archive(command: Command, local_out: Path | None) -> bytes:
    """The job's folder. `local_out` is None when the cluster writes `--out` itself.

    Each node unpacks it on its disk, so its URIs have no credentials.
    """
    experiment, sweep = command.settings
    if command.name == "walk-forward" or command.refit:
        experiment.require_market("--refit" if command.refit else command.name)
    if parent := command.parent:
        parent.check(experiment)
    sources = experiment.sources
    files = _data_files(sources.values())
    # Only the cluster is sure of its access to a URI.
    if not any("://" in each for each in sources.values()):
        if command.name == "walk-forward":
            checked_folds(experiment)
        else:
            load_task(experiment).check()
    # After the check, which imports an env's modules.
    files |= _user_modules([experiment, *(sweep.extremes() if sweep else ())])
    if local := {key: DATA + source for key, source in sources.items() if is_local(source)}:
        # Relative to the job's folder. An override would be made absolute on this machine.
        experiment = experiment.with_data(experiment.data.with_sources(local))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if sweep:
            replace(sweep, experiment=experiment).save(folder)
        else:
            experiment.save(folder / "experiment.yaml", given_only=True)
        if parent:
            parent.save(folder / STARTING_POLICY)
        files |= {name[1:]: path.read_bytes() for name, path in _tree(folder, "")}

    file = "sweep.yaml" if sweep else "experiment.yaml"
    arguments = [command.name, file, *["--resume"] * command.resume, *["--refit"] * command.refit]
    if command.start_from is not None:
        source = STARTING_POLICY if parent else without_credentials(command.start_from)
        arguments.append(f"--from={source}")
    if local_out is None:
        arguments.append(f"--out={without_credentials(command.out)}")
    elif command.resume:
        for name, path in _tree(local_out, EARLIER_RUN):
            is_settings = path.suffix == ".yaml"  # in which the first release kept credentials
            files[name] = without_credentials(path.read_text()).encode() if is_settings else path
    request = {"arguments": arguments, "keep_results": local_out is not None}
    return _archive({**files, ARGUMENTS: json.dumps(request).encode()})


def private_arguments(command: Command) -> list[str]:
    """Those that give the job back each credential that its archive leaves out."""
    experiment, sweep = command.settings
    as_typed: dict[str, Any] = {"mode": "json", "context": {"credentials": True}}
    values = dict(_leaves(experiment.model_dump(exclude_unset=True, **as_typed)))
    if sweep:
        space = sweep.settings.model_dump(exclude_none=True, **as_typed)["space"]
        values |= {f"space.{key}": dimension for key, dimension in space.items()}
    arguments = [
        f"--set={key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value != without_credentials(value)
    ]
    for option, place in (("--out", command.out), ("--from", command.start_from)):
        if place != without_credentials(place):
            arguments.append(f"{option}={place}")
    return arguments


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key, as deep as one can reach."""
    for key, value in values.items():
        if isinstance(value, dict) and not any("." in inner for inner in value):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _data_files(sources: Iterable[str]) -> Files:
    local = filter(is_local, sources)
    found = [file for source in local for file in find_files(source)[0]]
    # The whole path is kept, since a file's folders can name its symbol.
    files: Files = {DATA + file.location: Path(file.location) for file in found}
    _check_size(files)
    return files


def _user_modules(experiments: Sequence[Experiment]) -> Files:
    """The user's code, and what it imports from beside it, unless pip installed it."""
    named = set()
    for experiment in experiments:
        for setting, path in experiment.imports.items():
            if setting != "env.name":  # which may name a module and an id
                import_function(path, setting)
            named.add(path.partition(":")[0])
    files: Files = {}
    for name, place in users_modules(named).items():
        found = _tree(place, name) if place.is_dir() else [(place.name, place)]
        files |= {inner: file for inner, file in found if file.suffix == ".py"}
    return files


def _tree(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for path in folder.rglob("*"):
        inner = path.relative_to(folder)
        if path.is_file() and not any(
            part.startswith((".", "__pycache__")) for part in inner.parts
        ):
            yield f"{prefix}/{inner.as_posix()}", path


def _check_size(files: Files) -> None:
    """Spares the reading of data that no compression of prices would bring under the limit."""
    size = sum(file.stat().st_size for file in files.values() if isinstance(file, Path))
    if size > 10 * MAX_BYTES:
        raise _too_large()


def _archive(files: Files) -> bytes:
    """A zip file that depends on nothing but the names and contents."""
    _check_size(files)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, file in sorted(files.items()):
            content = file.read_bytes() if isinstance(file, Path) else file
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    if buffer.tell() > MAX_BYTES:
        raise _too_large()
    return buffer.getvalue()


def _too_large() -> UserError:
    return UserError(
        f"the local data, with the run if it is resumed, is over the {MAX_BYTES >> 20} MiB "
        "(compressed) that a job can carry. Put it in storage that the cluster can read, and give "
        "data.source or --out as a URI: s3://bucket/bars, or file:///mnt/bars for a shared disk"
    )
