"""Watching the processes that a test started."""

import socket
import time

import pytest
import ray  # noqa: F401  (puts the psutil that it ships on the path)

import psutil  # isort: skip

needs_loopback_only = pytest.mark.skipif(
    any(name != "lo" and status.isup for name, status in psutil.net_if_stats().items()),
    reason="a failure could contact other hosts; run it in a network that has only loopback",
)


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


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
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
