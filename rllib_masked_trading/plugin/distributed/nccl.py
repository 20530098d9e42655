"""An NCCL group for members that are linked already. Torch's store would let anyone in."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

Group = TypeVar("Group")
Gather = Callable[[bytes], list[bytes]]  # each member's bytes, to all of them


def nccl_group(
    gather: Gather, rank: int, count: int, device: torch.device, address: str, timeout: timedelta
) -> Any:
    """NCCL's own sockets answer only to those that know the id which it puts in the store."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")

    # Or torch's watchdog would end this process when another member is lost.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")

    def make(store: distributed.Store) -> Any:
        torch.cuda.set_device(device)
        group: Any = distributed.ProcessGroupNCCL(store, rank, count, timeout)  # type: ignore[attr-defined, arg-type]
        group.allreduce([torch.zeros(1, device=device)]).wait()  # it connects on its first use
        return group

    return with_shared_store(make, gather, timeout)


def with_shared_store(
    make: Callable[[distributed.Store], Group], gather: Gather, timeout: timedelta
) -> Group:
    """Call `make` with a store in this process, to which the others' keys are copied meanwhile."""
    store = distributed.HashStore()
    store.set_timeout(timeout)
    pool = ThreadPoolExecutor(1)
    made = pool.submit(make, store)
    pool.shutdown(wait=False)  # if a member is lost, `make` may never end
    while True:
        if done := made.done():
            made.result()
        own = {key: store.get(key).hex() for key in store.list_keys()}
        heard = [json.loads(each) for each in gather(json.dumps([done, own]).encode())]
        if all(finished for finished, _ in heard):
            return made.result()
        for _, entries in heard:
            for key in entries.keys() - own.keys():
                store.set(key, bytes.fromhex(entries[key]))  # type: ignore[arg-type]
        time.sleep(0.01)
