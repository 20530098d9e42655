"""Envs that each play one episode from a seed, side by side, so that a policy scores a batch."""

import contextlib
import pickle
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.draws import seed_words
from rllib_masked_trading.envs.compiled_env.env import CompiledEnv, definition_of
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.compiled_env.step import SKIP, START
from rllib_masked_trading.envs.gym_source import GymSource, checked
from rllib_masked_trading.envs.info_numbers import numbers_in
from rllib_masked_trading.envs.source import new_step
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, flat_rows, layout_of

MOST_ENVS, MAKING_SECONDS = 16, 0.25  # more would gain less than they cost to make
COMPILED_BYTES = 1 << 20  # of compiled envs, which cost nothing to make; more would leave the cache
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Shown(NamedTuple):
    """A row for each env. The next call may write to these arrays."""

    observation: np.ndarray  # flat
    mask: np.ndarray  # flat
    reward: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray  # and not only truncated


class SideBySide(Protocol):
    space: gym.Space  # of one observation, without its mask
    layout: ActionLayout
    time_limit: int | None

    def fits(self, seeds: Sequence[int]) -> int:
        """How many of the first of `seeds` one `reset` can take."""

    def reset(self, seeds: Sequence[int]) -> Shown: ...

    def step(self, actions: np.ndarray, live: np.ndarray) -> Shown:
        """Step the envs whose indices are `live`, each by its row of `actions`: a number, or
        unless the layout is flat, columns that lie within their bounds."""

    def numbers(self, index: int) -> dict[str, float]:
        """Those in the info of that env's latest step."""

    def random_state(self) -> bytes:
        """Of the envs' own generators, as far as they can be found."""

    def close(self) -> None: ...


@contextlib.contextmanager
def side_by_side(make: Callable[[], Any], most: int = 1) -> Iterator[SideBySide]:
    """Up to `most` of the envs that `make` gives, or all those of a vector env.

    Many envs draw from the global generators, so these get each seed too, and are put back after.
    """
    python, numpy = random.getstate(), np.random.get_state()

    def seeded() -> Any:
        _seed_globally(0)
        return make()

    try:
        first = seeded()
        envs: SideBySide
        if definition := definition_of(first):
            envs = _Compiled(first.unwrapped, definition, most)
        else:
            envs = _Vector(first) if isinstance(first, VectorEnv) else _Singles(first, seeded, most)
        with contextlib.closing(envs):
            yield envs
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _random_state(envs: Sequence[Any]) -> bytes:
    held = (value for env in envs for value in vars(env.unwrapped).values())
    own = [env.unwrapped.read_rng() for env in envs if isinstance(env.unwrapped, CompiledEnv)]
    return pickle.dumps([*own, *(value for value in held if isinstance(value, _GENERATORS))])


class _Singles:
    def __init__(self, first: gym.Env, make: Callable[[], gym.Env], most: int) -> None:
        self._envs, deadline = [checked(first)], time.process_time() + MAKING_SECONDS
        while len(self._envs) < min(most, MOST_ENVS) and time.process_time() < deadline:
            self._envs.append(checked(make()))
        env, count = self._envs[0], len(self._envs)
        self.space = env.observation_space[OBSERVATIONS]  # type: ignore[index]
        self.layout = layout_of(env.observation_space, env.action_space)
        self.time_limit = first.spec.max_episode_steps if first.spec else None
        self._infos: list[dict[str, Any]] = [{}] * count
        self._shown = Shown(
            np.zeros((count, gym.spaces.flatdim(self.space))),
            np.zeros((count, self.layout.mask_size), bool),
            np.zeros(count),
            *np.zeros((2, count), bool),
        )

    def fits(self, seeds: Sequence[int]) -> int:
        return min(len(seeds), len(self._envs))

    def reset(self, seeds: Sequence[int]) -> Shown:
        for index, seed in enumerate(seeds):
            _seed_globally(seed)
            self._show(index, self._envs[index].reset(seed=seed)[0])
        return self._shown

    def step(self, actions: np.ndarray, live: np.ndarray) -> Shown:
        layout, shown = self.layout, self._shown
        for index in live.tolist():
            action = int(actions[index]) if layout.is_flat else layout.from_columns(actions[index])
            seen, reward, terminated, truncated, self._infos[index] = self._envs[index].step(action)
            shown.reward[index], shown.ended[index] = reward, terminated or truncated
            shown.terminated[index] = terminated
            self._show(index, seen)
        return shown

    def numbers(self, index: int) -> dict[str, float]:
        return numbers_in({**self._infos[index], ACTION_MASK: None})

    def random_state(self) -> bytes:
        return _random_state(self._envs)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _show(self, index: int, seen: dict[str, Any]) -> None:
        self._shown.observation[index] = flat_rows(self.space, seen[OBSERVATIONS], ())
        self._shown.mask[index] = self.layout.flat_mask(seen[ACTION_MASK])


class _Compiled:
    """Each plays the episode that one instance would, after a reset with the same seed."""

    def __init__(self, env: CompiledEnv, definition: Definition, most: int) -> None:
        count = min(most, max(COMPILED_BYTES // definition.slot.itemsize, MOST_ENVS))
        self._env = env
        self._envs = CompiledEnvs(definition, count, np.random.SeedSequence(0), restarts=False)
        self.space, self.layout = env.observation_space, ActionLayout(env.action_space)
        self.time_limit = definition.max_steps or None
        self._out = self._envs.new_step()

    def fits(self, seeds: Sequence[int]) -> int:
        return min(len(seeds), len(self._envs.slots))

    def reset(self, seeds: Sequence[int]) -> Shown:
        for index, seed in enumerate(seeds):
            self._envs.slots["random"][index] = seed_words(np.random.SeedSequence(seed), 1)
        return self.step(np.full(len(seeds), START), np.arange(len(seeds)))

    def step(self, actions: np.ndarray, live: np.ndarray) -> Shown:
        every, out = np.full(len(self._envs.slots), SKIP), self._out
        every[live] = actions[live]
        with self._envs.checking():
            self._envs.advance(every, out.mask, out)
        ended = out.terminated | out.truncated
        return Shown(out.observation, out.mask, out.reward, ended, out.terminated)

    def numbers(self, index: int) -> dict[str, float]:
        return numbers_in(self._envs.numbers(index))

    def random_state(self) -> bytes:
        return self._envs.slots["random"].tobytes()

    def close(self) -> None:
        self._env.close()


class _Vector:
    """It takes one seed, of which Gymnasium gives env `i` that plus `i`. All its envs step
    together, so those that have finished play on unseen."""

    def __init__(self, env: VectorEnv) -> None:
        self._source = source = GymSource(env, np.random.SeedSequence(0), False, rescale=False)
        self.space, self.layout = source.space, source.layout
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self._out = new_step(env.num_envs, gym.spaces.flatdim(self.space), self.layout.mask_size)
        self._rng = np.random.default_rng(0)

    def fits(self, seeds: Sequence[int]) -> int:
        count = min(len(seeds), self._source.env.num_envs)
        return next((i for i in range(count) if seeds[i] != seeds[0] + i), count)

    def reset(self, seeds: Sequence[int]) -> Shown:
        _seed_globally(seeds[0])
        self._source.restart(self._out, seeds[0])
        return self._shown()

    def step(self, actions: np.ndarray, live: np.ndarray) -> Shown:
        layout, out = self.layout, self._out
        every = layout.to_columns(layout.random_action(out.mask, self._rng))
        every = every[:, 0] if layout.is_flat else every.astype(np.float64)
        every[live] = actions[live]
        self._source.advance(every, out.mask, out)
        shown = self._shown()
        shown.observation[shown.ended] = out.final_observation[shown.ended]
        return shown

    def numbers(self, index: int) -> dict[str, float]:
        return self._source.numbers(index)

    def random_state(self) -> bytes:
        env = self._source.env
        return _random_state([env, *getattr(env.unwrapped, "envs", ())])

    def close(self) -> None:
        self._source.close()

    def _shown(self) -> Shown:
        out, ended = self._out, self._out.terminated | self._out.truncated
        return Shown(out.observation.copy(), out.mask, out.reward, ended, out.terminated)
