"""Returns and lengths of episodes, which span rollouts."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.envs.source import is_step
from rllib_masked_trading.learning.rollout.batch import Column, Rollout
from rllib_masked_trading.learning.state import snapshot

FINISHED = np.dtype([("return", "f8"), ("length", "f8"), ("env", "i8")])


@compiled
def _tally(
    reward: np.ndarray,  # [T, N], as are the next two
    ended: np.ndarray,
    real: np.ndarray,
    running: np.ndarray,
    finished: np.ndarray,
) -> None:
    count = 0
    for t in range(reward.shape[0]):
        for env in range(reward.shape[1]):
            running[env, 0] += reward[t, env]
            running[env, 1] += real[t, env]
            if ended[t, env]:
                episode = finished[count]
                episode["return"], episode["length"] = running[env, 0], running[env, 1]
                episode["env"] = env
                running[env] = 0
                count += 1


class EpisodeTally:
    def __init__(self, envs: int) -> None:
        self.running = np.zeros((envs, 2))  # each env's return and length so far; it is stored

    def __call__(self, rollout: Rollout, raw_reward: Column) -> np.ndarray:
        """A FINISHED record for each episode that ended, in order of time."""
        columns = (raw_reward, rollout.terminated, rollout.truncated, rollout.action)
        reward, terminated, truncated, action = (snapshot(c, copy=False) for c in columns)
        ended, real = terminated | truncated, is_step(action)
        if (names := rollout.names) > 1:  # a book's episode is that of all its names
            reward = reward.reshape(len(reward), -1, names).sum(2)
            ended, real = ended[:, ::names].copy(), real[:, ::names].copy()
        finished = np.empty(np.count_nonzero(ended), FINISHED)
        _tally(reward, ended, real, self.running, finished)
        return finished


def episode_quota(episodes: int, envs: int) -> np.ndarray:
    """Each env's share of an evaluation. Taking the first to end would favour short episodes."""
    return np.bincount(np.arange(episodes) % envs, minlength=envs)


def episode_metrics(episodes: np.ndarray) -> dict[str, float]:
    """Of FINISHED records, under RLlib's names. With no episode there is no mean to give."""
    if not len(episodes):
        return {"num_episodes": 0}
    returns = episodes["return"]
    return {
        "num_episodes": len(episodes),
        "episode_return_mean": float(returns.mean()),
        "episode_return_min": float(returns.min()),
        "episode_return_max": float(returns.max()),
        "episode_len_mean": float(episodes["length"].mean()),
    }
