"""Choosing the device, and the simulator for it."""

import warnings

import numpy as np
import torch

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.rollout.collector import Source
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import CpuSimulator
from rllib_masked_trading.market.sim.cpu_books import BookSimulator
from rllib_masked_trading.networks.settings import Window


def pick_device(gpus: float, setting: str) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"{setting} is {gpus:g}, but torch {torch.__version__} finds no GPU in this process; "
            f"run it where there is one, with a CUDA build of torch, or set {setting} to 0"
        )
    return torch.device("cuda", torch.cuda.current_device())


def window_of(market: Market) -> Window:
    return Window(bars=market.window, width=market.features.shape[1])


def market_source(
    market: Market, count: int, seed: np.random.SeedSequence, device: torch.device
) -> Source:
    on_cpu = BookSimulator if market.universe else CpuSimulator
    if device.type == "cpu":
        return on_cpu(market, count, seed)
    if market.mask_function or market.reward_function:
        warnings.warn(
            "a mask or reward function is Python, so accounts step on the CPU and only the "
            "network runs on the GPU",
            stacklevel=1,
        )
        return on_cpu(market, count, seed)
    from rllib_masked_trading.market.sim import cuda, cuda_books

    return (cuda_books.CudaBooks if market.universe else cuda.CudaSimulator)(market, count, seed)
