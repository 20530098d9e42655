"""An observation space of each kind."""

import numpy as np
from gymnasium import spaces

from tests.masking.envs import NESTED

SPACES = [
    spaces.Discrete(7, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [0, 0]]),
    spaces.Box(np.array([-np.inf, 0]), np.array([1, np.inf]), dtype=np.float64),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.Dict([("z", spaces.MultiBinary([2, 2])), ("a", spaces.Box(-1, 1, ()))]),
    NESTED,
]
