"""Sums and maxima over a group of processes, which may be given up.

The algorithms are those of Thakur, Rabenseifner and Gropp (2005). Members swap in pairs, log2 N
times or twice that, where a ring takes 2 N steps. All end with the same bits.

This is ours, and not Gloo's, for its speed (see `benchmarks.processes`) and for a guarantee: Gloo
and torch's store take gradients from anyone who reaches their ports, and these links admit only
members (see `rendezvous`). Whole GPUs use NCCL.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from rllib_masked_trading.learning.peers import Peers, PeersLost, Reduction, Work, nothing
from rllib_masked_trading.learning.rollout.batch import Column
from rllib_masked_trading.plugin.distributed.links import Link, link_over
from rllib_masked_trading.plugin.distributed.nccl import nccl_group
from rllib_masked_trading.plugin.distributed.rendezvous import Door, Host, Meeting, Place

# Up to here the number of messages is what costs, and beyond it their size.
SHORT_BYTES = 1 << 19
_COMBINE: dict[Any, Any] = {"sum": np.add, "max": np.maximum}


class Exchange(Peers):
    """Alone until it has joined a group, and it joins a new one after each fault."""

    def __init__(self, gpus: float, device: torch.device, timeout_s: float) -> None:
        # NCCL refuses two processes on one device, so shares of a GPU go through the host.
        self._wants_nccl = gpus >= 1
        self.device, self.timeout = device, timedelta(seconds=timeout_s)
        self.links: dict[int, Link] = {}  # by rank
        self._door: Door | None = None
        self._nccl: Any = None
        self._given_up = False

    def listen(self, host: Host, hosts: Sequence[Host]) -> Place:
        """For a group on these `hosts`. All its members then `join` it at once."""
        if self._door:  # of a meeting that never came about
            self._door.close()
        self._door = Door(host, hosts)
        return self._door.place

    def join(self, meeting: Meeting) -> None:
        assert self._door
        self.give_up()
        place, count = self._door.place, len(meeting.places)
        self.rank, self.count = meeting.places.index(place), count
        try:
            connections = self._door.meet(meeting, self.rank, self._partners())
            self.links = {i: link_over(connections[i], self.timeout) for i in sorted(connections)}
            self._given_up = False
            if self._wants_nccl and count > 1:
                own = self.rank, count, self.device, place.host.address, self.timeout
                self._nccl = nccl_group(self.gather, *own)
        except (RuntimeError, OSError) as error:
            self.give_up()
            raise PeersLost(str(error)) from None

    def reduce(
        self, values: Column, how: Reduction, urgent: bool = True, meanwhile: Work = nothing
    ) -> None:
        nccl = self._nccl
        if self._given_up:
            raise PeersLost("the group was abandoned")
        try:
            if isinstance(values, np.ndarray):
                self._on_host(values, how, meanwhile)
            elif nccl is not None:
                _all_reduce(nccl, values, how, self.timeout)
                if urgent:
                    torch.cuda.current_stream().synchronize()
            else:
                here = values.cpu()
                here = here.float() if here.dtype == torch.bfloat16 else here  # NumPy has none
                self._on_host(here.numpy(), how)
                if here is not values:
                    values.copy_(here)
        except (RuntimeError, OSError) as error:
            raise PeersLost(str(error)) from None
        if nccl is not None and self._given_up:  # an aborted sum ends with no error
            raise PeersLost("the group was abandoned")

    def confirm(self) -> None:
        if self._wants_nccl:  # a sum on the host is over when it returns
            self.total(0)

    def gather(self, message: bytes) -> list[bytes]:
        """Each member's, by rank."""
        sizes = np.zeros(self.count, np.int64)
        sizes[self.rank] = len(message)
        self._on_host(sizes, "sum")
        parts = np.split(whole := np.zeros(sizes.sum(), np.uint8), sizes.cumsum()[:-1])
        parts[self.rank][:] = np.frombuffer(message, np.uint8)
        self._on_host(whole, "sum")
        return [part.tobytes() for part in parts]

    def give_up(self) -> None:
        """From any thread. Fails an exchange that is waiting, here and then at the other ends."""
        self._given_up, nccl, self._nccl = True, self._nccl, None
        for link in self.links.values():
            link.give_up()
        if nccl is not None:
            nccl.abort()

    def _partners(self) -> set[int]:
        rank, paired = self.rank, _paired(self.count)
        if rank >= paired:
            return {rank - paired}
        return {other for other in (*_pairs(rank, paired), rank + paired) if other < self.count}

    def _on_host(self, values: np.ndarray, how: Reduction, meanwhile: Work = nothing) -> None:
        rank, paired, combine = self.rank, _paired(self.count), _COMBINE[how]
        if rank >= paired:  # one of those that pair up stands in for it
            self.links[rank - paired].swap(send=values)
            self.links[rank - paired].swap(receive=values, meanwhile=meanwhile)
            return
        theirs, stands_in_for = np.empty_like(values), self.links.get(rank + paired)
        if stands_in_for:
            stands_in_for.swap(receive=theirs)
            combine(values, theirs, out=values)
        if values.nbytes > SHORT_BYTES:
            meanwhile()
            self._in_halves(values.reshape(-1), theirs.reshape(-1), combine, _pairs(rank, paired))
        else:  # recursive doubling: both sides of a swap combine the same two numbers
            for other in _pairs(rank, paired):
                self.links[other].swap(values, theirs, meanwhile)
                combine(values, theirs, out=values)
                meanwhile = nothing
        if stands_in_for:
            stands_in_for.swap(send=values)

    def _in_halves(
        self, values: np.ndarray, spare: np.ndarray, combine: Any, others: Sequence[int]
    ) -> None:
        """Of a pair, each finishes one half with the other members, and then hands it over."""
        if others:
            link, halves = self.links[others[0]], np.split(values, [len(values) // 2])
            kept, given = halves if self.rank < others[0] else halves[::-1]
            link.swap(given, theirs := spare[: len(kept)])
            combine(kept, theirs, out=kept)
            self._in_halves(kept, spare, combine, others[1:])
            link.swap(kept, given)


def _paired(count: int) -> int:
    """How many members pair up: a power of 2."""
    return 1 << (count.bit_length() - 1)


@cache
def _pairs(rank: int, paired: int) -> tuple[int, ...]:
    return tuple(rank ^ (1 << bit) for bit in range(paired.bit_length() - 1))


def _all_reduce(group: Any, values: Tensor, how: Reduction, timeout: timedelta) -> None:
    options = distributed.AllreduceOptions()
    options.reduceOp, options.timeout = getattr(distributed.ReduceOp, how.upper()), timeout
    group.allreduce([values], options).wait()
