"""Where learners meet. Torch's own store listens on every interface, with no token."""

import os
import socket
from contextlib import AbstractContextManager
from datetime import timedelta

from torch import distributed

from rllib_masked_trading.plugin import ray_private


def on_node_address() -> AbstractContextManager[None]:
    """Learners that start in this block listen on their node's address: loopback, if private."""
    return ray_private.joining_learners_with(_join)


def _join(backend: str, world_rank: int, world_size: int, timeout_s: int, **_: object) -> None:
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    first, timeout = world_rank == 0, timedelta(seconds=timeout_s)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family).detach() if first else None
    store = distributed.TCPStore(host, port, world_size, first, timeout, master_listen_fd=listener)
    distributed.init_process_group(
        backend, store=store, rank=world_rank, world_size=world_size, timeout=timeout
    )
