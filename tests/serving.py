"""Markets and requests that the tests of `Policy.act`, `LiveAccount` and the server share."""

import numpy as np
import pandas as pd
from gymnasium.spaces import flatdim

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from tests.policies import random_policy

# Chosen so that each blocks some action on `exchange_bars`; a test holds them to it.
EVERY_RULE = {
    "min_hold_bars": 2,
    "stop_loss": 0.004,
    "take_profit": 0.008,
    "trailing_stop": 0.005,
    "max_hold_bars": 12,
    "allowed_positions": [-1, -0.5, 0, 0.02, 0.5, 1],
    "max_leverage": 1,
    "max_real_leverage": 1,
    "lot_size": 20,
    "min_order_value": 2500,
    "max_step": 1,
    "max_volume_share": 0.15,
    "cooldown_bars": 2,
    "max_trades_per_day": 3,
    "daily_loss_limit": 0.004,
    "max_drawdown": 0.04,
    "trading_hours": ["04:00", "20:00"],
    "timezone": "America/New_York",
    "t_plus_one": True,
    "mask_function": "tests.serving:no_short_on_a_rising_signal",
    "min_confidence": 0.45,
}
COSTS = {
    "positions": [-1, -0.5, 0, 0.02, 0.5, 1, 2],
    "fee_bps": 2,
    "fee_fixed": 1,
    "borrow_rate": 0.05,
    "maintenance_margin": 0.5,
}


def no_short_on_a_rising_signal(account, bar, positions):
    if (bar["signal"] == 13).any():
        raise ZeroDivisionError("unlucky")
    return (positions >= 0) | (bar["signal"] <= 0)[:, None]


def exchange_bars(count=2000, seed=0):
    """Hourly bars with weekends, halts and a borrow list, through a change of the clocks."""
    bars = load_bars(f"synthetic:planted?bars={count}&seed={seed}")
    hours = pd.date_range("2024-01-08", periods=2 * count, freq="h", tz="UTC")
    bars["timestamp"] = hours[hours.day_of_week < 5][:count]
    rng = np.random.default_rng(seed)
    for name in ("can_buy", "can_sell", "can_short"):
        bars[name] = (rng.random(count) > 0.05).astype(float)
    return bars


def strict_policy(bars, rules=None, **network):
    """(policy, dataset) with every rule on, and the last half of `bars` as its test period."""
    data = {"source": bars, "columns": ["signal"], "split": {"validation": 0.1, "test": 0.5}}
    sections = {"data": data, "account": COSTS, "rules": EVERY_RULE | (rules or {})}
    return random_policy(sections, **network)


def fixed_policy(values, algorithm="ppo", **sections):
    """A policy of lookback 2 on hourly bars whose logits or Q-values are always `values`."""
    data = {"source": "synthetic:random-walk?bars=200", "features": ["returns"], "window": 1}
    policy, _ = random_policy({"data": data, **sections}, algorithm=algorithm)
    tensors = {name: np.zeros_like(tensor) for name, tensor in policy.tensors.items()}
    return Policy(policy.manifest, tensors | {"policy.2.bias": np.array(values, np.float32)})


def other_env_policy():
    """Three observed numbers and three actions; each action's logit is one of the numbers."""
    network = NetworkSpec(algorithm="ppo", observation_size=3, actions=3, activation="relu")
    weight, bias = 2 * np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
    return Policy(Manifest(network=network), {"policy.0.weight": weight, "policy.0.bias": bias})


def env_policy(space, layout):
    """One random linear layer between these observations and actions."""
    size, outputs, rng = flatdim(space), layout.output_size, np.random.default_rng(0)
    network = NetworkSpec(
        algorithm="ppo", observation_size=size, actions=outputs, activation="relu"
    )
    weight, bias = (rng.normal(size=shape).astype("f4") for shape in ((outputs, size), outputs))
    manifest = Manifest(network=network, env=EnvSpec.of(space, layout))
    return Policy(manifest, {"policy.0.weight": weight, "policy.0.bias": bias})


def flat_account(cash=100_000.0, **changes):
    zeros = ("quantity", "level", "entry_price", "best_price", "bought_today", "day_loss")
    counts = ("bars_held", "bars_in_position", "cooldown", "trades_today")
    money = dict.fromkeys(("cash", "day_start_equity", "peak_equity"), cash)
    return {
        **dict.fromkeys((*zeros, "max_drawdown"), 0.0),
        **dict.fromkeys(counts, 0),
        **money,
        **changes,
    }


def long_account(**changes):
    """Fully invested at 100."""
    position = {"quantity": 1000.0, "level": 1.0, "entry_price": 100.0, "best_price": 100.0}
    return flat_account(**position) | {"cash": 0.0, "bars_held": 1, "bars_in_position": 1} | changes


def ledger_of(account):
    """A kept account's state as steps.parquet has it."""
    return {
        k: v for k, v in account.state.items() if k not in ("format_version", "last_bar", "gaps")
    }


def hourly(*closes):
    start = pd.Timestamp("2024-01-02", tz="UTC")
    return [
        {"timestamp": (start + pd.Timedelta(hours=i)).isoformat(), "close": close}
        for i, close in enumerate(closes)
    ]


def whole_bars(*closes):
    """With every field, as a policy with a mask function needs them."""
    prices = ("open", "high", "low")
    return [bar | dict.fromkeys(prices, bar["close"]) | {"volume": 1} for bar in hourly(*closes)]


def as_json(bars):
    return bars.assign(timestamp=bars["timestamp"].map(pd.Timestamp.isoformat)).to_dict("records")


def backtest_requests(policy, dataset, bars, split="test"):
    """The backtest's steps, and for each the request that a live client would have sent."""
    steps = run_policy(policy, dataset, split).steps_frame()
    records = as_json(bars)
    rows = {key: i for i, key in enumerate(zip(bars["symbol"], bars["timestamp"], strict=True))}
    requests = []
    for step in steps.itertuples():
        end = rows[step.symbol, step.timestamp] + 1
        window = records[end - policy.lookback : end]
        requests.append({"symbol": step.symbol, "bars": window, "account": step.account})
    return steps, requests
