"""Small stock configs, and a training loop that needs no Ray cluster."""

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner import Learner
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.replay_buffers import (
    MultiAgentPrioritizedEpisodeReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
)

from rllib_masked_trading.plugin.stock.config import add_masking
from tests.masking.envs import StrictEnv

MODEL = {"fcnet_hiddens": [16], "head_fcnet_hiddens": []}
LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}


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


def seated(config, bob=None, **options):
    """Ann and Cat share a policy. Bob has his own, of class `bob`."""
    config.multi_agent(
        policies={"shared", "bob"},
        policy_mapping_fn=lambda agent, *_, **__: "bob" if agent == "bob" else "shared",
        **options,
    )
    specs = MultiRLModuleSpec(rl_module_specs={"bob": RLModuleSpec(bob)})
    return config.rl_module(rl_module_spec=specs) if bob else config


def last_legal(observation):
    return np.flatnonzero(observation["action_mask"])[-1]


def offline(kind, path, env, model=MODEL, **options):
    return (
        kind()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(input_=[str(path)], dataset_num_iters_per_learner=20, **options)
        .offline_data(map_batches_kwargs={"concurrency": 1})
        .training(train_batch_size_per_learner=50, lr=0.05)
        .rl_module(model_config=model)
        .debugging(seed=0)
    )


def vector_env(mode=AutoresetMode.NEXT_STEP, **options):
    """A user's own vector env, which reuses its arrays."""

    def make(config):
        envs = [lambda: StrictEnv(options)] * config["num_envs"]
        return SyncVectorEnv(envs, copy=False, autoreset_mode=mode)

    return make


def first_step(trainer):
    """The ratios of the real rows, the gradients and the metrics of one step of the learner."""
    learner, seen = trainer.learner, {}
    compute_loss = learner.compute_loss_for_module

    def spy_on_loss(*, batch, fwd_out, **kwargs):
        policy = trainer.module.get_train_action_dist_cls().from_logits(
            fwd_out["action_dist_inputs"]
        )
        ratio = (policy.logp(batch["actions"]) - batch["action_logp"]).exp()
        seen["ratio"] = ratio[batch["loss_mask"]].detach()
        loss = compute_loss(batch=batch, fwd_out=fwd_out, **kwargs)
        parameters = list(trainer.module.parameters())
        seen["gradients"] = torch.autograd.grad(loss, parameters, retain_graph=True)
        return loss

    learner.compute_loss_for_module = spy_on_loss
    metrics = trainer.update(trainer.sample())
    return seen["ratio"], seen["gradients"], metrics
