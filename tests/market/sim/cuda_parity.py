"""Compares the CUDA simulator with the CPU one. As a script, for Numba's simulator."""

import numpy as np
import torch

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.account_step import Step
from rllib_masked_trading.market.sim.cpu import CpuSimulator
from tests.market.helpers import random_frame, sections

EVERY_RULE = {
    **{"min_hold_bars": 2, "stop_loss": 0.03, "take_profit": 0.04, "trailing_stop": 0.03},
    **{"max_hold_bars": 6, "lot_size": 5, "min_order_value": 100, "max_step": 1.5},
    **{"max_volume_share": 0.9, "cooldown_bars": 2, "max_trades_per_day": 6, "t_plus_one": True},
    **{"daily_loss_limit": 0.05, "max_drawdown": 0.2, "trading_hours": ["01:00", "23:00"]},
    **{"max_leverage": 1, "allowed_positions": [-1, -0.5, 1]},
    **{"max_real_leverage": 1, "observe_limits": True},
}


def small_market():
    bars = random_frame(np.random.default_rng(0), 200, flags=True)
    bars["has_open"] = np.arange(200) % 3 > 0
    account = {"borrow_rate": 0.1, "fee_fixed": 1, "maintenance_margin": 0.97}
    account |= {"fee_min": 15, "impact": 0.1, "interest_rate": 0.05, "funding_column": "paid"}
    bars["paid"], bars["must_exit"] = 1e-4, 1 * (np.arange(200) % 17 == 0)
    bars["adj_close"] = bars["close"] * np.resize([1, 1, 1.01, 1.01, 1.515, 1.515], 200)
    account["traded_prices"] = True
    reward = {"drawdown_penalty": 0.1}
    values = sections(bars, account, EVERY_RULE, reward, features=["returns"], window=2)
    settings = MarketSettings.parse(values)
    return Market.build(settings, prepare(settings.data), episode_length=15, horizon=3)


def check_parity(device, envs, steps):
    from rllib_masked_trading.market.sim.cuda import CudaSimulator

    market, seed, rng = small_market(), np.random.SeedSequence(1), np.random.default_rng(0)
    cpu, gpu = CpuSimulator(market, envs, seed), CudaSimulator(market, envs, seed)
    expected = market.new_step(envs)
    tensors = [torch.tensor(array, device=device) for array in expected]
    out, traded = Step(*map(gpu.view, tensors)), 0
    cpu.reset(expected)
    gpu.reset(out)
    for t in range(steps):
        actions = (rng.random(expected.mask.shape) * expected.mask).argmax(1)
        on_device = torch.tensor(actions, device=device)
        cpu.advance(actions, expected.mask, expected)
        gpu.advance(gpu.view(on_device), out.mask, out)
        for name, array, tensor in zip(Step._fields, expected, tensors, strict=True):
            np.testing.assert_allclose(tensor.cpu().numpy(), array, 1e-6, 1e-12, err_msg=name)
        gpu.locate(gpu.view(on_device))
        assert on_device.tolist() == cpu.episodes["row"].tolist()
        traded += np.count_nonzero(expected.raw_reward)
        if t == steps // 2:  # a checkpoint moves between the two
            gpu.set_state(cpu.get_state())
            cpu.set_state(gpu.get_state())
    assert traded > envs * steps / 4


if __name__ == "__main__":
    check_parity("cpu", envs=12, steps=40)
    print("equal")
