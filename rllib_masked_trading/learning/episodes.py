"""Returns and lengths of episodes, which span rollouts."""

from typing import Any

import numba
import numpy as np

from rllib_masked_trading.learning.rollout import NO_STEP, Rollout


@numba.njit(cache=True, nogil=True)
def _tally(
    reward: np.ndarray, ended: np.ndarray, action: np.ndarray, running: np.ndarray
) -> np.ndarray:
    finished, count = np.empty((ended.sum(), 3)), 0
    for t in range(reward.shape[0]):
        for env in range(reward.shape[1]):
            running[env, 0] += reward[t, env]
            running[env, 1] += action[t, env] != NO_STEP
            if ended[t, env]:
                finished[count] = running[env, 0], running[env, 1], float(env)
                running[env] = 0
                count += 1
    return finished


class EpisodeTally:
    def __init__(self, envs: int) -> None:
        self.running = np.zeros((envs, 2))

    def __call__(self, rollout: Rollout, raw_reward: Any) -> np.ndarray:
        """A row (return, length, env) for each episode that ended, in order of time."""
        columns = (raw_reward, rollout.ended, rollout.action)
        return _tally(*(column.cpu().numpy() for column in columns), self.running)


def episode_metrics(episodes: np.ndarray) -> dict[str, float]:
    """Under RLlib's names. With no episode there is no mean, so it is absent."""
    if not len(episodes):
        return {"num_episodes": 0}
    returns = episodes[:, 0]
    return {
        "num_episodes": len(episodes),
        "episode_return_mean": float(returns.mean()),
        "episode_return_min": float(returns.min()),
        "episode_return_max": float(returns.max()),
        "episode_len_mean": float(episodes[:, 1].mean()),
    }
