"""Envs whose `reset` is older than Gymnasium's: it takes no seed, and may return no info."""

import inspect
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.utils import seeding

_ARGUMENTS = frozenset({"seed", "options"})


def accept_seeds(env: Any) -> None:
    """Mends each such `reset` in place, since the wrappers around it call it with a seed."""
    while isinstance(env, gym.Env):
        parameters = inspect.signature(env.reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not (takes_any or parameters.keys() >= _ARGUMENTS):
            env.reset = partial(_reset, env, _ARGUMENTS & parameters.keys())  # type: ignore[method-assign]
        env = env.env if isinstance(env, gym.Wrapper) else None


def _reset(
    env: gym.Env, takes: frozenset[str], *, seed: int | None = None, options: Any = None
) -> tuple[Any, dict[str, Any]]:
    if seed is not None and "seed" not in takes:
        env.np_random = seeding.np_random(seed)[0]
        if callable(own := getattr(env.unwrapped, "seed", None)):
            own(seed)
    given: dict[str, Any] = {"seed": seed, "options": options}
    shown: Any = type(env).reset(env, **{name: given[name] for name in takes})
    is_pair = isinstance(shown, tuple) and len(shown) == 2 and isinstance(shown[1], dict)
    return shown if is_pair and not _is_observation(env.observation_space, shown) else (shown, {})


def _is_observation(space: gym.Space, pair: tuple[Any, dict[str, Any]]) -> bool:
    last = space[1] if isinstance(space, gym.spaces.Tuple) and len(space) == 2 else None
    return isinstance(last, gym.spaces.Dict) and last.keys() == pair[1].keys()
