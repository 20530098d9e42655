"""The simulator alone, observations and masks included, on one core."""

from copy import deepcopy

import numpy as np
import pandas as pd
from gym_trading_env.environments import TradingEnv as PeerEnv

from benchmarks.common import rates, table
from rllib_masked_trading import load_bars
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.cpu import Books

ENVS, STEPS = 256, 2000
EVERY_RULE = {
    **{"min_hold_bars": 2, "stop_loss": 0.01, "take_profit": 0.02, "trailing_stop": 0.01},
    **{"max_hold_bars": 20, "long_only": True, "allowed_positions": [0.5, 1], "max_leverage": 1},
    **{"lot_size": 0.01, "min_order_value": 100, "max_step": 1, "max_volume_share": 0.5},
    **{"cooldown_bars": 2, "max_trades_per_day": 10, "daily_loss_limit": 0.05, "max_drawdown": 0.3},
    **{"trading_hours": ["01:00", "23:00"], "timezone": "Europe/London", "t_plus_one": True},
}
DESK = {"fee_per_share": 0.005, "fee_min": 1, "spread": 0.01, "impact": 0.1, "interest_rate": 0.04}


def ours(bars, rules=None, account=None):
    """Replays random legal play that was recorded beforehand, so choosing it is not timed."""
    source = f"synthetic:random-walk?bars={bars}&interval=1min&volatility=0.0005"
    market = build_market(data={"source": source}, rules=rules, account=account)
    simulator, out = Books(market, ENVS, np.random.SeedSequence(0)), market.new_step(ENVS)
    simulator.reset(out)
    start = deepcopy(simulator.get_state())
    first_mask, random, recorded = out.mask.copy(), np.random.default_rng(0), []
    for _ in range(STEPS):
        recorded.append((random.random(out.mask.shape) * out.mask).argmax(1))
        simulator.advance(recorded[-1], out.mask, out)

    def run():
        simulator.set_state(start)
        out.mask[:] = first_mask
        for actions in recorded:
            simulator.advance(actions, out.mask, out)
        return ENVS * STEPS

    return run


def peer():
    bars = load_bars("synthetic:random-walk?bars=10000")
    bars = bars.set_index(pd.DatetimeIndex(bars["timestamp"]).tz_localize(None))
    bars = bars[["open", "high", "low", "close"]].assign(**{f"feature_{i}": 0.0 for i in range(4)})
    env = PeerEnv(bars, positions=[-1, -0.5, 0, 0.5, 1], windows=8, trading_fees=1e-4, verbose=0)
    actions = np.random.default_rng(0).integers(0, 5, 9000)

    def run():
        env.reset()
        for action in actions:
            env.step(action)
        return len(actions)

    return run


if __name__ == "__main__":
    measured = rates(
        {
            "Gym-Trading-Env": peer(),
            "10 thousand bars": ours(10_000),
            "10 million bars": ours(10_000_000),
            "10 thousand bars, every rule on": ours(10_000, EVERY_RULE),
            "10 thousand bars, a desk's costs": ours(10_000, account=DESK),
        }
    )
    base = measured["Gym-Trading-Env"]
    rows = [(name, f"{rate:,.0f}", f"{rate / base:.0f}×") for name, rate in measured.items()]
    table(("simulator", "steps a second", "ratio"), rows)
