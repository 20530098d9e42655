"""Learning curves on Gymnasium's Taxi, with its mask and with every action allowed."""

import gymnasium as gym
import numpy as np
from ray.tune import register_env

from benchmarks.common import table
from rllib_masked_trading import MaskedDQNConfig, MaskedPPOConfig
from rllib_masked_trading.workflows.cluster import ray_session

SEEDS, POINTS, STRIDE = (0, 1, 2), 5, 32_768
SETTINGS = {
    MaskedPPOConfig: {"lr": 3e-3, "minibatch_size": 512},
    MaskedDQNConfig: {"lr": 1e-3, "epsilon_end": 0.02, "replay_capacity": 50_000},
}


def unmasked(_):
    env = gym.make("Taxi-v3")
    env.unwrapped.action_mask = lambda state: np.ones(6, np.int8)
    return env


def curve(kind, env, seed):
    config = kind().environment(env).env_runners(num_envs_per_env_runner=32).debugging(seed=seed)
    schedule = {"total_steps": POINTS * STRIDE, "iteration_steps": STRIDE}
    config.training(reward_scale=0.1, torch_threads=1, **schedule, **SETTINGS[kind])
    algorithm = config.build_algo()
    returns = [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(POINTS)]
    algorithm.stop()
    return returns


def rows():
    for kind in SETTINGS:
        for name, env in (("masked", "Taxi-v3"), ("unmasked", "unmasked")):
            means = np.mean([curve(kind, env, seed) for seed in SEEDS], 0)
            yield f"{kind.algorithm_name.upper()}, {name}", *(f"{mean:.0f}" for mean in means)


if __name__ == "__main__":
    with ray_session():
        register_env("unmasked", unmasked)
        table(("steps", *(f"{(i + 1) * STRIDE // 1000}k" for i in range(POINTS))), rows())
