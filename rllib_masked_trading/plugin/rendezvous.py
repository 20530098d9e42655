"""Where learners and workers meet. Torch's own store listens on every interface, with no token."""

import os
import socket
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import ray
from torch import distributed

from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.exchange import backend_for

Address = tuple[str, int]

MEETING = timedelta(seconds=30)  # all are running by the time that they are told to meet


def on_node_address(gpus: float = 0) -> AbstractContextManager[None]:
    """Learners that start in this block listen on their node's address: loopback, if private."""

    def join(world_rank: int, world_size: int, timeout_s: int, **_: object) -> None:
        _join(backend_for(gpus), world_rank, world_size, timeout_s)

    return ray_private.joining_learners_with(join)


def _join(backend: str, world_rank: int, world_size: int, timeout_s: int) -> None:
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=timeout_s)
    store = open_store(address, timeout) if world_rank == 0 else _reach(address, timeout)
    _choose_interface()
    distributed.init_process_group(
        backend, store=store, rank=world_rank, world_size=world_size, timeout=timeout
    )


def open_store(address: Address, timeout: timedelta = MEETING) -> distributed.TCPStore:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        address[0], port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )


def meet(address: Address, rank: int, count: int, gpus: float, timeout: timedelta) -> Any:
    """A group that is not torch's global one, so that another can take its place."""
    _choose_interface()
    store = _reach(address, MEETING)
    if backend_for(gpus) == "gloo":
        return distributed.ProcessGroupGloo(store, rank, count, MEETING)
    return distributed.ProcessGroupNCCL(store, rank, count, timeout)  # type: ignore[attr-defined, arg-type]


def _reach(address: Address, timeout: timedelta) -> distributed.TCPStore:
    return distributed.TCPStore(*address, timeout=timeout)


def _choose_interface() -> None:
    """Gloo would listen where the host name leads, which on many machines is loopback."""
    node = ray.util.get_node_ip_address()
    for name, addresses in ray_private.bundled_psutil().net_if_addrs().items():
        if any(each.address == node for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
