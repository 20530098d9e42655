"""Action masking for Ray RLlib, and a fast, honest way to train trading agents with it.

The public names load on first use, so that importing the package starts neither Ray nor torch.
"""

import importlib
from typing import Any

import gymnasium

_HOMES = {
    "add_masking": "plugin.stock.config",
    "MaskedPPOModule": "plugin.stock.ppo",
    "MaskedDQNModule": "plugin.stock.dqn",
    "MaskedEnv": "masking.wrapper",
    "check_masked_env": "masking.conformance",
    "MaskedPPOConfig": "plugin.algorithms",
    "MaskedA2CConfig": "plugin.algorithms",
    "MaskedDQNConfig": "plugin.algorithms",
    "TradingEnv": "market.envs",
    "TradingVectorEnv": "market.envs",
    "Experiment": "experiment",
    "Policy": "policy.policy",
    "LiveAccount": "policy.account",
    "Fill": "policy.account",
    "load_bars": "data.reading.load",
    "train": "workflows.train.command",
    "backtest": "workflows.backtest",
    "tune": "workflows.sweep.command",
    "walk_forward": "workflows.sweep.walk_forward",
    "UserError": "errors",
}
__all__ = list(_HOMES)

# RLlib looks up env names in Gymnasium's registry too.
gymnasium.register(
    "MaskedTrading-v0",
    entry_point=f"{__name__}.market.envs:TradingEnv",
    vector_entry_point=f"{__name__}.market.envs:TradingVectorEnv",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
