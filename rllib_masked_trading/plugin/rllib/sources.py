"""Choosing the device, and the simulator for it."""

import warnings
from typing import Any

import numpy as np
import torch

from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.source import Source, Step
from rllib_masked_trading.envs.step_events import Seen, Watcher, unbatch
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.envs import TradingVectorEnv
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.networks.settings import WindowShape


def pick_device(gpus: float, setting: str) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"{setting} is {gpus:g}, but torch {torch.__version__} finds no GPU in this process; "
            f"run it where there is one, with a CUDA build of torch, or set {setting} to 0"
        )
    return torch.device("cuda", torch.cuda.current_device())


def window_of(market: Market) -> WindowShape:
    return WindowShape(bars=market.window, width=market.features.shape[1])


def market_source(
    market: Market, count: int, seed: np.random.SeedSequence, device: torch.device
) -> Source:
    if device.type == "cpu":
        return Books(market, count, seed)
    if market.mask_function or market.reward_function:
        warnings.warn(
            "a mask or reward function is Python, so accounts step on the CPU and only the "
            "network runs on the GPU",
            stacklevel=1,
        )
        return Books(market, count, seed)
    from rllib_masked_trading.market.sim.cuda import CudaBooks

    return CudaBooks(market, count, seed)


def compiled_source(
    definition: Definition, count: int, seed: np.random.SeedSequence, device: torch.device
) -> Source:
    if device.type == "cpu":
        return CompiledEnvs(definition, count, seed)
    from rllib_masked_trading.envs.compiled_env.cuda import CudaEnvs

    return CudaEnvs(definition, count, seed)


class _View(TradingVectorEnv):
    """The trading env's observations and infos, of a simulator that the collector steps."""

    def __init__(self, simulator: Books) -> None:
        super().__init__(simulator.market, len(simulator.all))
        self._simulator = simulator

    def show(self, out: Step) -> list[Seen]:
        self._out = out
        return unbatch(self, self._observation(out.observation, out.mask), self._info())


class WatchedBooks(Books):
    """Plays the same episodes as its base, and stops between a step and a restart to show them."""

    def __init__(
        self, market: Market, count: int, seed: np.random.SeedSequence, watcher: Watcher
    ) -> None:
        super().__init__(market, count, seed)
        self.env, self._watcher = _View(self), watcher

    def compiled_step(self) -> None:
        return None

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self.step(actions, mask, out)
        for index, seen in enumerate(self.env.show(out)):
            self._watcher.step(index, int(actions[index]), seen, out)
        if (ended := out.terminated | out.truncated).any():
            self.restart(ended, out)

    def restart(self, ended: np.ndarray, out: Step) -> None:
        super().restart(ended, out)
        shown = self.env.show(out._replace(raw_reward=np.zeros_like(out.raw_reward)))
        for index in np.flatnonzero(ended).tolist():
            self._watcher.start(index, shown[index])

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._watcher.forget()
