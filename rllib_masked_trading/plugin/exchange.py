"""Sums and maxima over the processes of a `torch.distributed` group, which may be given up."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from rllib_masked_trading.learning.peers import Peers, PeersLost, Reduction
from rllib_masked_trading.plugin.links import NEVER_SENT, Link, link

# Up to here the number of messages is what costs, and beyond it their size.
SHORT_BYTES = 1 << 19
_IN_PAIRS: dict[Any, Any] = {"sum": np.add, "max": np.maximum}


def backend_for(gpus: float) -> str:
    """NCCL refuses two processes on one device, so shares of a GPU go through the host."""
    return "nccl" if gpus >= 1 else "gloo"


class Exchange(Peers):
    """Alone until it is given a group, and it takes a new one after each fault."""

    def __init__(self, gpus: float, device: torch.device, timeout_s: float) -> None:
        self._on_device = backend_for(gpus) == "nccl"
        self.device, self.timeout = device, timedelta(seconds=timeout_s)
        self._group: Any = None
        self.links: dict[int, Link] = {}  # by rank, each made when it is first needed

    def use(self, group: Any) -> None:
        self._group, self.links = group, {}
        self.rank, self.count = (group.rank(), group.size()) if group else (0, 1)

    def reduce(self, values: Tensor, how: Reduction, urgent: bool = True) -> None:
        group = self._group
        if group is None:
            raise PeersLost("the group was given up")
        try:
            if self._on_device:
                _all_reduce(group, values, how, self.timeout)
                if urgent:
                    torch.cuda.current_stream().synchronize()
            else:
                here = values.cpu()
                if values.nbytes <= SHORT_BYTES and values.dtype != torch.bfloat16:  # not NumPy's
                    self._in_pairs(group, here.numpy(), how)
                else:
                    _all_reduce(group, here, how, self.timeout)
                if here is not values:
                    values.copy_(here)
        except (RuntimeError, OSError) as error:
            raise PeersLost(str(error)) from None
        if self._on_device and self._group is None:  # an aborted sum ends with no error
            raise PeersLost("the group was given up")

    def give_up(self) -> None:
        """From any thread. Fails an exchange that is waiting, here and then at the other ends."""
        group, self._group = self._group, None
        if group is None:
            return
        if self._on_device:
            group.abort()
            return
        for each in [*self.links.values()]:
            each.give_up()
        # Gloo has no abort, but it closes all its connections when a wait on one runs out.
        for other in {*range(group.size())} - {group.rank()}:
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], other, NEVER_SENT).wait(timedelta(milliseconds=1))

    def _in_pairs(self, group: Any, values: np.ndarray, how: Reduction) -> None:
        """Recursive doubling (Thakur, Rabenseifner and Gropp 2005): log2 N swaps, where Gloo's
        ring takes 2 N steps. Both sides of a swap add the same two numbers, so all end with the
        same bits."""
        rank, count, combine = self.rank, self.count, _IN_PAIRS[how]
        paired = 1 << (count.bit_length() - 1)
        if rank >= paired:  # one of those that pair up stands in for it
            self._link(group, rank - paired).swap(send=values)
            self._link(group, rank - paired).swap(receive=values)
            return
        theirs, stands_in = np.empty_like(values), rank + paired < count
        if stands_in:
            self._link(group, rank + paired).swap(receive=theirs)
            combine(values, theirs, out=values)
        for bit in range(paired.bit_length() - 1):
            self._link(group, rank ^ (1 << bit)).swap(values, theirs)
            combine(values, theirs, out=values)
        if stands_in:
            self._link(group, rank + paired).swap(send=values)

    def _link(self, group: Any, other: int) -> Link:
        if other not in self.links:
            self.links[other] = link(group, other, self.timeout)
            if self._group is None:  # `give_up` came before it was listed
                self.links[other].give_up()
        return self.links[other]


def _all_reduce(group: Any, values: Tensor, how: Reduction, timeout: timedelta) -> None:
    options = distributed.AllreduceOptions()
    options.reduceOp, options.timeout = getattr(distributed.ReduceOp, how.upper()), timeout
    group.allreduce([values], options).wait()
