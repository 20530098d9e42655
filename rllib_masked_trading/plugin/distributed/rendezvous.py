"""Where learners and workers meet, and nobody else does.

Members on one host meet in a folder that only their user can open, and the others on their nodes'
addresses. Each proves that it knows the meeting's secret. That travels only through Ray, so it
takes Ray's token to learn it. Once all are linked, nothing listens any more.
"""

import hmac
import secrets
import selectors
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import ray

MEETING_SECONDS = 30  # all are running by the time that they are told to meet
MAX_CALLERS = 128  # that have yet to prove themselves; the one that has waited longest makes room
_PROOF_BYTES = 32


class Host(NamedTuple):
    address: str
    folder: str  # for sockets, whose paths must be short
    folder_id: tuple[int, int]  # two containers may share an address and no disk


class Place(NamedTuple):
    host: Host
    path: str
    port: int | None


class Meeting(NamedTuple):
    places: tuple[Place, ...]  # by rank
    secret: bytes

    @classmethod
    def at(cls, places: Sequence[Place]) -> "Meeting":
        return cls(tuple(places), secrets.token_bytes(32))

    def proof(self, speaker: int, listener: int) -> bytes:
        """Each is accepted once, so one that was overheard is of no use."""
        return hmac.digest(self.secret, b"%d to %d" % (speaker, listener), "sha256")


def session_folder() -> Path:
    """Ray's, on this node."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def this_host() -> Host:
    folder = session_folder()
    found = folder.stat()
    return Host(ray.util.get_node_ip_address(), str(folder), (found.st_dev, found.st_ino))


class Door:
    """One member's listening sockets, for one meeting of members on these `hosts`."""

    def __init__(self, host: Host, hosts: Sequence[Host]) -> None:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=host.folder))
            path, port = str(Path(folder, "door")), None
            self._listeners = [stack.enter_context(_listening(path, socket.AF_UNIX))]
            if set(hosts) != {host}:
                family = socket.AF_INET6 if ":" in host.address else socket.AF_INET
                self._listeners.append(stack.enter_context(_listening((host.address, 0), family)))
                port = self._listeners[-1].getsockname()[1]
            self.place, self.close = Place(host, path, port), stack.pop_all().close

    def meet(self, meeting: Meeting, rank: int, others: set[int]) -> dict[int, socket.socket]:
        """A connection to each of `others`: it calls those of lower rank, and the rest call it.

        Closes the door. Raises `OSError` if one of them fails.
        """
        deadline, made = time.monotonic() + MEETING_SECONDS, {}
        try:
            for other in sorted(other for other in others if other < rank):
                made[other] = connection = self._call(meeting.places[other])
                connection.sendall(meeting.proof(rank, other))
                if not hmac.compare_digest(_answer(connection), meeting.proof(other, rank)):
                    raise ConnectionError(f"member {other} of the group failed authentication")
            awaited = {meeting.proof(other, rank): other for other in others if other > rank}
            for other, connection in self._admit(awaited, deadline):
                made[other] = connection
                connection.sendall(meeting.proof(rank, other))
        except BaseException:
            for connection in made.values():
                connection.close()
            raise
        finally:
            self.close()
        return made

    def _call(self, place: Place) -> socket.socket:
        if place.host != self.place.host:
            return socket.create_connection((place.host.address, place.port), MEETING_SECONDS)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(MEETING_SECONDS)
            connection.connect(place.path)
            return connection.dup()

    def _admit(
        self, awaited: dict[bytes, int], deadline: float
    ) -> Iterator[tuple[int, socket.socket]]:
        """Hears all callers at once, so that a silent stranger holds nobody up."""
        callers: dict[socket.socket, bytes] = {}  # what each has said so far
        try:
            while awaited:
                ready = _readable([*callers, *self._listeners], deadline)
                for caller in ready & callers.keys():
                    more = b""
                    with suppress(OSError):
                        more = caller.recv(_PROOF_BYTES - len(callers[caller]))
                    callers[caller] += more
                    if more and len(callers[caller]) < _PROOF_BYTES:
                        continue
                    said = callers.pop(caller)
                    if known := [each for each in awaited if hmac.compare_digest(each, said)]:
                        yield awaited.pop(known[0]), caller
                    else:
                        caller.close()
                for listener in ready.intersection(self._listeners):
                    with suppress(OSError):  # it has hung up already
                        callers[listener.accept()[0]] = b""
                for oldest in [*callers][:-MAX_CALLERS]:
                    del callers[oldest]
                    oldest.close()
        finally:
            for caller in callers:
                caller.close()


def _listening(address: str | tuple[str, int], family: int) -> socket.socket:
    listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)  # type: ignore[arg-type]
    listener.setblocking(False)
    return listener


def _readable(sockets: list[socket.socket], deadline: float) -> set[socket.socket]:
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ, each)
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"a member of the group did not connect within {MEETING_SECONDS} s")
        return {key.data for key, _ in selector.select(left)}


def _answer(connection: socket.socket) -> bytes:
    heard = b""
    while len(heard) < _PROOF_BYTES and (more := connection.recv(_PROOF_BYTES - len(heard))):
        heard += more
    return heard
