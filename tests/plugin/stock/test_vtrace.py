"""APPO and IMPALA, in this process."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS

from rllib_masked_trading import MaskedPPOModule, UserError, add_masking
from tests.masking.envs import StrictEnv
from tests.plugin.stock.configs import Trainer, stock_vtrace

LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}


@pytest.mark.parametrize(
    ("kind", "model"),
    [(IMPALAConfig, None), (APPOConfig, None), (APPOConfig, LSTM)],
    ids=["impala", "appo", "appo lstm"],
)
def test_a_cut_episode_leaves_the_loss_and_each_gradient_finite(kind, model):
    """After a cut, RLlib repeats the last action under a mask that here forbids it."""
    config = stock_vtrace(kind, model=model, actions=spaces.Discrete(50))
    config = config.training(use_kl_loss=True) if kind is APPOConfig else config
    trainer, finite = Trainer(add_masking(config)), []
    for weights in trainer.module.pi.parameters():
        weights.register_hook(lambda gradient: finite.append(gradient.isfinite().all()))
    metrics = trainer.update([episode for _ in range(6) for episode in trainer.sample(4)])
    assert np.isfinite(metrics["total_loss"]) and finite and all(finite)
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.1)
    if kind is APPOConfig:  # the target network gives each action the runner's probability
        assert metrics["mean_IS"] == pytest.approx(1, abs=1e-5)
        assert metrics["mean_kl_loss"] == pytest.approx(0, abs=1e-6)


class Linear(MaskedPPOModule):
    def setup(self):
        self.both = torch.nn.Linear(3, 6)

    def raw_logits(self, observations, state):
        return self.both(observations)[..., :5], {}


def test_the_target_network_of_a_subclass_is_masked_and_old():
    env = StrictEnv()
    module = Linear(observation_space=env.observation_space, action_space=env.action_space)
    module.make_target_networks()
    batch = {
        "obs": {"observations": torch.ones(1, 3), "action_mask": torch.tensor([[0, 1, 0, 1, 1]])}
    }
    old = module.forward_train(batch)["action_dist_inputs"].detach()
    module.both.bias.data += 1
    target = module.forward_target(batch)[TARGET_NETWORK_ACTION_DIST_INPUTS]
    assert target.isfinite().tolist() == [[False, True, False, True, True]]
    assert torch.equal(target, old)
    assert torch.allclose(module.forward_train(batch)["action_dist_inputs"], old + 1)
    assert module.get_state(inference_only=True).keys() == {"both.weight", "both.bias"}

    module.scale = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(UserError, match=r"old copy of Linear\.scale"):
        module.make_target_networks()
