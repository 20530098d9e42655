"""From `env.name` and `env.config` to an env."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from rllib_masked_trading.envs.settings import EnvSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.masking.agents import has_agents
from rllib_masked_trading.workflows.tasks.env_arguments import call_with_config


class _Config(dict):
    """RLlib's `EnvContext`, as far as envs read it."""

    worker_index = vector_index = num_workers = 0


@dataclass(frozen=True)
class Maker:
    """Holds the env's class and not its name, so that workers need no registry or file."""

    settings: EnvSettings
    source: Callable[..., Any] | Registration

    def __call__(self, context: Any = None) -> gym.Env | VectorEnv:
        name, config = self.settings.name, _Config(copy.deepcopy(self.settings.config))
        for key in ("worker_index", "vector_index", "num_workers"):
            setattr(config, key, getattr(context, key, 0))
        try:
            if isinstance(self.source, Registration):
                env = _registered(self.source, config)
            else:
                env = call_with_config(self.source, config)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"env: cannot make {name} from env.config: {error!r:.500}") from error
        if has_agents(env):
            raise UserError(f"env: {name} has several agents; train it with add_masking")
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(
                f"env: {name} gives a {type(env).__name__}, and not a gymnasium.Env or VectorEnv"
            )
        return env

    @property
    def code(self) -> Any:
        """The class or function that makes the env."""
        source = self.source
        if isinstance(source, Registration):
            return source.entry_point or source.vector_entry_point
        return source


class MadeEnv:
    """RLlib takes an env as a class. This one gives the env of its config's `maker`."""

    def __new__(cls, context: Any) -> Any:
        return context["maker"](context)


def find_source(name: str) -> Callable[..., Any] | Registration:
    module, _, rest = name.rpartition(":")
    if module and rest.isidentifier():
        return import_function(name, "env.name")
    try:
        if module:  # Gymnasium's way to name the module that registers an id
            importlib.import_module(module)
        found = gym.spec(rest)
        key = "entry_point" if found.entry_point else "vector_entry_point"
        if isinstance(path := getattr(found, key), str):
            loaded: dict[str, Any] = {key: load_env_creator(path)}
            found = replace(found, **loaded)
    except (gym.error.Error, ImportError, AttributeError, TypeError) as error:
        raise UserError(
            f"env.name: cannot find {name} ({error}); give a Gymnasium id with its version, such "
            "as Taxi-v3, or a class of yours as module:Class"
        ) from None
    return found


def makes_only_an_env(settings: EnvSettings) -> bool:
    """As an env's class does, where a function could do anything. One that was registered as an
    env passes too, if it is given no arguments."""
    package, *inner = settings.name.rpartition(":")[0].split(".")
    if package in sys.stdlib_module_names or "__main__" in inner:  # importing may run a program
        return False
    maker = Maker(settings, find_source(settings.name))
    is_class = isinstance(maker.code, type) and issubclass(maker.code, gym.Env | VectorEnv)
    return is_class or (isinstance(maker.source, Registration) and not settings.config)


def _registered(source: Registration, config: _Config) -> Any:
    if not callable(source.entry_point):
        return gym.make_vec(source, **config)
    source = replace(source, entry_point=partial(_called, source.entry_point))
    # The passive checker would fail first on a bad mask, with an assertion.
    return gym.make(source, **{"disable_env_checker": True, **config})


def _called(entry_point: Callable[..., Any], /, **config: Any) -> Any:
    """As Gymnasium does, unless it takes no such keywords, like an env written for RLlib."""
    try:
        inspect.signature(entry_point).bind(**config)
    except TypeError:
        return call_with_config(entry_point, _Config(config))
    return entry_point(**config)
