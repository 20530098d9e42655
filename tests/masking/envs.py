"""Small envs that punish every mistake in masking."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class StrictEnv(gym.Env):
    """Random masks, and an exception for an illegal action.

    Action 0 is never legal, episodes differ in length, the last mask of each is empty, and one
    mask array is reused. The reward is the action's index, so the best action is the last legal
    one. `spoil(observation)` rewrites the observation of step `spoil_at`.
    """

    def __init__(self, config=None, **options):
        options = {**(config or {}), **options}
        self.action_space = options.get("actions", spaces.Discrete(5))
        self.inner = options.get("inner", spaces.Box(-1, 1, (3,)))
        self.legal = options.get("legal", 2)
        self.spoil, self.spoil_at = options.get("spoil"), options.get("spoil_at", 2)
        self.sizes = getattr(self.action_space, "nvec", [getattr(self.action_space, "n", 5)])
        self.starts = np.cumsum([0, *self.sizes[:-1]])
        self.mask = np.zeros(sum(self.sizes), options.get("dtype", np.int8))
        mask_space = spaces.Box(0, 1, self.mask.shape, self.mask.dtype)
        self.observation_space = options.get(
            "space", spaces.Dict({"observations": self.inner, "action_mask": mask_space})
        )
        self.log = []  # the (mask, action) of each step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.inner = copy.deepcopy(self.inner)
            self.inner.seed(seed)
        self.t, self.length = 0, self.np_random.integers(3, 8)
        return self._observe(), {}

    def step(self, action):
        if not self.mask[self.starts + action].all():
            raise RuntimeError(f"illegal action {action} under {self.mask}")
        self.log.append((self.mask.tolist(), np.asarray(action).tolist()))
        self.t += 1
        reward = float(np.sum(action) / len(self.mask))
        return self._observe(), reward, bool(self.t == self.length), False, {}

    def _observe(self):
        self.mask[:] = 0
        if self.t < self.length:
            for start, size in zip(self.starts, self.sizes, strict=True):
                legal = self.np_random.permutation(np.arange(1, size))[: self.legal]
                self.mask[start + legal] = 1
        observation = {"observations": self.inner.sample(), "action_mask": self.mask}
        return self.spoil(observation) if self.spoil and self.t == self.spoil_at else observation


def with_mask(mask):
    """A `spoil` that replaces the mask."""
    return lambda observation: {**observation, "action_mask": np.array(mask)}


def without_mask(observation):
    return {"observations": observation["observations"]}


# Each way to spoil a mask of 5 actions, and the words that must name it.
BAD_MASKS = {
    "missing": (without_mask, '"action_mask" is missing'),
    "short": (with_mask([0, 1, 1]), "length must be 5"),
    "two": (with_mask([0, 2, 1, 0, 0]), "holds 2, but its values must be 0 and 1"),
    "fraction": (with_mask([0, 0.5, 1, 0, 0]), "holds 0.5"),
    "empty": (with_mask([0, 0, 0, 0, 0]), "empty on a live step"),
}

NESTED = spaces.Dict(
    {
        "window": spaces.Box(-1, 1, (4, 2)),
        "state": spaces.Tuple((spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]))),
        "flags": spaces.MultiBinary(2),
    }
)
