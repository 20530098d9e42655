"""How two members of a group pass tensors: by Gloo, or by a Unix socket if they share a host.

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

import torch
from torch import Tensor

DATA, NEVER_SENT = 0, 1  # Gloo's tags
POLL_SECONDS = 0.002  # before a member that waits goes to sleep
_NAME_BYTES = 16


class GlooLink:
    def __init__(self, group: Any, other: int, timeout: timedelta) -> None:
        self._group, self._other, self._timeout = group, other, timeout

    def swap(self, send: Tensor | None = None, receive: Tensor | None = None) -> None:
        calls = ((self._group.recv, receive), (self._group.send, send))
        for message in [call([it], self._other, DATA) for call, it in calls if it is not None]:
            message.wait(self._timeout)

    def give_up(self) -> None:
        """Gloo's connections are given up all together."""


class LocalLink:
    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        connection.setblocking(False)
        self._socket, self._timeout_ms = connection, timeout // timedelta(milliseconds=1)

    def swap(self, send: Tensor | None = None, receive: Tensor | None = None) -> None:
        """Both at once, since each end may have more to send than the socket holds."""
        out, into, awake_until = _bytes(send), _bytes(receive), time.monotonic() + POLL_SECONDS
        while out or into:
            if out:
                with suppress(BlockingIOError):
                    out = out[self._socket.send(out) :]
            if into:
                with suppress(BlockingIOError):
                    if not (count := self._socket.recv_into(into)):
                        raise ConnectionError("the other end closed the connection")
                    into = into[count:]
            if not (out or into):
                return
            if time.monotonic() < awake_until:
                os.sched_yield()  # the other may be waiting for this very core
            else:
                self._sleep(select.POLLOUT * bool(out) | select.POLLIN * bool(into))

    def _sleep(self, events: int) -> None:
        poll = select.poll()
        poll.register(self._socket, events)
        if not poll.poll(min(self._timeout_ms, 2**31 - 1)):
            raise TimeoutError(f"no answer in {self._timeout_ms / 1000:g} s")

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
    message, reached = torch.frombuffer(name, dtype=torch.uint8), torch.zeros(1)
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
        gloo.swap(send=reached.fill_(own.connect_ex(b"\0" + name) == 0))
        return LocalLink(own.dup(), timeout) if reached else gloo


def _bytes(values: Tensor | None) -> memoryview:
    return memoryview(b"") if values is None else values.view(-1).view(torch.uint8).numpy().data
