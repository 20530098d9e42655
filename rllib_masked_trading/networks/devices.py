"""Where compiled code stands in for torch, and what a CUDA graph needs where it does not."""

import numba
import torch
from torch import Tensor


def compiles(tensor: Tensor) -> bool:
    """Whether the compiled CPU code works on this tensor. Call it as `devices.compiles`: the tests
    replace it, to run a GPU's code on the CPU."""
    return tensor.is_cpu and not numba.config.DISABLE_JIT


class Dial:
    """A scheduled number, on the device. A CUDA graph would keep a Python number as it was."""

    def __init__(self, device: torch.device) -> None:
        self.tensor, self._value = torch.zeros((), device=device), 0.0

    def set(self, value: float) -> Tensor:
        if value != self._value:  # so that no graph records the write
            self.tensor.fill_(value)
            self._value = value
        return self.tensor
