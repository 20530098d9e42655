"""A compiled env as users write one: with helpers, globals, constants and both kinds of ending."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from rllib_masked_trading import CompiledEnv

CORNERS = [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0)]
TOLL = 0.25


def distance(xy, a, b):
    return math.hypot(xy[a, 0] - xy[b, 0], xy[a, 1] - xy[b, 1])


class Courier(CompiledEnv):
    """Visits each stop once. Some are served already, so its episodes differ in length."""

    SERVED = 0.3

    def __init__(self, stops=7, max_steps=5):
        # As declared, `at` lies at an odd address.
        fields = [("xy", "f4", (stops, 2)), ("open", "u1", stops), ("at", "i4"), ("length", "f8")]
        self.state = np.dtype([*fields, ("size", "i2")])
        self.observation_space = Box(-1, 1, (stops, 3), np.float32)
        self.action_space = Discrete(stops)
        self.constants = np.linspace(0, 1, stops), 2
        self.max_steps, self.reported = max_steps, ("length", "size")

    @staticmethod
    def start(state, constants, rng):
        for i in range(len(state["open"])):
            state["xy"][i, 0], state["xy"][i, 1] = rng.random(), rng.uniform(0.0, 0.5)
            state["open"][i] = i == 1 or (i > 1 and rng.random() > Courier.SERVED)
        state.xy[0, 0], state.xy[0, 1] = CORNERS[rng.integers(3)]
        state.size = Courier.left(state)

    @staticmethod
    def left(state):
        count = 0
        for is_open in state.open:
            count += is_open
        return count

    @staticmethod
    def advance(state, constants, action, rng):
        prizes, weight = constants
        leg = distance(state.xy, state.at, action)
        state.at, state.open[action] = action, 0
        state.length += leg
        noise = rng.normal(0.0, 0.01)
        return weight * prizes[action] - leg - TOLL + noise, Courier.left(state) == 0

    @staticmethod
    def observe(state, constants, observation, mask):
        for i in range(len(mask)):
            if state.open[i]:  # the others stay at 0
                observation[i, 0] = state.xy[i, 0] - state.xy[state.at, 0]
                observation[i, 1] = state.xy[i, 1] - state.xy[state.at, 1]
                observation[i, 2] = mask[i] = True
