"""Dependent choices, bits, Tuples and Dicts in stock PPO. The env raises on an illegal action."""

import numpy as np
import pytest
import torch

from rllib_masked_trading import MaskedEnv, check_masked_env
from rllib_masked_trading.errors import MaskError
from tests.masking.rich import CASES, RichEnv
from tests.plugin.stock.configs import LSTM, Trainer, dqn, first_step, make_runner, ppo


def from_info(config):
    return MaskedEnv(RichEnv({**config, "info": True}))


@pytest.mark.parametrize("case", CASES)
def test_the_check_and_the_wrapper_take_each_form_of_mask(case):
    for env in (RichEnv({"case": case}), from_info({"case": case})):
        check_masked_env(env, steps=20)
        assert len(env.unwrapped.log) == 20


@pytest.mark.parametrize(
    ("case", "env", "model"),
    [
        ("pairs", from_info, None),
        ("may-set", RichEnv, None),
        ("tuple", RichEnv, None),
        ("dict", RichEnv, LSTM),
    ],
    ids=["pairs", "bits", "tuple", "dict and lstm"],
)
def test_it_acts_legally_and_the_ratio_is_1_before_the_first_step(case, env, model):
    trainer = Trainer(ppo(env, model, case=case))
    ratio, gradients, metrics = first_step(trainer)
    np.testing.assert_allclose(ratio, 1, atol=1e-4)
    assert metrics["mean_kl_loss"] == pytest.approx(0, abs=1e-6)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert trainer.runner.sample(num_timesteps=20, explore=False)
    assert model or trainer.runner.sample(num_timesteps=20, random_actions=True, force_reset=True)


def test_the_second_choice_depends_on_the_first():
    module = make_runner(ppo(RichEnv, case="pairs")).module
    first, second = torch.tensor([0.0, 1, 2]), torch.arange(12.0).reshape(3, 4).sin()
    module.raw_logits = lambda *_: (torch.cat([first, second.flatten()])[None], {})
    mask = torch.tensor([[[1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]]])
    outputs = module.forward_inference({"obs": {"observations": None, "action_mask": mask}})
    policy = module.get_train_action_dist_cls().from_logits(outputs["action_dist_inputs"])
    expected = first[:2].softmax(0)[1] * second[1, 1:].softmax(0)[2]
    assert policy.logp(torch.tensor([[1, 3]])).exp().item() == pytest.approx(expected.item())


def test_dqn_refuses_them():
    with pytest.raises(MaskError, match="DQN needs a Discrete"):
        make_runner(dqn(RichEnv, case="pairs"))
