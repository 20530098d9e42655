"""Where results go: a local folder, or any URI that pyarrow has a filesystem for."""

import atexit
import fcntl
import itertools
import logging
import os
import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from rllib_masked_trading.credentials import without_credentials, without_secrets
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import entries, explaining_a_full_disk
from rllib_masked_trading.workflows.storage.mirror import Mirror, as_os_error

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 8, 15, 30)  # between tries of the last upload, which has no next


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    """An absolute local folder to write in."""
    sync: Callable[[], object]
    """Uploads what changed, if the destination is a URI. A failure is retried by the next call."""


@contextmanager
def output_folder(
    out: str | Path, *, resume: bool, only: Collection[str] | None = None
) -> Iterator[OutputFolder]:
    """The folder for a command's results. It must be empty, unless the command resumes.

    `only` has patterns for the files to fetch from a URI, where the command needs no others.
    """
    remote = is_remote(out)
    manager = _remote_folder(str(out), resume, only) if remote else _local_folder(out, resume)
    with manager as folder, explaining_a_full_disk(folder.path):
        yield folder


def default_out(source: object, resume: bool = False) -> Path:
    """`runs/NAME`, then `runs/NAME-2` and so on."""
    named = isinstance(source, str | os.PathLike)
    stem = Path(without_credentials(str(source))).stem if named else "experiment"
    name = re.sub(r"[^\w.-]", "_", stem)
    pattern = re.compile(rf"{re.escape(name)}(?:-([2-9]|[1-9]\d+))?")
    matches = ((pattern.fullmatch(path.name), path) for path in entries(Path("runs")))
    used = {
        int(match[1] or 1): path
        for match, path in matches
        if match and (path.is_file() or entries(path))
    }
    if resume and not used:
        raise UserError(f"there is no run in runs/{name} to resume; name its folder with --out")
    return used[max(used)] if resume else Path("runs", f"{name}-{max(used) + 1}" if used else name)


def is_empty(folder: Path) -> bool:
    """Hidden files, such as its lock, do not count."""
    return all(path.name.startswith(".") for path in folder.iterdir())


def local_copy(source: str | Path) -> Path:
    """A run or a policy as a local folder. One at a URI is fetched, less its checkpoints."""
    if not is_remote(source):
        return local_path(source)
    folder = fetched(source)
    if not any(folder.iterdir()):
        raise UserError(f"there is no run or policy at {display(source)}; check the URI")
    return folder


def fetched(uri: str | Path, only: Collection[str] | None = None) -> Path:
    """A copy that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="masked-trading-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with _explained(f"cannot read {display(uri)}"):
        _mirror(folder, str(uri)).download(checkpoints=False, only=only)
    return folder


def joined(location: str | Path, relative: str | Path) -> str | Path:
    """A place in or above a folder: an absolute path, or a URI with the same options."""
    if not is_remote(location):
        return (local_path(location) / relative).resolve()
    address, mark, options = str(location).partition("?")
    scheme, _, path = address.partition("://")
    return f"{scheme}://{posixpath.normpath(f'{path}/{relative}')}{mark}{options}"


def is_remote(location: str | Path) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+.-]+://", str(location), re.IGNORECASE))


def local_path(location: str | Path) -> Path:
    """The path that a plain path or a `file://` URI names."""
    if str(location).startswith("file://"):
        return Path(unquote(urlsplit(str(location)).path))
    return Path(location).expanduser()


def resolved(location: str | Path) -> tuple[Path, Callable[[Path], bool]]:
    """Its whole path, on this machine or in its store, and a test for a file there."""
    if not is_remote(location):
        return local_path(location).resolve(), os.path.isfile
    with _explained(f"cannot write to {display(location)}"):
        filesystem, root = _store(str(location))

    def is_file(path: Path) -> bool:
        with suppress(OSError), as_os_error():  # a key may be good for one folder alone
            return bool(filesystem.get_file_info(str(path)).is_file)
        return False

    return Path(root), is_file


def display(location: str | Path) -> str:
    """`location` for a message: a URI loses the parts that can hold credentials."""
    return without_secrets(str(location))


@contextmanager
def _local_folder(out: str | Path, resume: bool) -> Iterator[OutputFolder]:
    path = local_path(out).absolute()
    created = list(itertools.takewhile(lambda folder: not folder.exists(), [path, *path.parents]))
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path, prefix=".").close()
        handle = os.open(path, os.O_RDONLY)
    except OSError as error:
        reason = "it is a file" if path.is_file() else error.strerror
        raise UserError(f"cannot write in {out}: {reason}. Choose another --out") from None
    try:
        try:  # the kernel drops this lock however the process ends
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another process is writing {out}. Wait for it, or choose another --out"
            ) from None
        if not (resume or is_empty(path)):
            raise _not_empty(out)
        try:
            yield OutputFolder(path, lambda: None)
        except BaseException:
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()  # only if nothing was written
            raise
    finally:
        os.close(handle)


@contextmanager
def _remote_folder(uri: str, resume: bool, only: Collection[str] | None) -> Iterator[OutputFolder]:
    path = Path(tempfile.mkdtemp(prefix="masked-trading-"))
    try:
        with _explained(f"cannot write to {display(uri)}"):
            mirror = _mirror(path, uri)
            if resume:
                mirror.download(checkpoints=True, only=only)
            elif mirror.stored_names():
                raise _not_empty(uri)
            mirror.check_writable()
    except BaseException:
        shutil.rmtree(path)
        raise

    try:
        yield OutputFolder(path, lambda: _uploaded(mirror, uri))
    finally:
        with _explained(f"the results are in {path}, but could not be sent to {display(uri)}"):
            for seconds in RETRY_SECONDS:
                if _uploaded(mirror, uri):
                    break
                time.sleep(seconds)
            else:
                mirror.upload()
        shutil.rmtree(path)


def _uploaded(mirror: Mirror, uri: str) -> bool:
    try:
        with as_os_error():
            mirror.upload()
    except OSError as error:  # an outage should not end hours of training
        cause = without_credentials(str(error))
        logger.warning("could not upload to %s, and will try again: %s", display(uri), cause)
        return False
    return True


def _mirror(local: Path, uri: str) -> Mirror:
    from pyarrow import fs

    filesystem, root = _store(uri)
    return Mirror(local, fs.SubTreeFileSystem(root, filesystem))


def _store(uri: str) -> tuple["FileSystem", str]:
    from pyarrow import fs

    try:
        filesystem, root = fs.FileSystem.from_uri(uri.replace(" ", "%20"))
    except (ValueError, NotImplementedError, ImportError):  # their text would repeat any secret
        raise UserError(
            f"{display(uri)} is not a URI that pyarrow can open. Use a local folder, or one such "
            "as s3://bucket/run or gs://bucket/run. In a key, write / as %2F"
        ) from None
    return filesystem, root.rstrip("/")


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        with as_os_error():
            yield
    except OSError as error:
        raise UserError(f"{problem}: {error}. Check the bucket and your credentials") from None


def _not_empty(out: str | Path) -> UserError:
    return UserError(
        f"{display(out)} is not empty. Choose another --out. To continue a train, tune or "
        "walk-forward that is in it, pass --resume"
    )
