"""Refusing a replay buffer that would not fit, before it has grown."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from rllib_masked_trading.errors import UserError

_GIB = 1 << 30


def memory_of(device: torch.device) -> int:
    """In bytes: the GPU's, or the machine's, or its container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no container, or no limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def check_room(
    rows: int, bytes_each: int, learners: int, device: torch.device, buffers: int = 1
) -> None:
    """The `buffers` may take half of the memory, since a checkpoint copies them."""
    need, memory = buffers * rows * bytes_each, memory_of(device)
    if need > memory / 2:
        place = "the GPU's" if device.type == "cuda" else "this machine's"
        each = f", for each of {buffers} run.seeds" if buffers > 1 else ""
        fitting = memory // 2 // (bytes_each * buffers) * learners
        raise UserError(
            f"DQN's replay buffer would grow to {need / _GIB:.1f} GiB ({rows:,} rows of "
            f"{bytes_each:,} bytes{each}), over half of {place} {memory / _GIB:.1f} GiB. Set "
            f"algorithm.replay_capacity to {fitting} or less, or observe fewer values"
        )
