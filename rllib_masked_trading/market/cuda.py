"""The same kernel as `cpu.py`, with a CUDA thread for each account, writing into torch tensors."""

from typing import Any

import numpy as np
import torch
from numba import config, cuda

from rllib_masked_trading.market import kernel
from rllib_masked_trading.market.kernel import Array
from rllib_masked_trading.market.market import Market, Step
from rllib_masked_trading.market.records import ACCOUNT, EPISODE, FILLS

THREADS = 128  # a block


@cuda.jit(cache=False)
def _advance_all(world: tuple, state: tuple, actions: Array, out: Step) -> None:
    i = cuda.grid(1)
    if i < len(actions):
        kernel.advance_env(i, world, state, actions[i], out)


@cuda.jit(cache=False)
def _reset_all(world: tuple, state: tuple, out: Step) -> None:
    i = cuda.grid(1)
    if i < len(state[0]):
        kernel.restart_env(i, world, state, out)


class CudaSimulator:
    """Launches on torch's stream, so the policy and the kernel follow each other with no waiting.

    It cannot afford to check actions against the mask; the collector draws only legal ones.
    """

    on_device = True

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self._world = tuple(
            cuda.to_device(part) if isinstance(part, np.ndarray) else part
            for part in market.world()
        )
        episodes = market.new_episodes(count, seed)
        self._state = tuple(
            map(cuda.to_device, (np.zeros(count, ACCOUNT), episodes, np.zeros(count, FILLS)))
        )
        stream = 0
        if not config.ENABLE_CUDASIM:
            cuda.synchronize()
            stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        self._launch = (-(-count // THREADS), THREADS, stream)

    @staticmethod
    def view(tensor: torch.Tensor) -> Array:
        """The tensor's own memory, as the kernel takes it."""
        return tensor.numpy() if config.ENABLE_CUDASIM else cuda.as_cuda_array(tensor, sync=False)

    def reset(self, out: Step) -> None:
        _reset_all[self._launch](self._world, self._state, out)

    def advance(self, actions: Array, mask: Array, out: Step) -> None:
        _advance_all[self._launch](self._world, self._state, actions, out)

    def get_state(self) -> dict[str, Any]:
        cuda.synchronize()
        accounts, episodes = (part.copy_to_host().view(np.uint8) for part in self._state[:2])
        return {"accounts": accounts, "episodes": episodes}

    def set_state(self, state: dict[str, Any]) -> None:
        self._state[0].copy_to_device(np.array(state["accounts"]).view(ACCOUNT))
        self._state[1].copy_to_device(np.array(state["episodes"]).view(EPISODE))
        cuda.synchronize()
