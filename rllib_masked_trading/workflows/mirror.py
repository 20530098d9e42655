"""Copy a run folder to and from an object store, which cannot rename a folder into place.

A checkpoint or a policy is a *unit*: a folder that counts only while its seal (`checkpoint.json`,
`policy.json`) is in it. The seal is written last and removed first. While a unit is replaced, a
whole copy of the new one stands under `.next/`, so a crash at any moment leaves one that is whole.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pyarrow import fs

SEALS = ("checkpoint.json", "policy.json")
_SPARE = ".next"
_READ_ATTEMPTS = 5

Name = PurePosixPath  # of a file, relative to the run folder
Stamp = tuple[int, int, int]


class Mirror:
    """A local folder and its copy in `filesystem`. Names that start with a dot stay here."""

    def __init__(self, local: Path, filesystem: fs.FileSystem, root: str) -> None:
        self._local = local
        self._store = fs.SubTreeFileSystem(root, filesystem)
        self._sent: dict[Name, Stamp | None] = {}  # what the store may hold; None if not current

    def stored_names(self) -> list[Name]:
        found = self._store.get_file_info(fs.FileSelector("", allow_not_found=True, recursive=True))
        return sorted(Name(info.path) for info in found if info.is_file)

    def check_writable(self) -> None:
        self._store.open_output_stream(".probe").close()
        self._store.delete_file(".probe")

    def upload(self) -> None:
        """Send what changed, then delete what is gone, so that a checkpoint always remains."""
        stamps = self._local_stamps()
        units, loose = _group(stamps)
        changed = {name for name, stamp in stamps.items() if self._sent.get(name) != stamp}
        for name in loose:
            if name in changed:
                self._put(name, stamps[name])
        # Policies go before checkpoints: a resumed run takes its policy to be already saved.
        for seal in sorted(units, key=lambda seal: (seal.name != "policy.json", seal)):
            if changed.intersection(units[seal]):
                self._put_unit(units[seal], stamps)

        gone = [name for name in self._sent if name not in stamps]
        for name in sorted(gone, key=lambda name: name.name not in SEALS):
            with suppress(FileNotFoundError):
                self._store.delete_file(str(name))
        # Deleting an object leaves a placeholder for its folder.
        kept = {folder for name in stamps for folder in name.parents} | {Name()}
        for folder in sorted({folder for name in gone for folder in name.parents} - kept):
            with suppress(FileNotFoundError):
                self._store.delete_dir(str(folder))
        for name in gone:
            del self._sent[name]

    def download(self, *, checkpoints: bool = True) -> None:
        """Fetch the whole units and the other files, even while a run is writing them."""
        for _ in range(_READ_ATTEMPTS):
            with suppress(FileNotFoundError):
                return self._download(checkpoints)
            shutil.rmtree(self._local)
            self._local.mkdir()
        raise OSError("it kept changing while it was read")

    def _download(self, checkpoints: bool) -> None:
        stored = self.stored_names()
        names = [name for name in stored if checkpoints or "checkpoints" not in name.parts[:-1]]
        units, loose = _group(name for name in names if not _is_hidden(name))
        spares, _ = _group(name.relative_to(_SPARE) for name in names if name.parts[0] == _SPARE)
        spares = {seal: files for seal, files in spares.items() if seal not in units}
        for name in loose:
            unsealed = name.name == "weights.safetensors" or "checkpoints" in name.parts[:-1]
            if not unsealed:
                self._get(name, name)
        for prefix, found in ((Name(), units), (Name(_SPARE), spares)):
            for seal, files in found.items():
                before = self._read(prefix / seal)
                for name in files:
                    self._get(prefix / name, name)
                if (self._local / seal).read_bytes() != before:  # the seal was fetched last
                    raise FileNotFoundError(seal)

        current = self._local_stamps()
        self._sent = {name: current.get(name) for name in names if not _is_hidden(name)}
        self._sent |= {name: None for files in spares.values() for name in files}

    def _put_unit(self, files: list[Name], stamps: dict[Name, Stamp]) -> None:
        seal = files[-1]
        sealed = self._store.get_file_info(str(seal)).is_file
        if sealed:
            with suppress(FileNotFoundError):
                self._store.delete_file(f"{_SPARE}/{seal}")
            for name in files:
                self._send(name, _SPARE / name)
            self._store.delete_file(str(seal))
        self._sent[seal] = None
        for name in files:
            self._put(name, stamps[name])
        if sealed:
            self._store.delete_file(f"{_SPARE}/{seal}")
            self._store.delete_dir(_SPARE)

    def _put(self, name: Name, stamp: Stamp) -> None:
        self._sent[name] = None
        self._send(name, name)
        self._sent[name] = stamp

    def _send(self, name: Name, target: Name) -> None:
        # One write: a stream that is interrupted half-way still commits what it has.
        content = (self._local / name).read_bytes()
        with self._store.open_output_stream(str(target), compression=None) as stream:
            stream.write(content)

    def _read(self, name: Name) -> bytes:
        with self._store.open_input_stream(str(name), compression=None) as stream:
            return stream.read()

    def _get(self, name: Name, target: Name) -> None:
        (self._local / target).parent.mkdir(parents=True, exist_ok=True)
        (self._local / target).write_bytes(self._read(name))

    def _local_stamps(self) -> dict[Name, Stamp]:
        stamps = {}
        for folder, folders, files in os.walk(self._local):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(folder, name) for name in files if not name.startswith(".")):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    name = Name(path.relative_to(self._local).as_posix())
                    stamps[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return stamps


def _is_hidden(name: Name) -> bool:
    return any(part.startswith(".") for part in name.parts)


def _group(names: Iterable[Name]) -> tuple[dict[Name, list[Name]], list[Name]]:
    """The files of each unit by its seal, with the seal last, and the files that are in none."""
    # Seals go last, and of those the outermost.
    names = sorted(names, key=lambda name: (name.name in SEALS, -len(name.parts), name))
    seals = {name.parent: name for name in names if name.name in SEALS}
    units: dict[Name, list[Name]] = {}
    loose = []
    for name in names:
        # A unit may hold others, such as a checkpoint with a policy in it: the outermost counts.
        seal = next((seals[folder] for folder in reversed(name.parents) if folder in seals), None)
        (loose if seal is None else units.setdefault(seal, [])).append(name)
    return units, loose
