"""The same kernel as `cpu.py`, with a CUDA thread for each account, writing into torch tensors."""

from typing import Any

import numpy as np
import torch
from numba import config, cuda

from rllib_masked_trading.market.kernel.records import EPISODE
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import account_step, saved_state
from rllib_masked_trading.market.sim.account_step import MarketArrays, State, Step

THREADS = 128  # a block


@cuda.jit(cache=False)
def _advance_all(market: MarketArrays, state: State, actions: np.ndarray, out: Step) -> None:
    i = cuda.grid(1)
    if i < len(actions):
        account_step.advance_env(i, market, state, actions[i], out)


@cuda.jit(cache=False)
def _reset_all(market: MarketArrays, state: State, out: Step) -> None:
    i = cuda.grid(1)
    if i < len(state.accounts):
        account_step.restart_env(i, market, state, out)


@cuda.jit(cache=False)
def _locate_all(state: State, rows: np.ndarray) -> None:
    i = cuda.grid(1)
    if i < len(rows):
        rows[i] = state.episodes[i].row


def launch(threads: int) -> tuple:
    """Ask each time, since torch records a CUDA graph on another stream."""
    grid = -(-threads // THREADS), THREADS
    if config.ENABLE_CUDASIM:
        return grid
    return *grid, cuda.external_stream(torch.cuda.current_stream().cuda_stream)


def to_device(arrays: Any) -> Any:
    """A named tuple, with each of its arrays on the device."""
    return arrays._make(cuda.to_device(a) if isinstance(a, np.ndarray) else a for a in arrays)


class CudaSimulator:
    """Launches on torch's stream, so the policy and the kernel follow each other with no waiting.

    It cannot afford to check actions against the mask; the collector draws only legal ones.
    """

    on_device = True

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market = market
        if not config.ENABLE_CUDASIM:  # Numba would take the first
            cuda.select_device(torch.cuda.current_device())
        self._arrays = to_device(market.arrays())
        self._state = to_device(market.new_state(count, seed))
        self._accounts, self._episodes = self._state.accounts, self._state.episodes
        self._count = count
        cuda.synchronize()

    @property
    def _launch(self) -> tuple:
        return launch(self._count)

    @staticmethod
    def view(tensor: torch.Tensor) -> np.ndarray:
        """The tensor's own memory, as the kernel takes it."""
        return tensor.numpy() if config.ENABLE_CUDASIM else cuda.as_cuda_array(tensor, sync=False)

    def reset(self, out: Step) -> None:
        _reset_all[self._launch](self._arrays, self._state, out)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        _advance_all[self._launch](self._arrays, self._state, actions, out)

    def locate(self, rows: np.ndarray) -> None:
        _locate_all[self._launch](self._state, rows)

    def get_state(self) -> dict[str, Any]:
        cuda.synchronize()
        accounts, episodes = self._accounts.copy_to_host(), self._episodes.copy_to_host()
        return {
            "accounts": saved_state.store_accounts(accounts),
            "episodes": episodes.view(np.uint8),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._accounts.copy_to_device(saved_state.restore_accounts(state["accounts"]))
        self._episodes.copy_to_device(np.array(state["episodes"]).view(EPISODE))
        cuda.synchronize()
