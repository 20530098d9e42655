"""Compares CUDA's books with the CPU's. As a script, for Numba's simulator."""

from dataclasses import replace

import numpy as np
import torch

from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.account_step import Step
from rllib_masked_trading.market.sim.cpu_books import BookSimulator
from tests.market.panels import random_account, random_panel


def small_market():
    rng = np.random.default_rng(0)
    bars = random_panel(rng, 5, 100)
    groups = {symbol: "ab"[i % 2] for i, symbol in enumerate(bars["symbol"].unique())}
    market = build_market(
        data={"source": bars, "jumps": "real", "features": ["returns"], "window": 2},
        account=random_account(rng, [-0.25, 0, 0.25]) | {"by_symbol": {"N1": {"fee_min": 300}}},
        rules={"stop_loss": 0.03, "min_hold_bars": 2},
        book={"max_names": 3, "max_net": 0.5, "max_group": 0.5, "groups": groups},
        episode_length=12,
    )
    return replace(market, horizon=2)


def check_parity(device, books, steps):
    from rllib_masked_trading.market.sim.cuda_books import CudaBooks

    market, seed, rng = small_market(), np.random.SeedSequence(1), np.random.default_rng(0)
    cpu, gpu = BookSimulator(market, books, seed), CudaBooks(market, books, seed)
    expected, actions = market.new_step(books * market.names), np.zeros(books * market.names, int)
    *tensors, on_device = (torch.tensor(array, device=device) for array in (*expected, actions))
    out, traded = Step(*map(gpu.view, tensors)), 0
    cpu.reset(expected)
    gpu.reset(out)
    for t in range(steps):
        preference, greedy = rng.random(expected.mask.shape), t % 3 == 0
        cpu.choose(preference, greedy, actions, expected.mask)
        given = torch.tensor(preference, device=device)
        gpu.choose(gpu.view(given), greedy, gpu.view(on_device), out.mask)
        np.testing.assert_array_equal(on_device.cpu(), actions)
        np.testing.assert_array_equal(tensors[1].cpu(), expected.mask)
        cpu.advance(actions, expected.mask, expected)
        gpu.advance(gpu.view(on_device), out.mask, out)
        for name, array, tensor in zip(Step._fields, expected, tensors, strict=True):
            np.testing.assert_allclose(tensor.cpu().numpy(), array, 1e-6, 1e-9, err_msg=name)
        traded += np.count_nonzero(expected.raw_reward)
        if t == steps // 2:  # a checkpoint moves between the two
            gpu.set_state(cpu.get_state())
            cpu.set_state(gpu.get_state())
    assert traded > books * steps


if __name__ == "__main__":
    check_parity("cpu", books=3, steps=30)
    print("equal")
