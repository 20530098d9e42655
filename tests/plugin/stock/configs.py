"""Small stock configs, and a training loop that needs no Ray cluster."""

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner import Learner
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.replay_buffers import (
    MultiAgentPrioritizedEpisodeReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
)

from rllib_masked_trading.plugin.stock.config import add_masking
from tests.masking.envs import StrictEnv


def small(config, env, env_config, model):
    return (
        config.environment(env, env_config=env_config)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2)
        .rl_module(model_config={"fcnet_hiddens": [16], "head_fcnet_hiddens": [], **(model or {})})
        .debugging(seed=0)
    )


def stock_ppo(env=StrictEnv, model=None, **env_config):
    return small(PPOConfig(), env, env_config, model).training(
        train_batch_size_per_learner=64, minibatch_size=32, num_epochs=2, entropy_coeff=0.01
    )


def stock_dqn(env=StrictEnv, model=None, **env_config):
    return (
        small(DQNConfig(), env, env_config, model)
        .env_runners(rollout_fragment_length=8)
        .training(num_steps_sampled_before_learning_starts=32)
        .reporting(min_sample_timesteps_per_iteration=64)
    )


def stock_vtrace(kind, env=StrictEnv, model=None, **env_config):
    """For APPOConfig and IMPALAConfig."""
    return (
        small(kind(), env, env_config, model)
        .env_runners(rollout_fragment_length=8)
        .training(train_batch_size_per_learner=64)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=128)
    )


def ppo(*args, **kwargs):
    return add_masking(stock_ppo(*args, **kwargs))


def dqn(*args, **kwargs):
    return add_masking(stock_dqn(*args, **kwargs))


def make_runner(config, worker_index=0):
    stock = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    return (config.env_runner_cls or stock)(config=config, worker_index=worker_index)


def filter_statistics(runner, agent=None):
    state = runner.get_state()["env_to_module_connector"]["InnerPipeline"]["MeanStdFilter"]
    return RunningStat.from_state(state[agent]["running_stats"][0])


class Trainer:
    """RLlib's runner, buffer and learner for `config`, without an Algorithm around them."""

    def __init__(self, config, module_id=DEFAULT_MODULE_ID):
        self.module_id = module_id
        self.config, self.runner, self.steps = config, make_runner(config), 0
        spec = config.get_multi_rl_module_spec(spaces=self.runner.get_spaces())
        self.learner = config.learner_class(config=config, module_spec=spec)
        self.learner.build()
        if isinstance(self.learner, IMPALALearner):
            self.learner.shutdown()  # of its thread: `update` below runs in ours
        self.module = self.learner.module[module_id]
        buffers = PrioritizedEpisodeReplayBuffer, MultiAgentPrioritizedEpisodeReplayBuffer
        self.buffer = buffers[config.is_multi_agent](capacity=1024)
        self.buffer.rng = np.random.default_rng(0)

    def sample(self, steps=64):
        self.runner.set_state({"rl_module": self.learner.module.get_state(inference_only=True)})
        self.steps += steps
        return self.runner.sample(num_timesteps=steps)

    def replay(self, rows=32):
        config = self.config
        return self.buffer.sample(
            num_items=rows, n_step=config.n_step, gamma=config.gamma, sample_episodes=True
        )

    def update(self, episodes, **options):
        """The metrics of the update's last gradient step."""
        timesteps = {"num_env_steps_sampled_lifetime": self.steps}
        results = Learner.update(self.learner, episodes=episodes, timesteps=timesteps, **options)
        return {name: stat.peek() for name, stat in results[self.module_id].items()}

    def train(self, rounds=2, updates=2):
        for _ in range(rounds):
            if isinstance(self.config, DQNConfig):
                self.buffer.add(self.sample())
                metrics = [self.update(self.replay()) for _ in range(updates)][-1]
            else:
                metrics = self.update(self.sample(), num_epochs=updates)
        return metrics
