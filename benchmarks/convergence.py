"""Training time until the greedy policy has 95% of the planted optimum, beside MaskablePPO.

Both sides have our simulator and our scaled rewards. The peer has our defaults for a run with no
guide. Scoring is not timed.
"""

import itertools
import statistics
import time
from contextlib import closing

import torch
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.common import PLANTED, share_of_optimum, table
from benchmarks.peers import maskable_ppo_model
from rllib_masked_trading import Experiment, Policy, TradingVectorEnv
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.learning.optimizer import lr_share
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training

SAMPLE, GOAL, SEEDS = 256 * 64, 0.95, (0, 1, 2)


class Accounts(VecEnv):
    """Our vector env behind SB3's interface, so that the peer pays no Python for each account."""

    def __init__(self, experiment):
        self.env = TradingVectorEnv(experiment, 256, autoreset_mode="SameStep", scale_rewards=True)
        self.first_seed = experiment.run.seed
        features = self.env.single_observation_space["observations"]
        super().__init__(256, features, self.env.single_action_space)

    def reset(self):
        return self.env.reset(seed=self.first_seed)[0]["observations"]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        seen, reward, terminated, truncated, info = self.env.step(self.actions)
        infos = [{} for _ in reward]
        for i in truncated.nonzero()[0]:
            final = info["final_obs"][i]["observations"]
            infos[i] = {"terminal_observation": final, "TimeLimit.truncated": True}
        return seen["observations"], reward, terminated | truncated, infos

    def env_method(self, name, *args, **kwargs):
        return self.env.action_masks()

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    set_attr = env_is_wrapped = close = lambda *args: None


def ours(training):
    while True:
        training.advance(training.steps + SAMPLE)
        yield training.policy


def peer(training):
    experiment, settings = training.experiment, training.experiment.algorithm

    def rate(_):
        return settings.lr * lr_share(settings, min(model.num_timesteps / experiment.run.steps, 1))

    model = None
    model = maskable_ppo_model(
        Accounts(experiment),
        learning_rate=lambda left: rate(left) if model else settings.lr,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        ent_coef=settings.entropy_coeff,
        max_grad_norm=settings.grad_clip,
        seed=experiment.run.seed,
    )

    def policy():
        layers = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
        tensors = {
            f"policy.{i}.{part}": values.detach().numpy()
            for i, layer in enumerate(layers)
            for part, values in layer.named_parameters()
        }
        return Policy(training.manifest, tensors)

    def rounds():
        while True:
            model.learn(SAMPLE, reset_num_timesteps=False)
            yield policy

    return rounds()


def race(side, seed):
    """Seconds, steps and the best share, at the goal or after twice the default run."""
    reward = {"guide": side is ours}  # the peer has none, and the defaults depend on that
    experiment = Experiment(data={"source": PLANTED["hourly"]}, run={"seed": seed}, reward=reward)
    dataset, seconds, best = prepare(experiment.data), 0, 0
    with closing(Training(MarketTask(experiment, dataset))) as training:
        rounds = side(training)
        for steps in itertools.count(SAMPLE, SAMPLE):
            start = time.perf_counter()
            policy = next(rounds)
            seconds += time.perf_counter() - start
            levels = run_policy(policy(), dataset, "test").steps_frame()["target"]
            best = max(best, share_of_optimum(experiment, dataset, levels))
            if best >= GOAL or steps >= 2 * experiment.run.steps:
                return seconds, steps, best


def row(name, side):
    seconds, steps, best = zip(*(race(side, seed) for seed in SEEDS), strict=True)
    reached = f"{sum(share >= GOAL for share in best)} of {len(SEEDS)}"
    return name, reached, f"{statistics.median(seconds):.1f}", f"{statistics.median(steps):,}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ray_session():
        rows = [row("ours", ours), row("MaskablePPO", peer)]
    table(("PPO", "seeds that got there", "median seconds", "median steps"), rows)
