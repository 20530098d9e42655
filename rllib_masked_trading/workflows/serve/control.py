"""How `swap` reaches a running `serve`: a Unix socket that only their user can open.

Not an HTTP route, since whoever may ask for decisions must not also choose what makes them.
"""

import json
import os
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.storage.folders import is_remote, local_path

Swap = Callable[[str, bool], str]  # from a location and allow_imports to the new fingerprint


def request_swap(
    path: str | os.PathLike[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    allow_imports: bool = False,
) -> str:
    """Have the `serve` that was given this host and port swap. Returns the new fingerprint."""
    path = os.fspath(path)
    location = path if is_remote(path) else str(local_path(path).absolute())
    address = _address(host, port)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(address))
            connection.sendall(json.dumps([location, allow_imports]).encode() + b"\n")
            answer = json.loads(connection.makefile().readline())
        except (OSError, ValueError):
            raise UserError(
                f"no `masked-trading serve` of yours answers for {host}:{port} on this machine; "
                "give the --host and --port that it was started with"
            ) from None
    if "error" in answer:
        raise UserError(f"{answer['error']}. The old policy is still serving")
    return answer["fingerprint"]


@contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    address = _address(host, port)
    address.unlink(missing_ok=True)  # a killed server's: the HTTP port is ours now
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        try:
            listener.settimeout(0.2)  # a signal that reaches one of Ray's threads wakes no wait
            yield listener
        finally:
            address.unlink(missing_ok=True)


def answer_swaps(listener: socket.socket, swap: Swap) -> None:
    """One at a time, until interrupted."""
    while True:
        with suppress(OSError, ValueError), listener.accept()[0] as connection:
            connection.settimeout(5)
            location, allow_imports = json.loads(connection.makefile().readline())
            try:
                answer = {"fingerprint": swap(location, allow_imports)}
            except Exception as error:  # even a mask function's module must not stop the server
                answer = {"error": str(error) if isinstance(error, UserError) else repr(error)}
            connection.sendall(json.dumps(answer).encode() + b"\n")


def _address(host: str, port: int) -> Path:
    folder = Path(tempfile.gettempdir(), f"masked-trading-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise UserError(f"{folder} must be a folder of yours alone; remove it, or set TMPDIR")
    return folder / f"{host}-{port}"
