"""Showing each env's steps as they happen, for those who want episodes and not arrays."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from rllib_masked_trading.envs.source import Step

Infos = Mapping[str, Any] | list[dict[str, Any]]  # a list, after Gymnasium's DictInfoToList


class Seen(NamedTuple):
    """What one env's `reset` or `step` showed."""

    observation: Any
    info: dict[str, Any]


class Watcher(Protocol):
    def start(self, index: int, seen: Seen) -> None:
        """Env `index` has begun an episode."""

    def step(self, index: int, action: Any, seen: Seen, out: Step) -> None:
        """It has taken `action`. Row `index` of `out` has the reward, and whether it ended."""

    def forget(self) -> None:
        """The envs were put into the middle of other episodes."""


def unbatch(env: VectorEnv, observations: Any, infos: Infos) -> list[Seen]:
    """Each env's part, copied, since envs reuse their arrays."""
    rows = iterate(env.observation_space, copy.deepcopy(observations))
    infos = copy.deepcopy(infos)
    return [Seen(row, info_of(infos, index, env.num_envs)) for index, row in enumerate(rows)]


def info_of(infos: Infos, index: int, envs: int) -> dict[str, Any]:
    """In Gymnasium's batched infos, `_key` says which envs gave `key`."""
    if isinstance(infos, list):
        return dict(infos[index])
    info: dict[str, Any] = {}
    for key, value in infos.items():
        is_flags = str(key).startswith("_") and key[1:] in infos
        if is_flags or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(value, Mapping):
            info[key] = info_of(value, index, envs)
        elif isinstance(value, np.ndarray):
            info[key] = value[index] if value.shape[:1] == (envs,) else value
        else:
            info[key] = value[index] if isinstance(value, list) and len(value) == envs else value
    return info
