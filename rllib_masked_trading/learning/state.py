"""Training state as plain data: nested dicts of arrays and JSON values."""

from typing import Any

import numpy as np
import torch


def snapshot(state: Any, copy: bool = True) -> Any:
    """With tensors turned into arrays. Later training leaves a `copy` alone."""
    if isinstance(state, dict):
        return {key: snapshot(value, copy) for key, value in state.items()}
    if isinstance(state, torch.Tensor):
        state = state.detach().cpu().numpy()
    return state.copy() if copy and isinstance(state, np.ndarray) else state


def new_generator(seed: np.random.SeedSequence, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device if device.type == "cuda" else "cpu")
    return generator.manual_seed(int(seed.generate_state(1)[0]))


def restore_generator(generator: torch.Generator, state: np.ndarray) -> None:
    """A run that moved between CPU and GPU has another kind of generator, and keeps its seed."""
    if len(state) == len(generator.get_state()):
        generator.set_state(torch.tensor(state))
