"""Envs with the habits of those that people publish."""

import itertools

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


def waiting(lengths, order):
    return float(np.cumsum(np.asarray(lengths)[order]).sum())


class Shop(gym.Env):
    """Put jobs in order, so that they wait least. As JSSEnv does, it takes one dict, has its own
    name for the observation, reuses its arrays, and has a `reset` with no seed and no info."""

    steps = 0

    def __init__(self, env_config=None):
        config = {"jobs": 4} if env_config is None else env_config
        self.jobs, self.draws = config["jobs"], config.get("draws")
        self.turns = itertools.count()
        self.action_space = Discrete(self.jobs)
        self.observation_space = Dict(
            action_mask=Box(0, 1, (self.jobs,)), real_obs=Box(0, 1, (self.jobs, 2), float)
        )

    def reset(self):
        self.lengths = np.linspace(1, 0.1, self.jobs)
        if self.draws == "globally":
            self.lengths = np.random.rand(self.jobs)
        elif self.draws == "own":
            self.lengths = self.np_random.random(self.jobs)
        elif self.draws == "in turn":
            self.lengths = np.random.default_rng(next(self.turns)).random(self.jobs)
        self.order, self.open = [], np.ones(self.jobs, bool)
        return self.seen()

    def seen(self):
        return {"real_obs": np.stack([self.lengths, self.open], 1), "action_mask": self.open}

    def step(self, action):
        assert self.open[action]
        Shop.steps += 1
        self.order.append(action)
        reward = -self.lengths[action] * self.open.sum()
        if self.draws == "rarely" and self.np_random.random() < 1e-6:
            reward = 0.0
        self.open[action] = False
        done = not self.open.any()
        info = {
            "waiting": waiting(self.lengths, self.order),
            "name": "shop",
            "by": {"last": action},
        }
        return self.seen(), reward, done, False, info if done else {}


def shops(mode="NextStep", draws="own"):
    make = [lambda: Shop({"jobs": 4, "draws": draws})] * 3
    return gym.vector.SyncVectorEnv(make, autoreset_mode=mode)


gym.register("Shop-v0", entry_point=f"{__name__}:Shop")


class Units(gym.Env):
    """Each cell of a grid has a unit, which is paid for its highest legal move, or is empty."""

    action_space = MultiDiscrete(np.full((2, 3), 4))
    observation_space = Dict(grid=Box(0, 1, (2, 3, 4)), turn=Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return self.seen(), {}

    def seen(self):
        self.action_masks = self.np_random.random((2, 3, 4)) < 0.3
        self.action_masks[0, 0, 1], self.action_masks[1, 2] = True, False
        return {"grid": self.action_masks.astype("f4"), "turn": self.turn}

    def step(self, action):
        has_unit = self.action_masks.any(-1)
        legal = np.take_along_axis(self.action_masks, action[..., None], -1)[..., 0]
        assert legal[has_unit].all() and not action[~has_unit].any()
        self.turn += 1
        return self.seen(), float(action.sum()), self.turn == 2, False, {}


class ByPart(torch.nn.Module):
    structured = True

    def __init__(self, observation_space, outputs):
        super().__init__()
        self.grid = torch.nn.Linear(observation_space["grid"].low.size, outputs)
        self.turn = torch.nn.Embedding(observation_space["turn"].n, outputs)

    def forward(self, observations):
        assert observations["grid"].shape[1:] == (2, 3, 4)
        return self.grid(observations["grid"].flatten(1)) + self.turn(observations["turn"])
