"""Small array-based algorithms. As a program: restores checkpoints and prints what they do."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import ray

from tests.masking.envs import StrictEnv
from tests.plugin.stock.restore import restore


def small(kind, env=StrictEnv):
    own = {
        "ppo": {"minibatch_size": 64},
        "dqn": {
            "warmup_steps": 64,
            "batch_size": 32,
            "epsilon_steps": 1000,
            "replay_capacity": 10_000,
        },
    }
    return (
        kind()
        .environment(env)
        .env_runners(num_envs_per_env_runner=8)
        .training(hidden=[16], rollout_length=16, iteration_steps=256)
        .training(torch_threads=1, **own.get(kind.algorithm_name, {}))
        .debugging(seed=0)
    )


@contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def recorded(algorithm):
    """A list that gets each round's rollouts, and the weights that the learner then had."""
    rounds, take = [], algorithm._sampler.take

    def recording(weights, steps):
        samples = take(weights, steps)
        rounds.append(([sample.rollout for sample in samples], weights))
        return samples

    algorithm._sampler.take = recording
    return rounds


if __name__ == "__main__":
    ray.init(address=sys.argv[1])
    print(json.dumps([restore(Path(checkpoint)) for checkpoint in sys.argv[2:]]))
