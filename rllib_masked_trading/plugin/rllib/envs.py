"""From an RLlib config's env to a source for the collector."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.vector import VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext

from rllib_masked_trading.envs.gym_source import vectorise
from rllib_masked_trading.market.envs import TradingEnv, TradingVectorEnv, build_market
from rllib_masked_trading.market.market import Market

EnvCreator = Callable[[EnvContext], gym.Env | VectorEnv]
TRADING_ENVS = ("MaskedTrading-v0", TradingEnv, TradingVectorEnv)
# A checkpoint's `env_config` holds only what its user wrote. For each version of the trading env's
# defaults, these are the ones that the next changed. Add an entry whenever one changes.
PAST_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "data": {"reader_version": 1},
        "account": {"borrow_rate": 0},
        "rules": {"limit_tolerance": None, "timezone": "UTC"},
    },
    2: {"data": {"reader_version": 2}},
}
DEFAULTS_VERSION = max(PAST_DEFAULTS) + 1


def with_its_own_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's config, with the market that it was trained on."""
    if stored.get("env") not in TRADING_ENVS or "data" not in stored["env_config"]:
        return stored
    sections = dict(stored["env_config"])
    for version in range(stored.get("defaults_version", 1), DEFAULTS_VERSION):
        for name, defaults in PAST_DEFAULTS[version].items():
            if isinstance(given := sections.get(name, {}), Mapping):
                sections[name] = {**defaults, **given}
    return stored | {"env_config": sections, "defaults_version": DEFAULTS_VERSION}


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


def vector_env(
    first: gym.Env | VectorEnv,
    config: AlgorithmConfig,
    creator: EnvCreator,
    worker: int,
    count: int,
) -> VectorEnv:
    """`count` of the creator's envs, unless the `first` that it made is a whole vector env."""
    if isinstance(first, VectorEnv):
        return first
    others = [creator(env_context(config, worker, index)) for index in range(1, count)]
    return vectorise([first, *cast(list[gym.Env], others)])
