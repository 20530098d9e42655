"""Array PPO and A2C on dependent, nested and binary actions."""

import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from rllib_masked_trading.envs.gym_source import GymSource, vectorise
from rllib_masked_trading.envs.source import is_step
from rllib_masked_trading.learning.on_policy.loss import PolicyBatch, layout_loss, policy_loss
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.categorical import log_probabilities
from tests.learning.helpers import make_trainer, run, seed
from tests.masking.rich import CASES, RichEnv


def collecting(case, vector=vectorise, info=False, length=6, count=3, **settings):
    trainer = make_trainer(actions=ActionLayout(*CASES[case][:2]), **settings)
    envs = [RichEnv({"case": case, "info": info}) for _ in range(count)]
    source = GymSource(vector(envs), seed(), False)
    return trainer, Collector(source, trainer.network, count, length, seed()), envs


def in_mode(mode):
    def vector(envs):
        makers = [lambda env=env: env for env in envs]
        return VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))

    return vector


@pytest.mark.slowest
@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
@pytest.mark.parametrize("case", CASES)
def test_stored_masks_and_actions_are_the_envs_own(case, mode):
    trainer, collector, envs = collecting(case, in_mode(mode), info=True, length=12)
    rollout, layout = collector.collect(0)[0].numpy(), trainer.network.layout
    for index, env in enumerate(envs):
        real = is_step(rollout.action)[:, index]
        rows = zip(rollout.mask[:-1, index][real], rollout.action[real, index], strict=True)
        stored = [(layout.nested_mask(m), layout.from_columns(a, rescale=True)) for m, a in rows]
        assert data_equivalence(stored, env.log)
    collector.collect(None)  # the env raises if a greedy action is illegal


@pytest.mark.parametrize("network", ["mlp", "gru"])
@pytest.mark.parametrize("case", ["pairs", "tuple", "dict"])
def test_the_ratio_is_1_before_the_first_step(case, network):
    settings = {"name": "ppo", "network": network, "epochs": 1, "scrambled": True}
    trainer, collector, _ = collecting(case, in_mode(AutoresetMode.NEXT_STEP), True, **settings)
    (metrics,) = run(trainer, collector, 1)
    assert metrics["kl"] == pytest.approx(0, abs=1e-5)
    assert metrics["clip_fraction"] == 0


@pytest.mark.parametrize("clip", [None, 0.2])
def test_the_general_loss_equals_the_discrete_one(clip):
    generator = torch.Generator().manual_seed(0)
    logits, old = torch.randn(2, 4, 50, generator=generator)
    mask = torch.rand(4, 50, generator=generator) < 0.5
    action = torch.randint(4, (50,), generator=generator)
    mask[action, torch.arange(50)] = True
    batch = PolicyBatch(mask, action, log_probabilities(old, mask, 0), logits[0] - old[1])
    network = make_trainer().network
    network.layout = ActionLayout(Discrete(4))
    general = layout_loss(network, logits, batch._replace(action=action[:, None]), clip, 0.3, 0.7)
    flat = policy_loss(logits, batch, clip, 0.3, 0.7)
    for name in ("d_logits", "loss", "entropy", "ratio"):
        torch.testing.assert_close(getattr(general, name), getattr(flat, name))


@pytest.mark.parametrize("name", ["ppo", "a2c"])
@pytest.mark.slowest
def test_a_box_and_the_choice_beside_it_are_both_learned(name):
    trainer, collector, _ = collecting("tuple", count=8, length=8, name=name, lr=0.02, gamma=0)
    for _ in range(20):
        rollout, _ = collector.collect(0)
        rollout.reward.add_(rollout.action[..., 2].clamp(-1, 1))  # the env pays for choice 1
        trainer.update([rollout], 0)
    greedy, _ = collector.collect(None)
    assert (greedy.action[..., 0] == 1)[greedy.mask[:-1, :, 1]].all()
    assert greedy.action[..., 2].mean() > 0.5
