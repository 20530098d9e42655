"""PPO on an env that costs nothing, whose 36 values come as one Box, or as four in a Dict or Tuple.

python -m benchmarks.observations

Each has the defaults of an `env` experiment. The sides take turns, timed by the CPU's clock.
"""

import time
from contextlib import ExitStack, closing

import gymnasium as gym
import numpy as np

from benchmarks.common import rates, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.env import EnvTask
from rllib_masked_trading.workflows.train.algorithm import Training

EPISODE, ACTIONS, STEPS = 256, 5, 16_384
FORMS = {
    "Box": (lambda parts: gym.spaces.Box(-9, 9, (36,)), np.concatenate),
    "Dict": (lambda parts: gym.spaces.Dict(named(parts)), lambda parts: named(parts)),
    "Tuple": (gym.spaces.Tuple, tuple),
}


def named(parts):
    return dict(zip("abcd", parts, strict=True))


class Table(gym.Env):
    action_space = gym.spaces.Discrete(ACTIONS)

    def __init__(self, form):
        space, value = FORMS[form]
        self.observation_space = space([gym.spaces.Box(-9, 9, (9,))] * 4)
        rng = np.random.default_rng(0)
        self.seen = [value(list(row)) for row in rng.normal(size=(EPISODE + 1, 4, 9)).astype("f4")]
        self.masks = (rng.random((EPISODE + 1, ACTIONS)) < 0.7) | (np.arange(ACTIONS) == 2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen[0], {}

    def step(self, action):
        self.t += 1
        return self.seen[self.t], 0.1 * action, self.t == EPISODE, False, {}

    def action_masks(self):
        return self.masks[self.t]


def side(form, stack):
    env = {"name": "benchmarks.observations:Table", "config": {"form": form}}
    training = stack.enter_context(closing(Training(EnvTask.load(Experiment(env=env)))))

    def run():
        before = training.steps
        training.advance(before + STEPS)
        return training.steps - before

    return run


if __name__ == "__main__":
    with ray_session(), ExitStack() as stack:
        measured = rates({form: side(form, stack) for form in FORMS}, clock=time.process_time)
    rows = [(form, f"{n:,.0f}", f"{n / measured['Box']:.0%}") for form, n in measured.items()]
    table(("observation", "steps a second", "of one Box's"), rows)
