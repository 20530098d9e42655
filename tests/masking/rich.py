"""Actions beyond Discrete, with what is legal said in code that shares nothing with the product."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def flags(*shape):
    return Box(0, 1, shape, np.int8)


class Case(NamedTuple):
    actions: spaces.Space
    masks: spaces.Space
    legal: Callable  # of a mask and an action


AMOUNT = Box(2, 6, (2,))
CASES = {
    "branches": Case(MultiDiscrete([2, 3]), flags(5), lambda m, a: m[a[0]] and m[2 + a[1]]),
    "pairs": Case(MultiDiscrete([3, 4]), flags(3, 4), lambda m, a: m[a[0], a[1]]),
    "triples": Case(MultiDiscrete([2, 3, 2]), flags(2, 3, 2), lambda m, a: m[tuple(a)]),
    "grid": Case(
        MultiDiscrete([[2, 3], [2, 3]]),
        flags(2, 5),
        lambda m, a: all(row[x] and row[2 + y] for row, (x, y) in zip(m, a, strict=True)),
    ),
    "may-set": Case(MultiBinary(3), flags(3), lambda m, a: (a <= m).all()),
    "bits": Case(MultiBinary(3), flags(6), lambda m, a: m[a + np.array([0, 2, 4])].all()),
    "bit-rows": Case(MultiBinary(2), flags(2, 2), lambda m, a: m[0, a[0]] and m[1, a[1]]),
    "tuple": Case(
        Tuple([Discrete(3), AMOUNT, Discrete(2)]),
        Tuple([flags(3), MultiBinary(2)]),
        lambda m, a: m[0][a[0]] and m[1][a[2]],
    ),
    "tuple-pairs": Case(
        Tuple([Discrete(3), AMOUNT, Discrete(2)]), flags(3, 2), lambda m, a: m[a[0], a[2]]
    ),
    "dict": Case(
        Dict(amount=AMOUNT, move=MultiDiscrete([2, 3]), switches=MultiBinary(2)),
        Dict(move=flags(2, 3), switches=flags(2)),
        lambda m, a: m["move"][tuple(a["move"])] and (a["switches"] <= m["switches"]).all(),
    ),
}


def playable_mask(case):
    """A random mask, drawn until some action is found that it allows."""
    while True:
        mask = case.masks.sample()
        if any(case.legal(mask, case.actions.sample()) for _ in range(8)):
            return mask


class RichEnv(gym.Env):
    """Random masks, and an exception for an action that is illegal or outside its space.

    `config` names a `case`, and may put the mask in the `info`. The last mask is empty.
    """

    def __init__(self, config):
        case = CASES[config["case"]]
        self.case = case._replace(**copy.deepcopy({"actions": case.actions, "masks": case.masks}))
        self.in_info, self.action_space = config.get("info", False), self.case.actions
        inner = Box(-1, 1, (3,))
        masked = Dict(observations=inner, action_mask=case.masks)
        self.observation_space = inner if self.in_info else masked
        self.log = []  # the (mask, action) of each step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        for space in self.case[:2]:
            space.seed(int(self.np_random.integers(2**31)))
        self.left = self.np_random.integers(2, 6)
        return self._show()

    def step(self, action):
        if not (self.action_space.contains(action) and self.case.legal(self.mask, action)):
            raise RuntimeError(f"illegal action {action} under {self.mask}")
        self.log.append((self.mask, copy.deepcopy(action)))
        self.left -= 1
        seen, info = self._show()
        reward = float(spaces.flatten(self.action_space, action)[1])
        return seen, reward, bool(self.left == 0), False, info

    def _show(self):
        masks = self.case.masks
        empty = spaces.unflatten(masks, np.zeros(spaces.flatdim(masks)))
        self.mask = playable_mask(self.case) if self.left else empty
        seen = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        if self.in_info:
            return seen, {"action_mask": self.mask}
        return {"observations": seen, "action_mask": self.mask}, {}
