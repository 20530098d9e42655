"""How two members of a group pass arrays, over a socket that is polled for a moment.

A thread that sleeps takes longer to wake than a small network's gradient step.
"""

import os
import select
import socket
import time
from contextlib import suppress
from datetime import timedelta

import numpy as np

POLL_SECONDS = 0.002  # before a member that waits goes to sleep
_NOTHING = memoryview(b"")


class Link:
    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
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


def _bytes(values: np.ndarray | None) -> memoryview:
    return values.data.cast("B") if values is not None and values.size else _NOTHING
