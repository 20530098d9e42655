"""A GPU's rollout and update, recorded and replayed on the CPU as a CUDA graph would be.

A replay runs the recorded operations on the recorded memory, and no Python. So it differs from
eager training if a shape, a buffer or a scheduled number was frozen into the recording.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.graphs import Round
from rllib_masked_trading.envs.source import Source
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.market.settings import RewardSettings
from tests.learning.helpers import make_trainer, seed

READS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "lift_fresh"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in READS, f"{name} moves data between the host and the device"
        if name in ("index", "index_put", "index_put_"):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "a shape varies"
        result = function(*args, **kwargs or {})
        if torch.Tag.inplace_view not in function.tags:  # a tensor may be reshaped later
            call = (function, args, kwargs or {}, result)
            self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, call))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            results = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Walk(Source):
    """Envs in torch alone, as the CUDA kernel's are on the device. Episodes end unevenly."""

    on_device = True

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
        {"name": "a2c", "forecaster": {"enabled": True}},
        DQN | {"epsilon_steps": 200, "priority_decay": 0.5, "priority_decay_after": 3},
        DQN | {"replay": "rank", "dueling": True, "noisy": True, "atoms": 5},
        DQN | {"replay": "uniform", "atoms": 5, "moving_support": True},
    ],
)
@pytest.mark.slow
def test_a_replayed_round_trains_as_eager_ones_do(settings, torch_code):
    def start():
        plan = {"total_steps": 400, "reward": RewardSettings(clamp=True)}
        trainer = make_trainer(plan=plan, input_decay=0.3, **settings)
        return Round(Collector(Walk(), trainer.network, 8, 5, seed()), trainer)

    eager, graphed, graph = start(), start(), Graph()
    for steps in range(40, 280, 40):  # as `train` goes about it
        eager.prepare()
        eager.trainer.update([eager.collector.collect(eager.epsilon)[0]], steps)

    graphed.prepare()
    graphed.run()
    graphed.prepare()
    with graph:
        graphed.run()
    recorded = graphed.trainer.adam.weights.clone()
    for _ in range(4):
        graphed.prepare()
        graph.replay()
    assert not torch.equal(graphed.trainer.adam.weights, recorded)
    got, expected = (each.trainer.shared_state() for each in (graphed, eager))
    for part in ("network", "clamp"):
        np.testing.assert_equal(got[part], expected[part])
