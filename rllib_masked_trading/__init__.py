"""Action masking for Ray RLlib, and a fast, honest way to train trading agents with it.

The public names load on first use, so that importing the package starts neither Ray nor torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING

import gymnasium

from rllib_masked_trading.moved import MovedModules

__version__ = "0.1.0"  # as in pyproject.toml: a job that ships this package has no metadata of it

_HOMES = {
    "add_masking": "plugin.stock.config",
    "save_policy": "plugin.saving.command",
    "MaskedPPOModule": "plugin.stock.ppo",
    "MaskedDQNModule": "plugin.stock.dqn",
    "MaskedBCModule": "plugin.stock.bc",
    "RandomLegalModule": "plugin.stock.opponents",
    "MaskedEnv": "masking.wrapper",
    "CompiledEnv": "envs.compiled_env.env",
    "check_masked_env": "masking.conformance",
    "record_episodes": "evaluation.recording",
    "record_backtest": "evaluation.recording",
    "MaskedPPOConfig": "plugin.rllib.algorithms",
    "MaskedA2CConfig": "plugin.rllib.algorithms",
    "MaskedDQNConfig": "plugin.rllib.algorithms",
    "TradingEnv": "market.envs",
    "TradingVectorEnv": "market.envs",
    "Experiment": "experiment",
    "Policy": "policy.policy",
    "LiveAccount": "live.account",
    "LiveBook": "live.book",
    "Fill": "market.orders",
    "load_bars": "data.reading.load",
    "load_features": "workflows.features",
    "train": "workflows.train.command",
    "Callback": "workflows.train.callbacks",
    "Validation": "workflows.train.callbacks",
    "backtest": "workflows.backtest",
    "evaluate": "workflows.evaluate",
    "compare": "workflows.compare",
    "tune": "workflows.sweep.command",
    "walk_forward": "workflows.sweep.walk_forward",
    "replay_log": "workflows.serve.log_replay",
    "download": "workflows.download",
    "trade": "workflows.trade.command",
    "trade_report": "workflows.trade.report",
    "Broker": "live.brokers.interface",
    "UserError": "errors",
}

sys.meta_path.append(MovedModules())

# RLlib looks up env names in Gymnasium's registry too.
gymnasium.register(
    "MaskedTrading-v0",
    entry_point=f"{__name__}.market.envs:TradingEnv",
    vector_entry_point=f"{__name__}.market.envs:TradingVectorEnv",
)

if TYPE_CHECKING:  # the same names, for type checkers and editors
    from rllib_masked_trading.data.reading.load import load_bars as load_bars
    from rllib_masked_trading.envs.compiled_env.env import CompiledEnv as CompiledEnv
    from rllib_masked_trading.errors import UserError as UserError
    from rllib_masked_trading.evaluation.recording import record_backtest as record_backtest
    from rllib_masked_trading.evaluation.recording import record_episodes as record_episodes
    from rllib_masked_trading.experiment import Experiment as Experiment
    from rllib_masked_trading.live.account import LiveAccount as LiveAccount
    from rllib_masked_trading.live.book import LiveBook as LiveBook
    from rllib_masked_trading.live.brokers.interface import Broker as Broker
    from rllib_masked_trading.market.envs import TradingEnv as TradingEnv
    from rllib_masked_trading.market.envs import TradingVectorEnv as TradingVectorEnv
    from rllib_masked_trading.market.orders import Fill as Fill
    from rllib_masked_trading.masking.conformance import check_masked_env as check_masked_env
    from rllib_masked_trading.masking.wrapper import MaskedEnv as MaskedEnv
    from rllib_masked_trading.plugin.rllib.algorithms import MaskedA2CConfig as MaskedA2CConfig
    from rllib_masked_trading.plugin.rllib.algorithms import MaskedDQNConfig as MaskedDQNConfig
    from rllib_masked_trading.plugin.rllib.algorithms import MaskedPPOConfig as MaskedPPOConfig
    from rllib_masked_trading.plugin.saving.command import save_policy as save_policy
    from rllib_masked_trading.plugin.stock.bc import MaskedBCModule as MaskedBCModule
    from rllib_masked_trading.plugin.stock.config import add_masking as add_masking
    from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule as MaskedDQNModule
    from rllib_masked_trading.plugin.stock.opponents import RandomLegalModule as RandomLegalModule
    from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule as MaskedPPOModule
    from rllib_masked_trading.policy.policy import Policy as Policy
    from rllib_masked_trading.workflows.backtest import backtest as backtest
    from rllib_masked_trading.workflows.compare import compare as compare
    from rllib_masked_trading.workflows.download import download as download
    from rllib_masked_trading.workflows.evaluate import evaluate as evaluate
    from rllib_masked_trading.workflows.features import load_features as load_features
    from rllib_masked_trading.workflows.serve.log_replay import replay_log as replay_log
    from rllib_masked_trading.workflows.sweep.command import tune as tune
    from rllib_masked_trading.workflows.sweep.walk_forward import walk_forward as walk_forward
    from rllib_masked_trading.workflows.trade.command import trade as trade
    from rllib_masked_trading.workflows.trade.report import trade_report as trade_report
    from rllib_masked_trading.workflows.train.callbacks import Callback as Callback
    from rllib_masked_trading.workflows.train.callbacks import Validation as Validation
    from rllib_masked_trading.workflows.train.command import train as train
else:  # hidden from them, so that a misspelt name is an error there too
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
