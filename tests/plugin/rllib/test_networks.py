"""Other networks than the perceptron, and users' own RLModules, through RLlib."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_masked_trading import (
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedDQNModule,
    MaskedPPOConfig,
    MaskedPPOModule,
    Policy,
    UserError,
)
from tests.masking.envs import NESTED
from tests.plugin.arrays import built, small
from tests.plugin.stock.restore import behaviour

pytestmark = pytest.mark.usefixtures("ray_cluster")
DISCRETE = {"inner": gym.spaces.Discrete(3, start=2)}


def reward_a_step(algorithm):
    """In StrictEnv: 2/3 at best, and 1/2 at random."""
    episodes = algorithm.evaluate()["env_runners"]
    return episodes["episode_return_mean"] / episodes["episode_len_mean"]


def learning(kind, **env_config):
    config = small(kind).training(lr=0.01, gamma=0, iteration_steps=2500)
    config.environment(env_config=env_config)
    return config.evaluation(evaluation_interval=100, evaluation_duration=40)


class Tables(MaskedPPOModule):
    def setup(self):
        self.logits = torch.nn.Embedding(5, self.action_space.n)
        self.values = torch.nn.Embedding(5, 1)

    def raw_logits(self, observations, state):
        return self.logits(observations), {}

    def raw_values(self, observations, state, embeddings):
        return self.values(observations).squeeze(-1)


class QTable(MaskedDQNModule):
    def setup(self):
        self.q = torch.nn.Embedding(5, self.action_space.n)
        torch.nn.init.zeros_(self.q.weight)

    def raw_q_values(self, observations, mask, *, target):
        return {"qf_preds": self.q(observations).masked_fill(~mask, -torch.inf)}


def test_a_users_policy_module_samples_and_both_its_heads_learn(tmp_path):
    config = learning(MaskedPPOConfig, **DISCRETE).training(lr=0.1)
    with built(config.rl_module(rl_module_spec=RLModuleSpec(Tables))) as algorithm:
        algorithm.train()
        assert reward_a_step(algorithm) > 0.62
        module = algorithm.get_module()
        algorithm.save_policy(tmp_path)
    choice = Policy.load(tmp_path, allow_imports=True).act_on_observation(3, [1, 1, 1, 1, 1])
    assert choice.scores == pytest.approx(module.logits.weight[3].softmax(0).tolist())
    assert type(module) is Tables
    assert module.values.weight[2:, 0].tolist() == pytest.approx([2 / 3] * 3, abs=0.08)


def test_a_users_q_module_learns_the_rewards_and_comes_back_from_a_checkpoint(tmp_path):
    config = learning(MaskedDQNConfig, **DISCRETE).training(lr=0.03)
    with built(config.rl_module(rl_module_spec=RLModuleSpec(QTable))) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    table = restored.get_module().q.weight.detach()
    restored.stop()
    np.testing.assert_allclose(table[2:], [[0, 0.2, 0.4, 0.6, 0.8]] * 3, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "module", "settings"),
    [
        (MaskedA2CConfig, MaskedPPOModule, {}),
        (MaskedDQNConfig, MaskedDQNModule, {"dueling": True, "noisy": True, "atoms": 11}),
    ],
)
def test_rllibs_default_networks_train_on_nested_observations(kind, module, settings):
    config = learning(kind, inner=NESTED).training(**settings)
    if settings:
        config.training(v_min=0, v_max=1, iteration_steps=1500)
    config.rl_module(rl_module_spec=RLModuleSpec(module), model_config={"head_fcnet_hiddens": [8]})
    with built(config) as algorithm:
        algorithm.train()
        assert reward_a_step(algorithm) > 0.62
        shapes = {tuple(weight.shape) for weight in algorithm.get_module().parameters()}
    assert (8, 16) in shapes  # `hidden`, and then the head


class Unmasked(TorchRLModule):
    pass


class Narrow(Tables):
    def raw_logits(self, observations, state):
        return self.logits(observations)[:, :2], {}


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (Unmasked, {}, "Unmasked must be a subclass of MaskedPPOModule"),
        (Narrow, {}, "Narrow fails in forward"),
        (Tables, {"network": "gru"}, "Tables takes the place of network=gru"),
        (MaskedPPOModule, {"use_lstm": True}, "has a state; for memory, set network"),
    ],
)
def test_a_module_that_cannot_work_is_refused_by_name(module, settings, message):
    config = learning(MaskedPPOConfig, **DISCRETE).training(network=settings.get("network", "mlp"))
    config.rl_module(rl_module_spec=RLModuleSpec(module, model_config=settings))
    with pytest.raises(UserError, match=message):
        config.build_algo()


@pytest.mark.parametrize("key", [{"v_min": -1}, {"double_q": False}, {"num_atoms": 3}])
def test_what_the_trainer_reads_is_not_taken_from_the_module(key):
    config = learning(MaskedDQNConfig, **DISCRETE)
    config.rl_module(rl_module_spec=RLModuleSpec(QTable, model_config=key))
    with pytest.raises(UserError, match=f"give QTable's {min(key)} to training"):
        config.build_algo()


def test_a_model_configs_defaults_do_not_replace_hidden_and_weights_can_be_set():
    spec = RLModuleSpec(MaskedPPOModule, model_config=DefaultModelConfig(vf_share_layers=False))
    with built(small(MaskedPPOConfig).rl_module(rl_module_spec=spec)) as algorithm:
        weights = algorithm.get_weights()
        assert max(max(w.shape, default=0) for w in weights["default_policy"].values()) == 16
        algorithm.set_weights(tree.map_structure(np.zeros_like, weights))
        assert not algorithm.network.weights.any()
    config = small(MaskedPPOConfig).rl_module(model_config={"fcnet_hiddens": [5]})
    with pytest.raises(UserError, match="hidden and model_config's fcnet_hiddens differ"):
        config.build_algo()


@pytest.mark.parametrize(("kind", "network"), [(MaskedA2CConfig, "lstm"), (MaskedDQNConfig, "gru")])
def test_a_recurrent_module_follows_rllibs_state_interface(kind, network):
    with built(small(kind).training(network=network, lr=0.01)) as algorithm:
        algorithm.train()
        module = algorithm.get_module()
    forward = module.compute_q_values if kind is MaskedDQNConfig else module.forward_inference
    key = "qf_preds" if kind is MaskedDQNConfig else "action_dist_inputs"
    obs = {"observations": torch.randn(2, 4, 3), "action_mask": torch.ones(2, 4, 5)}  # [B, T]
    state = {name: torch.tensor(np.stack([s, s])) for name, s in module.get_initial_state().items()}
    whole = forward({"obs": obs, "state_in": state})
    for t in range(4):
        step = {"obs": {name: part[:, t : t + 1] for name, part in obs.items()}, "state_in": state}
        explored, state = module.forward_exploration(step), forward(step)["state_out"]
    torch.testing.assert_close(whole["state_out"], state)
    torch.testing.assert_close(explored["state_out"], state)
    torch.testing.assert_close(whole[key][:, -1:], forward(step)[key])
    assert not torch.allclose(whole[key][:, -1:], forward({"obs": step["obs"]})[key])


def test_a2c_samples_whole_sequences_for_a_recurrent_network_unless_told():
    config = MaskedA2CConfig()
    assert config.rollout_length(8) == 4
    assert config.training(network="gru").rollout_length(8) == 16
    assert config.training(rollout_length=4).rollout_length(8) == 4


def test_a_class_that_only_the_driver_can_import_trains_on_remote_workers(tmp_path, monkeypatch):
    (tmp_path / "their_layers").mkdir()
    (tmp_path / "their_layers/heads.py").write_text(
        "from torch.nn import Linear\nclass Head(Linear): ..."
    )
    (tmp_path / "their_net.py").write_text(
        "from their_layers.heads import Head\n"
        "class Net(Head):\n"
        "    def __init__(self, space, outputs, bias):\n"
        "        super().__init__(space.shape[0], outputs, bias)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config = learning(MaskedPPOConfig).training(lr=0.1)
    config.training(network="their_net:Net", network_options={"bias": True})
    with built(config.env_runners(num_env_runners=1).learners(num_learners=2)) as algorithm:
        algorithm.train()
        assert reward_a_step(algorithm) > 0.62
        assert behaviour(algorithm.get_module()).count(3) > 20
