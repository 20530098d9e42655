"""The decision log: a folder of JSON lines, with a copy of each policy that answered.

    2024-01-31-REPLICA.jsonl      one line for each request, by the day in UTC
    policies/FINGERPRINT/

Each replica writes files of its own. So no two mix their lines, even on a network disk, and only a
file's last line can be cut by a crash.
"""

import heapq
import itertools
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError
from pydantic_core import from_json

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import check_version, entries, reading
from rllib_masked_trading.market.partial_fills import TOLERANCE
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.workflows.serve.settings import MIN_TOKEN_LENGTH

FORMAT_VERSION = 2
POLICIES = "policies"
_DATE = len("2024-01-31")
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # in JSON they can only be white space


class Record(BaseModel):
    """One line."""

    time: AwareDatetime
    fingerprint: str = Field(pattern=r"^[0-9a-f]+$")  # it names a folder
    route: Literal["/v1/act", "/v1/act/batch", "/v1/book", "/v1/observation"]
    status: int
    lost: int  # lines that this replica could not write, since its last
    request: Any  # null if it was not JSON
    answer: dict[str, Any]
    place: str = ""  # its file and line, once it is read


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"cannot keep the decision log in {folder}: {error.strerror}; give --log a folder"
        ) from None


class DecisionLog:
    """One replica's."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self._folder, self._policy = folder, policy
        self._replica = secrets.token_hex(6)
        self._lost = 0

    def write(self, route: str, request: bytes, status: int, answer: bytes, token: str) -> None:
        """Add a line, without the server's `token`. After an `OSError`, the next line counts it.

        `request` and `answer` are JSON.
        """
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        head = {"format_version": FORMAT_VERSION, "time": now, "route": route, "status": status}
        head |= {"fingerprint": self._policy.fingerprint, "lost": self._lost}
        bodies = b', "request": %b, "answer": %b}' % (request.translate(_ONE_LINE), answer)
        line = json.dumps(head).encode()[:-1] + _without(token, bodies) + b"\n"
        try:
            self._keep_policy()
            self._append(self._folder / f"{now[:_DATE]}-{self._replica}.jsonl", line)
        except OSError:
            self._lost += 1
            raise
        self._lost = 0

    def _keep_policy(self) -> None:
        """A replay then needs nothing else, whatever was swapped in or retrained since."""
        home = self._folder / POLICIES / self._policy.fingerprint
        if home.exists():
            return
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent, prefix=".") as own:
            copy = Path(own, "policy")
            store.write_policy(copy, self._policy.manifest, self._policy.tensors)
            try:
                copy.rename(home)
            except OSError:
                if not home.exists():  # else another replica was first
                    raise

    def _append(self, path: Path, line: bytes) -> None:
        """Opened each time, so that files can be moved or deleted under a running server."""
        with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            start = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                try:
                    file.truncate(start)
                except OSError:  # no line may follow a cut one
                    self._replica = secrets.token_hex(6)
                raise


def _without(token: str, text: bytes) -> bytes:
    """A client may put it in a body by mistake, and an error would then quote the start of it."""
    if token and _escaped(token[:MIN_TOKEN_LENGTH]) in text:
        for length in range(len(token), MIN_TOKEN_LENGTH - 1, -1):
            text = text.replace(_escaped(token[:length]), b"[token]")
    return text


def _escaped(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()


def read_log(log: Path, unreadable: list[str]) -> Iterator[Record]:
    """The records of a folder or of one of its files, oldest first. The place of each line that is
    cut or damaged is added to `unreadable`."""
    files = [log] if log.is_file() else [f for f in entries(log) if f.suffix == ".jsonl"]
    if not files:
        raise UserError(f"{log} holds no decision log; give the folder of `serve --log`")
    for _, day in itertools.groupby(files, lambda file: file.name[:_DATE]):
        yield from heapq.merge(*(_records(file, unreadable) for file in day), key=lambda r: r.time)


def _records(path: Path, unreadable: list[str]) -> Iterator[Record]:
    with reading(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            place = f"{path.name}, line {number}"
            if record := _record(line, place):
                yield record
            elif line.strip():
                unreadable.append(place)


def _record(line: bytes, place: str) -> Record | None:
    try:
        values = from_json(line)
        version = values["format_version"]
    except (ValueError, TypeError, KeyError):
        return None
    check_version(version, place, FORMAT_VERSION)
    with suppress(ValidationError):
        record = Record.model_validate(values | {"place": place})
        return _upgraded(record) if version == 1 else record
    return None


def _upgraded(record: Record) -> Record:
    """In format 1 a snapshot was traded to its level beyond the tolerance, given or not."""
    body = record.request if isinstance(record.request, dict) else {}
    batch = body.get("requests")
    for request in batch if isinstance(batch, list) else [body]:
        for key in ("account", "book"):
            if isinstance(request, dict) and isinstance(request.get(key), dict):
                request[key].setdefault("tolerance", TOLERANCE)
    return record
