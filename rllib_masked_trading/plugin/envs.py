"""From an RLlib config's env to a source for the collector."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from ray.rllib.env.env_context import EnvContext

from rllib_masked_trading.learning.gym_source import vectorise
from rllib_masked_trading.market.envs import TradingEnv, TradingVectorEnv, build_market
from rllib_masked_trading.market.market import Market

EnvCreator = Callable[[EnvContext], Any]
TRADING_ENVS = ("MaskedTrading-v0", TradingEnv, TradingVectorEnv)


def market_of(config: Any) -> Market | None:
    """The config's market, if its env is the trading one: runners then step the kernel directly."""
    if config.env not in TRADING_ENVS:
        return None
    settings = config.algorithm_settings()
    market = build_market({"episode_length": settings.episode_length, **config.env_config})
    return replace(market, horizon=settings.label_horizon)


def one_env(config: Any, creator: EnvCreator, worker: int = 0, index: int = 0) -> Any:
    """What the user's creator makes: an env, or a whole vector env."""
    context = EnvContext(
        config.env_config, worker, vector_index=index, num_workers=config.num_env_runners
    )
    return creator(context)


def vector_env(config: Any, creator: EnvCreator, worker: int, count: int) -> VectorEnv:
    first: gym.Env | VectorEnv = one_env(config, creator, worker)
    if isinstance(first, VectorEnv):
        return first
    return vectorise([first, *(one_env(config, creator, worker, i) for i in range(1, count))])
