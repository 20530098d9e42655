"""The peers, set up for the reference work. Each function returns `run() -> steps taken`.

`env` is `FreeEnv`, which leaves only the library's own cost.
"""

from functools import partial

import gymnasium as gym
import numpy as np

OBSERVED, ACTIONS, EPISODE = 35, 5, 256
_MAKERS = {}
_RANDOM = np.random.default_rng(0)
_OBSERVATIONS = _RANDOM.normal(size=(EPISODE + 1, OBSERVED)).astype(np.float32)
_MASKS = (_RANDOM.random((EPISODE + 1, ACTIONS)) < 0.7) | (np.arange(ACTIONS) == 2)


class FreeEnv(gym.Env):
    """Reads its observations and masks from a table."""

    def __init__(self, config=None):
        self.observation_space = gym.spaces.Box(-10, 10, (OBSERVED,), np.float32)
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self.t = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.1 * (int(action) - 2), False, self.t == EPISODE, {}

    def observe(self):
        return _OBSERVATIONS[self.t]

    def action_masks(self):
        return _MASKS[self.t]


class WithMask(gym.ObservationWrapper):
    """As RLlib's masking example wants it."""

    def __init__(self, env):
        super().__init__(env)
        mask = gym.spaces.Box(0, 1, (ACTIONS,), np.float32)
        self.observation_space = gym.spaces.Dict(
            {"observations": env.observation_space, "action_mask": mask}
        )

    def observation(self, observation):
        return {"observations": observation, "action_mask": self.env.action_masks().astype("f4")}


def _make(name, config):
    return _MAKERS[name]()


def _registered(make):
    from ray.tune import register_env

    name = f"peer-{len(_MAKERS)}"
    _MAKERS[name] = make
    register_env(name, partial(_make, name))
    return name


def _rllib(config, steps):
    from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

    algorithm = config.reporting(
        min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0
    ).build_algo()
    sampled = 0

    def run():
        nonlocal sampled
        before, sampled = sampled, algorithm.train()[NUM_ENV_STEPS_SAMPLED_LIFETIME]
        return sampled - before

    return run


def rllib_ppo(env):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import RLModuleSpec
    from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

    model = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "vf_share_layers": False}
    spec = RLModuleSpec(module_class=ActionMaskingTorchRLModule, model_config=model)
    config = (
        PPOConfig()
        .environment(_registered(lambda: WithMask(env())))
        .env_runners(num_env_runners=0, num_envs_per_env_runner=256, rollout_fragment_length=64)
        .training(train_batch_size_per_learner=256 * 64, num_epochs=4, minibatch_size=2048)
        .rl_module(rl_module_spec=spec)
    )
    return _rllib(config, 256 * 64)


def rllib_dqn(env):
    from ray.rllib.algorithms.dqn import DQNConfig

    model = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    config = (
        DQNConfig()
        .environment(_registered(env))
        .env_runners(num_env_runners=0, num_envs_per_env_runner=64, rollout_fragment_length=4)
        .training(
            train_batch_size_per_learner=256,
            training_intensity=4,
            num_steps_sampled_before_learning_starts=256,
            double_q=True,
            dueling=False,
        )
        .rl_module(model_config=model)
    )
    return _rllib(config, 1024)


def _sb3(model, steps):
    def run():
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return run


def maskable_ppo_model(env, **settings):
    import torch
    from sb3_contrib import MaskablePPO

    network = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "activation_fn": torch.nn.ReLU}
    schedule = {"n_steps": 64, "n_epochs": 4, "batch_size": 2048}
    return MaskablePPO(
        "MlpPolicy", env, policy_kwargs=network, device="cpu", **schedule, **settings
    )


def maskable_ppo(env):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return _sb3(maskable_ppo_model(DummyVecEnv([env] * 256)), 2 * 256 * 64)


def recurrent_ppo(env):
    """It cannot mask, so give it an env in which every action is legal."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    network = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "activation_fn": torch.nn.ReLU}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        DummyVecEnv([env] * 256),
        policy_kwargs=network | {"lstm_hidden_size": 64},
        device="cpu",
        **{"n_steps": 64, "n_epochs": 4, "batch_size": 2048},
    )
    return _sb3(model, EPISODE * 256)  # a whole episode: it is far slower where one begins


def sb3_dqn(env):
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import DummyVecEnv

    schedule = {"train_freq": 4, "gradient_steps": 4, "batch_size": 256, "learning_starts": 256}
    env = DummyVecEnv([env] * 64)
    model = DQN("MlpPolicy", env, policy_kwargs={"net_arch": [64, 64]}, device="cpu", **schedule)
    return _sb3(model, 100 * 256)
