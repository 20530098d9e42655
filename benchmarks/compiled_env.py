"""A compiled env that costs little beside the trading env, on the reference work.

python -m benchmarks.compiled_env [--turns 5] [--steps 1000000]

Each side is a whole `train`, timed in CPU seconds from its first iteration to its last.
"""

import argparse
import statistics
import tempfile
import time

import gymnasium as gym
import numpy as np

from benchmarks.common import table
from rllib_masked_trading import Callback, CompiledEnv, Experiment, train
from rllib_masked_trading.workflows.cluster import ray_session

SHARED = ("rollout_length", "minibatch_size", "epochs", "hidden", "input_decay")


class Drift(CompiledEnv):
    """32 observed numbers, one of them new at each step, and 5 actions, 4 of them legal."""

    def __init__(self):
        self.state = np.dtype([("past", "f4", 32), ("newest", "i4"), ("last", "i4")])
        self.observation_space = gym.spaces.Box(-1, 1, (32,), np.float32)
        self.action_space = gym.spaces.Discrete(5)
        self.max_steps = 256

    @staticmethod
    def start(state, constants, rng):
        for i in range(32):
            state.past[i] = rng.uniform(-1.0, 1.0)

    @staticmethod
    def advance(state, constants, action, rng):
        reward = (action - 2) * state.past[state.newest]
        state.newest, state.last = (state.newest + 1) % 32, action
        state.past[state.newest] = rng.uniform(-1.0, 1.0)
        return reward, False

    @staticmethod
    def observe(state, constants, observation, mask):
        for i in range(32):
            observation[i] = state.past[(state.newest - i) % 32]
        for action in range(5):
            mask[action] = action != state.last


def through_gymnasium():
    return gym.Wrapper(Drift())


class Clock(Callback):
    def __init__(self):
        self.marks = []

    def on_iteration(self, metrics):
        self.marks.append((metrics["steps"], time.process_time()))


def rate(experiment):
    with tempfile.TemporaryDirectory() as folder:
        train(experiment, f"{folder}/run", progress=False, callbacks=[clock := Clock()])
    steps, seconds = np.subtract(clock.marks[-1], clock.marks[0])
    return steps / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    run = {"run.envs": 256, "run.steps": options.steps, "algorithm.rollout_length": 64}
    bars = {"data.source": "synthetic:random-walk?bars=20000", "data.columns": []}
    trading = Experiment.load("random-walk", run | bars)
    alike = run | {f"algorithm.{key}": getattr(trading.algorithm, key) for key in SHARED}
    slow = {"run.steps": options.steps // 10, "run.validations": 1}
    sides = {
        "the trading env": trading,
        "a compiled env": Experiment.load({"env": f"{__spec__.name}:Drift"}, alike),
        "the same through Gymnasium": Experiment.load(
            {"env": f"{__spec__.name}:through_gymnasium"}, alike | slow
        ),
    }
    with ray_session():
        for side in sides.values():  # which compiles all that it will use
            rate(side.with_overrides({"run.steps": 40_000}))
        turns = [[rate(side) for side in sides.values()] for _ in range(options.turns)]
    rows = []
    for name, rates in zip(sides, zip(*turns, strict=True), strict=True):
        shares = sorted(own / turn[0] for own, turn in zip(rates, turns, strict=True))
        spread = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        rows.append((name, f"{statistics.median(rates):,.0f}", spread))
    table(("PPO on", "steps a CPU second", "of the trading env's"), rows)


if __name__ == "__main__":
    main()
