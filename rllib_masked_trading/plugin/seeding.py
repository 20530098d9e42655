"""RLlib's seeding of torch, without the second that it spends importing torch's compiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def quick_seeding() -> Iterator[None]:
    """For a torch without CUDA, RLlib asks for deterministic algorithms. This other switch makes
    the same choice, and leaves out only the compiler's own setting."""
    usual = torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms = lambda mode, **_: torch.set_deterministic_debug_mode(
        "error" if mode else "default"
    )
    try:
        yield
    finally:
        torch.use_deterministic_algorithms = usual
