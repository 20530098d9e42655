"""`CompiledEnv`: the class that users derive from, and its face as a Gymnasium env."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.errors import IllegalActionError
from rllib_masked_trading.masking.spaces import ACTION_MASK
from rllib_masked_trading.masking.wrapper import MaskedEnv

_CHANGE_NOTHING = OrderEnforcing, PassiveEnvChecker, MaskedEnv


class CompiledEnv(gym.Env):
    """An env of three plain functions over one record, which are compiled for the CPU and for CUDA.

    `__init__` sets `state`, `observation_space` (a Box) and `action_space` (Discrete), and need not
    call this class's. The functions are static methods:

    - `start(state, constants, rng)` fills a record of zeros for a new episode.
    - `advance(state, constants, action, rng)` takes a legal action, and returns
      `(reward, terminated)`.
    - `observe(state, constants, observation, mask)` writes into both, which hold zeros.

    An instance is also a Gymnasium env, with its mask in `info` and in `action_masks()`.
    """

    state: np.dtype
    constants: tuple = ()  # arrays and numbers that all envs share, and none can change
    max_steps: int | None = None  # an episode is truncated after so many
    reported: tuple[str, ...] = ()  # fields of the state, which an episode's last `info` gives

    start: Callable[..., None]
    advance: Callable[..., tuple[float, bool]]
    observe: Callable[..., None]

    __game: "_Game | None" = None
    __declared: tuple = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _taking_rllibs_config(cls.__init__)  # type: ignore[method-assign]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if not self.__game:
            self.__game = _Game(Definition.of(self))
        elif not all(map(operator.is_, self.__declared, self.__settings())):
            self.__game = self.__game.redefined(Definition.of(self))
        self.__declared = self.__settings()
        return self.__game.reset(seed)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.__started().step(action)

    def action_masks(self) -> np.ndarray:
        return self.__started().out.mask[0].copy()

    def read_state(self) -> np.void:
        """A copy of the current state record, for rendering or inspection."""
        return self.__started().envs.slots["state"][0].copy()[0]

    def read_rng(self) -> np.ndarray:
        """The state of its `rng`, or nothing before a reset."""
        return self.__game.envs.slots["random"].copy() if self.__game else np.zeros(0)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """In this context the env runs as plain Python, for debugging. It begins with a reset."""
        usual, self.__game = self.__game, _Game(Definition.of(self), compiles=False)
        try:
            yield
        finally:
            self.__game = usual

    def __settings(self) -> tuple:
        """Those that a user may change between episodes, as to load another instance."""
        return self.constants, self.max_steps, self.reported, self.state

    def __started(self) -> "_Game":
        if not self.__game:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self.__game


def definition_of(env: Any) -> Definition | None:
    """If stepping its three functions is all that `env` does, with its wrappers."""
    limits = []
    while type(env) in (*_CHANGE_NOTHING, TimeLimit):
        limits += [env._max_episode_steps] if isinstance(env, TimeLimit) else []
        env = env.env
    if not isinstance(env, CompiledEnv):
        return None
    methods = "reset", "step", "action_masks"
    if any(getattr(type(env), name) is not getattr(CompiledEnv, name) for name in methods):
        return None
    definition = Definition.of(env)
    return replace(
        definition, max_steps=min(filter(None, [*limits, definition.max_steps]), default=0)
    )


def _taking_rllibs_config(init: Callable[..., None]) -> Callable[..., None]:
    """RLlib calls an env's class with one dict. Here that gives the keyword arguments, unless the
    first parameter is meant for it."""
    names = list(inspect.signature(init).parameters)[1:]
    takes_it_whole = bool(names) and names[0].endswith(("config", "cfg", "context", "ctx"))

    @functools.wraps(init)
    def __init__(self: CompiledEnv, *args: Any, **kwargs: Any) -> None:
        if len(args) == 1 and hasattr(args[0], "worker_index") and not takes_it_whole:
            init(self, **args[0], **kwargs)
        else:
            init(self, *args, **kwargs)

    return __init__


class _Game:
    """One env, which waits at the end of an episode."""

    def __init__(self, definition: Definition, compiles: bool = True) -> None:
        self._made_from = definition, compiles
        self.envs = CompiledEnvs(definition, 1, np.random.SeedSequence(), False, compiles)
        self.out, self._action, self._over = self.envs.new_step(), np.zeros(1, np.int64), True
        self._observation = self.envs.slots["observation"][0, 0]

    def redefined(self, definition: Definition) -> "_Game":
        game = _Game(definition, self._made_from[1])
        game.envs.slots["random"] = self.envs.slots["random"]
        return game

    def reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self.envs.seed(np.random.SeedSequence(seed))
        self.envs.reset(self.out)
        self._over = False
        return self._shown()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        envs, out = self.envs, self.out
        if self._over:
            raise gym.error.ResetNeeded("The episode is over. Call reset().")
        if not (0 <= operator.index(action) < out.mask.size and out.mask[0, action]):
            raise IllegalActionError(
                f"action {action} is illegal now; choose among those that action_masks() allows"
            )
        self._action[0], self._over = action, True
        with envs.checking():
            envs.advance(self._action, out.mask, out)
        terminated, truncated = bool(out.terminated[0]), bool(out.truncated[0])
        observation, info = self._shown()
        self._over = terminated or truncated
        info |= envs.numbers(0) if self._over else {}
        return observation, float(out.reward[0]), terminated, truncated, info

    def _shown(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self._observation.copy(), {ACTION_MASK: self.out.mask[0].astype(np.int8)}

    def __reduce__(self) -> tuple:
        """A copy's views would share no memory, and compiled code does not pickle."""
        return _Game, self._made_from, (self.envs.slots, self.out, self._over)

    def __setstate__(self, state: tuple) -> None:
        self.envs.slots[:], self.out, self._over = state
