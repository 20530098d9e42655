"""Whole episodes of any masked env, played by a policy or at random."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.checks import check_observation
from rllib_masked_trading.masking.spaces import layout_of
from rllib_masked_trading.policy.policy import Policy

# Given an episode's seed, the function that picks each of its actions from a masked observation.
Player = Callable[[int], Callable[[dict[str, Any]], Any]]

ENDLESS = 100_000  # steps, after which an episode of an env with no time limit is taken for that
PATIENCE = 1000  # steps without a gain, at least, before a player that gets stuck is given up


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
    return [_episode(_steps(env, player, seed), max_steps) for seed in seeds]


def play_to_the_end(
    env: gym.Env, player: Player, seeds: Iterable[int], usual_steps: int | None = None
) -> list[Episode]:
    """Whole episodes of an env with no time limit, or an error if they have no end.

    `usual_steps` is the longest that random play took to end one. With it, a player may also be
    stuck, as a greedy one is that walks into a wall for ever. Once an episode has shown that, each
    is cut short when it has gained nothing for as long as random play took.
    """
    endless, patience = max(ENDLESS, 10 * (usual_steps or 0)), max(PATIENCE, usual_steps or 0)
    episodes, gets_stuck = [], False
    for seed in seeds:
        episode = _episode(_steps(env, player, seed), endless, patience if gets_stuck else None)
        if episode.cut_short and len(episode.rewards) == endless:
            if usual_steps is None or episode.rewards[endless // 2 :].sum() > 0:
                raise UserError(
                    f"an episode of {'the policy' if usual_steps else 'random play'} had not ended "
                    f"after {endless:,} steps, and the env has no time limit. Set env.max_steps to "
                    "the number of steps that a policy should be judged on"
                )
            gets_stuck, episode = True, _episode(_steps(env, player, seed), endless, patience)
        episodes.append(episode)
    return episodes


def _steps(env: gym.Env, player: Player, seed: int) -> Iterator[tuple[float, bool]]:
    """Each reward, and whether it was the last."""
    act, observation, ended = player(seed), env.reset(seed=seed)[0], False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        if not math.isfinite(reward := float(reward)):
            raise UserError(f"the env gave a reward that is not finite, after reset(seed={seed})")
        yield reward, (ended := terminated or truncated)


def _episode(
    steps: Iterator[tuple[float, bool]], max_steps: int, patience: int | None = None
) -> Episode:
    rewards: list[float] = []
    for reward, ended in itertools.islice(steps, max_steps):
        rewards.append(reward)
        if ended:
            return Episode(np.array(rewards), False)
        if patience and len(rewards) % patience == 0 and sum(rewards[-patience:]) <= 0:
            break
    return Episode(np.array(rewards), True)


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
