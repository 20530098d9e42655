"""Wrong masking still gives legal actions, so these tests read PPO's loss."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_masked_trading.masking.spaces import masked_space
from rllib_masked_trading.plugin.stock.distributions import MaskedCategorical
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule
from tests.plugin.stock.configs import LSTM, Trainer, first_step, ppo

variants = pytest.mark.parametrize(
    "options",
    [{}, {"actions": spaces.MultiDiscrete([3, 7])}, {"model": LSTM}],
    ids=["discrete", "branches", "lstm"],
)


@variants
def test_every_ratio_is_1_before_the_first_step(options):
    ratio, gradients, metrics = first_step(Trainer(ppo(**options)))
    assert len(ratio) >= 64
    np.testing.assert_allclose(ratio, 1, atol=1e-5)
    assert metrics["mean_kl_loss"] == pytest.approx(0, abs=1e-6)
    assert all(gradient.isfinite().all() for gradient in gradients)


@variants
def test_one_legal_action_gives_ratio_1_and_entropy_0_and_teaches_nothing(options):
    trainer = Trainer(ppo(legal=1, **options))
    before = [weights.clone() for weights in trainer.module.pi.parameters()]
    ratio, _, metrics = first_step(trainer)
    assert (ratio == 1).all()
    assert metrics["entropy"] == metrics["mean_kl_loss"] == 0
    assert all(map(torch.equal, before, trainer.module.pi.parameters()))


def test_entropy_counts_the_legal_actions_of_each_branch():
    trainer = Trainer(ppo(actions=spaces.MultiDiscrete([3, 7]), legal=4))
    for weights in trainer.module.pi.parameters():
        weights.data.zero_()
    assert first_step(trainer)[2]["entropy"] == pytest.approx(math.log(2) + math.log(4))


def test_a_mask_that_changes_on_the_last_step_harms_no_gradient():
    """RLlib repeats an episode's last action under its last mask, in a row that it then ignores."""
    trainer = Trainer(ppo(actions=spaces.Discrete(50)))
    trainer.sample = lambda: [e for _ in range(20) for e in Trainer.sample(trainer, steps=2)]
    assert all(gradient.isfinite().all() for gradient in first_step(trainer)[1])


def test_the_critic_ignores_the_mask():
    actions = spaces.Discrete(3)
    module = MaskedPPOModule(
        observation_space=masked_space(spaces.Discrete(2), actions), action_space=actions
    )
    masks = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0]])
    values = module.compute_values({"obs": {"observations": torch.ones(3), "action_mask": masks}})
    assert values.tolist() == pytest.approx([values[0].item()] * 3)


def test_the_gradient_and_entropy_of_three_equal_legal_actions():
    logits = torch.tensor([1, 1, -torch.inf, 1], requires_grad=True)
    policy = MaskedCategorical.from_logits(logits)
    (policy.logp(torch.tensor(0)) + 1e3 * policy.entropy()).backward()
    # The entropy is at its maximum, so however it is scaled it adds no gradient.
    assert logits.grad.tolist() == pytest.approx([2 / 3, -1 / 3, 0, -1 / 3], abs=1e-3)
    assert policy.entropy().item() == pytest.approx(math.log(3))


def test_kl_is_finite_where_a_probability_underflows():
    p = torch.tensor([-84.742, -7.2213, -0.00073, -51.313, -103.49])
    q = torch.tensor([-86.197, -5.939, -0.00264, -53.358, -105.7])
    exact_p, exact_q = p.double().log_softmax(0), q.double().log_softmax(0)
    exact = (exact_p.exp() * (exact_p - exact_q)).sum().item()
    old, new = (
        MaskedCategorical.from_logits(torch.cat([logits, torch.tensor([-torch.inf])]))
        for logits in (p, q)
    )
    assert old.kl(new).item() == pytest.approx(exact, abs=1e-6)


def test_kl_is_finite_on_an_ignored_row_whose_masks_differ():
    old, new = (torch.tensor(logits) for logits in ([0, 0, -math.inf], [-math.inf, 0, 0]))
    assert MaskedCategorical.from_logits(old).kl(MaskedCategorical.from_logits(new)) == 0


def test_a_subclass_brings_its_own_networks_and_is_masked():
    class Linear(MaskedPPOModule):
        def setup(self):
            self.both = torch.nn.Linear(3, 6)

        def raw_logits(self, observations, state):
            return self.both(observations)[..., :5], {}

        def raw_values(self, observations, state, embeddings):
            return self.both(observations)[..., 5]

    config = ppo(legal=1)
    config._rl_module_spec.module_class = Linear
    ratio, _, metrics = first_step(Trainer(config))
    assert (ratio == 1).all()
    assert metrics["entropy"] == 0
