"""Where learners meet. Torch's own store listens on every interface, with no token."""

import os
import socket
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from torch import distributed


def on_node_address() -> AbstractContextManager[Any]:
    """Learners that start in this block listen on their node's address: loopback, if private."""
    return patch("ray.train.torch.config._setup_torch_process_group", _join)


def _join(backend: str, world_rank: int, world_size: int, timeout_s: int, **_: Any) -> None:
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    first, timeout = world_rank == 0, timedelta(seconds=timeout_s)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family).detach() if first else None
    store = distributed.TCPStore(host, port, world_size, first, timeout, master_listen_fd=listener)
    distributed.init_process_group(
        backend, store=store, rank=world_rank, world_size=world_size, timeout=timeout
    )
