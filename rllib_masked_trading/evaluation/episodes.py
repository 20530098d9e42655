"""Whole episodes of any masked env, played by a policy or at random."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.checks import check_observation
from rllib_masked_trading.masking.spaces import layout_of
from rllib_masked_trading.policy.policy import Policy

# Given an episode's seed, the function that picks each of its actions from a masked observation.
Player = Callable[[int], Callable[[dict[str, Any]], Any]]


class Episode(NamedTuple):
    rewards: np.ndarray
    cut_short: bool


def greedy_player(policy: Policy) -> Player:
    def begin(seed: int) -> Callable[[dict[str, Any]], Any]:
        state = None

        def act(observation: dict[str, Any]) -> Any:
            nonlocal state
            choice = policy.act_on_observation(observation, state=state)
            state = choice.state
            return choice.action

        return act

    return begin


def random_player(env: gym.Env) -> Player:
    layout = layout_of(env.observation_space, env.action_space)

    def begin(seed: int) -> Callable[[dict[str, Any]], Any]:
        rng = np.random.default_rng([seed, 1])  # apart from the env's own stream
        return lambda seen: layout.random_action(check_observation(seen, layout), rng)

    return begin


def play(env: gym.Env, player: Player, seeds: Iterable[int], max_steps: int) -> list[Episode]:
    episodes = []
    for seed in seeds:
        act, observation, ended = player(seed), env.reset(seed=seed)[0], False
        rewards: list[float] = []
        while not ended and len(rewards) < max_steps:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            rewards.append(float(reward))
            ended = terminated or truncated
        if not math.isfinite(sum(rewards)):
            raise UserError(f"the env gave a reward that is not finite, after reset(seed={seed})")
        episodes.append(Episode(np.array(rewards), not ended))
    return episodes


def returns_of(episodes: list[Episode]) -> np.ndarray:
    return np.array([episode.rewards.sum() for episode in episodes])


def figures(episodes: list[Episode]) -> dict[str, Any]:
    returns = returns_of(episodes)
    return {
        "mean_return": float(returns.mean()),
        "standard_error": float(returns.std(ddof=1) / math.sqrt(len(returns))),
        "lowest_return": float(returns.min()),
        "highest_return": float(returns.max()),
        "mean_length": float(np.mean([len(episode.rewards) for episode in episodes])),
        "cut_short": sum(episode.cut_short for episode in episodes),
        "returns": returns.tolist(),
    }
