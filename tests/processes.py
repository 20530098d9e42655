"""Watching the processes that a test started."""

import secrets
import socket
import time
from contextlib import suppress

import pytest
import ray  # noqa: F401  (puts the psutil that it ships on the path)

import psutil  # isort: skip

needs_loopback_only = pytest.mark.skipif(
    any(name != "lo" and status.isup for name, status in psutil.net_if_stats().items()),
    reason="a failure could contact other hosts; run it in a network that has only loopback",
)


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def read_each(processes, method):
    """What that method gives for each, unless it has ended since it was listed."""
    answers = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            answers.append(method(process))
    return answers


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=200):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def closed_port():
    """Above the ports of Ray's workers and below those that Linux hands out, so it stays free."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", 20_000 + secrets.randbelow(12_000)))
            return listener.getsockname()[1]
