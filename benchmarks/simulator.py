"""The simulator alone, observations and masks included, on one core.

python -m benchmarks.simulator [accounts] [books]
"""

import sys
from copy import deepcopy

import numpy as np
import pandas as pd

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
PANEL = {
    "data": {"source": "synthetic:panel?symbols=16"},
    "account": {"positions": [-0.05, 0, 0.05]},
}
BOOKS = {
    "accounts": None,
    "a book": {},
    "with max_names": {"max_names": 4},
    "with max_names and max_net": {"max_names": 8, "max_net": 0.2},
}


def random_walk(bars, **sections):
    source = f"synthetic:random-walk?bars={bars}&interval=1min&volatility=0.0005"
    return build_market(data={"source": source}, **sections)


def ours(market, chooses=False):
    """Replays random legal play that was recorded beforehand, so drawing it is not timed. If the
    simulator `chooses`, it finds the legal action that each row prefers, as a book must."""
    simulator = Books(market, ENVS // market.names, np.random.SeedSequence(0))
    out, random, recorded = market.new_step(ENVS), np.random.default_rng(0), []
    simulator.reset(out)
    start, first_mask = deepcopy(simulator.get_state()), out.mask.copy()
    for _ in range(STEPS):
        preference, actions = random.random(out.mask.shape), np.zeros(ENVS, np.int64)
        simulator.choose(preference, False, actions)
        simulator.advance(actions, out.mask, out)
        recorded.append((preference, actions))

    def run():
        simulator.set_state(start)
        out.mask[:] = first_mask
        for preference, actions in recorded:
            if chooses:
                simulator.choose(preference, False, actions)
            simulator.advance(actions, out.mask, out)
        return ENVS * STEPS

    return run


def peer():
    from gym_trading_env.environments import TradingEnv as PeerEnv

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


def accounts():
    measured = rates(
        {
            "Gym-Trading-Env": peer(),
            "10 thousand bars": ours(random_walk(10_000)),
            "10 million bars": ours(random_walk(10_000_000)),
            "10 thousand bars, every rule on": ours(random_walk(10_000, rules=EVERY_RULE)),
            "10 thousand bars, a desk's costs": ours(random_walk(10_000, account=DESK)),
        }
    )
    base = measured["Gym-Trading-Env"]
    rows = [(name, f"{rate:,.0f}", f"{rate / base:.0f}×") for name, rate in measured.items()]
    table(("simulator", "steps a second", "ratio"), rows)


def books():
    """A name's step beside that of an account of its own, on the same bars."""
    measured = rates({k: ours(build_market(PANEL, book=book), True) for k, book in BOOKS.items()})
    rows = [(k, f"{1e9 / v:.0f}", f"{measured['accounts'] / v:.1f}×") for k, v in measured.items()]
    table(("", "ns a name's step", "cost"), rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("accounts", "books"):
        {"accounts": accounts, "books": books}[name]()
