"""Writes that a reader, or a crash, never sees half done; and why a read or a write failed."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import NoRoomError, UnreadableError, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Tells a file that cannot be read from one that is missing, which the caller must judge."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def unreadable(path: Path | str, error: OSError) -> UnreadableError:
    reason = os.strerror(error.errno) if error.errno else error
    if isinstance(error, PermissionError):
        return UnreadableError(
            f"cannot read {path}: {reason}. Have its owner allow it, as with chmod -R a+rX on "
            "its folder, or run as its owner"
        )
    return UnreadableError(f"cannot read {path}: {reason}. Check its storage, and try again")


def read_file(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def read_object(path: Path) -> dict[str, Any]:
    """Empty unless the file is there, and holds a JSON object."""
    try:
        found = json.loads(read_file(path))
    except (OSError, json.JSONDecodeError, UnicodeDecodeError):
        return {}
    return found if isinstance(found, dict) else {}


def read_stored(
    path: Path, what: str, latest: int, damaged: Callable[[Exception], UserError], *keys: str
) -> dict[str, Any]:
    """A JSON object with `keys`, in a format up to `latest`. `damaged` names any other fault."""
    try:
        values = json.loads(read_file(path))
        check_version(values["format_version"], what, latest)
        return values | {key: values[key] for key in keys}
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(error) from None


def check_version(version: object, what: str, latest: int) -> None:
    if version not in range(1, latest + 1):
        raise UserError(
            f"{what} has format version {version!r:.20}, and this release reads up to {latest}; if "
            "it comes from a newer release, upgrade rllib-masked-trading"
        )


def entries(folder: Path) -> list[Path]:
    """What a folder holds, if it is there. `glob` would take an unreadable one for empty."""
    with reading(folder):
        return sorted(folder.iterdir()) if folder.is_dir() else []


@contextmanager
def explaining_a_full_disk(
    folder: Path,
    advice: str = "Free some disk space; a train or tune can then continue with --resume",
) -> Iterator[None]:
    """Whichever library met it, and whatever that wrapped it in."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in _NO_ROOM):
            cause = cause.__cause__ or cause.__context__
        if not (isinstance(cause, OSError) and cause.errno) or isinstance(error, NoRoomError):
            raise
        raise NoRoomError(
            cause.errno,
            f"cannot write {cause.filename or folder}: {os.strerror(cause.errno)}. What was saved "
            f"before is intact. {advice}",
        ) from None


def _temporary(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.partial")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> None:
    temporary = _temporary(path)
    try:
        temporary.write_bytes(content)
        _flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then appears at `path` in one step."""
    temporary = _temporary(path)
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    try:
        yield temporary
        for file in temporary.rglob("*"):
            if file.is_file():
                _flush(file)
        temporary.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def new_files(folder: Path, seal: str, earlier: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a folder to fill, whose files then take the place of the `earlier` ones in `folder`.

    Its other files stay. Nothing moves until all is written, and a failure moves it back. `seal`
    leaves first and comes last, so even after a kill it is never beside another result's files.
    """
    if not folder.exists():
        with new_folder(folder) as temporary:
            yield temporary
        return
    with tempfile.TemporaryDirectory(dir=folder, prefix=".", suffix=".partial") as name:
        yield (new := Path(name))
        coming = sorted(new.iterdir(), key=lambda file: file.name == seal)
        for file in coming:
            _flush(file)
        names = sorted({*earlier, *(file.name for file in coming)}, key=lambda own: own != seal)
        old = Path(tempfile.mkdtemp(dir=folder, prefix=".", suffix=".replaced"))
        moves = [(folder / own, old / own) for own in names if (folder / own).is_file()]
        moves += [(file, folder / file.name) for file in coming]
        try:
            for source, target in moves:
                source.replace(target)
        except BaseException:
            for source, target in reversed(moves):
                if not source.exists():
                    target.replace(source)
            old.rmdir()
            raise
        shutil.rmtree(old)


def remove_folder(path: Path) -> None:
    """Make a folder vanish in one step, if it is there."""
    if path.exists():
        temporary = _temporary(path)
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(path.replace(temporary))
