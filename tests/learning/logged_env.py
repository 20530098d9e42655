"""An env that keeps its own log, for holding a collector to what really happened."""

import gymnasium as gym
import numpy as np

ACTIONS = 4


class LoggedEnv(gym.Env):
    """Action 0 is never legal, episodes have unequal lengths, and its arrays are reused.

    The observation is (name, episode, step), so that no two states look alike. Odd episodes
    terminate, with an empty mask; even ones are truncated.
    """

    def __init__(self, config=None, name=None, mask_in="observation"):
        if name is None:
            name = 100 * config.worker_index + config.vector_index
        self.name, self.mask_in, self.episode, self.log = name, mask_in, -1, []
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self.observation_space = gym.spaces.Box(0, np.inf, (3,), np.float32)
        if mask_in == "observation":
            mask = gym.spaces.Box(0, 1, (ACTIONS,), np.int8)
            self.observation_space = gym.spaces.Dict(
                {"observations": self.observation_space, "action_mask": mask}
            )
        self.state, self.mask = np.zeros(3, np.float32), np.zeros(ACTIONS, np.int8)

    def action_masks(self):
        return self.mask

    def show(self, terminated=False):
        self.state[:] = self.name, self.episode, self.t
        self.mask[:] = 0 if terminated else mask_of(self.state)
        if self.mask_in == "observation":
            return {"observations": self.state, "action_mask": self.mask}, {}
        return self.state, {"action_mask": self.mask} if self.mask_in == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.show()

    def step(self, action):
        assert self.mask[action], f"illegal action {action}"
        before = (self.state.tolist(), self.mask.astype(bool).tolist())
        self.t += 1
        ended = self.t == 1 + (3 * self.name + 5 * self.episode) % 7
        terminated, truncated = ended and self.episode % 2 == 1, ended and self.episode % 2 == 0
        observation, info = self.show(terminated)
        reward = float(10 * self.t + action)
        after = (self.state.tolist(), self.mask.astype(bool).tolist())
        self.log.append((*before, int(action), reward, terminated, truncated, *after))
        return observation, reward, terminated, truncated, info


def mask_of(state):
    return [0, *((int(sum(state)) + action) % 3 != 0 for action in range(1, ACTIONS))]


def stored_rows(rollouts, env):
    """One env's rows, in the form of its log."""
    rows = []
    for rollout in (rollout.numpy() for rollout in rollouts):
        finals = {tuple(place): k for k, place in enumerate(np.argwhere(rollout.ended))}
        for t in np.flatnonzero(rollout.action[:, env] >= 0):
            after = (rollout.observation[t + 1, env], rollout.mask[t + 1, env])
            if (t, env) in finals:
                after = (
                    rollout.final_observation[finals[t, env]],
                    rollout.final_mask[finals[t, env]],
                )
            names = ("observation", "mask", "action", "reward", "terminated", "truncated")
            row = (*(getattr(rollout, name)[t, env] for name in names), *after)
            rows.append(tuple(value.tolist() for value in row))
    return rows
