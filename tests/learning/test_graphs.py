"""Training with the rollout and the update replayed as graphs, beside the same without."""

import numpy as np
import pytest
import torch

from rllib_masked_trading.envs.source import Source
from rllib_masked_trading.learning import graphs
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.market.settings import RewardSettings
from tests.learning.helpers import make_trainer, seed
from tests.learning.recorder import Graph, Recorder


class Walk(Source):
    """Envs in torch alone, as the CUDA kernel's are on the device. Episodes end unevenly."""

    on_device, unused_inputs = True, (1,)

    def view(self, tensor):
        return tensor

    def reset(self, out):
        self.place = torch.arange(len(out.reward))
        self.show(out.observation, out.mask)

    def show(self, observation, mask):
        observation.copy_((self.place.unsqueeze(1) * torch.arange(1, 4)).sin())
        mask.copy_((self.place.unsqueeze(1) + torch.arange(4)) % 3 > 0)

    def advance(self, actions, mask, out):
        self.place += actions + 1
        out.reward.copy_(3 * self.place.cos())
        out.label.copy_(self.place.cos())
        self.show(out.final_observation, out.final_mask)
        out.terminated.copy_(self.place % 7 == 0)
        out.truncated.copy_(self.place % 11 == 0)
        self.place *= ~(out.terminated | out.truncated)
        self.show(out.observation, out.mask)


DQN = {"name": "dqn", "warmup_steps": 0, "batch_size": 40, "replay_capacity": 100, "n_step": 2}
FALLING = [[0, 0.5], [300, 0]]


@pytest.mark.parametrize(
    "settings",
    [
        {"minibatch_size": 16, "epochs": 2, "entropy_coeff": FALLING, "kl_coeff": 0.1},
        {"name": "a2c", "forecaster": {"enabled": True, "every": 2}},
        {"name": "a2c", "network": "set", "muon": True, "entropy_floor": [[0, 2], [300, 1]]},
        DQN | {"epsilon_steps": 200, "priority_decay": 0.5, "priority_decay_after": 3},
        DQN | {"replay": "rank", "dueling": True, "noisy": True, "atoms": 5},
        DQN | {"replay": "uniform", "atoms": 5, "moving_support": True, "warmup_steps": 100},
    ],
)
@pytest.mark.slow
def test_graphs_train_as_plain_calls_do(settings, torch_code, monkeypatch):
    def trained(graphed):
        plan = {"total_steps": 600, "reward": RewardSettings(clamp=True)}
        size = (3, 1) if settings.get("network") == "set" else 3
        trainer = make_trainer(size, plan=plan, input_decay=0.3, cuda_graphs=graphed, **settings)
        collector, history = Collector(Walk(), trainer.network, 8, 5, seed(), graphs=graphed), []
        for steps in range(0, 400, 40):
            rollout, _ = collector.collect(epsilon(trainer.settings, steps))
            history.append(trainer.update([rollout], steps + 40))
            if steps == 200:  # as a sweep does to a trial, and a fault to a worker
                trainer.set_state(trainer.get_state())
        return history, trainer.get_state(), collector.get_state()

    monkeypatch.setattr(graphs, "Recorder", Recorder)
    monkeypatch.setattr(Graph, "replays", 0)
    expected = trained(graphed=False)
    assert Graph.replays == 0
    np.testing.assert_equal(trained(graphed=True), expected)
    assert Graph.replays > 7 + 3  # those of the rollout, and more
