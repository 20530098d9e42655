"""How two members of a group pass arrays, through shared memory on one host, and else a socket.

Both are polled for a moment, as a thread that sleeps takes longer to wake than a small network's
gradient step.
"""

import os
import select
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta

import numpy as np

from rllib_masked_trading.learning.peers import Work, nothing
from rllib_masked_trading.plugin.distributed.rings import move, ring_pair

POLL_SECONDS = 0.002  # before a member that waits goes to sleep
MAX_NAP_SECONDS = 0.01
_NOTHING = np.zeros(0, np.uint8)


class Link:
    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._poll = select.poll()
        self._socket, self._timeout_ms = connection, timeout // timedelta(milliseconds=1)

    def swap(
        self, send: np.ndarray = _NOTHING, receive: np.ndarray = _NOTHING, meanwhile: Work = nothing
    ) -> None:
        """Both at once, since each end may have more to send than the socket holds. It sends what
        it can, and then does what it may `meanwhile`, before it waits."""
        out, into = np.frombuffer(send, np.uint8), np.frombuffer(receive, np.uint8)
        with suppress(BlockingIOError):
            out = out[self._socket.send(out.data) :] if len(out) else out
        meanwhile()
        awake_until = time.monotonic() + POLL_SECONDS
        while len(out) or len(into):
            wanted = select.POLLOUT * bool(len(out)) | select.POLLIN * bool(len(into))
            if (ready := self._wait(wanted, awake_until)) & ~select.POLLIN and len(out):
                out = out[self._socket.send(out.data) :]
            if ready & ~select.POLLOUT and len(into):
                if not (count := self._socket.recv_into(into.data)):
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


class MemoryLink(Link):
    """Its socket carries nothing more, and only tells that an end has gone."""

    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        super().__init__(connection, timeout)
        connection.settimeout(timeout.total_seconds())
        self._rings = ring_pair(connection)
        self._poll.register(connection, select.POLLIN)

    def swap(
        self, send: np.ndarray = _NOTHING, receive: np.ndarray = _NOTHING, meanwhile: Work = nothing
    ) -> None:
        out, into = np.frombuffer(send, np.uint8), np.frombuffer(receive, np.uint8)
        moved, since, closed = move(*self._rings, out, into), 0.0, False
        meanwhile()
        while moved != (len(out), len(into)):
            if moved != (0, 0) or not since:
                out, into, since = out[moved[0] :], into[moved[1] :], time.monotonic()
            elif closed:  # and all that it wrote before has been read
                raise ConnectionError("the other end closed the connection")
            elif (waited := time.monotonic() - since) < POLL_SECONDS:
                os.sched_yield()
            elif waited > self._timeout_ms / 1000:
                raise TimeoutError(f"no answer in {self._timeout_ms / 1000:g} s")
            elif not (closed := bool(self._poll.poll(0))):
                time.sleep(min(waited / 16, MAX_NAP_SECONDS))  # nothing would wake it sooner
            moved = move(*self._rings, out, into)


def link_over(connection: socket.socket, timeout: timedelta) -> Link:
    """It may wait for the other end, so each member makes its links in the order of their ranks."""
    shares = connection.family == socket.AF_UNIX and sys.platform == "linux"
    return (MemoryLink if shares else Link)(connection, timeout)
