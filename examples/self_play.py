"""Masked PPO learns a game of PettingZoo's by playing itself, and then meets random play.

pip install pettingzoo pygame-ce
python examples/self_play.py [tictactoe | connect_four] [SEED]
"""

import sys
from collections import Counter

import numpy as np
import torch
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune import register_env

from rllib_masked_trading import add_masking

# The bare envs raise on an illegal move, where the wrapped ones would only end the game.
# Beside each are its steps, its network and the entropy bonus that keeps its games varied.
GAMES = {
    "tictactoe": (tictactoe.raw_env, 80_000, {"fcnet_hiddens": [128, 128]}, 0.25),
    "connect_four": (connect_four.raw_env, 24_000, {"conv_filters": [[64, 4, 1, "valid"]]}, 0.15),
}


def train(name, seed=0):
    make, steps, model, entropy = GAMES[name]
    register_env(name, lambda _: make())
    config = (
        PPOConfig()
        .environment(name)
        .multi_agent(policies={"player"}, policy_mapping_fn=lambda *_, **__: "player")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=32)
        .rl_module(model_config={"fcnet_activation": "relu", **model})
        .training(train_batch_size_per_learner=2000, minibatch_size=256, num_epochs=4)
        .training(gamma=1.0, lambda_=0.8, entropy_coeff=entropy, use_kl_loss=False)
        .training(lr=[[0, 3e-3], [steps, 3e-4]])
        .debugging(seed=seed)
    )
    algorithm = add_masking(config).build_algo()
    for _ in range(steps // 2000):
        algorithm.train()
    module = algorithm.get_module("player")
    algorithm.stop()
    return module


def against_random(name, module, games=1000):
    """The wins, draws and losses of greedy play, which moves first in every other game."""
    env, rng, outcomes = GAMES[name][0](), np.random.default_rng(0), Counter()
    for game in range(games):
        env.reset(seed=game)
        ours = env.possible_agents[game % 2]
        while not env.terminations[ours]:
            seen = env.observe(env.agent_selection)
            if env.agent_selection == ours:
                batch = {"obs": {key: torch.as_tensor(part)[None] for key, part in seen.items()}}
                env.step(module.forward_inference(batch)["action_dist_inputs"].argmax().item())
            else:
                env.step(rng.choice(np.flatnonzero(seen["action_mask"])))
        outcomes[env.rewards[ours]] += 1
    return {"wins": outcomes[1], "draws": outcomes[0], "losses": outcomes[-1]}


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "tictactoe"
    print(against_random(name, train(name, *map(int, sys.argv[2:]))))
