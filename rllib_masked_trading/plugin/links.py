"""How two members of a group pass arrays: by Gloo, or by a Unix socket if they share a host.

Gloo hands each message to a thread of its own, and waking that takes longer than a small
network's gradient step. A socket that is polled for a moment needs no waking.
"""

import os
import select
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch

DATA, NEVER_SENT = 0, 1  # Gloo's tags
POLL_SECONDS = 0.002  # before a member that waits goes to sleep
_NAME_BYTES, _NOTHING = 16, memoryview(b"")


class GlooLink:
    def __init__(self, group: Any, other: int, timeout: timedelta) -> None:
        self._group, self._other, self._timeout = group, other, timeout

    def swap(self, send: np.ndarray | None = None, receive: np.ndarray | None = None) -> None:
        calls = ((self._group.recv, receive), (self._group.send, send))
        given = [(call, torch.from_numpy(it)) for call, it in calls if it is not None]
        for message in [call([it], self._other, DATA) for call, it in given]:
            message.wait(self._timeout)

    def give_up(self) -> None:
        """Gloo's connections are given up all together."""


class LocalLink:
    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        connection.setblocking(False)
        self._poll = select.poll()
        self._socket, self._timeout_ms = connection, timeout // timedelta(milliseconds=1)

    def swap(self, send: np.ndarray | None = None, receive: np.ndarray | None = None) -> None:
        """Both at once, since each end may have more to send than the socket holds."""
        out, into, awake_until = _bytes(send), _bytes(receive), time.monotonic() + POLL_SECONDS
        while out or into:
            wanted = select.POLLOUT * bool(out) | select.POLLIN * bool(into)
            if (ready := self._wait(wanted, awake_until)) & ~select.POLLIN and out:
                out = out[self._socket.send(out) :]
            if ready & ~select.POLLOUT and into:
                if not (count := self._socket.recv_into(into)):
                    raise ConnectionError("the other end closed the connection")
                into = into[count:]

    def _wait(self, events: int, awake_until: float) -> int:
        """For any of these `events`, or a fault. Returns those that came."""
        self._poll.register(self._socket, events)
        while not (ready := self._poll.poll(0)) and time.monotonic() < awake_until:
            os.sched_yield()  # the other may be waiting for this very core
        if not (ready := ready or self._poll.poll(min(self._timeout_ms, 2**31 - 1))):
            raise TimeoutError(f"no answer in {self._timeout_ms / 1000:g} s")
        return ready[0][1]

    def give_up(self) -> None:
        """From any thread. It wakes a swap at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()  # not in `give_up`, when a swap may still be using its number


Link = GlooLink | LocalLink


def link(group: Any, other: int, timeout: timedelta) -> Link:
    """Both ends call this. One listens under a random name, which only its own host can reach."""
    gloo, name = GlooLink(group, other, timeout), bytearray(os.urandom(_NAME_BYTES))
    message, reached = np.frombuffer(name, np.uint8), np.zeros(1, np.uint8)
    if sys.platform != "linux":  # no other has names that leave no file behind
        return gloo
    with socket.socket(socket.AF_UNIX) as own:
        own.settimeout(timeout.total_seconds())
        if group.rank() < other:
            own.bind(b"\0" + name)
            own.listen()
            gloo.swap(send=message)
            gloo.swap(receive=reached)
            return LocalLink(own.accept()[0], timeout) if reached else gloo
        gloo.swap(receive=message)
        reached[0] = own.connect_ex(b"\0" + name) == 0
        gloo.swap(send=reached)
        return LocalLink(own.dup(), timeout) if reached else gloo


def _bytes(values: np.ndarray | None) -> memoryview:
    return values.data.cast("B") if values is not None and values.size else _NOTHING
