"""Finding and opening the files of a source, here or at a URI."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import fs

from rllib_masked_trading.credentials import without_secrets
from rllib_masked_trading.data.reading.columns.vendors import FILE_NAMES
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import reading, unreadable

MAX_FILES = 100_000
MAX_FILE_BYTES = 8 << 30  # after decompression
MAX_LINE_BYTES = 1 << 20

SAMPLES = ("sp500", "nasdaq")
PARQUET = (".parquet", ".pq")
FEATHER, WORKBOOKS, JSON = (".feather", ".arrow"), (".xlsx", ".xlsm"), (".json",)
# Of a folder, only the first kind that it has is read.
KINDS = {
    "CSV or Parquet": (".csv", ".tsv", *PARQUET, ".zip"),
    "Feather": FEATHER,
    "text": (".txt",),
    "workbooks": WORKBOOKS,
    "JSON": JSON,
}
NOT_TABLES = (".xls", ".ods", ".pkl", ".h5", ".tar", ".tgz", ".7z")
DECOMPRESS: dict[str, Callable[[BinaryIO], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)

_PERIOD = re.compile(  # the part of a name that tells one piece of a symbol's history from the next
    r"(?i)(?<![a-z0-9])((19|20)\d\d([-_. ]?(\d\d?|q[1-4])){0,2}|(part|chunk)[-_]?\d.*|"
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|"
    r"oct(ober)?|nov(ember)?|dec(ember)?|^\d\d?$|^(year|month|day|date)=.*)(?![a-z0-9])"
)


@dataclass(frozen=True)
class File:
    name: str  # for messages
    filesystem: fs.FileSystem
    location: str
    member: str | None = None  # of a zip archive

    @property
    def path(self) -> PurePosixPath:
        """The path without its compression suffix."""
        path = PurePosixPath(self.location)
        path = path.parent / self.member if self.member else path
        return path.with_suffix("") if path.suffix.lower() in DECOMPRESS else path

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def count_lines(self, most: int) -> int:
        """The number of lines, or any number over `most`."""
        count = 0
        with self.open() as stream:
            limited = _Limited(stream, self.name)
            while count <= most and (block := limited.read()):
                count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        return count

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The decompressed bytes. Damage met while reading them becomes a `UserError`."""
        try:
            with ExitStack() as stack:
                with reading(self.name):
                    stream = stack.enter_context(self.filesystem.open_input_file(self.location))
                if stream.size() > MAX_FILE_BYTES:
                    raise _too_large(self.name)
                if self.member:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(archive.open(self.member))
                if decompress := DECOMPRESS.get(Path(self.member or self.location).suffix.lower()):
                    stream = stack.enter_context(decompress(stream))
                yield stream
        except (*DAMAGE, RuntimeError) as error:  # zipfile's error for a password
            if isinstance(error, OSError) and error.errno:  # the system's, and no decoder's
                raise unreadable(self.name, error) from None
            raise UserError(f"cannot read {self.name}: {error}. Is the file complete?") from None

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[io.TextIOWrapper]:
        with self.open() as stream:
            try:
                yield io.TextIOWrapper(
                    io.BufferedReader(_Limited(stream, self.name)),
                    "utf-8-sig" if encoding == "utf-8" else encoding,
                )
            except UnicodeError:
                raise not_text(self.name, encoding) from None


class _Limited(io.RawIOBase):
    """Stops a small archive from unpacking into an endless file or line."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream, self.label, self.total, self.line = stream, name, 0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def read(self, size: int = MAX_LINE_BYTES) -> bytes:
        block = self.stream.read(size)
        self.total += len(block)
        self.line = 0 if b"\n" in block or b"\r" in block else self.line + len(block)
        if self.total > MAX_FILE_BYTES:
            raise _too_large(self.label)
        if self.line > MAX_LINE_BYTES:
            raise UserError(f"{self.label} has a line over the limit of 1 MiB; is it a CSV file?")
        return block


def _too_large(name: str) -> UserError:
    return UserError(f"{name} is over the limit of {MAX_FILE_BYTES >> 30} GiB a file; split it")


def not_text(name: str, encoding: str) -> UserError:
    return UserError(
        f"{name} is not {encoding.upper()} text. Save it as CSV in UTF-8, or set data.encoding: "
        "utf-16 for MetaTrader and Excel's Unicode text, cp1252 for Excel's plain CSV; gb18030, "
        "cp932, cp949, cp1250 or cp1251 from a Chinese, Japanese, Korean, Polish or Russian Windows"
    )


def find_files(source: str) -> tuple[list[File], list[str]]:
    """The files that `source` names, in order, and notes on those passed over."""
    shown = without_secrets(source)
    try:
        files, listed = _at_uri(source) if "://" in source else _local(source)
    except (OSError, pa.ArrowException, ImportError) as error:
        raise UserError(f"cannot read {shown}: {str(error).replace(source, shown)}") from None
    if len(files) > MAX_FILES:
        raise UserError(f"{shown} holds over {MAX_FILES:,} files, the limit; narrow it with a glob")
    notes: list[str] = []
    files = _tables(files, notes) if listed else files
    files = [member for file in files for member in _members(file, notes)]
    if not files:
        raise UserError(f"{shown} holds no CSV or Parquet files, nor Feather, .xlsx or JSON")
    for file in files:
        if file.suffix in NOT_TABLES:
            raise UserError(f"{file.name}: {file.suffix} is not read; save it as CSV or Parquet")
    return files, notes


def _local(source: str) -> tuple[list[File], bool]:
    """The files, and whether they are all that a folder holds."""
    filesystem = fs.LocalFileSystem()
    if source.startswith("sample:"):
        name = source.removeprefix("sample:")
        if name not in SAMPLES:
            raise UserError(f"unknown source {source}; use sample:sp500 or sample:nasdaq")
        package = find_spec("arch")  # importing it takes seconds
        assert package and package.origin
        path = Path(package.origin).parent / "data" / name / f"{name}.csv.gz"
        return [File(source, filesystem, str(path))], False
    source = os.path.expanduser(source)
    if os.path.isfile(source):
        return [File(source, filesystem, os.path.abspath(source))], False
    folder = os.path.isdir(source)
    for _, inner, _ in os.walk(source, onerror=_refuse_unreadable):
        inner[:] = [name for name in inner if not name.startswith(".")]
    pattern = os.path.join(glob.escape(source), "**") if folder else source
    found = (name for name in glob.iglob(pattern, recursive=True) if os.path.isfile(name))
    names = sorted(islice(found, MAX_FILES + 1))
    if not names and not folder:
        raise UserError(f"{source}: no such file or folder; check the path")
    files = [File(name, filesystem, os.path.abspath(name)) for name in names]
    return files, folder or source.endswith("*")


def _refuse_unreadable(error: OSError) -> None:
    """`glob` would leave out the bars of such a folder without a word."""
    if isinstance(error, PermissionError):
        raise unreadable(error.filename, error)


def _at_uri(source: str) -> tuple[list[File], bool]:
    """Only `*` makes a URI a glob: its `?` starts the filesystem's options."""
    scheme = source.partition("://")[0]
    if scheme in ("http", "https", "ftp"):
        raise UserError(f"{without_secrets(source)}: download the file first, and give its path")
    filesystem, path = fs.FileSystem.from_uri(source)
    kind = fs.FileType.Directory if "*" in path else filesystem.get_file_info(path).type
    if kind == fs.FileType.NotFound:
        raise UserError(f"{without_secrets(source)}: no such file or folder; check the URI")
    if kind == fs.FileType.File:
        return [File(f"{scheme}://{path}", filesystem, path)], False
    pattern = path if "*" in path else f"{path.rstrip('/')}/**"
    folder = pattern.partition("*")[0].rpartition("/")[0]
    selector = fs.FileSelector(folder, recursive=True, allow_not_found=True)
    paths = sorted(
        info.path
        for info in filesystem.get_file_info(selector)
        if info.is_file
        and fnmatchcase(info.path, pattern.replace("**/", "*"))
        and ("**" in pattern or info.path.count("/") == pattern.count("/"))
    )
    return [File(f"{scheme}://{path}", filesystem, path) for path in paths], pattern.endswith("*")


def _tables(files: list[File], notes: list[str]) -> list[File]:
    """Text files beside real tables are read-mes or reports; alone, as at Stooq, they are bars."""
    files = [file for file in files if not file.path.name.startswith((".", "~$"))]  # Excel's locks
    by_kind = {kind: [f for f in files if f.suffix in suffixes] for kind, suffixes in KINDS.items()}
    taken, *others = [kind for kind in KINDS if by_kind[kind]] or ["text"]
    for first, *_ in (by_kind[kind] for kind in others):
        notes.append(f"{first.name}: skipped, like any {first.suffix} file beside {taken}")
    return by_kind[taken]


def _members(file: File, notes: list[str]) -> list[File]:
    if file.suffix != ".zip":
        return [file]
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = sorted(info.filename for info in archive.infolist() if not info.is_dir())
    if len(names) > MAX_FILES:
        raise UserError(f"{file.name} holds over {MAX_FILES:,} files, the limit")
    members = [replace(file, name=f"{file.name}/{name}", member=name) for name in names]
    members = [member for member in members if member.suffix != ".zip"]
    return members if len(members) == 1 else _tables(members, notes)


def file_symbols(files: list[File]) -> list[str]:
    """The symbol that each file's name implies. Pieces of one history get the same symbol."""
    stems = [file.path.stem for file in files]
    dated = len(files) > 1 and all(_PERIOD.search(stem) for stem in stems)
    alike = len(files) > 1 and len(set(stems)) == 1
    symbols = []
    for file, stem in zip(files, stems, strict=True):
        if partition := re.search(r"(?i)/(?:symbol|ticker)=([^/]+)/", str(file.path)):
            symbols.append(partition[1])
        elif known := next(filter(None, (re.fullmatch(form, stem) for form in FILE_NAMES)), None):
            symbols.append(known[1])
        elif dated or alike:
            # AAPL_2024-01.csv, AAPL/2024/01.csv and AAPL/bars.csv; but 2024/AAPL.csv too.
            parents = [parent.name for parent in file.path.parents]
            by_period = dated or _PERIOD.fullmatch(parents[0])
            names = (without_period(name) for name in ([stem, *parents] if by_period else parents))
            symbols.append(next(filter(None, names), stem))
        else:
            symbols.append(stem)
    return symbols


def without_period(name: str) -> str:
    rest = _PERIOD.sub("", name).strip("-_. ")
    return "" if rest.lower() in ("bars", "data", "prices") else rest
