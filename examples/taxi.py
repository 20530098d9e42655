"""Masked PPO on Gymnasium's Taxi, which gives its mask in `info`: python examples/taxi.py"""

import gymnasium as gym

from rllib_masked_trading import MaskedPPOConfig, Policy

STEPS = 160_000

config = (
    MaskedPPOConfig()
    .environment("Taxi-v3")
    .env_runners(num_envs_per_env_runner=32)
    .training(lr=3e-3, minibatch_size=512, reward_scale=0.1, total_steps=STEPS)
    .debugging(seed=0)
)
algorithm = config.build_algo()
while algorithm.steps < STEPS:
    sampled = algorithm.train()["env_runners"]
    print(f"{algorithm.steps:>7,} steps: mean return {sampled['episode_return_mean']:.1f}")
algorithm.save_policy("taxi-policy", overwrite=True)
algorithm.stop()

# The saved policy needs neither Ray nor torch. It takes observations as the env gives them.
policy, env = Policy.load("taxi-policy"), gym.make("Taxi-v3")
(state, info), total, ended = env.reset(seed=0), 0, False
while not ended:
    choice = policy.act_on_observation(state, info["action_mask"])
    state, reward, terminated, truncated, info = env.step(choice.action)
    total, ended = total + reward, terminated or truncated
print(f"One greedy episode: return {total}")
