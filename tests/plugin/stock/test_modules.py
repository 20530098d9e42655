"""What holds for both modules."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.spaces import masked_space
from rllib_masked_trading.masking.wrapper import MaskedEnv
from rllib_masked_trading.plugin.stock.config import add_masking
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule
from tests.masking.envs import NESTED
from tests.plugin.stock.configs import Trainer, dqn, ppo, stock_dqn, stock_ppo, stock_vtrace

ACTIONS = spaces.Discrete(4)
SPACE = masked_space(spaces.Box(-1, 1, (3,)), ACTIONS)
both_modules = pytest.mark.parametrize("module_class", [MaskedPPOModule, MaskedDQNModule])


def batch_with(mask):
    observations = torch.linspace(-1, 1, 3 * len(mask)).reshape(-1, 3)
    return {"obs": {"observations": observations, "action_mask": torch.tensor(mask)}}


def scores(module, batch):
    if isinstance(module, MaskedDQNModule):
        return module.compute_q_values(batch)["qf_preds"]
    return module.forward_inference(batch)["action_dist_inputs"]


@both_modules
def test_forward_passes_agree_and_leave_the_batch_alone(module_class):
    module = module_class(observation_space=SPACE, action_space=ACTIONS)
    batch = batch_with([[1.0, 0, 1, 0], [0, 0, 0, 1]])
    if module_class is MaskedDQNModule:
        module.make_target_networks()
    batch["new_obs"] = batch["obs"]
    before = copy.deepcopy(batch)
    for forward in (module.forward_inference, module.forward_exploration, module.forward_train):
        outputs = []
        for _ in range(2):
            torch.manual_seed(0)
            outputs.append(forward(batch))
        torch.testing.assert_close(*outputs, rtol=0, atol=0)
        torch.testing.assert_close(batch, before, rtol=0, atol=0)
    assert scores(module, batch).isfinite().tolist() == (batch["obs"]["action_mask"] == 1).tolist()


@both_modules
def test_the_mask_is_not_a_network_input(module_class):
    model = DefaultModelConfig(fcnet_hiddens=[7])
    module = RLModuleSpec(module_class, SPACE, ACTIONS, model_config=model).build()
    assert next(module.encoder.parameters()).shape == (7, 3)
    wide, narrow = (scores(module, batch_with([mask]))[0] for mask in ([1, 1, 1, 1], [1, 1, 0, 0]))
    assert (wide[0] - wide[1]).item() == pytest.approx((narrow[0] - narrow[1]).item(), abs=1e-6)


@both_modules
@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"obs": torch.zeros(1, 7)}, "mask is missing"),
        (batch_with([[1]]), "length must be 4"),
        (batch_with([[1, 0, -0.5, 1]]), "holds -0.5"),
    ],
)
def test_a_bad_batch_is_refused(module_class, batch, cause):
    module = module_class(observation_space=SPACE, action_space=ACTIONS)
    with pytest.raises(MaskError, match=cause):
        module.forward_inference(batch)


CASES = {
    "2-D": {"inner": spaces.Box(-1, 1, (4, 2))},
    "nested": {"inner": NESTED},
    "board": {"inner": spaces.Box(0, 1, (3, 3, 2), np.int8)},
    "image": {
        "inner": spaces.Box(0, 1, (6, 6, 1), np.uint8),
        "model": {"conv_filters": [[2, 3, 2]]},
    },
    "1,400 sparse actions": {"actions": spaces.Discrete(1400), "legal": 3},
    "1 legal of 100": {"actions": spaces.Discrete(100), "legal": 1, "dtype": bool},
    "Taxi": {"env": lambda _: MaskedEnv(gym.make("Taxi-v3"))},
}
PPO_CASES = {
    "unequal branches": {"actions": spaces.MultiDiscrete([3, 7, 2])},
    "LSTM": {"model": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}},
    "LSTM, nested, branches, shared": {
        "inner": NESTED,
        "actions": spaces.MultiDiscrete([3, 7]),
        "model": {"use_lstm": True, "lstm_cell_size": 8, "vf_share_layers": True},
    },
}


@pytest.mark.parametrize(
    ("make", "case"),
    [(make, case) for make in (ppo, dqn) for case in CASES] + [(ppo, case) for case in PPO_CASES],
)
def test_it_trains_with_finite_loss_and_legal_actions(make, case):
    trainer = Trainer(make(**(CASES | PPO_CASES)[case]))
    finite = []  # RLlib replaces a non-finite gradient by 0, so the weights would not show one
    for weights in trainer.module.encoder.parameters():
        weights.register_hook(lambda gradient: finite.append(gradient.isfinite().all()))
    assert np.isfinite(trainer.train(rounds=1)["total_loss"])
    assert finite and all(finite)
    for episode in trainer.runner.sample(num_timesteps=20, explore=False, force_reset=True):
        masks = episode.get_observations()["action_mask"][:-1]
        starts = trainer.runner.env.unwrapped.envs[0].unwrapped.__dict__.get("starts", 0)
        actions = episode.get_actions().reshape(len(masks), -1) + starts
        assert np.take_along_axis(masks, actions, -1).all()


class Unmasked(gym.Wrapper):
    """CartPole, with an action space of choice and a mask that allows everything."""

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = config["actions"]

    def step(self, action):
        return self.env.step(int(np.hstack(tree.flatten(action)).sum()) % 2)

    def action_masks(self):
        return np.ones(ActionLayout(self.action_space).mask_size)


LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5}
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(2, 6, (2,)), spaces.Discrete(2)])


@pytest.mark.parametrize(
    ("stock", "actions", "model", "training"),
    [
        (stock_ppo, spaces.Discrete(5), None, {}),
        (stock_ppo, spaces.Discrete(5), {"vf_share_layers": True}, {}),
        (stock_ppo, spaces.Discrete(5), LSTM, {}),
        (stock_ppo, spaces.MultiDiscrete([2, 5, 3]), None, {}),
        (stock_dqn, spaces.Discrete(5), None, {"epsilon": 0.5, "n_step": 3}),
        (stock_dqn, spaces.Discrete(5), None, {"dueling": False, "double_q": False}),
        (stock_dqn, spaces.Discrete(5), None, {"num_atoms": 11}),
        (stock_ppo, MIXED, None, {}),
        (partial(stock_vtrace, APPOConfig), spaces.Discrete(5), None, {"use_kl_loss": True}),
        (partial(stock_vtrace, IMPALAConfig), spaces.Discrete(5), None, {}),
    ],
    ids=["ppo", "shared", "lstm", "branches", "dqn", "plain dqn", "c51", "tuple", "appo", "impala"],
)
def test_an_all_legal_mask_trains_bit_for_bit_like_stock(stock, actions, model, training):
    def trained(config):
        trainer = Trainer(config.training(**training))
        trainer.train(rounds=3)
        return trainer.module.get_state()

    expected = trained(stock(Unmasked, model, actions=actions))
    weights = trained(add_masking(stock(lambda c: MaskedEnv(Unmasked(c)), model, actions=actions)))
    tree.map_structure(np.testing.assert_array_equal, weights, expected)
