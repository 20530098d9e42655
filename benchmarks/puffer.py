"""PufferLib's PPO on the reference work and a free env, for `benchmarks.training --pufferlib`.

It pins its own torch, so this runs in another Python. It prints its version. Then each line on
standard input asks for a turn, and is answered with the steps taken. It cannot mask. Its env is a
native vector, its fastest kind.
"""

import sys
import tempfile
from importlib.metadata import version

import numpy as np
import pufferlib
import torch
from gymnasium.spaces import Box, Discrete
from pufferlib.pufferl import PuffeRL
from torch import nn

OBSERVED, ACTIONS, EPISODE, ENVS = 35, 5, 256, 256
TABLE = np.random.default_rng(0).normal(size=(EPISODE, ENVS, OBSERVED)).astype(np.float32)
CONFIG = {
    **{"batch_size": ENVS * 64, "bptt_horizon": 64, "update_epochs": 4, "minibatch_size": 2048},
    **{"max_minibatch_size": 2048, "total_timesteps": 10**9, "checkpoint_interval": 10**6},
    **{"device": "cpu", "cpu_offload": False, "precision": "float32", "compile": False},
    **{"seed": 0, "torch_deterministic": False, "use_rnn": False, "anneal_lr": False},
    **{"optimizer": "adam", "learning_rate": 1e-3, "max_grad_norm": 1.0},
    **{"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8, "gamma": 0.9, "gae_lambda": 0.8},
    **{"clip_coef": 0.2, "vf_clip_coef": 0.2, "vf_coef": 0.5, "ent_coef": 0.01},
    **{"prio_alpha": 0.0, "prio_beta0": 1.0, "vtrace_rho_clip": 1.0, "vtrace_c_clip": 1.0},
}


class FreeEnv(pufferlib.PufferEnv):
    single_observation_space = Box(-10, 10, (OBSERVED,), np.float32)
    single_action_space, num_agents, t = Discrete(ACTIONS), ENVS, 0

    def reset(self, seed=None):
        self.observations[:] = TABLE[0]
        return self.observations, []

    def step(self, actions):
        self.t = (self.t + 1) % EPISODE
        self.observations[:], self.rewards[:] = TABLE[self.t], 0.1 * (actions - 2)
        self.truncations[:] = self.t == 0
        return self.observations, self.rewards, self.terminals, self.truncations, []


def tower(outputs):
    hidden = (nn.Linear(OBSERVED, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = tower(ACTIONS), tower(1)

    def forward(self, observations, state=None):
        return self.actor(observations), self.critic(observations)

    forward_eval = forward


class Quiet(PuffeRL):
    def print_dashboard(self, *args, **kwargs):
        pass


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(version("pufferlib-core"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Quiet(CONFIG | {"data_dir": folder}, FreeEnv(), Policy())
        try:
            for _ in sys.stdin:
                before = trainer.global_step
                for _ in range(4):
                    trainer.evaluate()
                    trainer.train()
                print(trainer.global_step - before, flush=True)
        finally:
            trainer.utilization.stop()
