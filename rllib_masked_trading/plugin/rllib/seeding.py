"""RLlib's seeding of torch, without the second that it spends importing torch's compiler."""

from contextlib import AbstractContextManager

import torch

from rllib_masked_trading.plugin.replacing import replaced


def quick_seeding() -> AbstractContextManager[None]:
    """For a torch without CUDA, RLlib asks for deterministic algorithms. This other switch makes
    the same choice, and leaves out only the compiler's own setting."""

    def switch(mode: bool, **_: object) -> None:
        torch.set_deterministic_debug_mode("error" if mode else "default")

    return replaced(torch, "use_deterministic_algorithms", switch)
