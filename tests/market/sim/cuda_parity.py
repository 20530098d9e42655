"""Compares the CUDA simulator with the CPU one."""

import numpy as np
import torch

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.cpu import Books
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


def check_parity(device, envs, steps, market=None):
    from rllib_masked_trading.market.sim.cuda import CudaBooks

    market, seed, rng = (
        market or small_market(),
        np.random.SeedSequence(1),
        np.random.default_rng(0),
    )
    cpu, gpu = Books(market, envs, seed), CudaBooks(market, envs, seed)
    expected, actions = market.new_step(envs * market.names), np.zeros(envs * market.names, int)
    *tensors, on_device = (torch.tensor(array, device=device) for array in (*expected, actions))
    tensors = [each.float() if each.is_floating_point() else each for each in tensors]
    out, traded = Step(*map(gpu.view, tensors)), 0
    cpu.reset(expected)
    gpu.reset(out)
    for t in range(steps):
        preference, greedy = rng.random(expected.mask.shape), t % 3 == 0
        cpu.choose(preference, greedy, actions, expected.mask)
        if cpu.joint:
            given = torch.tensor(preference, device=device)
            gpu.choose(gpu.view(given), greedy, gpu.view(on_device), out.mask)
            np.testing.assert_array_equal(on_device.cpu(), actions)
            np.testing.assert_array_equal(tensors[1].cpu(), expected.mask)
        else:
            gpu.locate(gpu.view(on_device))
            assert on_device.tolist() == cpu.state.rows[:, 0].tolist()
            on_device.copy_(torch.tensor(actions))
        cpu.advance(actions, expected.mask, expected)
        gpu.advance(gpu.view(on_device), out.mask, out)
        error = 1e-9 if cpu.joint else 1e-12
        for name, array, tensor in zip(Step._fields, expected, tensors, strict=True):
            np.testing.assert_allclose(tensor.cpu().numpy(), array, 1e-6, error, err_msg=name)
        traded += np.count_nonzero(expected.raw_reward)
        if t == steps // 2:  # a checkpoint moves between the two
            gpu.set_state(cpu.get_state())
            cpu.set_state(gpu.get_state())
    assert traded > envs * market.names * steps / 5
