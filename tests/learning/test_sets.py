"""Training `network: set`, and the two settings that its defaults turn on."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rllib_masked_trading import Experiment
from rllib_masked_trading.envs.source import Source, new_step
from rllib_masked_trading.learning.optimizer import MUON_DECAY, MUON_SIZE
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.networks.tower import Inputs
from tests.learning.helpers import make_trainer, run, seed


class Outlier(Source):
    """One step: of the legal points on a line, take the end that is further from their mean. No
    point says that by itself."""

    def __init__(self, items=6):
        self.items, self.rng = items, np.random.default_rng(0)

    def reset(self, out):
        count = len(out.mask)
        x = self.rng.normal(size=(count, self.items)) + 2 * self.rng.normal(size=(count, 1))
        out.observation[:], out.mask[:] = x, self.rng.random(x.shape) < 0.8
        out.mask[:, :3] = True
        mean = (x * out.mask).sum(1, keepdims=True) / out.mask.sum(1, keepdims=True)
        self.best = (np.abs(x - mean) * out.mask).argmax(1)

    def advance(self, actions, mask, out):
        assert mask[np.arange(len(mask)), actions].all()
        out.reward[:], out.terminated[:] = actions == self.best, True
        self.reset(out)


def trained(steps, **settings):
    given = {"env": "any", "algorithm": {"network": "set"} | settings, "run": {"steps": steps}}
    algorithm = Experiment.parse(given).algorithm
    trainer = make_trainer((6, 1), 6, {"total_steps": steps}, **algorithm.model_dump())
    collector = Collector(Outlier(), trainer.network, 32, algorithm.rollout_length, seed())
    return trainer, collector, run(trainer, collector, steps)


def share_right(network, items):
    source, out = Outlier(items), new_step(500, items, items)
    source.reset(out)
    scores = network(torch.tensor(out.observation), torch.tensor(out.mask)).output.detach().numpy()
    return (np.where(out.mask, scores, -np.inf).argmax(1) == source.best).mean()


@pytest.mark.slowest
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"name": "a2c"},
        {"name": "dqn", "dueling": True, "noisy": True},
        {"network_options": {"attention": 1, "size": 32}},
    ],
)
def test_it_learns_what_only_the_others_can_tell_and_keeps_it_at_another_size(settings):
    network = trained(15_000, **settings)[0].network
    assert share_right(network, 6) > 0.75  # either end at random would get a half
    assert share_right(network, 12) > 0.65


@pytest.mark.slow
def test_the_compiled_losses_give_the_general_steps_gradient():
    trainer = make_trainer((6, 1), 6, network="set", scrambled=True, grad_clip=None, lr=1e-12)
    rows = trainer.rows(Collector(Outlier(), trainer.network, 32, 8, seed()).collect(0)[0])
    chosen = torch.arange(3, 200)
    trainer._gradient(rows, None, None, chosen, False)
    expected, trainer._gradient = trainer.adam.gradient.clone(), None
    trainer.adam.gradient.zero_()
    trainer.step_on(rows, None, chosen, logged=0)
    assert (trainer.adam.gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_the_floor_holds_the_entropy_up():
    free, held = (trained(10_000, entropy_floor=floor)[2][-1]["entropy"] for floor in (0, 3))
    assert free + 0.25 < held and held > 1.1


def test_muon_moves_wide_layers_alike_in_every_direction_and_leaves_the_rest_to_adam():
    steps, generator = [], torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, 20, generator=generator).svd().U for n in (32, 20))
    for muon in (False, True):
        trainer = make_trainer(hidden=[32, 20], muon=muon)
        adam = trainer.adam
        adam.weights.zero_()
        adam.gradient.fill_(0.01)
        uneven = left * torch.logspace(0, -1.5, 20) @ right.T
        for wide in trainer.network.matrices(adam.gradient)[1::3]:  # the actor's and the critic's
            wide.copy_(uneven)
        adam.step(0.1)
        steps.append(-adam.weights)
    for wide in trainer.network.matrices(steps[1])[1::3]:
        along = left.T @ wide @ right / (0.1 * MUON_SIZE * 32**0.5)
        torch.testing.assert_close(along, along.diag().diag(), atol=1e-3, rtol=0)
        assert ((along.diag() - 1).abs() < 0.35).all()
    assert (steps[0] != steps[1]).sum() == 2 * 32 * 20

    still = make_trainer(hidden=[32, 20], muon=True).adam
    still.weights.fill_(1)
    still.step(0.1)
    assert (still.weights == 1 - 0.1 * MUON_DECAY).sum() == 2 * 32 * 20


@pytest.mark.slow
def test_the_rlmodule_shows_the_network_its_mask():
    from rllib_masked_trading.plugin.rllib.modules import ArrayPolicyModule

    space = Dict(observations=Box(-9, 9, (4, 2)), action_mask=MultiBinary(4))
    config = {"algorithm": {"network": "set"}, "seed": 0}
    module = ArrayPolicyModule(
        observation_space=space, action_space=Discrete(4), model_config=config
    )
    x, mask = torch.arange(8.0).view(1, 4, 2), torch.tensor([[True, False, True, False]])
    batch = {"obs": {"observations": x, "action_mask": mask}}
    alone, network = Inputs(x[:, ::2].flatten(1)), module.network
    logits = module.forward_train(batch)["action_dist_inputs"]
    torch.testing.assert_close(logits[:, ::2], network.actor.forward(alone).output.T)
    torch.testing.assert_close(
        module.compute_values(batch), network.critic.forward(alone).output[0]
    )
