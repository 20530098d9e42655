"""Which piece, then where to: python examples/dependent_pairs.py

Each piece can reach two of the squares, and other ones in each round. Every piece can move and
every square can be reached, so a mask for each branch would allow all 25 pairs, and 10 are legal.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete

from rllib_masked_trading import MaskedPPOConfig, Policy, save_policy

SIZE, STEPS = 5, 40_000


class Moves(gym.Env):
    """A move pays 1 if it takes the marked piece to the richer of its two squares."""

    def __init__(self, config=None):
        self.action_space = MultiDiscrete([SIZE, SIZE])
        seen = Box(0, 1, (2, SIZE))  # the mark, and what each square is worth
        self.observation_space = Dict(observations=seen, action_mask=Box(0, 1, (SIZE, SIZE), bool))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw, one = self.np_random, np.eye(SIZE, dtype=bool)
        self.legal = (one | np.roll(one, 1, 1))[draw.permutation(SIZE)][:, draw.permutation(SIZE)]
        piece, worth = draw.integers(SIZE), draw.permutation(SIZE) / (SIZE - 1)
        self.best = piece, np.where(self.legal[piece], worth, -1).argmax()
        self.seen = {"observations": np.float32([one[piece], worth]), "action_mask": self.legal}
        return self.seen, {}

    def step(self, action):
        assert self.legal[action[0], action[1]], "an illegal move"
        return self.seen, float(tuple(action) == self.best), True, False, {}


def share_of_best_moves(policy, rounds=1000):
    env = Moves()
    choices = (policy.act_on_observation(env.reset(seed=seed)[0]) for seed in range(rounds))
    return np.mean([env.step(choice.action)[1] for choice in choices])


if __name__ == "__main__":
    config = MaskedPPOConfig().environment(Moves).env_runners(num_envs_per_env_runner=16)
    config.training(lr=3e-3, minibatch_size=256, total_steps=STEPS, iteration_steps=STEPS)
    algorithm = config.debugging(seed=0).build_algo()
    algorithm.train()
    save_policy(algorithm, "pairs-policy", overwrite=True)
    algorithm.stop()
    share = share_of_best_moves(Policy.load("pairs-policy"))
    print(f"The best move in {share:.1%} of 1,000 rounds; random legal play finds it in 10%.")
