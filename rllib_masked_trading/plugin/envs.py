"""From an RLlib config's env to a source for the collector."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import gymnasium as gym
from gymnasium.vector import VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext

from rllib_masked_trading.learning.gym_source import vectorise
from rllib_masked_trading.market.envs import TradingEnv, TradingVectorEnv, build_market
from rllib_masked_trading.market.market import Market

EnvCreator = Callable[[EnvContext], gym.Env | VectorEnv]
TRADING_ENVS = ("MaskedTrading-v0", TradingEnv, TradingVectorEnv)


def market_of(config: AlgorithmConfig) -> Market | None:
    """The config's market, if its env is the trading one: runners then step the kernel directly."""
    if config.env not in TRADING_ENVS:
        return None
    settings = config.algorithm_settings()
    market = build_market({"episode_length": settings.episode_length, **config.env_config})
    return replace(market, horizon=settings.label_horizon)


def env_context(config: AlgorithmConfig, worker: int = 0, index: int = 0) -> EnvContext:
    return EnvContext(
        config.env_config,
        worker,
        vector_index=index,
        num_workers=config.num_env_runners or config.workers,
    )


def vector_env(config: AlgorithmConfig, creator: EnvCreator, worker: int, count: int) -> VectorEnv:
    """`count` of the creator's envs, unless it makes a whole vector env."""
    first = creator(env_context(config, worker))
    if isinstance(first, VectorEnv):
        return first
    others = [creator(env_context(config, worker, index)) for index in range(1, count)]
    return vectorise([first, *cast(list[gym.Env], others)])
