"""Stock algorithms learn a maze whose walls are the mask: python examples/maze.py [NAME] [SEED]

APPO and IMPALA learn by playing. BC and MARWIL learn from a rule's recorded steps, and `clone`
hands BC's weights to PPO, which goes on from there.
"""

import sys
import tempfile

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from scipy.sparse.csgraph import shortest_path

from rllib_masked_trading import MaskedEnv, add_masking, record_episodes

ROWS = ["#######", "#...#.#", "#.#...#", "#..##.#", "##....#", "#..#.G#", "#######"]
FREE = [(y, x) for y, row in enumerate(ROWS) for x, cell in enumerate(row) if cell != "#"]
GOAL = len(FREE) - 1
# For each cell, the cell that each legal move leads to.
MOVES = [
    {
        move: FREE.index(to)
        for move, to in enumerate([(y - 1, x), (y, x + 1), (y + 1, x), (y, x - 1)])
        if to in FREE
    }
    for y, x in FREE
]
NEIGHBOURS = np.array([[cell in moves.values() for cell in range(len(FREE))] for moves in MOVES])
DISTANCE = shortest_path(NEIGHBOURS)[GOAL]
MODEL = {"fcnet_hiddens": [64], "vf_share_layers": False}


class Maze(gym.Env):
    """From a random cell to G, at a cost for each step. Walking into a wall raises."""

    observation_space, action_space = gym.spaces.Discrete(len(FREE)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.np_random.integers(GOAL)
        return self.cell, {}

    def step(self, action):
        self.cell = MOVES[self.cell][action]
        return self.cell, 1.0 if self.cell == GOAL else -0.1, self.cell == GOAL, False, {}

    def action_masks(self):
        return [move in MOVES[self.cell] for move in range(4)]


class MaskedMaze(MaskedEnv):
    def __init__(self, config=None):
        super().__init__(Maze())


def rule(observation):
    moves = MOVES[observation["observations"]]
    return min(moves, key=lambda move: DISTANCE[moves[move]])


def online(kind, seed):
    return (
        kind()
        .environment(MaskedMaze)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=16, rollout_fragment_length=16)
        .training(train_batch_size_per_learner=256, lr=5e-3, gamma=0.9)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1024)
        .rl_module(model_config=MODEL)
        .debugging(seed=seed)
    )


def offline(kind, seed, folder):
    env = MaskedMaze()
    record_episodes(env, rule, f"{folder}/steps.parquet", steps=1000, seed=seed)
    return (
        kind()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(input_=[folder], dataset_num_iters_per_learner=10)
        .offline_data(materialize_mapped_data=True, map_batches_kwargs={"concurrency": 1})
        .training(train_batch_size_per_learner=250, lr=1e-2)
        .rl_module(model_config=MODEL)
        .debugging(seed=seed)
    )


def train(config, iterations, weights=None):
    """The module and its weights."""
    algorithm = add_masking(config).build_algo()
    if weights:
        algorithm.set_state({"learner_group": {"learner": {"rl_module": weights}}})
    for _ in range(iterations):
        algorithm.train()
    module = algorithm.learner_group.foreach_learner(lambda learner: learner.module)
    module, weights = next(iter(module)).get()["default_policy"], algorithm.get_weights()
    algorithm.stop()
    return module, weights


def solved(module):
    """The share of cells in which the greedy move is on a shortest way."""
    masks = torch.tensor([[move in moves for move in range(4)] for moves in MOVES[:GOAL]])
    batch = {"obs": {"observations": torch.arange(GOAL), "action_mask": masks}}
    moves = module.forward_inference(batch)["action_dist_inputs"].argmax(1).tolist()
    return np.mean(
        [DISTANCE[MOVES[cell][move]] < DISTANCE[cell] for cell, move in enumerate(moves)]
    )


def main(name="appo", seed=0):
    if name in ("appo", "impala"):
        return solved(
            train(online({"appo": APPOConfig, "impala": IMPALAConfig}[name], seed), 20)[0]
        )
    with tempfile.TemporaryDirectory() as folder:
        module, weights = train(
            offline(MARWILConfig if name == "marwil" else BCConfig, seed, folder), 5
        )
    if name == "clone":
        module, _ = train(online(PPOConfig, seed).training(lr=3e-4, num_epochs=2), 1, weights)
    return solved(module)


if __name__ == "__main__":
    print(f"{main(*sys.argv[1:2], *map(int, sys.argv[2:])):.0%} of cells solved")
