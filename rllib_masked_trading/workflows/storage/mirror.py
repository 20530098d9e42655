"""Copy a run folder to and from a store that cannot rename a folder into place, such as S3.

A checkpoint or a policy counts only while its *seal* (`checkpoint.json`, `policy.json`) is in its
folder. Seals are written last and removed first, and each file appears whole. That is enough,
because a checkpoint never changes, and a policy changes by its weights file alone. A report's files
all change at once, so they are sent under hidden names first, and its summary is their seal.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyarrow.fs import SubTreeFileSystem

_SEALS = ("policy.json", "checkpoint.json")
# A resumed run expects the policy of its checkpoint, and takes a summary to mean that all is done.
_SUMMARY = "summary.json"
_LAST = (*_SEALS, _SUMMARY)
_READ_ATTEMPTS = 5

Name = PurePosixPath  # of a file, relative to the run folder
Stamp = tuple[int, int, int]  # changes whenever a file does


@contextmanager
def as_os_error() -> Iterator[None]:
    """Arrow has other kinds for some of a store's answers, such as GCS's "too many requests"."""
    from pyarrow import ArrowException

    try:
        yield
    except ArrowException as error:
        raise OSError(str(error)) from None


class Mirror:
    """A local folder and its copy in a store. Names that start with a dot are never copied."""

    def __init__(self, local: Path, store: "SubTreeFileSystem") -> None:
        self._local = local
        self._store = store
        self._sent: dict[Name, Stamp | None] = {}  # what the store may hold; None if not current

    def stored_names(self) -> list[Name]:
        from pyarrow.fs import FileSelector

        found = self._store.get_file_info(FileSelector("", allow_not_found=True, recursive=True))
        return visible(Name(info.path) for info in found if info.is_file)

    def check_writable(self) -> None:
        self._store.open_output_stream(".probe").close()
        self._store.delete_file(".probe")

    def download(self, *, checkpoints: bool, only: Collection[str] | None = None) -> None:
        def names() -> list[Name]:
            wanted = [name for name in self.stored_names() if only is None or _among(name, only)]
            return [name for name in wanted if checkpoints or not _in_checkpoint(name)]

        stored = download(names, self._read, self._local)
        current = self._local_stamps()
        self._sent = {name: current.get(name) for name in stored}

    def upload(self) -> None:
        """Send what changed before deleting what is gone, so that a checkpoint always remains."""
        stamps = self._local_stamps()
        changed = [n for n in sorted(stamps, key=_seals_last) if self._sent.get(n) != stamps[n]]
        summaries = [name for name in changed if name.name == _SUMMARY]
        staged = [name for name in changed if name.with_name(_SUMMARY) in summaries]
        for name in staged:
            self._write(name, _hidden(name))
        for name in self._sent.keys() & summaries:
            self._sent[name] = None
            self._delete(name)
        for name in changed:
            self._sent[name] = None
            if name in staged:
                self._reveal(name)
            elif self._store.base_fs.type_name == "abfs":  # opening a file there empties it at once
                self._write(name, _hidden(name))
                self._reveal(name)
            else:
                self._write(name, name)
            self._sent[name] = stamps[name]

        gone = sorted(self._sent.keys() - stamps.keys(), key=_seals_last, reverse=True)
        for name in gone:
            self._delete(name)
        # S3 and Azure keep a placeholder for an emptied folder. GCS keeps none, and calls deleting
        # it an error like any other. One that stays does no harm.
        for folder in sorted(_folders(gone) - _folders(stamps)):
            with suppress(OSError), as_os_error():
                self._store.delete_dir(str(folder))
        for name in gone:
            del self._sent[name]

    def _write(self, name: Name, target: Name) -> None:
        # One write, since a stream that is interrupted half-way still commits what it has.
        content = (self._local / name).read_bytes()
        with self._store.open_output_stream(str(target), compression=None) as stream:
            stream.write(content)

    def _reveal(self, name: Name) -> None:
        self._store.copy_file(str(_hidden(name)), str(name))
        self._store.delete_file(str(_hidden(name)))

    def _delete(self, name: Name) -> None:
        with suppress(FileNotFoundError), self._if_missing(name):
            self._store.delete_file(str(name))

    def _read(self, name: Name) -> bytes:
        with (
            self._if_missing(name),
            self._store.open_input_stream(str(name), compression=None) as stream,
        ):
            return stream.read()

    @contextmanager
    def _if_missing(self, name: Name) -> Iterator[None]:
        """Not every store raises `FileNotFoundError` for a file that is not there."""
        try:
            yield
        except OSError:
            if not self._store.get_file_info(str(name)).is_file:
                raise FileNotFoundError(str(name)) from None
            raise

    def _local_stamps(self) -> dict[Name, Stamp]:
        stamps = {}
        for folder, folders, files in os.walk(self._local):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(folder, name) for name in files if not name.startswith(".")):
                status = path.stat()
                name = Name(path.relative_to(self._local).as_posix())
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
        return stamps


def download(
    list_names: Callable[[], list[Name]], read: Callable[[Name], bytes], folder: Path
) -> list[Name]:
    """Fill the empty `folder` from a run that may still be going on. Returns all that was listed.

    `read` raises `FileNotFoundError` for a file that the run has deleted since it was listed.
    """
    for _ in range(_READ_ATTEMPTS):
        names = list_names()
        sealed = {name.parent for name in names if name.name in _SEALS}
        try:
            for name in sorted(names, key=_seals_last):
                needs_seal = _in_checkpoint(name) or name.name == "weights.safetensors"
                if not needs_seal or sealed.intersection(name.parents):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(read(name))
        except FileNotFoundError:
            shutil.rmtree(folder)
            folder.mkdir()
        else:
            return names
    raise OSError("its checkpoints kept changing while they were read")


def visible(names: Iterable[Name]) -> list[Name]:
    """`names` less temporaries, and less any that would lead out of the folder."""
    return [name for name in names if not any(part[0] in "./" for part in name.parts)]


def _among(name: Name, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(str(name), pattern) for pattern in patterns)


def _hidden(name: Name) -> Name:
    return name.with_name(f".{name.name}")


def _in_checkpoint(name: Name) -> bool:
    return "checkpoints" in name.parts[:-1]


def _seals_last(name: Name) -> tuple[int, Name]:
    return (_LAST.index(name.name) if name.name in _LAST else -1, name)


def _folders(names: Iterable[Name]) -> set[Name]:
    return {folder for name in names for folder in name.parents[:-1]}
