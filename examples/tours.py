"""The travelling salesman: visit random cities in the unit square, and come home by a short way.

cd examples
masked-trading train tours.yaml --out runs/tours
masked-trading evaluate runs/tours --set env.config.cities=50 --samples 64 --out played
"""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from rllib_masked_trading import CompiledEnv


def distance(xy, a, b):
    return math.sqrt((xy[a, 0] - xy[b, 0]) ** 2 + (xy[a, 1] - xy[b, 1]) ** 2)


class Tour(CompiledEnv):
    """An action is the next city. City 0 is home, and the return is minus the tour's length."""

    def __init__(self, cities=20):
        fields = [("xy", "f4", (cities, 2)), ("open", "u1", cities), ("at", "i4"), ("left", "i4")]
        self.state = np.dtype(fields)
        self.observation_space = Box(-6, 6, (cities, 5), np.float32)
        self.action_space = Discrete(cities)

    @staticmethod
    def start(state, constants, rng):
        for city in range(len(state.open)):
            state.xy[city, 0], state.xy[city, 1] = rng.random(), rng.random()
            state.open[city] = city > 0
        state.at, state.left = 0, len(state.open) - 1

    @staticmethod
    def advance(state, constants, action, rng):
        length = distance(state.xy, state.at, action)
        state.at, state.open[action] = action, 0
        state.left -= 1
        if state.left == 0:
            length += distance(state.xy, action, 0)
        return -length, state.left == 0

    @staticmethod
    def observe(state, constants, observation, mask):
        """Each open city as the salesman sees it when he faces home. So a map that is only moved
        or turned looks the same, and need not be learned again."""
        xy, at = state.xy, state.at
        home = distance(xy, at, 0)
        cos = (xy[0, 0] - xy[at, 0]) / home if home else 1.0
        sin = (xy[0, 1] - xy[at, 1]) / home if home else 0.0
        for city in range(len(mask)):
            if state.open[city]:
                dx, dy = xy[city, 0] - xy[at, 0], xy[city, 1] - xy[at, 1]
                mask[city] = True
                observation[city, 0] = 4 * (dx * cos + dy * sin)  # 4, for a spread of about 1
                observation[city, 1] = 4 * (dy * cos - dx * sin)
                observation[city, 2] = 4 * distance(xy, at, city) - 2
                observation[city, 3] = 4 * distance(xy, 0, city) - 2
                observation[city, 4] = 4 * home - 2
