"""Looking at the env and the network in the driver, so that a mistake shows at once."""

import contextlib
import secrets
from collections.abc import Callable

import ray
import torch
from gymnasium.spaces import Discrete, Space
from ray import cloudpickle

from rllib_masked_trading.envs.gym_source import masked_spaces
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.envs import trading_spaces
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.settings.book import NO_DQN
from rllib_masked_trading.networks.settings import OPTIONS, import_class, network_name
from rllib_masked_trading.networks.tower import blamed
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.plugin.distributed.driver_gpu import driver_share
from rllib_masked_trading.plugin.distributed.shipping import send_by_value
from rllib_masked_trading.plugin.rllib.adapter import build_module
from rllib_masked_trading.plugin.rllib.callbacks import runner_hooks
from rllib_masked_trading.plugin.rllib.config import ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import EnvCreator, env_context
from rllib_masked_trading.plugin.rllib.sources import window_of
from rllib_masked_trading.plugin.rllib.unused_settings import changed_in_vain, idle_settings

Warn = Callable[[list[str]], None]  # of settings that have no effect


def complete(
    config: ArrayConfig,
    defaults: ArrayConfig,
    market: Market | None,
    creator: EnvCreator,
    warn_of: Warn,
) -> None:
    """Fill in the spaces and the seed, and put back what has no effect."""
    warn_of(idle_settings(config, defaults))
    for name in changed_in_vain(config, defaults):  # RLlib's own loop would trip over some
        setattr(config, name, getattr(defaults, name))
    spaces: tuple[Space, Space]
    if market:
        if market.universe and config.algorithm_name == "dqn":
            raise UserError(NO_DQN)
        if market.universe and runner_hooks(config):
            raise UserError(
                "a book's names share their episodes, so it has none to show to RLlib's episode "
                "callbacks; keep to on_train_result, or use stock PPO with add_masking"
            )
        spaces = trading_spaces(market)
        config.observation_window = window_of(market).model_dump()
        if "market" in config.env_config and not config.evaluation_interval:
            config.env_config = {}  # or RLlib would send each actor a copy
    elif config.algorithm_settings().forecaster.enabled:
        raise UserError("the forecaster learns from prices, so it needs the trading env")
    else:
        env = creator(env_context(config))
        with contextlib.closing(env):
            spaces = masked_spaces(env)
        if config.algorithm_name == "dqn" and not isinstance(spaces[1], Discrete):
            raise MaskError(
                f"DQN needs Discrete actions, not {spaces[1]}; use PPO or A2C, or number the "
                "combinations in one Discrete space"
            )
    for name, space in zip(("observation_space", "action_space"), spaces, strict=True):
        if getattr(config, name) not in (None, space):
            warn_of([name])
        setattr(config, name, space)
    if config.seed is None:
        config.seed = secrets.randbelow(2**30)  # learners must start from the same weights
    if config.has_own_module or config.network not in OPTIONS:
        _prepare_own_network(config, warn_of)
    _require_room(config)


def _require_room(config: ArrayConfig) -> None:
    gpus = [config.num_gpus_per_env_runner] * config.num_env_runners
    if torch.cuda.is_available():  # or else there is a plainer error to come
        gpus.append(driver_share(config))
    bundles = [{"GPU": share} for share in gpus if share]
    bundles += [config.learner_bundle()] * config.remote_learners
    if bundles:  # or Ray would wait for them for ever
        if not ray.is_initialized():
            ray.init()
        require_resources(bundles, "this algorithm")


def _prepare_own_network(config: ArrayConfig, warn_of: Warn) -> None:
    if config.network not in OPTIONS:
        config.network = import_class(config.network)
    network = build_module(config)[1]  # which tries it out
    if config.input_decay and not network.actor.input_weights():
        warn_of(["input_decay, which needs an nn.Linear that reads the observation,"])
    if config.remote_learners or config.num_env_runners or config.evaluation_num_env_runners:
        kind = config.rl_module_spec.module_class if config.has_own_module else config.network
        send_by_value(kind)
        with blamed(network_name(kind), "cannot be sent to remote workers"):
            cloudpickle.dumps(kind)
